"""The held-out split and the shuffle. Samples wait in a scratch file until all of them are known."""

from array import array
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.prepare.workers import Kept
from eagle3_mla.data.stores.tokens import Sample, Split

_BYTES_A_TOKEN = 5  # an int32 and its mask


class Splitter:
    """Keeps 8 bytes a sample and 20 a row in memory."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch, self._offsets = scratch, array("Q", [0])
        self._first_questions, self._everything, self._samples = array("Q"), array("Q"), array("i")

    def add(self, row: Kept) -> None:
        for sample in row.encoded.samples:
            written = self._scratch.write(sample.tokens.tobytes() + sample.mask.tobytes())
            self._offsets.append(self._offsets[-1] + written)
        self._first_questions.append(row.first_question)
        self._everything.append(row.everything)
        self._samples.append(len(row.encoded.samples))

    def shuffled(self, held_out: float, seed: int) -> Iterator[tuple[Split, Sample]]:
        rng = np.random.default_rng(seed)
        is_held_out = np.repeat(self._held_out_rows(held_out, rng), self._samples)
        for index in rng.permutation(len(is_held_out)):
            self._scratch.seek(self._offsets[index])
            content = self._scratch.read(self._offsets[index + 1] - self._offsets[index])
            length = len(content) // _BYTES_A_TOKEN
            sample = Sample(np.frombuffer(content, np.int32, length), np.frombuffer(content[-length:], bool))
            yield "held_out" if is_held_out[index] else "train", sample

    def _held_out_rows(self, share: float, rng: np.random.Generator) -> NDArray[np.bool_]:
        """Rows that open with the same question stay together: often one continues the other.

        If those groups are too large to meet the share, only identical rows stay together.
        """
        rows = len(self._samples)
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
