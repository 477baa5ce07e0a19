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
from eagle3_mla.model.vision.tower import VisionTower
from eagle3_mla.recipe import Recipe

ProgressCallback = Callable[[int], None]  # called with the number of tokens just finished
FeatureStream = Generator[Features, None, None]


@dataclass(frozen=True)
class Job:
    """A capture job: what to capture, from which target, and on which device."""

    recipe: Recipe
    target: ModelWeights
    settings: FeatureSettings
    device: torch.device
    has_images: bool = False  # in any of the run's samples

    def __post_init__(self) -> None:
        """Give the target the store's settings, so that new states match those that the store began with."""
        object.__setattr__(self, "target", self.settings.applied_to(self.target))

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the target computes in."""
        return DTYPES[self.settings.target_dtype]

    def new_tower(self) -> VisionTower | None:
        return self.target.vision_tower(self.device, self.dtype)

    def to_host(self, states: Tensor) -> Tensor:
        """Return a copy on the host, in the store's dtype."""
        return states.to("cpu", DTYPES[self.settings.dtype], copy=True)

    def features(
        self, sample: Sample, aux: Tensor, final: Tensor, image_vectors: Tensor | None = None
    ) -> Features:
        """Return a sample's features on the host.

        `final` is after the final norm, and has a row for every token.
        """
        return Features(sample, aux, final[sample.label_positions], False, image_vectors).converted(
            self.to_host
        )


class Backend(Protocol):
    tokens_per_call: int  # how many tokens `run` should get at once; 0 means one shard at a time

    def run(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        """Yield the features of the samples, in their order.

        Each may lack what it shares with the one before.
        """


def group_by_tokens(lengths: Sequence[int], limit: int) -> Iterator[range]:
    """Yield ranges of consecutive samples of up to `limit` tokens in all. A longer sample stands alone."""
    first = 0
    tokens = 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > limit:
            yield range(first, index)
            first = index
            tokens = 0
        tokens += length
    if tokens:
        yield range(first, len(lengths))


def layer_share(tokens: int, layers: int, layers_done: int) -> int:
    """Return the progress, in tokens, that the latest layer made. All layers' shares add up to `tokens`."""
    return tokens * layers_done // layers - tokens * max(layers_done - 1, 0) // layers
