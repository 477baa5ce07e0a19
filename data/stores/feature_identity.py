"""What decides a store's states, and the form in which they are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.devices import dtype_name, inference_dtype
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.identity import identity
from eagle3_mla.recipe import Recipe


@dataclass(frozen=True)
class FeatureSettings:
    """All that decides the states. It holds no path and no training setting, so a store can be shared."""

    tokens: Mapping[str, str]  # the digest of each split of the token store
    target_config: str  # see `config_digest`
    target_weights: Mapping[str, str]  # a digest of each weight file that was on the disk
    target_dtype: str
    aux_layers: Sequence[int]
    dtype: str
    fp8_aux: bool = False
    index_pattern: str | None = None  # IndexCache's, for a target with sparse attention

    @classmethod
    def of(
        cls, recipe: Recipe, checkpoint: ModelWeights, aux_layers: Sequence[int], device: torch.device
    ) -> "FeatureSettings":
        """For no tokens yet."""
        return cls(
            tokens={},
            target_config=config_digest(checkpoint),
            target_weights=weight_digests(checkpoint),
            target_dtype=dtype_name(inference_dtype(recipe.target.dtype, device)),
            aux_layers=list(aux_layers),
            dtype=recipe.capture.dtype,
            fp8_aux=recipe.capture.fp8_aux,
            index_pattern=checkpoint.config.index.pattern if checkpoint.config.index else None,
        )

    def target_change(self, config: str, weights: Mapping[str, str]) -> str | None:
        if config != self.target_config:
            return "the config of the target differs"
        return "the weights of the target differ" if weights_differ(weights, self.target_weights) else None


def weights_differ(one: Mapping[str, str], other: Mapping[str, str]) -> bool:
    """A machine that only trains has few of the weight files, so the ones on both sides are compared."""
    common = one.keys() & other.keys()
    return not common or any(one[file] != other[file] for file in common)


def config_digest(checkpoint: ModelWeights) -> str:
    """Identifies the target's architecture in stores and checkpoints."""
    return fingerprint(identity(checkpoint.config))


def weight_digests(checkpoint: ModelWeights) -> dict[str, str]:
    checkpoint.shared_tensors()  # downloads their files, so that some digest can always be compared
    return checkpoint.digests()
