"""The split of version 1 of the token store, which drew the held-out rows by the seed.

It serves only to make the tokens of such a run again, so that its checkpoints still resume.
"""

from array import array
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.conversations.conversation import Conversation, Row, Tokenized
from eagle3_mla.data.conversations.fingerprints import digest
from eagle3_mla.data.stores.tokens import Sample, Split
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.recipe.schema import RunFolder, RunPaths
from eagle3_mla.staleness import Digests


def used_digests(paths: RunPaths) -> list[Digests]:
    """The digests of the tokens that the checkpoints and features in the run's own folder were made from."""
    places = [(path, "meaning") for path in paths.checkpoints_dir.glob("step-*")]
    found = []
    for folder, section in [*places, (RunFolder(paths.run_dir).features_dir, "settings")]:
        with suppress(UserError, LookupError, TypeError):  # the stage that wrote it reports damage
            found.append(read_json(folder / "manifest.json")[section]["tokens"])
    return found


def row_groups(row: Row, samples: list[Sample]) -> tuple[int, int]:
    """Digests of the row's first question and of all of its tokens."""
    everything = b"".join(sample.tokens.tobytes() for sample in samples)
    if isinstance(row.content, Conversation):
        first_question = next((m.content for m in row.content.messages if m.role == "user"), "").encode()
    elif isinstance(row.content, Tokenized) and row.content.conversation_id:
        first_question = row.content.conversation_id.encode()
    else:
        first_question = everything
    return digest(first_question), digest(everything)


class EarlierSplit:
    def __init__(self) -> None:
        self._first_questions, self._everything = array("Q"), array("Q")

    def add(self, groups: tuple[int, int]) -> None:
        self._first_questions.append(groups[0])
        self._everything.append(groups[1])

    def order(self, rows: NDArray[np.int64], share: float, seed: int) -> dict[Split, NDArray[np.int64]]:
        """The samples of each split, in their stored order. `rows` gives each sample's row."""
        rng = np.random.default_rng(seed)
        is_held_out = self._held_out_rows(share, rng)[rows]
        order = rng.permutation(len(rows))
        return {"train": order[~is_held_out[order]], "held_out": order[is_held_out[order]]}

    def _held_out_rows(self, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
        """Rows with the same first question stay together, or, if those are too many, identical rows."""
        rows = len(self._everything)
        wanted = min(max(round(share * rows), 1), rows - 1) if share else 0
        chosen = _choose_groups(np.array(self._first_questions), wanted, rng)
        if chosen.sum() < wanted:
            chosen = _choose_groups(np.array(self._everything), wanted, rng)
        return chosen


def _choose_groups(digests: NDArray[np.uint64], wanted: int, rng: np.random.Generator) -> NDArray[np.bool_]:
    """About `wanted` rows, in whole groups of equal digests, and never every group."""
    groups, sizes = np.unique(digests, return_counts=True)
    small_enough = np.flatnonzero(sizes <= max(wanted, sizes.min()))
    order = rng.permutation(small_enough)[: len(groups) - 1]
    rows_before = np.cumsum(sizes[order]) - sizes[order]
    return np.isin(digests, groups[order[rows_before < wanted]])
