"""The states of many samples in one buffer, and the places in it that a reader has to fill."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eagle3_mla.data.features.fp8 import FP8

# For each stored tensor of one sample, by name: a first row, and the memory for the rows from there on.
Destinations = Mapping[str, Sequence[tuple[int, Tensor]]]
Allocate = Callable[[Sequence[int], torch.dtype], Tensor]
BY_TOKEN = ("aux", "aux_scales")  # the tensors that have a row for each token; `final` has one for each label
# The tensor that has a row for each negative token id. Only states with such rows have it.
IMAGE_VECTORS = "image_vectors"


class StateReader(Protocol):
    def read_into(self, index: int, destinations: Destinations) -> None:
        """Fill the destinations of one sample. Several threads may call it at once."""


@dataclass(frozen=True)
class Rows:
    """Consecutive tokens of a sample, or consecutive ones of its labels or of its image positions."""

    sample: int
    start: int
    stop: int

    def __len__(self) -> int:
        return self.stop - self.start


@dataclass(frozen=True)
class StateRows:
    """The rows that a buffer of states holds, in their order."""

    tokens: Sequence[Rows]
    labels: Sequence[Rows]
    images: Sequence[Rows] = ()

    @property
    def samples(self) -> list[int]:
        return list(dict.fromkeys(rows.sample for rows in self.tokens))

    def of(self, name: str) -> Sequence[Rows]:
        if name == IMAGE_VECTORS:
            return self.images
        return self.tokens if name in BY_TOKEN else self.labels

    def only(self, is_kept: Callable[[int], bool]) -> "StateRows":
        """Return the rows of those samples that `is_kept` accepts."""
        tokens = [rows for rows in self.tokens if is_kept(rows.sample)]
        labels = [rows for rows in self.labels if is_kept(rows.sample)]
        images = [rows for rows in self.images if is_kept(rows.sample)]
        return StateRows(tokens, labels, images)

    def views(self, states: Mapping[str, Tensor]) -> Iterator[tuple[str, Rows, Tensor]]:
        """Yield each part of each tensor of `states`, with the tensor's name and the rows that it holds."""
        for name, tensor in states.items():
            parts = self.of(name)
            yield from zip(itertools.repeat(name), parts, tensor.split(list(map(len, parts))))

    def destinations(self, states: Mapping[str, Tensor]) -> dict[int, Destinations]:
        found: dict[int, dict[str, list[tuple[int, Tensor]]]] = defaultdict(lambda: defaultdict(list))
        for name, rows, view in self.views(states):
            found[rows.sample][name].append((rows.start, view))
        return {sample: dict(by_name) for sample, by_name in found.items()}


@dataclass(frozen=True)
class StateFormat:
    """The widths and types of states as a store holds them."""

    hidden_size: int
    aux_count: int
    dtype: torch.dtype
    fp8_aux: bool

    @property
    def tensors(self) -> dict[str, tuple[int, torch.dtype]]:
        """The width and type of each tensor that all samples have."""
        aux = self.aux_count * self.hidden_size, FP8 if self.fp8_aux else self.dtype
        scales = {"aux_scales": (self.aux_count, torch.float32)} if self.fp8_aux else {}
        return {"aux": aux, **scales, "final": (self.hidden_size, self.dtype)}

    def tensors_of(self, rows: StateRows) -> dict[str, tuple[int, torch.dtype]]:
        return self.tensors | ({IMAGE_VECTORS: (self.hidden_size, self.dtype)} if rows.images else {})

    def empty(self, rows: StateRows, allocate: Allocate) -> dict[str, Tensor]:
        return {
            name: allocate((sum(map(len, rows.of(name))), width), dtype)
            for name, (width, dtype) in self.tensors_of(rows).items()
        }

    def bytes_of(self, rows: StateRows) -> int:
        return sum(
            sum(map(len, rows.of(name))) * width * dtype.itemsize
            for name, (width, dtype) in self.tensors_of(rows).items()
        )


def clipped(places: Sequence[tuple[int, Tensor]], start: int, stop: int) -> list[tuple[int, Tensor]]:
    """Return the parts of `places` that lie in the rows `start` to `stop`, counted from `start`."""
    return [
        (max(first - start, 0), tensor[max(start - first, 0) : stop - first])
        for first, tensor in places
        if first < stop and first + len(tensor) > start
    ]


def by_holder(
    destinations: Destinations,
    shared: NDArray[np.int64],
    row: int,
    length: int,
    shared_images: NDArray[np.int64] | None = None,
) -> Iterator[tuple[int, Destinations]]:
    """Divide a sample's destinations among the samples that hold its states, itself first.

    Sample `row` of a shard lacks its first `shared[row]` tokens, which are those of the sample before it.
    `shared_images[row]` of those are image positions; only destinations for image vectors need this count.
    Each holder's rows are counted from the first that it has.
    """
    by_token = {name: places for name, places in destinations.items() if name in BY_TOKEN}
    others = {name: places for name, places in destinations.items() if name not in BY_TOKEN}
    vectors = others.pop(IMAGE_VECTORS, ())
    lowest = min((first for places in by_token.values() for first, _ in places), default=length)
    stop = length
    while True:
        start = int(shared[row])
        held = others | {name: clipped(places, start, stop) for name, places in by_token.items()}
        if vectors:
            assert shared_images is not None
            first_vector = int(shared_images[row])
            if own := clipped(vectors, first_vector, length):
                held[IMAGE_VECTORS] = own
            vectors = clipped(vectors, 0, first_vector)
        yield row, held
        if start <= lowest and not vectors:
            return
        row = int(np.flatnonzero(shared[:row] < start)[-1])
        stop = start
        others = {}
