"""The split of version 1 of the token store, which drew the held-out rows by the seed.

It serves only to make the lost tokens of such a run again, so that its checkpoints still resume.
"""

from array import array
from collections.abc import Iterable, Sequence
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.conversations.conversation import Conversation, Row, Tokenized
from eagle3_mla.data.conversations.fingerprints import digest
from eagle3_mla.data.stores.selections import Selections
from eagle3_mla.data.stores.tokens import Sample, Split
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.recipe.schema import RunFolder, RunPaths
from eagle3_mla.staleness import Digests


def used_digests(paths: RunPaths) -> list[Digests]:
    """Return the digests of the tokens behind the run's checkpoints, and behind its old features."""
    features = RunFolder(paths.run_dir).features_dir
    places = [(path, "meaning") for path in paths.checkpoints_dir.glob("step-*")]
    found = [selection.digests for selection in Selections(features).all() if not selection.run]
    for folder, section in [*places, (features, "settings")]:
        with suppress(UserError, LookupError, TypeError):  # the stage that wrote it reports damage
            found.append(read_json(folder / "manifest.json")[section]["tokens"])
    return found


def split_by_seed(
    rows: Iterable[tuple[Row, Sequence[Sample]]], share: float, seed: int
) -> dict[Split, NDArray[np.int64]]:
    """Return the samples of each split in their stored order, numbered through all of the rows.

    Rows with the same first question stay together, or, if those are too many, identical rows.
    """
    first_questions = array("Q")
    whole_rows = array("Q")
    sample_counts = array("q")
    for row, samples in rows:
        tokens = b"".join(sample.tokens.tobytes() for sample in samples)
        first_questions.append(digest(_first_question(row, tokens)))
        whole_rows.append(digest(tokens))
        sample_counts.append(len(samples))
    rng = np.random.default_rng(seed)
    wanted = min(max(round(share * len(whole_rows)), 1), len(whole_rows) - 1) if share else 0
    chosen = _choose_groups(np.array(first_questions), wanted, rng)
    if chosen.sum() < wanted:
        chosen = _choose_groups(np.array(whole_rows), wanted, rng)
    is_held_out = np.repeat(chosen, sample_counts)
    order = rng.permutation(len(is_held_out))
    return {"train": order[~is_held_out[order]], "held_out": order[is_held_out[order]]}


def _first_question(row: Row, tokens: bytes) -> bytes:
    if isinstance(row.content, Conversation):
        return next((m.content for m in row.content.messages if m.role == "user"), "").encode()
    if isinstance(row.content, Tokenized) and row.content.conversation_id:
        return row.content.conversation_id.encode()
    return tokens


def _choose_groups(digests: NDArray[np.uint64], wanted: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """About `wanted` rows, in whole groups of equal digests, and never every group."""
    groups, sizes = np.unique(digests, return_counts=True)
    small_enough = np.flatnonzero(sizes <= max(wanted, sizes.min()))
    order = rng.permutation(small_enough)[: len(groups) - 1]
    rows_before = np.cumsum(sizes[order]) - sizes[order]
    return np.isin(digests, groups[order[rows_before < wanted]])
