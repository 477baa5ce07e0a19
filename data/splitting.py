"""The held-out split and the shuffle. Samples wait in a scratch file until all of them are known."""

from array import array
from collections.abc import Iterator
from typing import IO

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.samples import Sample, Split
from eagle3_mla.data.tokenizing import Kept

_BYTES_A_TOKEN = 5  # an int32 and its mask


class Splitter:
    """Keeps 24 bytes a sample in memory."""

    def __init__(self, scratch: IO[bytes]) -> None:
        self._scratch = scratch
        self._offsets, self._questions, self._everything = array("Q", [0]), array("Q"), array("Q")

    def add(self, row: Kept) -> None:
        for sample in row.encoded.samples:
            written = self._scratch.write(sample.tokens.tobytes() + sample.mask.tobytes())
            self._offsets.append(self._offsets[-1] + written)
            self._questions.append(row.questions)
            self._everything.append(row.everything)

    def shuffled(self, held_out: float, seed: int) -> Iterator[tuple[Split, Sample]]:
        chance = np.random.default_rng(seed)
        is_held_out = self._choose(held_out, chance)
        for index in chance.permutation(len(is_held_out)):
            self._scratch.seek(self._offsets[index])
            content = self._scratch.read(self._offsets[index + 1] - self._offsets[index])
            length = len(content) // _BYTES_A_TOKEN
            sample = Sample(np.frombuffer(content, np.int32, length), np.frombuffer(content[-length:], bool))
            yield "held_out" if is_held_out[index] else "train", sample

    def _choose(self, share: float, chance: np.random.Generator) -> NDArray[np.bool_]:
        """Conversations that ask the same stay together, unless all of them do; equal ones always do."""
        digests = np.frombuffer(self._questions, np.uint64)
        if digests.min() == digests.max():
            digests = np.frombuffer(self._everything, np.uint64)
        groups = np.unique(digests)
        count = min(max(round(share * len(groups)), 1), len(groups) - 1) if share else 0
        return np.isin(digests, chance.choice(groups, count, replace=False))
