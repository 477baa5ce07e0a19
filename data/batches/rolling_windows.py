"""The steps of a run, and the windows of them whose features are on the disk together.

A window is a range of the schedule's steps, so with one pass over it rolling training has exactly the
batches of stored training. Each further pass shuffles the window's samples and cuts them anew.
With `capture.whole_conversations` it is the other way round: see `related_windows.py`.
"""

import bisect
import functools
import math
from dataclasses import dataclass

import numpy as np

from eagle3_mla.console import human_bytes
from eagle3_mla.data.batches.packing import Span
from eagle3_mla.data.batches.related_windows import RelatedWindows
from eagle3_mla.data.batches.schedule import Schedule, steps_in_run
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.stores.prefixes import sharing_of_split
from eagle3_mla.data.stores.tokens import Samples, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.recipe import Recipe

_HEADER_BYTES = 700  # a shard's header; counted for every sample, since one may have a shard to itself


@dataclass(frozen=True)
class RollingWindow:
    steps: range  # the run's optimizer steps, over all passes of this window
    samples: np.ndarray  # ascending


@dataclass(frozen=True)
class _Epoch:
    steps: list[np.ndarray]  # the samples of each
    bounds: list[int]  # the steps at which a window starts, and then the end of the last window
    largest_bytes: int  # of a window


class RollingWindows:
    """Unless the mode is `rolling`, the whole run is one window."""

    def __init__(
        self,
        recipe: Recipe,
        tokens: TokenStore,
        hidden_size: int,
        aux_layers: int,
        anchor_every: int = 1,
        shares: bool = True,
    ) -> None:
        """`aux_layers` counts those of the store. `shares` is the target's `shares_prefixes`."""
        train, self.settings = recipe.train, recipe.capture
        self.schedule = Schedule(
            tokens["train"], train.batch_labels, recipe.seed, train.span_labels, anchor_every
        )
        self.passes = self.settings.passes
        self.total_steps = steps_in_run(recipe, self.schedule.steps_per_epoch)
        self._size = FeatureSize.of(hidden_size, aux_layers, self.settings.dtype, self.settings.fp8_aux)
        self._held_out_bytes = int(self._bytes(tokens["held_out"]).sum())
        self._plan = functools.lru_cache(2)(self._plan_epoch)
        self._related: RelatedWindows | None = None
        if shares and self.settings.keeps_conversations and sharing_of_split(tokens["train"])[1].any():
            self._related = RelatedWindows(
                self.schedule, self._size, _HEADER_BYTES, self.settings.shard_tokens, self._room
            )

    def at(self, step: int) -> RollingWindow:
        if self.settings.mode != "rolling":
            return RollingWindow(range(self.total_steps), np.arange(len(self.schedule.samples)))
        epoch, first, last = self._locate(step)
        before = epoch * self.schedule.steps_per_epoch
        steps = range((before + first) * self.passes, (before + last) * self.passes)
        return RollingWindow(steps, np.sort(np.concatenate(self._plan(epoch).steps[first:last])))

    def spans(self, step: int) -> list[Span]:
        if self.passes == 1 and not self._related:
            return self.schedule.spans(step)
        (epoch, first, last), window = self._locate(step), self.at(step)
        number, index = divmod(step - window.steps.start, last - first)
        order = np.random.default_rng([self.schedule.seed, epoch, first, number]).permutation(window.samples)
        chosen = self.schedule.cut(order, last - first)[index]
        return self.schedule.spans_of(chosen, epoch * self.passes + number)

    def largest_bytes(self) -> int:
        """The disk space of the first epoch's largest window."""
        return self._plan(0).largest_bytes

    def _locate(self, step: int) -> tuple[int, int, int]:
        """The epoch, and the window's bounds among that epoch's steps in the schedule."""
        epoch, index = divmod(step // self.passes, self.schedule.steps_per_epoch)
        bounds = self._plan(epoch).bounds
        number = bisect.bisect_right(bounds, index)
        return epoch, bounds[number - 1], bounds[number]

    @property
    def _room(self) -> float:
        assert self.settings.disk_gb is not None
        return self.settings.disk_gb * 1e9 - self._held_out_bytes

    def _plan_epoch(self, epoch: int) -> _Epoch:
        room, sizes = self._room, self._bytes(self.schedule.samples)
        # Nothing is captured for steps past the run's end, and the last window gets all its passes.
        count = math.ceil(self.total_steps / self.passes) - epoch * self.schedule.steps_per_epoch
        if self._related and (found := self._related.plan(epoch)):
            count = min(count, found[1][-1])
            return _Epoch(found[0], [*(bound for bound in found[1] if bound < count), count], round(found[2]))
        steps = [int(sizes[samples].sum()) for samples in self.schedule.epoch(epoch)[:count]]
        if max(steps) > room:
            raise UserError(
                f"capture.disk_gb={self.settings.disk_gb:g} is too small: the held-out features take "
                f"{human_bytes(self._held_out_bytes)} and one step up to {human_bytes(max(steps))}. "
                "Raise it, or lower data.held_out or train.batch_labels."
            )
        bounds, used = [0], 0
        for index, size in enumerate(steps):
            if used + size > room:
                bounds.append(index)
                used = 0
            used += size
        largest = int(np.add.reduceat(steps, bounds).max())
        return _Epoch(self.schedule.epoch(epoch), [*bounds, len(steps)], largest)

    def _bytes(self, samples: Samples) -> np.ndarray:
        return samples.lengths * self._size.per_token + samples.labels * self._size.per_label + _HEADER_BYTES
