"""The held-out split and the order of the samples."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.conversations.conversation import EXACT_COPY
from eagle3_mla.data.conversations.exchanges import keys_in, stored_replies
from eagle3_mla.data.conversations.grouping import Conversations, Numbers, factorize, pack_pairs
from eagle3_mla.data.prepare.repeated_replies import Repeats, without_replies
from eagle3_mla.data.prepare.tokenized_rows import UNDECIDED, RowOutcome, TokenizedRows
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.held_out import Use, held_out_conversations, within_share
from eagle3_mla.data.sources.mixing import choose_replay
from eagle3_mla.data.stores.prefixes import sharing_order
from eagle3_mla.data.stores.tokens import Split, digest_of
from eagle3_mla.recipe.data import SourceRole
from eagle3_mla.staleness import Digests

Order = dict[Split, Numbers]  # the samples of each split
Uses = NDArray[np.int8]  # a `Use` for each row
IN_EVALUATION_SET = "shares a conversation with data.eval_path"
REPLACED_BY_EVALUATION_SET = "held out, but data.eval_path is evaluated instead"
TRAINED_ON = "held out, but its replies are also among those to train on"
OVER_BUDGET = "held out, but enough of its conversation is evaluated"
_REASONS: dict[int, tuple[str, str]] = {
    Use.COPY: (EXACT_COPY, "data.copies=keep trains on it again"),
    Use.IN_EVALUATION_SET: (IN_EVALUATION_SET, ""),
    Use.REPLACED: (REPLACED_BY_EVALUATION_SET, "data.held_out=0 trains on it"),
    Use.TRAINED_ON: (TRAINED_ON, "the same prompt or the same long reply would flatter the head"),
    Use.EVALUATED: ("its replies are also in data.eval_path", ""),
    Use.OVER_BUDGET: (OVER_BUDGET, "a larger data.held_out evaluates whole conversations"),
}
SPLIT_REASONS = tuple(reason for reason, _ in _REASONS.values())  # why rows with no fault are dropped
# The tokens kept of a conversation that is held out beyond `data.held_out`. An agent's may have millions,
# which would all have to be captured.
EXTRA_CONVERSATION_TOKENS = 32768


@dataclass(frozen=True)
class RowSplit:
    rows: TokenizedRows
    uses: Uses
    conversation_of_row: Numbers
    order: Order

    def digests(self) -> Digests:
        return {split: digest_of(map(self.rows.sample, indices)) for split, indices in self.order.items()}

    def row_numbers(self, split: Split) -> Numbers:
        """Return the row of each of the split's samples."""
        return np.array(self.rows.row_of_sample)[self.order[split]]

    def sources(self, split: Split) -> Numbers:
        return np.array(self.rows.sources)[self.row_numbers(split)]

    def conversations(self, split: Split) -> Numbers:
        return self.conversation_of_row[self.row_numbers(split)]

    def shared_tokens(self, split: Split) -> int:
        """Return how many of the split's tokens repeat the beginning of another of its samples."""
        indices = self.order[split]
        return int(sharing_order(lambda at: self.rows.sample(indices[at]), len(indices))[1].sum())

    @property
    def largest_conversation(self) -> int:
        return int(np.bincount(self.conversation_of_row[self.uses != Use.COPY]).max(initial=0))

    def outcomes(self) -> Iterator[RowOutcome]:
        """Yield what became of each record."""
        uses = np.full(self.rows.records_read, Use.UNUSABLE, np.int8)
        uses[np.array(self.rows.record_numbers)] = self.uses
        for record, use in enumerate(uses.tolist()):
            outcome = self.rows.outcome(record)
            yield RowOutcome(outcome.location, *_REASONS[use]) if use in _REASONS else outcome


def split_rows(rows: TokenizedRows) -> RowSplit:
    """Give each conversation a side, and each reply one sample that supervises it."""
    conversations = rows.grouper.conversations()
    of_row = conversations.of_row
    uses = assign_uses(rows.run, np.array(rows.sources), np.array(rows.held_out), conversations)
    if rows.run.recipe.data.copies == "drop":
        _mark_copies(rows, uses)
    limit_replay(rows, uses)
    if len(rows):
        repeats = Repeats(rows.exchanges, of_row, uses)
        rows.exclude_replies(repeats, len(repeats))
        uses[~rows.has_samples()] = Use.UNUSABLE

    train = rows.samples_of(np.flatnonzero(uses == Use.TRAIN))
    held_out = held_out_by_rank(rows, uses)
    row_of = np.array(rows.row_of_sample)
    is_fixed = _has_role(rows.run, np.array(rows.sources), "eval_path")
    # Stock replies and shared openings join no conversations, so they may still be on both sides.
    fixed_keys = _keys(rows, held_out[is_fixed[row_of[held_out]]])
    train = _without_keys(rows, train, fixed_keys, uses, Use.EVALUATED)
    trained_keys = _keys(rows, train, among=_keys(rows, held_out))
    held_out = _without_keys(rows, held_out, trained_keys, uses, Use.TRAINED_ON)

    is_extra = ~is_fixed & ~within_share(conversations.keys, rows.run.recipe.data.held_out)[of_row]
    earlier_tokens = sums_before(of_row[row_of[held_out]], np.array(rows.lengths)[held_out])
    fits = ~is_extra[row_of[held_out]] | (earlier_tokens < EXTRA_CONVERSATION_TOKENS)
    held_out = _filter_samples(rows, held_out, fits, uses, Use.OVER_BUDGET)
    held_out = held_out[np.argsort(sums_before(of_row[row_of[held_out]]), kind="stable")]
    return RowSplit(rows, uses, of_row, order_samples(rows, train, held_out))


def _has_role(run: RunInputs, sources: Numbers, role: SourceRole) -> NDArray[np.bool_]:
    roles = [*(source.role for source in run.sources), "path"]  # the last is for self prompts
    return np.array([each == role for each in roles])[sources]


def limit_replay(rows: TokenizedRows, uses: Uses) -> None:
    """Mark the replay rows that pass its share of the training rows."""
    sources = rows.run.sources
    trains = uses == Use.TRAIN
    replay = [index for index, source in enumerate(sources) if source.role == "replay"]
    candidates = [np.flatnonzero(trains & (np.array(rows.sources) == index)) for index in replay]
    chosen = choose_replay(
        [np.array(rows.ranks)[some] for some in candidates],
        [sources[index].source.weight for index in replay],
        int(trains.sum()) - sum(map(len, candidates)),
        rows.run.recipe.data.replay_share,
    )
    for some, is_chosen in zip(candidates, chosen, strict=True):
        uses[some[~is_chosen]] = Use.SURPLUS


def held_out_by_rank(rows: TokenizedRows, uses: Uses) -> Numbers:
    """Return the held-out samples in a random order that no setting changes."""
    held_out = np.flatnonzero(uses == Use.HELD_OUT)
    return rows.samples_of(held_out[np.argsort(np.array(rows.ranks)[held_out], kind="stable")])


def order_samples(rows: TokenizedRows, train: Numbers, held_out: Numbers) -> Order:
    """Shuffle the training samples by the seed. Held-out ones take turns by source: a prefix covers all."""
    sources = np.array(rows.sources)[np.array(rows.row_of_sample)[held_out]]
    return {
        "train": np.random.default_rng(rows.run.recipe.seed).permutation(train),
        "held_out": held_out[np.lexsort((sources, sums_before(sources)))],
    }


def assign_uses(run: RunInputs, sources: Numbers, decided: Numbers, conversations: Conversations) -> Uses:
    """Give each row a side. `sources` has each row's source, and `decided` its side if that is known."""
    settings = run.recipe.data
    of_row = conversations.of_row
    is_fixed = _has_role(run, sources, "eval_path")
    is_replaced = _has_role(run, sources, "path") & is_fixed.any()
    is_open = (decided == UNDECIDED) & ~is_fixed & ~is_replaced
    measured = (of_row[is_open & (sources == source)] for source in np.unique(sources))
    held_out = held_out_conversations(conversations, settings.held_out, measured)
    held_out[of_row[decided == 1]] = True
    held_out[of_row[decided == 0]] = False  # an earlier head may have trained on it

    uses = np.where(held_out[of_row], Use.HELD_OUT, Use.TRAIN).astype(np.int8)
    uses[held_out[of_row] & is_replaced] = Use.REPLACED
    uses[np.isin(of_row, of_row[is_fixed])] = Use.IN_EVALUATION_SET
    uses[is_fixed] = Use.HELD_OUT
    return uses


def _mark_copies(rows: TokenizedRows, uses: Uses) -> None:
    """Keep the first of equal rows. Each source keeps its own held-out one, since it is measured apart."""
    used = np.flatnonzero(uses <= Use.HELD_OUT)
    scopes = np.where(uses == Use.HELD_OUT, np.array(rows.sources) + 1, 0)
    _, first = np.unique(pack_pairs(scopes, factorize(np.asarray(rows.contents)))[used], return_index=True)
    uses[np.delete(used, first)] = Use.COPY


def _keys(rows: TokenizedRows, samples: Numbers, among: set[int] | None = None) -> set[int]:
    """Return the keys of these samples' replies."""
    found: set[int] = set()
    for sample in map(rows.sample, samples) if among is None or among else ():
        keys = keys_in(stored_replies(sample.tokens, sample.mask))
        found |= keys if among is None else keys & among
    return found


def _without_keys(rows: TokenizedRows, samples: Numbers, keys: set[int], uses: Uses, emptied: Use) -> Numbers:
    """Make the replies with these keys context only, and return the samples that still have a label."""
    has_label = np.ones(len(samples), bool)
    for position, index in enumerate(samples) if keys else ():
        sample = rows.sample(index)
        replies = stored_replies(sample.tokens, sample.mask)
        if spans := [reply.span for reply in replies if not keys.isdisjoint(reply.keys)]:
            if rest := without_replies(sample, spans):
                rows.replace_sample(index, rest)
            else:
                has_label[position] = False
    return _filter_samples(rows, samples, has_label, uses, emptied)


def _filter_samples(
    rows: TokenizedRows, samples: Numbers, stays: NDArray[np.bool_], uses: Uses, emptied: Use
) -> Numbers:
    """Return the samples that stay. A row that has none left gets the use `emptied`."""
    row_of = np.array(rows.row_of_sample)
    uses[np.setdiff1d(row_of[samples[~stays]], row_of[samples[stays]])] = emptied
    return samples[stays]


def sums_before(groups: Numbers, amounts: Numbers | None = None) -> Numbers:
    """For each item, return the sum of the earlier items of its group. Without `amounts`, their number."""
    order = np.argsort(groups, kind="stable")
    in_groups = np.ones(len(groups), np.int64) if amounts is None else amounts[order]
    before = np.cumsum(in_groups) - in_groups
    sums = np.empty(len(groups), np.int64)
    sums[order] = before - before[np.searchsorted(groups[order], groups[order])]
    return sums
