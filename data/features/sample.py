"""One sample's features, and the sources that return them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.stores.tokens import Sample


@dataclass(frozen=True)
class Features:
    """One sample and its states. A sample whose capture failed has an empty mask and no labels.

    `aux` may lack the rows of a prefix that the holder has from another sample.
    """

    sample: Sample
    aux: Tensor  # [tokens, aux layers * hidden], in ascending layer order
    final: Tensor  # [labels, hidden]: after the final norm, at `sample.label_positions`
    known_finite: bool = False  # the device has already scanned these states
    image_vectors: Tensor | None = None  # [rows, hidden]: at the negative ones of the tokens of `aux`

    @property
    def first_row(self) -> int:
        """The position of the first token that `aux` has."""
        return len(self.sample.tokens) - len(self.aux)

    def is_finite(self) -> bool:
        vectors = () if self.image_vectors is None else (self.image_vectors,)
        return self.known_finite or all_finite(self.aux, self.final, *vectors)

    def as_skipped(self) -> "Features":
        unsupervised = Sample(self.sample.tokens, np.zeros_like(self.sample.mask))
        vectors = None if self.image_vectors is None else torch.zeros_like(self.image_vectors)
        return Features(unsupervised, self.aux.new_zeros(self.aux.shape), self.final[:0], False, vectors)

    def converted(self, convert: Callable[[Tensor], Tensor]) -> "Features":
        """Return the features with `convert` applied to each tensor."""
        vectors = None if self.image_vectors is None else convert(self.image_vectors)
        return Features(self.sample, convert(self.aux), convert(self.final), image_vectors=vectors)


def all_finite(*tensors: Tensor) -> bool:
    """Return whether all values are finite.

    The sum is the cheapest scan. It can also overflow, and then the extremes decide.
    """
    return all(
        tensor.sum().isfinite() or all(end.isfinite() for end in tensor.aminmax())
        for tensor in map(Tensor.detach, tensors)
    )


class FeatureSource(Protocol):
    """The features of one split, by the samples' indices in the token store."""

    def __getitem__(self, index: int) -> Features: ...


@dataclass(frozen=True)
class AuxSubset:
    """The features of a `source` that holds the `stored` aux layers, with only the `selected` ones."""

    source: FeatureSource
    stored: Sequence[int]
    selected: Sequence[int]

    def __getitem__(self, index: int) -> Features:
        item = self.source[index]
        return replace(item, aux=select_layers(item.aux, self.stored, self.selected))


def select_layers(aux: Tensor, stored: Sequence[int], selected: Sequence[int]) -> Tensor:
    """Return the columns of the `selected` layers. No index tensor is made, so a GPU is not waited for."""
    if list(selected) == list(stored):
        return aux
    columns = aux.chunk(len(stored), 1)
    return torch.cat([columns[stored.index(layer)] for layer in selected], 1)
