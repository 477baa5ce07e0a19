"""In request logs, each request carries the earlier replies again. Only one row supervises each reply.

It is the row that ends with it, since a history often lacks the reasoning, or else the first that has it.
"""

from array import array
from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from xxhash import xxh3_64

from eagle3_mla.data.conversations.conversation import Conversation
from eagle3_mla.data.conversations.fingerprints import DATE_OR_TIME

REPEATED = "Replies that another row supervises, and that are context only here"
ONLY_HISTORY = ", and other rows supervise its history"  # ends the reason for dropping such a row
# Of all replies. Chats that happen to open alike stay below it, and are not worth tokenizing a second time.
_FEWEST_REPEATS = 0.01


def reply_digests(conversation: Conversation) -> dict[int, int]:
    """For each reply's place among the messages, a digest of it and of all before it."""
    running, digests = xxh3_64(), {}
    for place, message in enumerate(conversation.messages):
        text = DATE_OR_TIME.sub("", message.content) if message.role == "system" else message.content
        calls = [(call.name, "".join(call.arguments.split())) for call in message.tool_calls]
        running.update(f"\0{message.role}{calls}{text.strip()}".encode(errors="surrogatepass"))
        if message.role == "assistant" and not message.context_only:
            digests[place] = running.intdigest()
    return digests


def as_context(conversation: Conversation, places: Collection[int]) -> Conversation:
    messages = enumerate(conversation.messages)
    marked = (
        replace(message, context_only=True) if place in places else message for place, message in messages
    )
    return replace(conversation, messages=tuple(marked))


class Replies:
    """Those of all rows, at 32 bytes each. Rows of different sources are not compared."""

    def __init__(self) -> None:
        self._rows, self._places, self._digests, self._endings = (array("Q") for _ in range(4))

    def add(self, row: int, source: int, digests: Sequence[tuple[int, int]]) -> None:
        for place, digest in digests:
            self._rows.append(row)
            self._places.append(place)
            self._digests.append(digest ^ source)
            self._endings.append(digests[-1][1] ^ source)

    def repeated(self) -> dict[int, list[int]]:
        """By row, the places of the replies that another supervises. A row's exact copies are left alike."""
        digests, endings = np.array(self._digests), np.array(self._endings)
        order = np.lexsort((digests != endings, digests))
        owners = order[np.searchsorted(digests[order], digests)]
        repeats = np.flatnonzero((digests != endings) & (endings[owners] != endings))
        found: dict[int, list[int]] = {}
        for entry in repeats.tolist() if len(repeats) >= _FEWEST_REPEATS * len(digests) else ():
            found.setdefault(self._rows[entry], []).append(self._places[entry])
        return found
