"""Acceptance, counted as the engines count it."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

_RESAMPLES = 1000


@dataclass(frozen=True)
class Acceptance:
    """A count of verification rounds by the tokens that they gained.

    `rounds_by_gain[n]` rounds gained n + 1 tokens: n accepted drafts and the target's own token.
    A reply's first token comes from the prefill and belongs to no round. The counts are whole
    numbers, except for an expected acceptance at a temperature.
    """

    rounds_by_gain: tuple[float, ...]

    @classmethod
    def of(cls, gains: Iterable[int], depth: int) -> "Acceptance":
        counts = Counter(gains)
        return cls(tuple(counts[gain] for gain in range(1, depth + 2)))

    def __add__(self, other: "Acceptance") -> "Acceptance":
        return Acceptance(
            tuple(a + b for a, b in zip(self.rounds_by_gain, other.rounds_by_gain, strict=True))
        )

    @property
    def rounds(self) -> float:
        return sum(self.rounds_by_gain)

    @property
    def tokens(self) -> float:
        return sum(gain * count for gain, count in enumerate(self.rounds_by_gain, 1))

    @property
    def length(self) -> float | None:
        """The tokens gained divided by the rounds, or None if there was no round."""
        return self.tokens / self.rounds if self.rounds else None

    @property
    def by_position(self) -> list[float]:
        """For each draft position, the share of rounds that accepted it. They sum to `length` - 1."""
        if not self.rounds:
            return []
        return [
            sum(self.rounds_by_gain[depth:]) / self.rounds for depth in range(1, len(self.rounds_by_gain))
        ]


@dataclass(frozen=True)
class Intervals:
    """The 95% intervals of an acceptance."""

    length: tuple[float, float]
    by_position: list[tuple[float, float]]

    @classmethod
    def of(cls, conversations: Sequence[Acceptance]) -> "Intervals | None":
        """Resample whole conversations, since the rounds of one are far from independent.

        Returns None unless two or more of them have rounds.
        """
        counts = np.array([each.rounds_by_gain for each in conversations if each.rounds], float)
        if (size := len(counts)) < 2:
            return None
        drawn = np.random.default_rng(0).integers(size, size=(_RESAMPLES, size))
        sums = np.array([np.bincount(indices, minlength=size) @ counts for indices in drawn])
        reaching = sums[:, ::-1].cumsum(1)[:, ::-1]  # the rounds that gain at least 1, 2, ... tokens
        figures = np.column_stack([reaching.sum(1), reaching[:, 1:]]) / reaching[:, :1]
        length, *by_position = (
            (low, high) for low, high in np.quantile(figures, [0.025, 0.975], 0).T.tolist()
        )
        return cls(length, by_position)


def describe_temperature(temperature: float) -> str:
    return f"at temperature {temperature:g}" if temperature else "greedy"
