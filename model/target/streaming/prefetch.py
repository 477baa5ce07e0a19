"""Reading a target's weights ahead of the device, once for all ranks of a node.

Weights travel in blocks: the stored bytes of a trunk or of a few experts, in one allocation on the device.
Each rank reads an equal part of a block's bytes, whatever tensors they belong to, and gets the other parts
from the other ranks.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from eagle3_mla.model.host_memory import HostArena, aligned
from eagle3_mla.model.storage.safetensors_file import Extent, reading_with
from eagle3_mla.model.target.loading import Weights
from eagle3_mla.model.target.streaming.copy_threads import CopyThreads
from eagle3_mla.model.target.streaming.node import Node
from eagle3_mla.model.target.streaming.weight_cache import CachedPiece, WeightCache

READERS = 8  # an NVMe disk needs several reads in flight
PIECE_BYTES = 1 << 25  # the most in one read. PyTorch rounds a pinned buffer up to a power of two

Read = Callable[[], Weights]  # of a trunk or an expert


@dataclass(frozen=True)
class _Piece:
    """Some consecutive bytes of a block."""

    start: int
    stop: int
    extents: tuple[tuple[int, Extent], ...]  # those that reach into it, each with its start in the block

    def read_into(self, out: Tensor) -> None:
        for start, extent in self.extents:
            first = max(start, self.start)
            stop = min(start + extent.size, self.stop)
            extent.read_into(out[first - self.start : stop - self.start], first - start)


class _Layout:
    """Where the tensors of some reads lie in their block. It comes from the files' headers alone."""

    def __init__(self, reads: Sequence[Read]) -> None:
        self.size = 0
        self.reads: list[tuple[Read, int]] = []  # each with the start of its first tensor
        self._extents: list[tuple[int, Extent]] = []
        with reading_with(self._add):
            for read in reads:
                self.reads.append((read, self.size))
                read()

    def _add(self, extent: Extent) -> Tensor:
        self._extents.append((self.size, extent))
        self.size += aligned(extent.size)
        return torch.empty(extent.size, dtype=torch.uint8, device="meta")

    def bounds(self, parts: int) -> list[int]:
        return [aligned(self.size * part // parts) for part in range(parts + 1)]

    def pieces(self, start: int, stop: int) -> Iterator[_Piece]:
        for first, last in itertools.pairwise([*range(start, stop, PIECE_BYTES), stop]):
            inside = ((at, extent) for at, extent in self._extents if first - extent.size < at < last)
            yield _Piece(first, last, tuple(inside))


@dataclass
class _Entry:
    """A read in the queue."""

    read: Read
    memory: Tensor  # its block, from its first tensor on
    arrived: Future[None]
    frees: int  # the block's size, if this is its last read
    _weights: Weights | None = field(default=None, init=False)

    def weights(self) -> Weights:
        self.arrived.result()
        if self._weights is None:
            with reading_with(self._next_bytes):
                self._weights = self.read()
        return self._weights

    def _next_bytes(self, extent: Extent) -> Tensor:
        content = self.memory[: extent.size]
        self.memory = self.memory[aligned(extent.size) :]
        return content


class Prefetcher:
    """A queue of the results of the reads in `blocks`, on `device`. Threads fill it up to `budget` bytes.

    The host runs ahead of a GPU, so a read starts only when the GPU has reached the `pop` that made room.
    Every rank of the `node` must go through the same blocks. Their budgets may differ.
    """

    def __init__(
        self,
        blocks: Iterable[Sequence[Read]],
        budget: float,
        device: torch.device,
        node: Node,
        kept: WeightCache,
    ) -> None:
        self._layouts = map(_Layout, blocks)
        self._next = next(self._layouts, None)
        self._free_bytes = budget
        self._device = device
        self._node = node
        self._kept = kept
        self._numbers = itertools.count()
        self._queue: deque[_Entry] = deque()
        # A block is still in use when its room is given to the next.
        self._arena = HostArena(2 * int(budget)) if device.type == "cpu" else None
        self._readers = CopyThreads(device, READERS)
        self._exchanger = CopyThreads(device, 1)  # one thread, so all ranks exchange in the same order

    def peek(self, place: int) -> Weights:
        """Wait for the weights at this place in the queue, and leave them there."""
        self.fill(at_least=place + 1)
        return self._queue[place].weights()

    def pop(self) -> Weights:
        weights = self.peek(0)
        self._drop_first()
        return weights

    def drain(self) -> None:
        """Go through all that is left only to give the other ranks this one's parts."""
        self.fill()
        while self._queue and self._node.is_shared:
            self._queue[0].arrived.result()
            self._drop_first()

    def fill(self, at_least: int = 1) -> None:
        """Start the blocks that there is room for, and those of the first `at_least` reads in any case."""
        while self._next and (len(self._queue) < at_least or self._next.size <= self._free_bytes):
            self._start(self._next)
            self._next = next(self._layouts, None)

    def close(self) -> None:
        self._exchanger.close()
        self._readers.close()
        self._queue.clear()

    def _drop_first(self) -> None:
        self._free_bytes += self._queue.popleft().frees
        self.fill()

    def _start(self, layout: _Layout) -> None:
        # Copies wait for the GPU's work so far, so a block may take the memory of one that is still read.
        if self._arena:
            block = self._arena.take(layout.size)
        else:
            block = torch.empty(layout.size, dtype=torch.uint8, device=self._device)
        self._free_bytes -= layout.size
        bounds = layout.bounds(self._node.size)
        loads = []
        for piece in layout.pieces(*bounds[self._node.rank : self._node.rank + 2]):
            kept = self._kept.place_for(next(self._numbers), piece, piece.stop - piece.start)
            loads.append(self._readers.submit(partial(self._load, block, piece, kept)))
        arrived = self._exchanger.submit(partial(self._complete, block, layout, loads))
        self._queue.extend(_Entry(read, block[start:], arrived, 0) for read, start in layout.reads)
        self._queue[-1].frees = layout.size

    def _load(self, block: Tensor, piece: _Piece, kept: CachedPiece | None = None) -> None:
        place = block[piece.start : piece.stop]
        if kept:
            place.copy_(kept.content(piece.read_into, pinned=not self._arena))
        elif self._arena:
            piece.read_into(place)
        else:  # all these buffers have one size, so PyTorch gives each reader the same few again
            buffer = torch.empty(PIECE_BYTES, dtype=torch.uint8, device="cpu", pin_memory=True)[: len(place)]
            piece.read_into(buffer)
            place.copy_(buffer)

    def _complete(self, block: Tensor, layout: _Layout, loads: Sequence[Future[None]]) -> None:
        """Wait for this rank's part of a block, and get the other parts: from the disk if a rank has left."""
        node = self._node
        with node.leaving_on_error():
            for load in loads:
                load.result()
            bounds = layout.bounds(node.size)
            if node.exchange(block.tensor_split(bounds[1:-1])):
                return
        for start, stop in ((0, bounds[node.rank]), (bounds[node.rank + 1], layout.size)):
            for piece in layout.pieces(start, stop):
                self._load(block, piece)
