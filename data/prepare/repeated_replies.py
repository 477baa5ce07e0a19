"""In request logs, each request carries the earlier replies again. Only one row supervises each reply.

It is the row that ends with it, since a history often lacks the reasoning, or else the first that has it.
"""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.chat.encoder import EncodedRow, RowEncoder
from eagle3_mla.data.conversations.conversation import BadRow, Conversation, Pretokenized, RenderedText
from eagle3_mla.data.conversations.exchanges import NOT_SUPERVISED, reply_spans
from eagle3_mla.data.conversations.grouping import ExchangeTable, Numbers, factorize, pack_pairs
from eagle3_mla.data.stores.tokens import Sample

REPEATED = "Replies that another row supervises, and that are context only here"
ONLY_HISTORY = ", and other rows supervise its history"  # ends the reason for dropping such a row


class Repeats:
    """The replies that another row supervises. Rows are numbered as in their `ExchangeTable`."""

    def __init__(self, table: ExchangeTable, conversations: Numbers, sides: Numbers) -> None:
        """Find the repeats. `sides` has 0 or 1 for each row, or a higher number for one that is not used."""
        entries = _repeated_entries(table, conversations, sides)
        self._indices = np.asarray(table.indices)[entries]
        self._counts = np.bincount(table.rows[entries], minlength=len(sides))

    def __len__(self) -> int:
        return int(np.count_nonzero(self._counts))

    def __iter__(self) -> Iterator[tuple[int, tuple[int, ...]]]:
        """Yield each row that has such replies, with their indices."""
        ends = np.cumsum(self._counts)
        for row in np.flatnonzero(self._counts):
            yield int(row), tuple(self._indices[ends[row] - self._counts[row] : ends[row]].tolist())


def encode_without(
    content: Conversation | RenderedText | Pretokenized, indices: Collection[int], encoder: RowEncoder
) -> EncodedRow:
    """Encode a row whose replies at `indices` are context only."""
    if not indices:
        return encoder.encode(content)
    if isinstance(content, Conversation) and not encoder.is_rendered_prompt(content):
        messages = list(content.messages)
        for index in indices:
            messages[index] = replace(messages[index], context_only=True)
        encoded = encoder.encode(replace(content, messages=tuple(messages)))
    else:
        encoded = encoder.encode(content)
        spans = reply_spans(encoded.samples[0].mask)
        if not (sample := without_replies(encoded.samples[0], (spans[index] for index in indices))):
            raise BadRow("no reply")
        encoded = replace(encoded, samples=[sample])
    encoded.notes[REPEATED] += len(indices)
    return encoded


def without_replies(sample: Sample, spans: Iterable[slice]) -> Sample | None:
    """Return the sample up to the last reply that it still supervises, or None if it has no label left."""
    mask = sample.mask.copy()
    for span in spans:
        mask[span] = False
    length = np.flatnonzero(mask).max(initial=0) + 1
    rest = Sample(sample.tokens[:length], mask[:length])
    return rest if len(rest.label_positions) else None


def _repeated_entries(table: ExchangeTable, conversations: Numbers, sides: Numbers) -> Numbers:
    is_used = (np.asarray(table.indices) != NOT_SUPERVISED) & (sides <= 1)[table.rows]
    is_used &= (np.bincount(table.ids) > 1)[table.ids]
    rows = table.rows[is_used]
    is_last = table.is_last[is_used]
    # A reply is compared within its conversation, and one in a shared opening within its side.
    scopes = np.where(table.in_shared_opening[is_used], sides[rows], conversations[rows] + 2)
    replies = factorize(pack_pairs(scopes, table.ids[is_used]))
    del scopes
    reasoning = np.asarray(table.reasoning)[is_used]
    priority = np.where(is_last, 0, np.where(reasoning > 0, 1, 2).astype(np.int8))
    owners = _owners(replies, rows, priority)
    if (reasons := reasoning > 0).any():  # the same answer after other reasoning is another reply
        thoughts = factorize(pack_pairs(replies[reasons], reasoning[reasons]))
        owners[reasons] = _owners(thoughts, rows[reasons], priority[reasons])

    wholes = np.asarray(table.wholes)
    is_copy = wholes[owners] == wholes[rows]
    # Copies of a whole row weigh it. But where rows continue each other, a copy is a request sent twice.
    is_log = np.zeros(len(conversations), bool)
    is_log[conversations[rows[~is_last & ~is_copy & ~table.in_shared_opening[is_used]]]] = True
    repeated = ~is_last & (owners != rows) & (~is_copy | is_log[conversations[rows]])

    ending = rows[is_last]
    is_long = np.asarray(table.ends_long, bool)[ending]
    # In a log, a retry may have another history too, but only a long reply can be known without it.
    answers = factorize(pack_pairs(replies[is_last], reasoning[is_last]))
    exchanges = factorize(pack_pairs(answers, np.asarray(table.prompts)[is_used][is_last]))
    bodies = factorize(np.asarray(table.bodies)[ending])
    by_exchange = is_long & is_log[conversations[ending]]
    requests = factorize(
        pack_pairs(conversations[ending], np.where(by_exchange, exchanges + len(ending), bodies))
    )
    first = _owners(requests, ending, priority[is_last])
    is_retry = is_long & (wholes[first] != wholes[ending])
    repeated[is_last] = (first != ending) & (is_retry | is_log[conversations[ending]])
    return np.flatnonzero(is_used)[repeated]


def _owners(replies: Numbers, rows: Numbers, priority: NDArray[np.int8]) -> Numbers:
    """For each entry, return the first row of those that have its reply with the lowest `priority`."""
    best = np.full(replies.max(initial=0) + 1, np.iinfo(np.int64).max)
    np.minimum.at(best, replies, pack_pairs(priority, rows))
    return (best % 2**32).astype(np.int32)[replies]
