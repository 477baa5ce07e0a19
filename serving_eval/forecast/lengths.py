"""The acceptance lengths of several heads on the same conversations, with their sampling error."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
DRAWS = 4000


@dataclass(frozen=True)
class SourceCounts:
    """What the heads gained on one data source. A count is a pair: the tokens gained, and the rounds."""

    held_out: Floats  # [heads, conversations, 2]
    weight: float = 1  # the run's held-out samples that each of these stands for
    # [conversations, 2]: one head's counts on further conversations, which it has not trained on either.
    further: Floats | None = None
    further_head: int = 0

    def totals(self, held_out_times: Floats, further_times: Floats) -> Floats:
        """Return the weighted counts [draws, heads, 2], given how often each draw takes each conversation.

        The further conversations show how much easier or harder than their source the held-out ones are.
        Every head's counts are scaled by that, as in the ratio estimator of two-phase sampling.
        """
        totals = np.einsum("dc,hck->dhk", held_out_times, self.held_out)
        if self.further is not None:
            few = totals[:, self.further_head]
            held_out = self.held_out.shape[1]
            pooled = (few + further_times @ self.further) * held_out / (held_out + len(self.further))
            totals *= (pooled / few)[:, None]
        return self.weight * totals


@dataclass(frozen=True)
class Lengths:
    measured: Floats  # [heads]
    resampled: Floats  # [DRAWS, heads]: what other conversations of the same traffic might have given

    @classmethod
    def of(cls, sources: Sequence[SourceCounts]) -> "Lengths":
        """Resample each source's whole conversations, the same ones for every head."""
        generator = np.random.default_rng(0)

        def times(count: int) -> Floats:
            """Return how often each draw takes each conversation. The first row is the sample itself."""
            if not count:
                return np.empty((DRAWS + 1, 0))
            return np.vstack([np.ones(count), generator.multinomial(count, np.full(count, 1 / count), DRAWS)])

        totals = np.sum(
            [
                each.totals(
                    times(each.held_out.shape[1]), times(0 if each.further is None else len(each.further))
                )
                for each in sources
            ],
            axis=0,
        )
        lengths = totals[..., 0] / totals[..., 1]
        # Resampling understates the spread of few conversations. This gives it the tails of Student's t.
        count = sum(each.held_out.shape[1] for each in sources)
        stretch = np.sqrt(count / generator.chisquare(max(count - len(sources), 1), (DRAWS, 1)))
        return cls(lengths[0], lengths[0] + stretch * (lengths[1:] - lengths[0]))

    def select(self, heads: slice) -> "Lengths":
        return Lengths(self.measured[heads], self.resampled[:, heads])
