"""One pass over a target's layers, which the ranks of a node make together.

A pass starts when every rank has either asked for one or said that it wants none. The ranks that want none
still read their parts, and so keep them.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch

from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import read_expert, read_trunk
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.streaming.node import Node
from eagle3_mla.model.target.streaming.prefetch import Prefetcher, Read
from eagle3_mla.model.target.streaming.weight_cache import WEIGHT_CACHE

_BLOCK_BYTES = 1 << 28  # at most, unless one expert is larger
_BLOCKS_AHEAD = 8  # at least, or a large share of the room for reading ahead would wait to be freed
# A rank that wants no pass says one of these, in place of the bytes to keep.
_WAITING = "waiting"
_DONE = "done"


@dataclass(frozen=True)
class WeightSource:
    """The ranks that share the reading, and the most bytes that stay in their host memory together."""

    node: Node = field(default_factory=Node)
    kept_bytes: float = 0

    @contextmanager
    def open(self, weights: ModelWeights, budget: float, device: torch.device) -> Iterator[Prefetcher]:
        """Give each layer's trunk and then its experts. `budget` bounds the bytes that are read ahead."""
        with _queue(self.node, self.node.gather(self.kept_bytes), weights, budget, device) as queue:
            yield queue


def serve_passes(node: Node, weights: ModelWeights, device: torch.device, until_done: bool) -> None:
    """Read this rank's parts for the others: in their next pass, if any, or until all of them are done."""
    while True:
        requests = node.gather(_DONE if until_done else _WAITING)
        if not {*requests} <= {_WAITING, _DONE}:
            with _queue(
                node, requests, weights, TargetSize.of(weights.config).prefetch_bytes, device
            ) as queue:
                queue.drain()
            torch.cuda.empty_cache()
        if not until_done or {*requests} == {_DONE}:
            return


@contextmanager
def _queue(
    node: Node, requests: Sequence[float | str], weights: ModelWeights, budget: float, device: torch.device
) -> Iterator[Prefetcher]:
    with node.leaving_on_error():
        kept_bytes = min(request for request in requests if not isinstance(request, str))
        WEIGHT_CACHE.resize(kept_bytes / node.size, TargetSize.of(weights.config).all_layer_bytes / node.size)
        queue = Prefetcher(_blocks(weights), budget, device, node, WEIGHT_CACHE)
    # Leaving comes first, since closing waits for a thread that may be waiting for the other ranks.
    with closing(queue), node.leaving_on_error():
        queue.fill()
        yield queue


def experts_per_block(size: TargetSize) -> int:
    room = min(_BLOCK_BYTES, size.prefetch_bytes / _BLOCKS_AHEAD)
    return max(math.floor(room / size.expert_bytes), 1) if size.expert else 1


def _blocks(weights: ModelWeights) -> Iterator[list[Read]]:
    size = TargetSize.of(weights.config)
    count = experts_per_block(size)
    for index in range(weights.config.layers):
        yield [partial(read_trunk, weights, index)]
        experts: list[Read] = [
            partial(read_expert, weights, index, expert) for expert in range(size.experts_in(index))
        ]
        yield from (experts[first : first + count] for first in range(0, len(experts), count))
