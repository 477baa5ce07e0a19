"""Which replies of the drawn rows are only history, since an earlier request of the log supervises them."""

import itertools
import math
import random
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from eagle3_mla.data.conversations.conversation import (
    BadRow,
    Conversation,
    Message,
)
from eagle3_mla.data.conversations.exchanges import NOT_SUPERVISED, Exchange, exchanges_of_conversation
from eagle3_mla.data.conversations.fingerprints import of_conversation
from eagle3_mla.data.conversations.grouping import Grouper
from eagle3_mla.data.prepare.repeated_replies import Repeats
from eagle3_mla.data.sampling.drawing import Draw, row_size
from eagle3_mla.data.sampling.unopened_images import Content, unopened
from eagle3_mla.data.sources.records import Record

_FEWEST_PAIRS = 3  # if fewer pairs of requests are expected among the rows, finding none proves nothing
_NEARLY_ALL = 0.85  # above this, the count of pairs cannot tell a log with gaps from a whole one


@dataclass(frozen=True)
class DrawnRow:
    record: Record
    content: Content  # whose images are not opened
    weight: float  # the rows of the data that it stands for
    size: int  # the characters of its record
    repeated: tuple[int, ...] = ()  # the indices of its replies that another row supervises


def message_text(message: Message) -> str:
    calls = (call.name + call.arguments for call in message.tool_calls)
    return "".join([message.reasoning or "", message.content, *calls])


def drawn_rows(draw: Draw, used: float, split_turns: int, rng: random.Random) -> list[DrawnRow]:
    """Return the readable rows with their repeated replies. The run takes a share `used` of the source."""
    rows = []
    for record, chance in zip(draw.records, draw.chances, strict=True):
        with suppress(BadRow):
            rows.append(DrawnRow(record, unopened(record), used / chance, row_size(record)))
    talks = {n: row.content for n, row in enumerate(rows) if isinstance(row.content, Conversation)}
    if draw.is_complete and used == 1:
        repeats = _exact_repeats(list(talks.values()), split_turns)
    else:
        replies = [_replies(each) for each in talks.values()]
        logged = used * _logged_share(draw, [rows[number] for number in talks], replies)
        repeats = [_likely_repeats(each, logged, rng) for each in replies]
    for number, repeated in zip(talks, repeats, strict=True):
        rows[number] = replace(rows[number], repeated=repeated)
    return rows


def _exact_repeats(conversations: Sequence[Conversation], split_turns: int) -> list[tuple[int, ...]]:
    if not conversations:
        return []
    grouper = Grouper(split_turns)
    for each in conversations:
        grouper.add(of_conversation(each), exchanges_of_conversation(each))
    sides = np.zeros(len(conversations), np.int32)
    found = dict(iter(Repeats(grouper.exchanges, grouper.conversations().of_row, sides)))
    return [found.get(number, ()) for number in range(len(conversations))]


def _replies(conversation: Conversation) -> list[Exchange]:
    return [each for each in exchanges_of_conversation(conversation).items if each.position != NOT_SUPERVISED]


def _logged_share(draw: Draw, rows: Sequence[DrawnRow], replies: Sequence[Sequence[Exchange]]) -> float:
    """Return the share of the replies in the rows' histories that end a row of their own in the whole source.

    The drawn rows hold some such pairs by chance. Their number is compared with what a whole log would give.
    """
    endings = {(each[-1].key, each[-1].prompt) for each in replies if each}
    chances = {}
    requests = 0
    for row, own in zip(rows, replies, strict=True):
        assert isinstance(row.content, Conversation)
        requests += row.content.served.is_request
        ends = list(itertools.accumulate(len(message_text(message)) for message in row.content.messages))
        for reply in own[:-1]:
            size = row.size * ends[reply.position] / max(ends[-1], 1)
            chances[reply.key, reply.prompt] = draw.chance_beside(size)
    found = len(endings & chances.keys())
    is_log = requests > len(rows) / 2
    # A log is cut into files by time or by server, so a request's neighbours may lie in any of them.
    expected = sum(chances.values()) * (draw.file_share if is_log else 1)
    if not found:
        return float(is_log and expected < _FEWEST_PAIRS)
    is_whole = found >= min(_NEARLY_ALL * expected, expected - 3 * math.sqrt(expected))
    return 1.0 if is_whole else found / expected


def _likely_repeats(replies: Sequence[Exchange], logged: float, rng: random.Random) -> tuple[int, ...]:
    """Go back to the first reply that has a row of its own. That row supervises it and all before it."""
    history = [reply.position for reply in replies[:-1]]
    while history and rng.random() >= logged:
        history.pop()
    return tuple(history)
