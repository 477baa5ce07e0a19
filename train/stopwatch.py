"""The time that a run spends training."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from eagle3_mla.model.devices import synchronize


class Stopwatch:
    def __init__(self, device: torch.device, seconds: float) -> None:
        """Start the watch, with `seconds` already on it."""
        self._device = device
        self._zero = time.perf_counter() - seconds

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._zero

    @contextmanager
    def paused(self) -> Iterator[None]:
        synchronize(self._device)  # work that is still queued on the device counts as training time
        seconds = self.seconds
        try:
            yield
        finally:
            self._zero = time.perf_counter() - seconds
