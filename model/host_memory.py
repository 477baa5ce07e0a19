"""Host memory that is used again and again, since the first touch of new memory is slow."""

import itertools
import math
import mmap
import sys
import threading
import weakref
from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

ALIGNMENT = 256  # bytes; kernels are faster on aligned tensors


def aligned(size: int) -> int:
    return size + -size % ALIGNMENT


class HostArena:
    """One range of addresses, lent out in pieces. A piece is free again once no view of it is alive.

    The lowest free place is lent first, and pages that were never lent take no memory unless it is `pinned`.
    The system gets the memory back when the arena and all its pieces are gone. PyTorch's own pinned memory
    is rounded up to a power of two, and never given back.
    """

    def __init__(self, capacity: int, pinned: bool = False) -> None:
        """Reserve the addresses.

        PyTorch does not track `pinned` pieces, so hold on to one until a non-blocking copy has ended.
        """
        self.capacity = capacity
        self._pinned = pinned
        pages = mmap.mmap(-1, max(capacity, 1), mmap.MAP_PRIVATE)
        if sys.platform == "linux":
            with suppress(OSError):  # a kernel may be built without huge pages
                pages.madvise(mmap.MADV_HUGEPAGE)
        self._memory = np.frombuffer(pages, np.uint8)
        if pinned:
            _pin(self._memory)
        self._lent: list[tuple[int, int, weakref.ref]] = []  # start, stop and the piece, by start
        self._lock = threading.Lock()

    def take(self, size: int) -> Tensor:
        """Return `size` uninitialised bytes. They are new memory if no free place is large enough."""
        with self._lock:
            self._lent = [entry for entry in self._lent if entry[2]() is not None]
            starts = itertools.chain([0], (aligned(stop) for _, stop, _ in self._lent))
            stops = itertools.chain((start for start, _, _ in self._lent), [self.capacity])
            for place, (start, stop) in enumerate(zip(starts, stops, strict=True)):
                if 0 < size <= stop - start:
                    # The tensor's storage, which all its views share, keeps this array alive.
                    piece = self._memory[start : start + size]
                    self._lent.insert(place, (start, start + size, weakref.ref(piece)))
                    return torch.from_numpy(piece)
        return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._pinned)

    def empty(self, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        return self.take(math.prod(shape) * dtype.itemsize).view(dtype).view(shape)


def _pin(pages: np.ndarray) -> None:
    runtime = torch.cuda.cudart()
    torch.cuda.check_error(runtime.cudaHostRegister(pages.ctypes.data, pages.nbytes, 0))
    weakref.finalize(pages, runtime.cudaHostUnregister, pages.ctypes.data).atexit = False
