"""One sample's features, and what gives them out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

import numpy as np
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

    @property
    def first_row(self) -> int:
        """The position of the first token that `aux` has."""
        return len(self.sample.tokens) - len(self.aux)

    def is_finite(self) -> bool:
        """A NaN or an infinity shows in the extremes, which cost less than `isfinite` on every value."""
        if self.known_finite:
            return True
        extremes = (end for states in (self.aux, self.final) if len(states) for end in states.aminmax())
        return all(end.isfinite() for end in extremes)

    def left_out(self) -> "Features":
        unsupervised = Sample(self.sample.tokens, np.zeros_like(self.sample.mask))
        return Features(unsupervised, self.aux.new_zeros(self.aux.shape), self.final[:0])


class FeatureSource(Protocol):
    """The features of one split, by the samples' indices in the token store."""

    def __getitem__(self, index: int) -> Features: ...


# Gives a sample's features. `aux` may lack the rows before the position that is the second argument.
ReadFeatures = Callable[[int, int], Features]


@dataclass(frozen=True)
class AuxSubset:
    """The features of a `source` that holds the `stored` aux layers, with only the `wanted` ones."""

    source: FeatureSource
    stored: Sequence[int]
    wanted: Sequence[int]

    def __getitem__(self, index: int) -> Features:
        return with_layers(self.source[index], self.stored, self.wanted)


def with_layers(item: Features, stored: Sequence[int], wanted: Sequence[int]) -> Features:
    if list(wanted) == list(stored):
        return item
    slots = [stored.index(layer) for layer in wanted]
    return replace(item, aux=item.aux.unflatten(1, (len(stored), -1))[:, slots].flatten(1))
