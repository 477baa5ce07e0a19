"""Counting what became of the rows, and judging whether a run may go on with them."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from eagle3_mla.data.conversations.grouping import Numbers, count_distinct
from eagle3_mla.data.prepare.row_counts import UNKNOWN_MODE, UNNAMED_MODEL, RowCounts
from eagle3_mla.data.prepare.splitting import RowSplit
from eagle3_mla.data.prepare.temperature import UNNAMED_TEMPERATURE
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.stores.tokens import (
    SPLITS,
    UNNAMED,
    Split,
)
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.schema import Recipe

# A conversation that has this share of the rows, and at least this many, skews the split.
_LARGE_GROUP_SHARE = 0.25
_LARGE_GROUP_ROWS = 10


def count_rows(split: RowSplit, names: list[str], list_file: Path) -> RowCounts:
    """Return the counts, and list the dropped rows in `list_file`."""
    counts = RowCounts()
    with list_file.open("w", encoding="utf-8") as dropped:
        for row in split.outcomes():
            counts.add(row)
            if row.reason:
                print(
                    json.dumps({"row": row.location, "reason": row.reason, "detail": row.detail}),
                    file=dropped,
                )

    def by_source(numbers_of: Callable[[Split], Numbers]) -> dict[str, dict[str, int]]:
        found = {side: count_distinct(split.sources(side), numbers_of(side), len(names)) for side in SPLITS}
        return {name: {side: int(found[side][i]) for side in SPLITS} for i, name in enumerate(names)}

    counts.sources = by_source(split.row_numbers)
    counts.conversations = by_source(split.conversations)
    counts.models = _rows_by_name(split, split.rows.model_names, split.rows.models, UNNAMED_MODEL)
    counts.modes = _rows_by_name(split, split.rows.mode_names, split.rows.modes, UNKNOWN_MODE)
    counts.temperatures = _rows_by_name(
        split, split.rows.temperature_names, split.rows.temperatures, UNNAMED_TEMPERATURE
    )
    counts.largest_group = split.largest_conversation
    return counts


def _rows_by_name(split: RowSplit, names: list[str], indices: Sequence[int], unnamed: str) -> dict[str, int]:
    """Count the stored rows, the commonest name first. Empty if none of them has a name."""
    stored = np.unique(np.concatenate([split.row_numbers(side) for side in SPLITS]))
    found = Counter(np.array(indices)[stored].tolist())
    if set(found) <= {UNNAMED}:
        return {}
    return {unnamed if index == UNNAMED else names[index]: count for index, count in found.most_common()}


def require_length(counts: RowCounts, recipe: Recipe) -> None:
    """Stop if a length that nobody chose would lose much of the data."""
    data = recipe.data
    if "max_length" not in data.model_fields_set and counts.share_of_replies_lost > data.max_dropped:
        raise UserError(
            f"The default data.max_length={data.max_length} would lose {counts.share_of_replies_lost:.0%} of "
            f"the replies ({counts.replies_lost:,}). Set it to the length that you will serve, or to "
            f"{data.max_length} to accept that."
        )


def empty_side(counts: RowCounts, run: RunInputs) -> str | None:
    """Return why no store can be written: the training split or an evaluation set is empty."""
    data = run.recipe.data
    sides = list(counts.sources.values())
    for source, rows in zip(run.sources, sides, strict=False):
        if source.files and source.role == "eval_path" and not rows["held_out"]:
            problem = f"No row of the evaluation set {source.source.path} can be used."
            return "\n".join([problem, *counts.dropped_lines()])
    if any(rows["train"] for rows in sides):
        return None
    if data.eval_path:
        return "\n".join(["Nothing is left to train on beside data.eval_path.", *counts.dropped_lines()])
    return (
        f"Nothing is left to train on: with data.held_out={data.held_out:g}, all {counts.rows_kept:,} rows "
        f"fall on the held-out side. Lower it, or add rows.{_shared_opening(counts)}"
    )


def split_warnings(counts: RowCounts, run: RunInputs) -> list[str]:
    data = run.recipe.data
    warnings = []
    if data.held_out and not counts.held_out_samples:
        warnings.append(
            f"Nothing is held out, so no acceptance will be measured: with data.held_out={data.held_out:g}, "
            f"none of the {counts.rows_kept:,} rows falls on that side. Raise it, or give data.eval_path."
        )
    elif data.held_out or data.replay:
        warnings += [
            f"No row of {name} is held out, so its acceptance will not be measured. Raise data.held_out."
            for source, (name, rows) in zip(run.sources, counts.sources.items(), strict=False)
            if source.files and not rows["held_out"] and (source.role == "replay" or not data.eval_path)
        ]
    if data.held_out and not data.eval_path and (shared := _shared_opening(counts)):
        warnings.append(shared.lstrip())
    return warnings


def _shared_opening(counts: RowCounts) -> str:
    """Return a warning, with a leading space, if many rows are one conversation."""
    if counts.largest_group < max(_LARGE_GROUP_ROWS, _LARGE_GROUP_SHARE * counts.rows_kept):
        return ""
    return (
        f" {counts.largest_group:,} of the {counts.rows_kept:,} rows share an opening or exchanges, "
        "and so a side of the split. If only their first turns are the same, raise data.split_turns."
    )


def too_many_dropped(counts: RowCounts, recipe: Recipe, list_file: Path) -> str | None:
    share = counts.rows_unusable / counts.rows_read
    if not counts.rows_kept:
        problem = f"The data has nothing to supervise: all of its {counts.rows_read:,} rows were dropped."
    elif share > recipe.data.max_dropped:
        problem = (
            f"{counts.rows_unusable:,} of {counts.rows_read:,} rows ({share:.0%}) were dropped, more than "
            f"data.max_dropped={recipe.data.max_dropped:g} allows. Put them right, or raise the limit."
        )
    else:
        return None
    lines = [problem, *counts.dropped_lines(), f"Every dropped row is listed in {list_file}."]
    if "no reply" in counts.dropped:
        lines.append("data.regenerate.backend=local lets the target answer rows that have only prompts.")
    if "no request" in counts.dropped:
        lines.append("A batch's results are joined to its requests if data.path includes both files.")
    if "unknown speaker" in counts.dropped:
        lines.append("data.speakers gives each speaker's name a role.")
    return "\n".join(lines)
