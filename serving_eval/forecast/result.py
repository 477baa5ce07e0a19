"""What a pilot found. Its table, its plot and its JSON file are all made from this."""

from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from eagle3_mla.serving_eval.forecast.lengths import Floats
from eagle3_mla.serving_eval.report.ranges import Range


@dataclass(frozen=True)
class Interval:
    """A figure with its 95% interval."""

    low: float
    estimate: float
    high: float

    @classmethod
    def of(cls, draws: Floats, estimate: float | None = None) -> "Interval":
        """Summarize draws. Without an `estimate`, their median is taken."""
        low, median, high = map(float, np.quantile(draws, [0.025, 0.5, 0.975], method="nearest"))
        return cls(low, median if estimate is None else float(estimate), high)

    def __format__(self, style: str) -> str:
        return f"{self.estimate:{style}} ({self.low:{style}} to {self.high:{style}})"


@dataclass(frozen=True)
class MeasuredPart:
    supervised_tokens: int
    steps: int
    training_seconds: float
    acceptance_length: Interval


@dataclass(frozen=True)
class Prediction:
    """The recipe on more data. The speedup, the hours and the cost are modelled."""

    times: float  # the pilot's data
    is_whole: bool  # this is the recipe's own data
    supervised_tokens: float
    acceptance_length: Interval
    gain: Interval | None  # in length, over the starting head
    speedup: Range | None  # None if the target's decoding is not modelled
    hours: float
    gpu_hours: float
    cost: float | None  # None without a price
    repaid_after_hours: float | None  # of serving; None if the head saves nothing


@dataclass(frozen=True)
class PilotResult:
    depth: int
    temperature: float
    held_out_conversations: int
    start: Interval | None  # the acceptance length of the head that is fine-tuned
    start_speedup: Range | None  # that head's, modelled
    parts: list[MeasuredPart]
    predictions: list[Prediction]  # the first is at the pilot's own size
    # The size that saves most in `serving_hours`, beyond its cost. It is 0 if no size repays its cost.
    best_supervised_tokens: Interval
    furthest_supervised_tokens: float  # the largest size that was considered for that
    hardware: str
    serve_on: str
    batch_size: int
    serving_hours: float
    notes: list[str]

    @property
    def whole(self) -> Prediction:
        """The prediction for the recipe's own data."""
        return next(each for each in self.predictions if each.is_whole)

    def as_json(self) -> dict[str, Any]:
        return {"format": "eagle3-mla pilot result", "version": 1, **asdict(self)}
