"""The learning curve: acceptance length against the supervised tokens that a recipe trains on.

The length is a power law, L = limit - a (n + n0)^-b. So each doubling of the data gains 2^-b times as much
as the one before, and b = 0 is the log-linear law of Yan et al. (arXiv 2505.07858). For a new head n0 is 0.
For a fine-tune it is the data that the starting head is worth, and the curve begins at that head.

Four points hardly determine b, so it has a prior. Its mean is that of Lumen-RL's published curve of a block
head for Kimi-K3, whose gain fell from 0.45 to 0.34 a doubling in 3.4 doublings. The result is a set of
curves that the measurements allow, and every interval is read from that set.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from eagle3_mla.serving_eval.forecast.lengths import DRAWS, Floats, Lengths

_EXPONENT_MEAN = 0.1
_EXPONENT_SPREAD = 0.2
_EXPONENTS = np.arange(-0.49, 1.5, 0.02)  # none is 0, at which the formula divides by zero
# A curve need not bend beyond the measurements as it did among them. There its exponent keeps this share of
# its distance from the prior's mean, and gets this much noise.
_PERSISTENCE = 0.5
_DRIFT = 0.12
_SEED_NOISE = 0.005  # of the length, on the largest part. Its variance is inverse to a part's size
_NOISE_FREEDOM = 2  # the residuals that this assumption counts for, beside the fit's own
_START_WORTH = 2.0 ** np.arange(-9, 0.5, 0.5)  # the candidates for n0, in units of the largest part


@dataclass(frozen=True)
class Curves:
    """Curves that the measurements allow. Each array is [DRAWS, 1]."""

    largest: float  # the supervised tokens of the largest part
    level: Floats  # the length there
    slope: Floats  # the gain of a doubling there
    exponent: Floats
    later_exponent: Floats  # beyond the largest part
    offset: Floats  # n0
    seed_noise: Floats  # of the run that is predicted
    lowest: Floats  # 1, or the starting head's length: a run that does not beat that head keeps it
    highest: int

    @classmethod
    def fit(cls, tokens: ArrayLike, lengths: Lengths, depth: int) -> "Curves":
        """Fit the lengths of chains of `depth`. `tokens` ascends, and is 0 for a starting head."""
        sizes = np.asarray(tokens, float)
        lowest = np.ones((DRAWS, 1))
        if sizes[0] == 0:
            lowest = lengths.resampled[:, :1]
            if lengths.measured[1] < lengths.measured[0]:  # a short fine-tune may first do harm
                sizes = sizes[1:]
                lengths = lengths.select(slice(1, None))
        largest = sizes[-1]
        offsets = largest * _START_WORTH if sizes[0] == 0 else np.zeros(1)
        exponent, offset = (grid.reshape(-1, 1) for grid in np.meshgrid(_EXPONENTS, offsets))
        gains = _gains(sizes, largest, exponent, offset)  # [candidates, points]

        # How easy the held-out text is moves all points alike, and says nothing about the curve's shape.
        sampling_variance = (lengths.resampled - lengths.resampled.mean(1, keepdims=True)).var(0)
        top_noise = _SEED_NOISE * lengths.measured[-1]
        seed_variance = top_noise**2 * largest / np.where(sizes > 0, sizes, np.inf)
        variance = np.maximum(sampling_variance + seed_variance, 1e-12)
        level, slope = _line(gains, lengths.measured, variance)
        misfit = ((level + slope * gains - lengths.measured) ** 2 / variance).sum(1)
        surprise = ((exponent[:, 0] - _EXPONENT_MEAN) / _EXPONENT_SPREAD) ** 2
        # Points that scatter more than this noise explains raise it.
        scatter = misfit[(misfit + surprise).argmin()]
        inflation = max((_NOISE_FREEDOM + scatter) / (_NOISE_FREEDOM + len(sizes) - 2), 1)

        generator = np.random.default_rng(0)
        energy = misfit / inflation + surprise
        posterior = np.exp((energy.min() - energy) / 2)
        drawn = generator.choice(len(posterior), DRAWS, p=posterior / posterior.sum())
        noise = np.sqrt(np.maximum(inflation * variance - sampling_variance, 0))
        points = lengths.resampled + generator.normal(0, noise, lengths.resampled.shape)
        level, slope = _line(gains[drawn], points, variance)
        later = generator.normal(_EXPONENT_MEAN + _PERSISTENCE * (exponent[drawn] - _EXPONENT_MEAN), _DRIFT)
        seed_noise = generator.normal(0, top_noise * np.sqrt(inflation), (DRAWS, 1))
        return cls(
            largest, level, slope, exponent[drawn], later, offset[drawn], seed_noise, lowest, depth + 1
        )

    def at(self, tokens: ArrayLike) -> Floats:
        """Return the lengths [DRAWS, sizes] that runs on these supervised tokens might reach."""
        sizes = np.asarray(tokens, float)
        exponent = np.where(sizes > self.largest, self.later_exponent, self.exponent)
        lengths = self.level + self.slope * _gains(sizes, self.largest, exponent, self.offset)
        return np.clip(lengths + self.seed_noise, self.lowest, self.highest)


def _gains(sizes: Floats, largest: float, exponent: Floats, offset: Floats) -> Floats:
    """Return the length at each size less that at `largest`, for a curve that gains 1 a doubling there."""
    ratio = (sizes + offset) / (largest + offset)
    return (1 - ratio**-exponent) / (exponent * np.log(2))


def _line(x: Floats, y: Floats, variance: Floats) -> tuple[Floats, Floats]:
    """Return the intercepts and slopes of weighted least squares along the last axis, which stays."""
    weights = 1 / variance / (1 / variance).sum()

    def mean(values: Floats) -> Floats:
        return (weights * values).sum(-1, keepdims=True)

    centred = x - mean(x)
    slope = mean(centred * y) / mean(centred**2)
    return mean(y) - slope * mean(x), slope
