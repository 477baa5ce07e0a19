"""Reading the next step while this one is trained on, and what all ranks do about damaged features."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import AbstractContextManager
from typing import TypeVar

import torch

from eagle3_mla.data.providers.provider import FeatureProvider
from eagle3_mla.data.stores.shard_file import LostSamples
from eagle3_mla.model.target.streaming.copy_threads import threads_on
from eagle3_mla.train.step.feed import Batch

Result = TypeVar("Result")
# Gives a context that frees the device for a capture. All ranks enter it.
FreeDevice = Callable[[], AbstractContextManager[object]]


class ReadAhead:
    def __init__(self, feed: Callable[[int], Batch], device: torch.device) -> None:
        self._feed = feed
        self._thread = threads_on(device, 1)
        self._ahead: dict[int, Future[Batch]] = {}

    def start(self, step: int) -> None:
        self.drop()
        self._ahead[step] = self._thread.submit(self._feed, step)

    def take(self, step: int) -> Batch:
        """Return the batch that was started, or else read it now."""
        if step not in self._ahead:
            self.start(step)
        return self._ahead.pop(step).result()

    def drop(self) -> None:
        """Wait for the thread and forget what it read, before something that it uses is changed."""
        wait(self._ahead.values())
        self._ahead.clear()

    def close(self) -> None:
        self.drop()
        self._thread.shutdown()


def read_or_repair(read: Callable[[], Result], provider: FeatureProvider, free_device: FreeDevice) -> Result:
    """Call `read` until no rank meets damage. Damaged shards are captured again within `free_device`."""
    while True:
        damage = None
        try:
            result = read()
        except LostSamples as error:  # a copy, since the traceback would keep what `read` had on the device
            damage = LostSamples(error.path, error.fault, error.keys)
        if not any(lost := provider.peers.gather(damage)):
            return result
        with free_device():
            provider.repair(list({each.path: each for each in lost if each}.values()))


def skip_non_finite(samples: list[int], provider: FeatureProvider, free_device: FreeDevice) -> bool:
    """Scan each rank's samples, and return whether any is newly skipped. Every rank calls this."""
    local = read_or_repair(lambda: provider.non_finite(samples), provider, free_device)
    found = [index for part in provider.peers.gather(local) for index in part]
    provider.skipped[found] = True
    return bool(found)
