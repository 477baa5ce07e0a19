"""What a capture back end is given, and what it gives."""

from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor

from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import Recipe

Advance = Callable[[int], None]  # called with the number of tokens just finished
FeatureStream = Generator[Features, None, None]


@dataclass(frozen=True)
class Job:
    """What to capture, from which target, and on which device."""

    recipe: Recipe
    target: ModelWeights
    settings: FeatureSettings
    device: torch.device

    def __post_init__(self) -> None:
        """A store grows with the states of the target that it began with."""
        object.__setattr__(self, "target", self.settings.applied_to(self.target))

    @property
    def dtype(self) -> torch.dtype:
        """What the target computes in."""
        return DTYPES[self.settings.target_dtype]

    def to_host(self, states: Tensor) -> Tensor:
        """A copy on the host, in the store's type."""
        return states.to("cpu", DTYPES[self.settings.dtype], copy=True)

    def features(self, sample: Sample, aux: Tensor, final: Tensor) -> Features:
        """`final` is after the final norm, and has a row for every token."""
        return Features(sample, self.to_host(aux), self.to_host(final[sample.label_positions]))


class Backend(Protocol):
    tokens_per_call: int  # how many tokens `run` should get at once; 0 means one shard at a time

    def run(self, samples: Sequence[Sample], advance: Advance) -> FeatureStream:
        """The features of the samples, in their order. Each may lack what it shares with the one before."""


def group_by_tokens(lengths: Sequence[int], limit: int) -> Iterator[range]:
    """Consecutive samples that together stay within `limit` tokens; a longer one stands alone."""
    first, tokens = 0, 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > limit:
            yield range(first, index)
            first, tokens = index, 0
        tokens += length
    if tokens:
        yield range(first, len(lengths))
