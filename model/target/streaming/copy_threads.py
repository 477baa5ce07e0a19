"""Copying between the host and a GPU while the GPU works."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import torch
from torch import Tensor

Result = TypeVar("Result")


class CopyThreads:
    """Threads whose copies go through a CUDA stream of their own. On a CPU it is one ordinary thread.

    Tasks must copy with blocking calls, which hold up only their own thread. So when a task is done its
    copies are complete, and neither their sources nor their destinations need an event.
    """

    def __init__(self, device: torch.device, count: int) -> None:
        self._working: torch.cuda.Stream | None = None  # where the GPU computes
        self._copying: torch.cuda.Stream | None = None
        if device.type == "cuda":
            self._working = torch.cuda.current_stream(device)
            self._copying = torch.cuda.Stream(device)
        self._threads = threads_on(device, count if self._copying else 1)

    def submit(self, task: Callable[[], Result]) -> Future[Result]:
        """Queue a task. The task starts when the GPU has done all the work that it has been given so far."""
        if self._working is None:
            return self._threads.submit(task)
        reached = torch.cuda.Event(blocking=True)  # its waiter sleeps, and leaves the core to others
        reached.record(self._working)

        def when_reached() -> Result:
            reached.synchronize()
            with torch.cuda.stream(self._copying):
                return task()

        return self._threads.submit(when_reached)

    def close(self) -> None:
        """Wait for the tasks that have started, and drop the others."""
        self._threads.shutdown(cancel_futures=True)


def threads_on(device: torch.device, count: int) -> ThreadPoolExecutor:
    """Return a thread pool on this device.

    A new thread starts on the first GPU, and would open a context there.
    """
    if device.type != "cuda":
        return ThreadPoolExecutor(count)
    index = torch.cuda.current_device() if device.index is None else device.index
    return ThreadPoolExecutor(count, initializer=torch.cuda.set_device, initargs=(index,))


def readable_on_host(tensor: Tensor) -> Tensor:
    """Return a host tensor itself, or a pinned copy of a GPU's.

    Pinned memory is scarce, so do not keep it.
    """
    if tensor.is_cpu:
        return tensor
    return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True).copy_(tensor)
