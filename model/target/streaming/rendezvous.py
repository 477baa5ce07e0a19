"""The time for which the ranks of a node work together, and the memory that they all count on in it."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from eagle3_mla.launch import Launch
from eagle3_mla.model.machine import Machine
from eagle3_mla.model.target.streaming.node import Node, join_node
from eagle3_mla.model.target.streaming.weight_cache import WEIGHT_CACHE

_active: list[tuple[Node, Machine]] = []  # at most one


@contextmanager
def rendezvous(device: torch.device) -> Iterator[Node]:
    """Wait for the node's other ranks. A rank that fails in the block leaves the node."""
    node = join_node(Launch.from_environment())
    if node.size == 1:  # nothing is recorded, so threads of one process may each capture
        yield node
        return
    assert not _active, "a rendezvous does not nest"
    with node.leaving_on_error():
        _active.append((node, _least_machine(node, device)))
        try:
            yield node
        finally:
            _active.pop()


def current_node() -> Node:
    """Return the node of the rendezvous. Outside one, a rank is alone."""
    return _active[0][0] if _active else Node()


def agreed_machine(device: torch.device) -> Machine:
    """Return the memory that every rank had free when they met, so that all come to the same choices."""
    return _active[0][1] if _active else _least_machine(Node(), device)


def _least_machine(node: Node, device: torch.device) -> Machine:
    """Measure between two gathers, while no rank takes or frees memory. Kept weights count as free."""
    kept = node.gather(WEIGHT_CACHE.size)
    own = Machine.here(device)
    gpus, hosts = zip(*node.gather([own.gpu, own.host]), strict=True)
    host = min(hosts) + sum(kept) / len(kept)
    return Machine(None if own.gpu is None else min(gpus), host, len(hosts))
