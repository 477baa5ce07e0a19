"""What a whole job costs, in hours by the clock, in GPU-hours and in money."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from eagle3_mla.train.plan.hours import Hours
from eagle3_mla.train.plan.needs import Plan

_FEWEST_TOKENS = 1e4
_MOST_TOKENS = 1e13


@dataclass(frozen=True)
class JobCost:
    """Regeneration, capture and training, one after another. Downloading and tokenizing are left out."""

    hours: float
    gpu_hours: float | None  # None without a GPU. A server's GPUs count too
    cost: float | None  # None without a price or a GPU

    @classmethod
    def of(cls, plan: Plan, price: float | None = None) -> "JobCost":
        """Price the plan at `price` for each GPU-hour. A target of unknown size counts only for training."""
        hours = Hours(plan)
        ranks = plan.hardware.ranks
        clock = hours.training.total + (hours.capture.total if plan.size_is_known else 0)
        gpu_hours = clock * ranks
        if plan.recipe.capture.uses_server and plan.size_is_known:
            gpu_hours += hours.capture.computing * ranks
        if regeneration := hours.regeneration:
            clock += regeneration.hours
            gpu_hours += regeneration.hours * (regeneration.gpus if regeneration.server else ranks)
        if not plan.on_gpu:
            return cls(clock, None, None)
        return cls(clock, gpu_hours, price and price * gpu_hours)


def most_tokens(plan_for: Callable[[float], Plan], hours: float) -> float:
    """Return the most tokens, to two digits, whose job ends within `hours`, or 0 if none does."""

    def is_in_time(tokens: float) -> bool:
        return JobCost.of(plan_for(tokens)).hours <= hours

    if not is_in_time(_FEWEST_TOKENS):
        return 0
    powers = range(round(math.log10(_FEWEST_TOKENS)) - 1, round(math.log10(_MOST_TOKENS)) - 1)
    candidates = [float(digits * 10**power) for power in powers for digits in range(10, 100)]
    return candidates[bisect.bisect(candidates, False, key=lambda tokens: not is_in_time(tokens)) - 1]
