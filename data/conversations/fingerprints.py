"""The digests of a row's prompts. Its replies play no part, since regeneration replaces them.

Every run's held-out split follows from these digests. Changing how they are made would move conversations
that heads have trained on into the held-out side.
"""

import hashlib
import itertools
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from eagle3_mla.data.conversations.conversation import Conversation, Pretokenized

_GREETING = re.compile(
    r"(?:\W|hi|hello|hey|there|good (?:morning|afternoon|evening)|start|hola|bonjour|salut|hallo|ciao|olá"
    r"|привет|你好|您好|こんにちは|안녕하세요){0,24}"
)
# A system prompt often tells the time, which changes between two requests of one conversation.
DATE_OR_TIME = re.compile(r"(?<!\d)\d++(?:(?:[-:/.T]\d++){2,}|:\d\d)")


@dataclass(frozen=True)
class Fingerprint:
    """The digests of a row's prompts.

    `turns` has a 64-bit digest for each of the user's turns, which covers the turns before it too.
    So a conversation continues another exactly when it has the other's last digest.
    """

    turns: tuple[int, ...]
    given_id: int | None = None  # the digest of the id that a row of tokens gives its conversation
    questions: tuple[int, ...] = ()  # as `turns`, without the system prompt. A greeting alone has none

    def opening(self, turns: int) -> int:
        """Return the digest that decides the side. It covers up to `turns` first turns."""
        return self.given_id or self.turns[:turns][-1]

    @property
    def rank(self) -> int:
        """A fixed position in a random order. It takes the low bits, since the high ones decide the side."""
        return self.turns[-1] % 2**32


def is_held_out(opening: int, share: float) -> bool:
    return opening < share * 2**64


def of_conversation(conversation: Conversation) -> Fingerprint:
    """Return a conversation's fingerprint.

    A greeting is no turn of its own: countless conversations open with one.
    """
    messages = conversation.messages
    before_user = itertools.takewhile(lambda message: message.role != "user", messages)
    system = DATE_OR_TIME.sub("", " ".join(m.content for m in before_user if m.role == "system"))
    if any(message.role == "assistant" for message in messages):
        runs = itertools.groupby(messages, lambda message: message.role)
        turns = [" ".join(m.text_with_digests for m in run) for role, run in runs if role == "user"]
    else:  # a list of questions, each of which will get its own answer
        turns = [message.text_with_digests for message in messages if message.role == "user"]
    questions = list(itertools.dropwhile(lambda turn: _GREETING.fullmatch(turn.casefold()), turns))
    texts = [" ".join(text.split()).encode() for text in (system, *(questions or turns[:1] or [""]))]
    return Fingerprint(
        _running_digests(texts)[1:], questions=_running_digests(texts[1:]) if questions else ()
    )


def of_tokens(ids: Sequence[int], mask: Sequence[bool]) -> Fingerprint:
    """Return the fingerprint of a row of tokens.

    The turns are the unsupervised runs before the replies. With no prompt at all, the text is one turn.
    """
    tokens = np.asarray(ids, "<i4")
    supervised = np.asarray(mask, bool)
    runs = np.split(tokens, np.flatnonzero(np.diff(supervised)) + 1)
    prompts = runs[:-1:2] if not supervised[:2].any() else []
    turns = _running_digests(run.tobytes() for run in prompts or [tokens])
    return Fingerprint(turns, questions=turns)


def of_pretokenized(row: Pretokenized) -> Fingerprint:
    given_id = digest(row.conversation_id.encode()) if row.conversation_id else None
    return replace(of_tokens(row.ids, row.mask), given_id=given_id)


def digest(content: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(content, digest_size=8).digest())


def _running_digests(parts: Iterable[bytes]) -> tuple[int, ...]:
    digests = [0]
    for part in parts:
        digests.append(digest(digests[-1].to_bytes(8) + part))
    return tuple(digests[1:])
