"""Acceptance, counted as the engines count it."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass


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
