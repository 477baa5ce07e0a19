"""The size of an online training window, which stays in host memory. A run and `plan` both use it."""

import bisect
import math
from collections.abc import Callable
from dataclasses import dataclass

from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.model.machine import Machine, Memory

_MAX_RANK_TOKENS = 1 << 22  # more would mix little better, and an interruption would lose more
_MIXED_STEPS = 32  # the steps of a window that gets several passes, so that a sample repeats late


@dataclass(frozen=True)
class WindowSizer:
    memory: Callable[[int | None], CaptureMemory]  # given the tokens that a rank holds, if that is settled
    backend: str
    machine: Machine
    ranks: int
    mean_length: float

    def held_tokens(self, window: int) -> int:
        """Return a rank's part of a window, which may be a few samples more than an even one."""
        return math.ceil(window / self.ranks) + self._margin

    def fits(self, window: int) -> bool:
        """Return whether such a window fits on the host, and a streamed target on the device."""
        held = self.held_tokens(window)
        memory = self.memory(held)
        if self.backend == "streamed":
            return memory.streaming(self.machine) is not None
        target = memory.resident() if self.backend == "resident" else memory.writing + memory.tower
        target = memory.server() if memory.settings.uses_server else target
        return (
            self.machine.host_left(target + Memory(host=held * memory.per_token + memory.reserved.host)) >= 0
        )

    def default(self, step_tokens: float, passes: int) -> int:
        """Return the window that fills whole readings of a streamed target, or else the largest that fits."""
        sizes = range(1, _MAX_RANK_TOKENS * self.ranks + 1)
        largest = bisect.bisect(sizes, False, key=lambda window: not self.fits(window))
        streaming = self.memory(None).streaming(self.machine) if self.backend == "streamed" else None
        if streaming is None:
            return max(largest, 1)
        filled = (streaming.held_tokens - self._margin) * self.ranks
        wanted = math.ceil(step_tokens * (_MIXED_STEPS if passes > 1 else 2))
        readings = max(math.ceil(self.held_tokens(wanted) / streaming.window_tokens), 1)
        mixed = (readings * streaming.window_tokens - self._margin) * self.ranks
        return max(filled, min(mixed, largest), 1)

    @property
    def _margin(self) -> int:
        return math.ceil(4 * self.mean_length) if self.ranks > 1 else 0
