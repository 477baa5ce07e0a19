"""What decides a store's states, and the form in which they are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch

from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.devices import dtype_name, inference_dtype
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.identity import identity
from eagle3_mla.recipe import Recipe
from eagle3_mla.staleness import Identity


@dataclass(frozen=True)
class FeatureSettings:
    """All that decides the states. It holds no path, text or training setting, so a store can be shared."""

    target_config: str  # see `config_digest`
    target_weights: Mapping[str, str]  # a digest of each weight file that was on the disk
    target_dtype: str
    aux_layers: Sequence[int]
    dtype: str
    fp8_aux: bool = False
    index_pattern: str | None = None  # IndexCache's, for a target with sparse attention

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        target: ModelWeights,
        aux_layers: Sequence[int],
        device: torch.device,
        weights: Mapping[str, str] | None = None,
    ) -> "FeatureSettings":
        """`weights` stands in for the digests of the target's files, which take a download."""
        return cls(
            target_config=config_digest(target),
            target_weights=weights or weight_digests(target),
            target_dtype=dtype_name(inference_dtype(recipe.target.dtype, device)),
            aux_layers=list(aux_layers),
            dtype=recipe.capture.dtype,
            fp8_aux=recipe.capture.fp8_aux,
            index_pattern=target.config.index.pattern if target.config.index else None,
        )

    def identity(self, any_target_dtype: bool) -> Identity:
        settings = {
            "draft.aux_layers (or draft.kind)": self.aux_layers,
            "capture.dtype": self.dtype,
            "capture.fp8_aux": self.fp8_aux,
            "target.index_topk_pattern": self.index_pattern,
            "target.dtype": None if any_target_dtype else self.target_dtype,
        }
        return Identity(settings, None, self.target_config, self.target_weights)


def config_digest(target: ModelWeights) -> str:
    """Identifies the target's architecture in stores and checkpoints."""
    return fingerprint(identity(target.config))


def weight_digests(target: ModelWeights) -> dict[str, str]:
    target.shared_tensors()  # every machine downloads their files, so any two have a digest in common
    return target.digests()
