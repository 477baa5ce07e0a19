"""Which target a run or a head means, and the settings that it computes with."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Self

from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.target import AuxState

if TYPE_CHECKING:
    from eagle3_mla.model.target.checkpoint import ModelWeights


@dataclass(frozen=True)
class TargetSpec:
    """Everything that decides a target's states. Only `open` imports torch."""

    source: str  # a folder, or a Hub name with its revision
    index_cache: Mapping[str, int | str] = field(default_factory=dict)
    latent_norm_eps: float | None = None
    aux_state: AuxState | None = None

    @classmethod
    def of_recipe(cls, recipe: Recipe) -> Self:
        target = recipe.target
        return cls(recipe.target_source, target.config_overrides, target.latent_norm_eps, target.aux_state)

    def open(self, config_only: bool = False) -> "ModelWeights":
        from eagle3_mla.model.target.checkpoint import ModelWeights

        weights = ModelWeights(self.source, self.index_cache, config_only)
        return weights.computing(self.latent_norm_eps, self.aux_state)
