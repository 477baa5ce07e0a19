"""Sending states from the rank that captured them to the ranks that train on them.

So a window's samples are captured once, with their shared prefixes, however its steps are cut among ranks.
The bytes go through the devices, since that is where a job's fast links are, in rounds of bounded size.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from eagle3_mla.data.features.states import Allocate, Destinations, StateFormat, StateRows
from eagle3_mla.model.devices import synchronize

ANY_RANK = -1  # the owner of a sample that every rank can read
ROUND_BYTES = 1 << 29  # the most that a rank sends, and receives, in one round


class Exchange:
    """One step's exchange. Carry out its `reads` first, in any thread. Then all ranks call `run` together."""

    def __init__(
        self, needed: Sequence[StateRows], owners: np.ndarray, rank: int, stored: StateFormat
    ) -> None:
        """Plan the exchange.

        `needed` has the rows that each rank trains on, and `owners` the rank that holds each sample.
        """
        ranks = range(len(needed))

        def sent(source: int, destination: int) -> StateRows:
            return needed[destination].only(lambda sample: owners[sample] == source != destination)

        largest = max(stored.bytes_of(sent(source, destination)) for source in ranks for destination in ranks)
        self._share = ROUND_BYTES // len(ranks)  # of a round, for each pair of ranks
        self._rounds = math.ceil(largest / self._share)
        self._stored = stored
        self._needed = needed[rank]
        self._sources = {index: int(owners[index]) for index in self._needed.samples}
        self._local = rank, ANY_RANK
        self._sent = [sent(rank, destination) for destination in ranks]
        self.outgoing_bytes = sum(map(stored.bytes_of, self._sent))
        self._outgoing: list[list[Tensor]] = []
        self._incoming: list[list[Tensor]] = [[] for _ in ranks]

    def reads(self, states: Mapping[str, Tensor], allocate: Allocate) -> list[tuple[int, Destinations]]:
        """Return what this rank must read: its own part of `states`, and what it sends to the others."""
        own = self._needed.destinations(states)
        reads = [(index, places) for index, places in own.items() if self._sources[index] in self._local]
        for rows in self._sent:
            buffers = self._stored.empty(rows, allocate)
            reads += rows.destinations(buffers).items()
            self._outgoing.append(list(buffers.values()))
        for _, part, view in self._needed.views(states):
            if self._sources[part.sample] not in self._local:
                self._incoming[self._sources[part.sample]].append(view)
        return reads

    def run(self, device: torch.device) -> None:
        for number in range(self._rounds):
            start = number * self._share
            outgoing = [list(_byte_range(parts, start, self._share)) for parts in self._outgoing]
            incoming = [list(_byte_range(parts, start, self._share)) for parts in self._incoming]
            sent_sizes = [sum(map(len, parts)) for parts in outgoing]
            received_sizes = [sum(map(len, parts)) for parts in incoming]
            sent = torch.empty(sum(sent_sizes), dtype=torch.uint8, device=device)
            received = torch.empty(sum(received_sizes), dtype=torch.uint8, device=device)
            for on_host, on_device in _paired(outgoing, sent):
                on_device.copy_(on_host, non_blocking=True)
            dist.all_to_all_single(received, sent, received_sizes, sent_sizes)
            for on_host, on_device in _paired(incoming, received):
                on_host.copy_(on_device, non_blocking=True)
        synchronize(device)


def _byte_range(tensors: Sequence[Tensor], start: int, size: int) -> Iterator[Tensor]:
    """Yield the views that hold this range of the tensors' bytes, taken one after the other."""
    for tensor in tensors:
        if tensor.nbytes and start < tensor.nbytes and start + size > 0:
            yield tensor.view(-1).view(torch.uint8)[max(start, 0) : start + size]
        start -= tensor.nbytes


def _paired(by_rank: Sequence[Sequence[Tensor]], joined: Tensor) -> Iterator[tuple[Tensor, Tensor]]:
    views = [view for parts in by_rank for view in parts]
    return zip(views, joined.split(list(map(len, views))) if views else (), strict=True)
