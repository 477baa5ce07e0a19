"""The splits that earlier releases would make of a run's rows, for a run whose tokens are lost."""

from collections.abc import Iterator
from typing import IO

import numpy as np

from eagle3_mla.data.conversations.fingerprints import Fingerprint
from eagle3_mla.data.conversations.grouping import Numbers
from eagle3_mla.data.migrations.splits import repeated_by_prefix, split_by_seed, uses_by_opening
from eagle3_mla.data.prepare.splitting import RowSplit, held_out_by_rank, limit_replay, order_samples
from eagle3_mla.data.prepare.tokenized_rows import TokenizedRows
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.held_out import Use
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.stores.tokens import SPLITS


def earlier_splits(
    scratch: IO[bytes], run: RunInputs, mix: Mix, answered: SourceFiles | None
) -> Iterator[RowSplit]:
    """Yield the candidates, the cheapest first. Each is valid until the next is asked for."""
    recipe = run.recipe
    if recipe.data.replay and not answered:  # answers keep the draw that they were made for
        mix = Mix(run.sources, recipe.data.max_rows, recipe.seed, by_opening=True, images=run.images)
    rows = TokenizedRows(scratch, run, mix, answered, run.images)
    if not len(rows):
        return
    conversations = rows.grouper.conversations().of_row
    yield (with_every_copy := _by_opening(rows, conversations))
    yield _by_seed(rows, conversations)

    taken = np.flatnonzero(np.isin(with_every_copy.uses, (Use.TRAIN, Use.HELD_OUT, Use.SURPLUS))).tolist()
    records = zip(taken, rows.records(taken), strict=True)
    if repeated := repeated_by_prefix(
        (row, record.source, record.row(run.images)) for row, record in records
    ):
        rows.exclude_replies(repeated.items(), len(repeated))
        yield _by_opening(rows, conversations)


def _by_opening(rows: TokenizedRows, conversations: Numbers) -> RowSplit:
    roles = [*(source.role for source in rows.run.sources), "path"]
    usable = np.flatnonzero(rows.has_samples())

    def fingerprint(row: int) -> Fingerprint:
        outcome = rows.outcome(rows.record_numbers[row])
        return Fingerprint(tuple(outcome.turns), outcome.given_id)

    uses = np.full(len(rows), Use.UNUSABLE, np.int8)
    described = ((roles[rows.sources[row]], fingerprint(row)) for row in usable)
    uses[usable] = uses_by_opening(described, rows.run.recipe.data)
    limit_replay(rows, uses)
    train = rows.samples_of(np.flatnonzero(uses == Use.TRAIN))
    return RowSplit(rows, uses, conversations, order_samples(rows, train, held_out_by_rank(rows, uses)))


def _by_seed(rows: TokenizedRows, conversations: Numbers) -> RowSplit:
    recipe = rows.run.recipe
    ends = np.cumsum(np.bincount(rows.row_of_sample)).tolist()
    spans = map(range, [0, *ends], ends)
    pairs = zip(rows.records(range(len(rows))), spans, strict=True)
    samples = ((record.row(rows.images), list(map(rows.sample, span))) for record, span in pairs)
    order = split_by_seed(samples, recipe.data.held_out, recipe.seed)
    uses = np.full(len(rows), Use.TRAIN, np.int8)
    uses[np.array(rows.row_of_sample)[order["held_out"]]] = Use.HELD_OUT
    return RowSplit(rows, uses, conversations, {split: order[split] for split in SPLITS})
