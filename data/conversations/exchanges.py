"""What makes two replies the same, whatever the system prompt and the history around them.

A long reply is known by its own text. A short one, such as "Done.", is known with what it answers.
"""

import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64, xxh3_64_intdigest

from eagle3_mla.data.conversations.conversation import Conversation, Message

NOT_SUPERVISED = -1  # the index of a reply that is not supervised
_LONG_CHARACTERS = 32  # without whitespace
# Tokens are judged without the frequencies that tell a stock phrase, so a reply needs more to stand alone.
_LONG_TOKENS = 64
_PROMPT_TOKENS = 16  # before a shorter reply
_MIN_TOKENS = 8  # a reply below this is known only by its whole prompt
_NEGLIGIBLE = 0.05  # of a sample's supervised tokens


class Exchange(NamedTuple):
    key: int
    position: int  # among the row's messages, or among the replies of its tokens
    prompt: int = 0  # a 32-bit digest of what it answers
    reasoning: int = 0  # a 32-bit digest, or 0 for none. The key leaves it out, since a history often does
    images: int = 0  # the same for the images that it is about, which an agent takes out of its history


@dataclass(frozen=True)
class Exchanges:
    """A row's exchanges, in order. A question that still has no answer counts as the last one."""

    items: tuple[Exchange, ...]
    whole: int  # a digest of the row
    body: int  # the same without its system prompts
    ends_long: bool  # whether the last reply is too long to recur by chance


def exchanges_of_conversation(conversation: Conversation) -> Exchanges:
    system = xxh3_64()
    body = xxh3_64()
    items = []
    prompt = None
    is_long = False
    shown = ""  # the digests of the images since the last reply
    images = 0
    for index, message in enumerate(conversation.messages):
        if message.role == "system":
            system.update(_utf8(message.content))
        elif message.role != "assistant":
            prompt = message.content
            body.update(_utf8(f"\0{message.role}{message.text_with_digests}"))
            if message.parts:
                shown += "".join(image.digest for image in message.images)
                images = _short_digest(shown.encode())
            elif message.role == "tool" and not shown:  # a user's next question is about the same images
                images = 0
        else:
            reply = _reply_text(message)
            is_long = len(reply) >= _LONG_CHARACTERS
            if (
                prompt is None and not is_long
            ):  # a sliced history may begin with it, and it alone tells nothing
                continue
            known_by = reply if is_long else f"{_without_whitespace(prompt or '')}\0{reply}"
            key = xxh3_64_intdigest(_utf8(known_by))
            is_supervised = prompt is not None and not message.context_only
            asked = _short_digest(_utf8((prompt or "") + shown))
            position = index if is_supervised else NOT_SUPERVISED
            items.append(Exchange(key, position, asked, _reasoning(message), images))
            body.update(key.to_bytes(8))
            prompt = None
            shown = ""
    if prompt is not None or not items:
        key = xxh3_64_intdigest(system.digest() + body.digest())
        items.append(Exchange(key, NOT_SUPERVISED, _short_digest(_utf8((prompt or "") + shown))))
        is_long = False
    body.update(items[-1].reasoning.to_bytes(4))
    system.update(body.digest())
    return Exchanges(tuple(items), system.intdigest(), body.intdigest(), is_long)


def exchanges_of_tokens(tokens: NDArray[np.int32], mask: NDArray[np.bool_]) -> Exchanges:
    whole = xxh3_64_intdigest(tokens.tobytes() + mask.tobytes())
    items = []
    end = 0
    for index, span in enumerate(reply_spans(mask)):
        items.append(
            Exchange(_reply_key(tokens, span), index, _short_digest(tokens[end : span.start].tobytes()))
        )
        end = span.stop
    body = xxh3_64_intdigest(b"".join(item.key.to_bytes(8) for item in items))
    return Exchanges(tuple(items) or (Exchange(whole, NOT_SUPERVISED),), whole, body, ends_long=False)


class StoredReply(NamedTuple):
    """A supervised reply of a sample. A head has trained on it if it has trained on one of its keys."""

    span: slice
    keys: tuple[int, ...]  # that of its whole prompt comes first


def stored_replies(tokens: NDArray[np.int32], mask: NDArray[np.bool_]) -> list[StoredReply]:
    prompt = xxh3_64()
    hashed = 0
    replies = []
    for span in reply_spans(mask):
        prompt.update(tokens[hashed : span.start].tobytes())
        hashed = span.start
        # A text that is supervised from its start has no prompt to be known by.
        keys = [prompt.intdigest() if span.start > 1 else xxh3_64_intdigest(tokens[: span.stop].tobytes())]
        if span.stop - span.start >= _MIN_TOKENS:
            keys.append(_reply_key(tokens, span))
        replies.append(StoredReply(span, tuple(keys)))
    return replies


def prompt_key(token_bytes: bytes) -> int:
    """Return the first key of any reply to the prompt with these int32 tokens."""
    return xxh3_64_intdigest(token_bytes)


def keys_in(replies: Iterable[StoredReply]) -> set[int]:
    return {key for reply in replies for key in reply.keys}


def is_trained(replies: Sequence[StoredReply], trained_keys: set[int]) -> bool:
    """Return whether a sample with these replies favours a head that has trained on these keys.

    It does if one has the same prompt, or if the known ones are more than a stock phrase in a long sample.
    """
    if any(reply.keys[0] in trained_keys for reply in replies):
        return True
    lengths = [(reply.span.stop - reply.span.start, reply) for reply in replies]
    known = sum(length for length, reply in lengths if not trained_keys.isdisjoint(reply.keys))
    return known > _NEGLIGIBLE * sum(length for length, _ in lengths)


def reply_spans(mask: NDArray[np.bool_]) -> Sequence[slice]:
    padded = np.zeros(len(mask) + 2, bool)
    padded[1:-1] = mask
    edges = (padded[1:] != padded[:-1]).nonzero()[0].tolist()
    return list(map(slice, edges[::2], edges[1::2]))


def _reply_key(tokens: NDArray[np.int32], span: slice) -> int:
    is_long = span.stop - span.start >= _LONG_TOKENS
    start = span.start if is_long else max(span.start - _PROMPT_TOKENS, 0)
    return xxh3_64_intdigest(tokens[start : span.stop].tobytes(), seed=1)


def _reply_text(message: Message) -> str:
    """Return the reply in a spelling that a client keeps when it sends the reply back as history."""
    calls = [f"{call.name}{_canonical_json(call.arguments)}" for call in message.tool_calls]
    return _without_whitespace("".join([message.content, *calls]))


def _canonical_json(text: str) -> str:
    try:
        return json.dumps(json.loads(text), sort_keys=True, ensure_ascii=False)
    except (ValueError, RecursionError):
        return text


def _reasoning(message: Message) -> int:
    text = _without_whitespace(message.reasoning or "")
    if not (text or message.content or message.tool_calls) and message.generated:
        text = str(message.generated.ids)
    return _short_digest(_utf8(text)) if text else 0


def _short_digest(content: bytes) -> int:
    """Return 32 bits that are not all 0."""
    return xxh3_64_intdigest(content) % (2**32 - 1) + 1


def _without_whitespace(text: str) -> str:
    return "".join(text.split())


def _utf8(text: str) -> bytes:
    return text.encode(errors="surrogatepass")
