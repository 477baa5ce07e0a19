"""The time that a run spends training."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from eagle3_mla.model.devices import synchronize


class Stopwatch:
    def __init__(self, device: torch.device, seconds: float) -> None:
        """It starts at `seconds`, running."""
        self._device, self._zero = device, time.perf_counter() - seconds

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._zero

    @contextmanager
    def paused(self) -> Iterator[None]:
        synchronize(self._device)  # what is queued there is training
        seconds = self.seconds
        try:
            yield
        finally:
            self._zero = time.perf_counter() - seconds
