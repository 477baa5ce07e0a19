"""A sample of the draft vocabulary for each optimizer step, so that the loss costs less than all of it would.

Both softmaxes run over the sample, with each token counted as many times as it stands for. That keeps their
sums unbiased, and the head that equals its target still has no loss. Rare tokens that count for nothing pad
the sample to a size that suits a GPU.
"""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eagle3_mla.model.kernels.divergence import SAMPLE_MULTIPLE

# The offset of a padding token, whose probability is then exactly 0. It is finite because 0 * inf is NaN.
PADDING_OFFSET = -1e4


@dataclass(frozen=True)
class VocabularySample:
    ids: Tensor  # draft ids, in ascending order
    offsets: Tensor  # added to the logits: minus the log of each token's chance to be drawn

    def to(self, device: torch.device) -> "VocabularySample":
        return VocabularySample(*(x.to(device, non_blocking=True) for x in (self.ids, self.offsets)))


class VocabularySampler:
    """A sampler of about `size` draft tokens, in proportion to their `counts`.

    Frequent ones are always drawn.
    """

    def __init__(
        self, counts: NDArray[np.int64], vocabulary: NDArray[np.int64], size: int, seed: int
    ) -> None:
        self._vocabulary = vocabulary
        self._seed = seed
        self.chances = _chances(counts[vocabulary].astype(np.float64) + 1, size)
        self._rarest_first = np.argsort(self.chances, kind="stable")

    def draw(self, step: int, text: NDArray[np.int32]) -> VocabularySample:
        """Draw a step's sample.

        The tokens of the step's `text` are always included, since its labels mostly lie among them.
        """
        chances = np.where(np.isin(self._vocabulary, text), 1, self.chances)
        drawn = np.random.default_rng([self._seed, step]).random(len(chances)) < chances
        spare = self._rarest_first[~drawn[self._rarest_first]]
        taken = drawn.copy()
        taken[spare[: -int(drawn.sum()) % SAMPLE_MULTIPLE]] = True
        ids = np.flatnonzero(taken)
        offsets = np.where(drawn[ids], -np.log(chances[ids]), PADDING_OFFSET)
        return VocabularySample(torch.from_numpy(ids), torch.from_numpy(offsets).float())


def _chances(weights: NDArray[np.float64], total: int) -> NDArray[np.float64]:
    """Return probabilities in proportion to the weights, capped at 1, that add up to `total` if they can."""
    if total >= len(weights):
        return np.ones(len(weights))
    rest = np.cumsum(np.sort(weights))[::-1][:total]  # what remains without the heaviest 0, 1, 2, ...
    return np.minimum(weights * ((total - np.arange(total)) / rest).max(), 1)
