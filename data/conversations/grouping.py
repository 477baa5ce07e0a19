"""Which rows are one conversation: those that share an exchange or an opening, directly or through others.

What unrelated conversations have in common joins nothing, or all rows would be one conversation. That is
an opening that goes on in many ways, such as a few-shot example, and a stock exchange, such as "continue"
and "OK.". Both are told by the other rows, and not by a list of phrases.
"""

from array import array
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.conversations.exchanges import Exchanges, exchanges_of_tokens
from eagle3_mla.data.conversations.fingerprints import Fingerprint

Numbers = NDArray[np.integer[Any]]
_MAX_BRANCHES = 16  # an opening that goes on in more ways than retries and edits explain is a shared one
_MAX_CONTEXTS = 4  # compaction and retries give one exchange a few contexts. A stock exchange has more
_MAX_ROLLOUTS = 256  # a prompt with more rollouts only starts tasks that are given elsewhere
_MAX_ROUNDS = 64  # each finds the next exchange of a stock sequence


class ExchangeTable:
    """The exchanges of many rows, at 20 bytes each. An *entry* is one exchange of one row.

    Add all rows before reading a property.
    """

    def __init__(self) -> None:
        self.indices = array("i")
        self.reasoning = array("I")
        self.wholes = array("Q")  # this and the following are by row
        self.bodies = array("Q")
        self.ends_long = array("b")
        self._lengths = array("i")
        self._keys = array("Q")
        self.prompts = array("I")
        self._images = array("I")  # it ends with the last row that has images

    def add(self, exchanges: Exchanges) -> None:
        keys, indices, prompts, reasoning, images = zip(*exchanges.items, strict=True)
        if any(images):
            self._images.extend([0] * (len(self._keys) - len(self._images)))
            self._images.extend(images)
        self._keys.extend(keys)
        self.prompts.extend(prompts)
        self.indices.extend(indices)
        self.reasoning.extend(reasoning)
        self._lengths.append(len(keys))
        self.wholes.append(exchanges.whole)
        self.bodies.append(exchanges.body)
        self.ends_long.append(exchanges.ends_long)

    @property
    def lengths(self) -> Numbers:
        return np.asarray(self._lengths)

    @cached_property
    def ids(self) -> Numbers:
        """For each entry, a number that it shares with the entries of the same exchange.

        The same words about other images are another exchange. Words whose images were taken out of a
        history count as one of those.
        """
        ids = factorize(np.asarray(self._keys))
        if not self._images:
            return ids
        images = np.pad(np.asarray(self._images), (0, len(ids) - len(self._images)))
        some_images = np.zeros(len(ids), np.uint32)
        np.maximum.at(some_images, ids, images)
        return factorize(pack_pairs(ids, np.where(images > 0, images, some_images[ids])))

    @cached_property
    def rows(self) -> Numbers:
        return np.repeat(np.arange(len(self._lengths), dtype=np.int32), self.lengths)

    @cached_property
    def is_last(self) -> NDArray[np.bool_]:
        """For each entry, whether it ends its row. In a request log, that is where it was generated."""
        return np.diff(self.rows, append=-1) != 0

    @cached_property
    def in_shared_opening(self) -> NDArray[np.bool_]:
        # Retries go on with the same prompt, so a few different prompts say as much as many replies.
        limits = [(self.ids, _MAX_BRANCHES), (np.asarray(self.prompts), _MAX_CONTEXTS)]
        ends = np.cumsum(self.lengths) - self.lengths + _shared_depths(self.ids, self.lengths, limits)
        return np.arange(len(self.ids)) < ends[self.rows]


@dataclass(frozen=True)
class Conversations:
    of_row: Numbers
    keys: NDArray[np.uint64]  # by conversation: the digest of its opening, which decides its side


class Grouper:
    """The grouping of rows into conversations. The order of the rows changes neither those nor their keys."""

    def __init__(self, split_turns: int = 1) -> None:
        self.exchanges = ExchangeTable()
        self._split_turns = split_turns
        self._turns = array("Q")
        self._questions = array("Q")
        self._turn_counts = array("i")  # this and the following are by row
        self._given_ids = array("Q")
        self._ranks = array("q")

    def add(self, fingerprint: Fingerprint, exchanges: Exchanges) -> None:
        self.exchanges.add(exchanges)
        self._turns.extend(fingerprint.turns)
        self._turn_counts.append(len(fingerprint.turns))
        self._questions.extend(fingerprint.questions or [0] * len(fingerprint.turns))
        self._given_ids.append(fingerprint.given_id or 0)
        self._ranks.append(fingerprint.rank)

    def conversations(self) -> Conversations:
        """Return the conversations. Each has the key of its first request, which later rows do not change."""
        table = self.exchanges
        if not len(table.lengths):
            return Conversations(np.empty(0, np.int32), np.empty(0, np.uint64))
        given = np.asarray(self._given_ids)
        wholes = np.asarray(table.wholes)
        labels: Numbers = np.arange(len(wholes), dtype=np.int32)
        own = _own_entries(table)
        labels = _union(labels, table.rows[own], table.ids[own])
        labels = _union(labels, np.arange(len(wholes)), factorize(wholes))
        labels = _union(labels, np.flatnonzero(given), factorize(given[given > 0]))

        questions = np.asarray(self._questions)
        counts = np.asarray(self._turn_counts)
        starts = np.cumsum(counts) - counts
        ids = factorize(questions)
        shared = _shared_depths(ids, counts, [(ids, _MAX_BRANCHES)])
        opening = starts + np.minimum(np.maximum(shared + 1, self._split_turns), counts) - 1
        keys = np.where(given > 0, given, np.asarray(self._turns)[opening])
        has_own_turn = (counts > shared) & (questions[starts] > 0)
        is_start = _starts_a_conversation(table)
        ranks = np.asarray(self._ranks)
        order = np.lexsort((wholes, ranks, table.lengths, ~is_start, ~has_own_turn, given == 0))

        def first_requests() -> Numbers:
            return order[np.unique(labels[order], return_index=True)[1]]

        # A pinned first exchange looks like a shared opening, but only one conversation has it.
        rows = table.rows[table.in_shared_opening]
        exchanges = table.ids[table.in_shared_opening]
        is_rare = count_distinct(exchanges, labels[rows])[exchanges] <= _MAX_CONTEXTS
        labels = _union(labels, rows[is_rare], exchanges[is_rare])

        # Only first requests are compared by their turns. A later one may begin with any "continue".
        first = first_requests()
        alike = factorize(keys[first])
        says_nothing = questions[starts] == 0
        says_nothing[first] |= np.bincount(alike)[alike] > _MAX_ROLLOUTS
        keys = np.where(says_nothing & (given == 0), wholes, keys)
        labels = _union(labels, first, factorize(keys[first]))

        # A first request that was sent again under another system prompt shares only its question.
        first = first_requests()
        first = first[(given[first] == 0) & ~says_nothing[first]]
        asked = ids[opening[first]]
        is_rare = np.bincount(asked)[asked] <= _MAX_CONTEXTS
        labels = _union(labels, first[is_rare], asked[is_rare])
        return Conversations(factorize(labels), keys[first_requests()])


def conversations_of_samples(
    samples: Callable[[], Iterable[tuple[NDArray[np.int32], NDArray[np.bool_]]]], longest: int
) -> Numbers:
    """Number the conversations of samples whose rows are not known, by their tokens and masks.

    One row may have given several samples. The first prompt of each then begins with that of the first.
    """
    factors = np.random.default_rng(0).integers(2**64, size=longest, dtype=np.uint64)

    def prefixes(tokens: NDArray[np.int32], mask: NDArray[np.bool_]) -> NDArray[np.uint64]:
        prompt = tokens if mask[:2].any() else tokens[: mask.argmax() or None]
        return np.cumsum((prompt.astype(np.uint64) + 1) * factors[: len(prompt)])

    prompts = np.unique(np.fromiter((prefixes(*sample)[-1] for sample in samples()), np.uint64))
    grouper = Grouper()
    for tokens, mask in samples():
        own = prefixes(tokens, mask)
        is_prompt = prompts[np.searchsorted(prompts, own) % len(prompts)] == own
        opening = int(own[is_prompt.argmax()])
        grouper.add(Fingerprint((opening,), given_id=opening), exchanges_of_tokens(tokens, mask))
    return grouper.conversations().of_row


def factorize(values: Numbers) -> Numbers:
    """Return numbers from 0 that are equal where the values are."""
    order = np.argsort(values)
    is_new = np.zeros(len(values), bool)
    in_order = values[order]
    is_new[1:] = in_order[1:] != in_order[:-1]
    del in_order
    numbers = np.empty(len(values), np.int32)
    numbers[order] = np.cumsum(is_new, dtype=np.int32)
    return numbers


def pack_pairs(one: Numbers, other: Numbers) -> NDArray[np.int64]:
    """Return one value for each pair of numbers below 2**31 and 2**32."""
    pairs = one.astype(np.int64)
    pairs <<= 32
    pairs += other
    return pairs


def count_distinct(groups: Numbers, numbers: Numbers, count: int = 0) -> Numbers:
    """Return how many different numbers each group has, for `count` groups at the least."""
    pairs = pack_pairs(groups, numbers)
    pairs.sort()
    is_new = np.ones(len(pairs), bool)
    is_new[1:] = pairs[1:] != pairs[:-1]
    return np.bincount(pairs[is_new] >> 32, minlength=count)


def _shared_depths(ids: Numbers, lengths: Numbers, limits: Sequence[tuple[Numbers, int]]) -> Numbers:
    """For each of the sequences in `ids`, return the length of the shared opening that it begins with.

    An opening is shared if more different values follow it than one of the columns in `limits` allows.
    """
    starts = np.cumsum(lengths) - lengths
    depths = np.zeros(len(lengths), np.int32)
    rows = np.arange(len(lengths))
    prefixes: Numbers = np.zeros(len(lengths), np.int32)
    depth = 0
    while len(rows):
        prefixes = factorize(pack_pairs(prefixes, ids[starts[rows] + depth]))
        depth += 1
        goes_on = lengths[rows] > depth
        for column, limit in limits:
            branches = count_distinct(prefixes[goes_on], column[starts[rows[goes_on]] + depth], len(rows))
            depths[rows[branches[prefixes] > limit]] = depth
        may_branch = goes_on & (np.bincount(prefixes)[prefixes] > _MAX_CONTEXTS)
        rows = rows[may_branch]
        prefixes = prefixes[may_branch]
    return depths


def _starts_a_conversation(table: ExchangeTable) -> NDArray[np.bool_]:
    """Return whether each row begins its conversation, and is not a later slice of another row's history."""
    own = ~table.in_shared_opening
    rows = table.rows[own]
    ids = table.ids[own]
    is_first = np.diff(rows, prepend=-1) != 0
    has_predecessor = np.zeros(table.ids.max() + 1, bool)
    has_predecessor[ids[~is_first]] = True
    is_start = np.ones(len(table.lengths), bool)
    is_start[rows[is_first]] = ~has_predecessor[ids[is_first]]
    return is_start | (table.lengths == 1)


def _own_entries(table: ExchangeTable) -> NDArray[np.bool_]:
    """Return, for each entry, whether its exchange belongs to only one conversation."""
    count = int(table.ids.max()) + 1
    is_stock = (
        count_distinct(table.ids[table.is_last], factorize(np.asarray(table.wholes)), count) > _MAX_CONTEXTS
    )
    for _ in range(_MAX_ROUNDS):
        own = ~table.in_shared_opening & ~is_stock[table.ids]
        ids = table.ids[own]
        follows = np.diff(table.rows[own]) == 0
        before = ids[:-1][follows]
        after = ids[1:][follows]
        is_last = table.is_last[own][1:][follows]
        predecessors = count_distinct(after, before, count)
        found = predecessors > _MAX_CONTEXTS
        found |= count_distinct(after[is_last], before[is_last], count) > 1  # generated in two contexts
        # Two histories cross here. A successor that ends its row may be a retry, and does not count.
        found |= (predecessors > 1) & (count_distinct(before[~is_last], after[~is_last], count) > 1)
        if not found.any():
            break
        is_stock |= found
    return own


def _union(labels: Numbers, rows: Numbers, numbers: Numbers) -> Numbers:
    """Join the groups of the `rows` that have equal `numbers`. A label is the lowest row of its group."""
    some_row = np.zeros(numbers.max(initial=0) + 1, np.int32)
    some_row[numbers] = rows
    one = rows
    other: Numbers = some_row[numbers]
    while (differ := labels[one] != labels[other]).any():
        one = labels[one[differ]]
        other = labels[other[differ]]
        labels = labels.copy()
        np.minimum.at(labels, np.maximum(one, other), np.minimum(one, other))
        while (labels[labels] != labels).any():
            labels = labels[labels]
    return labels
