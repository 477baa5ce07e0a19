"""A modelled figure with the range that the model's known errors give it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Range:
    low: float
    estimate: float
    high: float

    def __str__(self) -> str:
        return f"{self.low:.2f} to {self.high:.2f}"

    def as_speedup(self) -> str:
        return f"{self.low:.2f}x to {self.high:.2f}x"
