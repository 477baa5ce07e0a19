"""Reading a target's weights ahead of the device."""

import itertools
from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from functools import partial

import torch
from torch import Tensor

from eagle3_mla.model.storage.safetensors_file import reading_into_pinned_memory
from eagle3_mla.model.target.loading import Weights
from eagle3_mla.model.target.streaming.copy_threads import CopyThreads

READERS = 8  # an NVMe disk needs several reads in flight
_ALIGNMENT = 256  # bytes; kernels are faster on aligned tensors

Read = tuple[Callable[[], Weights], float]  # with the bytes that it returns


class Prefetcher:
    """A queue of the results of `reads`, on `device`. Threads keep it filled, up to `budget` bytes.

    The host runs ahead of a GPU, so a read starts only when the GPU has reached the `pop` that made room.
    """

    def __init__(self, reads: Iterable[Read], budget: float, device: torch.device) -> None:
        self._waiting, self._room, self._device = deque(reads), budget, device
        self._queue: deque[tuple[Future[Weights], float]] = deque()
        self._threads = CopyThreads(device, READERS)
        self._fill(at_least=1)

    def peek(self, place: int) -> Weights:
        """Waits for the weights at this place in the queue, and leaves them there."""
        self._fill(at_least=place + 1)
        return self._queue[place][0].result()

    def pop(self) -> Weights:
        weights = self.peek(0)
        self._room += self._queue.popleft()[1]
        self._fill(at_least=1)
        return weights

    def close(self) -> None:
        self._threads.close()
        self._queue.clear()

    def _fill(self, at_least: int) -> None:
        while self._waiting and (len(self._queue) < at_least or self._waiting[0][1] <= self._room):
            read, size = self._waiting.popleft()
            self._queue.append((self._threads.submit(partial(self._fetch, read)), size))
            self._room -= size

    def _fetch(self, read: Callable[[], Weights]) -> Weights:
        if self._device.type == "cpu":
            return read()
        with reading_into_pinned_memory():
            weights, block = in_one_block(read(), self._device)
        self._threads.hand_over(block)
        return weights


def in_one_block(weights: Weights, device: torch.device) -> tuple[Weights, Tensor]:
    """Copies on `device`, and the one allocation that holds them all.

    PyTorch would put Kimi's 7 MiB matrices two to a segment of 20 MiB, and waste a third of the room.
    """
    tensors = [tensor for weight in weights.values() for tensor in weight.tensors]
    sizes = (tensor.nbytes + -tensor.nbytes % _ALIGNMENT for tensor in tensors)
    *starts, total = itertools.accumulate(sizes, initial=0)
    block = torch.empty(total, dtype=torch.uint8, device=device)
    copies = (
        block[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        for start, tensor in zip(starts, tensors, strict=True)
    )
    return {name: weight.map(lambda _: next(copies)) for name, weight in weights.items()}, block
