"""The pieces of a checkpoint that stay in this rank's host memory from one pass to the next."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from eagle3_mla.model.host_memory import HostArena

_GOLDEN = (5**0.5 - 1) / 2  # its multiples, modulo 1, fall evenly however many there are


@dataclass
class CachedPiece:
    source: object  # tells which bytes these are
    size: int
    _memory: Tensor | None = None

    def content(self, read_into: Callable[[Tensor], None], pinned: bool) -> Tensor:
        """Return the bytes, which are read only the first time."""
        if self._memory is None:
            memory = HostArena(self.size, pinned).take(self.size)
            read_into(memory)
            self._memory = memory
        return self._memory


class WeightCache:
    """A cache of weights in host memory. Pieces go by their number in a pass.

    Those that are kept are spread evenly over it. The device reads only a little ahead, so the disk could
    not use the time of a long run of kept pieces.
    """

    def __init__(self) -> None:
        self.size = 0
        self._pieces: dict[int, CachedPiece] = {}
        self._limit = 0.0
        self._share = 0.0
        self._lock = threading.RLock()

    def resize(self, limit: float, total: float) -> None:
        """Keep at most `limit` of about `total` bytes. The pieces that still fit stay."""
        with self._lock:
            self._limit = limit
            self._share = limit / total
            for number in sorted(self._pieces, key=_turn, reverse=True):
                if self.size > limit:
                    self.size -= self._pieces.pop(number).size

    def clear(self) -> None:
        with self._lock:
            self._pieces.clear()
            self.size = 0

    def place_for(self, number: int, source: object, size: int) -> CachedPiece | None:
        """Return where this piece is kept, or None if it is read anew in each pass."""
        with self._lock:
            if number in self._pieces and self._pieces[number].source != source:
                self.clear()  # they are of another checkpoint
            if number not in self._pieces and _turn(number) < self._share and self.size + size <= self._limit:
                self._pieces[number] = CachedPiece(source, size)
                self.size += size
            return self._pieces.get(number)


def _turn(number: int) -> float:
    """Return the share of the checkpoint that must fit for this piece to be kept."""
    return number * _GOLDEN % 1


WEIGHT_CACHE = WeightCache()  # the process's, so that they outlive a back end
