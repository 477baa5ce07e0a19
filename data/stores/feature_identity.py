"""What decides a store's states, and the form in which they are kept."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import torch

from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.devices import dtype_name, inference_dtype
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.target.identity import identity
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.target import AuxState
from eagle3_mla.staleness import Identity

_TRANSFORMERS_EPS = 1e-6


@dataclass(frozen=True)
class FeatureSettings:
    """The settings that decide the states.

    They hold no path, text or training setting, so a store can be shared.
    """

    target_config: str  # see `config_digest`
    target_weights: Mapping[str, str]  # a digest of each weight file that was on the disk
    target_dtype: str
    aux_layers: Sequence[int]
    dtype: str
    fp8_aux: bool = False
    index_pattern: str | None = None  # IndexCache's, for a target with sparse attention
    latent_norm_eps: float | None = None  # None stands for `_unrecorded_eps`
    aux_state: AuxState | None = None

    @classmethod
    def of(
        cls,
        recipe: Recipe,
        target: ModelWeights,
        aux_layers: Sequence[int],
        device: torch.device,
        weights: Mapping[str, str] | None = None,
    ) -> "FeatureSettings":
        """Return a recipe's settings.

        `weights` stands in for the digests of the target's files, which take a download.
        """
        eps = target.config.latent_norm_eps
        return cls(
            target_config=config_digest(target),
            target_weights=weights or weight_digests(target),
            target_dtype=dtype_name(inference_dtype(recipe.target.dtype, device)),
            aux_layers=list(aux_layers),
            dtype=recipe.capture.dtype,
            fp8_aux=recipe.capture.fp8_aux,
            index_pattern=target.config.index.pattern if target.config.index else None,
            latent_norm_eps=None if eps == _unrecorded_eps(target.config) else eps,
            aux_state=target.config.aux_state,
        )

    def as_json(self) -> dict[str, Any]:
        """Return the settings as the manifest stores them.

        Shards are stamped with a digest of this, so a later setting is left out where it has no value.
        """
        later = ("latent_norm_eps", "aux_state")
        return {key: value for key, value in asdict(self).items() if value is not None or key not in later}

    def applied_to(self, target: ModelWeights) -> ModelWeights:
        """Return the target as it computed these states."""
        eps = self.latent_norm_eps or _unrecorded_eps(target.config)
        return target if eps == target.config.latent_norm_eps else target.with_settings(eps, None)

    def identity(self, recipe: Recipe) -> Identity:
        """Return the settings to compare with a recipe's.

        What the recipe leaves open is not compared: features from a GPU are read on a CPU too.
        """
        asked = recipe.target
        eps = None
        if asked.latent_norm_eps:
            eps = self.latent_norm_eps or _unrecorded_eps(
                TargetSpec.of_recipe(recipe).open(config_only=True).config
            )
        settings = {
            "draft.aux_layers (or draft.kind)": self.aux_layers,
            "capture.dtype": self.dtype,
            "capture.fp8_aux": self.fp8_aux,
            "target.index_topk_pattern": self.index_pattern,
            "target.dtype": None if asked.dtype == "auto" else self.target_dtype,
            "target.latent_norm_eps": eps,
            "target.aux_state": self.aux_state,
        }
        return Identity(settings, None, self.target_config, self.target_weights)


def config_digest(target: ModelWeights) -> str:
    """Return the digest that identifies the target's architecture in stores and checkpoints.

    It follows from config.json alone.
    """
    return fingerprint(identity(parse_target_config(target.json, target.files.name)))


def _unrecorded_eps(config: TargetConfig) -> float:
    """Return the latent norms' epsilon in a store that names none."""
    if not isinstance(config.attention, MLAShape) or config.model_type == mistral.TYPE:
        return config.rms_norm_eps
    return _TRANSFORMERS_EPS


def weight_digests(target: ModelWeights) -> dict[str, str]:
    target.shared_tensors()  # every machine downloads their files, so any two have a digest in common
    return target.digests()
