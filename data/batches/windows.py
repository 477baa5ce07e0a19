"""The steps of a run, and its training windows: the steps whose features are available together.

A training window is a range of the schedule's steps, so with one pass over it training has exactly the
batches of stored training. Each further pass shuffles the window's samples and cuts them anew.
With `capture.whole_conversations` it is the other way round: see `related_windows.py`.
"""

import bisect
import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from eagle3_mla.data.batches.related_windows import RelatedWindows
from eagle3_mla.data.batches.schedule import Schedule, steps_in_run
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.data.batches.window_budget import WindowBudget
from eagle3_mla.data.stores.prefixes import sharing_of_split
from eagle3_mla.data.stores.tokens import Samples
from eagle3_mla.recipe import Recipe


@dataclass(frozen=True)
class Window:
    """A training window: steps whose features a rolling or online run captures together."""

    steps: range  # the run's optimizer steps, over all passes of this window
    samples: np.ndarray  # ascending


@dataclass(frozen=True)
class _Epoch:
    steps: list[np.ndarray]  # the samples of each
    bounds: list[int]  # the steps at which a window starts, and then the end of the last window
    largest: int  # the size of a window, in the budget's unit


class RunSteps:
    """The spans of each step of a run whose features are all available, so that it is one training window."""

    def __init__(self, recipe: Recipe, samples: Samples, anchor_every: int = 1) -> None:
        train = recipe.train
        self.schedule = Schedule(samples, train.batch_labels, recipe.seed, train.span_labels, anchor_every)
        self.passes = recipe.capture.passes
        self.total = steps_in_run(recipe, self.schedule.steps_per_epoch)

    def window_at(self, step: int) -> Window:
        return Window(range(self.total), np.arange(len(self.schedule.samples)))

    def window_ends(self) -> list[int]:
        """Return the step that follows each of the run's windows."""
        return [window.steps.stop for window in self.windows(range(self.total))]

    def spans(self, step: int) -> list[Span]:
        return self.schedule.spans(step)

    def largest(self) -> int:
        """Return the size of the first epoch's largest window, in the unit of its budget."""
        return int(self.schedule.samples.lengths.sum())

    def require_capacity(self) -> None:
        """Refuse a budget that does not hold each of the run's steps."""

    def largest_step_tokens(self) -> int:
        lengths = self.schedule.samples.lengths
        return max(
            int(lengths[step].sum()) for epoch in self._epochs() for step in self.schedule.epoch(epoch)
        )

    def _epochs(self) -> range:
        return range(math.ceil(self.total / self.passes / self.schedule.steps_per_epoch))

    def windows(self, steps: range) -> Iterator[Window]:
        """Yield the windows that these steps lie in, each with only those of its steps."""
        first = steps.start
        while first < steps.stop:
            window = self.window_at(first)
            yield Window(range(first, min(window.steps.stop, steps.stop)), window.samples)
            first = window.steps.stop


class WindowedSteps(RunSteps):
    """The steps of a run that holds only a budget's worth of features at a time."""

    def __init__(self, recipe: Recipe, samples: Samples, budget: WindowBudget, anchor_every: int = 1) -> None:
        super().__init__(recipe, samples, anchor_every)
        self._budget = budget
        self._plan = functools.lru_cache(2)(self._plan_epoch)
        self._related: RelatedWindows | None = None
        if budget.shares and recipe.capture.keeps_conversations and sharing_of_split(samples)[1].any():
            self._related = RelatedWindows(self.schedule, budget)

    def window_at(self, step: int) -> Window:
        epoch, first, last = self._locate(step)
        before = epoch * self.schedule.steps_per_epoch
        steps = range((before + first) * self.passes, (before + last) * self.passes)
        return Window(steps, np.sort(np.concatenate(self._plan(epoch).steps[first:last])))

    def spans(self, step: int) -> list[Span]:
        if self.passes == 1 and not self._related:
            return super().spans(step)
        epoch, first, last = self._locate(step)
        window = self.window_at(step)
        number, index = divmod(step - window.steps.start, last - first)
        order = np.random.default_rng([self.schedule.seed, epoch, first, number]).permutation(window.samples)
        chosen = self.schedule.cut(order, last - first)[index]
        return self.schedule.spans_of(chosen, epoch * self.passes + number)

    def largest(self) -> int:
        return self._plan(0).largest

    def require_capacity(self) -> None:
        for epoch in self._epochs():
            self._plan(epoch)

    def _locate(self, step: int) -> tuple[int, int, int]:
        """Return the epoch, and the window's bounds among that epoch's steps in the schedule."""
        epoch, index = divmod(step // self.passes, self.schedule.steps_per_epoch)
        bounds = self._plan(epoch).bounds
        number = bisect.bisect_right(bounds, index)
        return epoch, bounds[number - 1], bounds[number]

    def _plan_epoch(self, epoch: int) -> _Epoch:
        # Nothing is captured for steps past the run's end, and the last window gets all its passes.
        count = math.ceil(self.total / self.passes) - epoch * self.schedule.steps_per_epoch
        if self._related and (found := self._related.plan(epoch)):
            count = min(count, found[1][-1])
            return _Epoch(found[0], [*(bound for bound in found[1] if bound < count), count], round(found[2]))
        capacity = self._budget.capacity
        sizes = self._budget.unshared_size(self.schedule.samples)
        steps = [int(sizes[samples].sum()) for samples in self.schedule.epoch(epoch)[:count]]
        if max(steps) > capacity:
            raise self._budget.too_small(max(steps))
        bounds = [0]
        used = 0
        for index, size in enumerate(steps):
            if used + size > capacity:
                bounds.append(index)
                used = 0
            used += size
        largest = int(np.add.reduceat(steps, bounds).max())
        return _Epoch(self.schedule.epoch(epoch), [*bounds, len(steps)], largest)
