"""Which target a run or a head means, and the settings that it computes with."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from eagle3_mla.errors import UserError
from eagle3_mla.model.vision.image_training import recorded_image_training
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.target import AuxState
from eagle3_mla.revision import at_recorded_commit, split_revision

if TYPE_CHECKING:
    from eagle3_mla.model.target.checkpoint import ModelWeights

_INDEX_CACHE_KEYS = ("index_topk_freq", "index_topk_pattern")


@dataclass(frozen=True)
class TargetSpec:
    """Everything that decides a target's states. Only `open` imports torch."""

    source: str  # a folder, or a Hub name with its revision
    index_cache: Mapping[str, int | str] = field(default_factory=dict)
    latent_norm_eps: float | None = None
    aux_state: AuxState | None = None
    image_options: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def of_recipe(cls, recipe: Recipe) -> Self:
        """Return the recipe's target, at the commit that its run recorded or else at `target.revision`."""
        target = recipe.target
        source = at_recorded_commit(target.asked, recipe.commits_dir)
        return cls(
            source, target.config_overrides, target.latent_norm_eps, target.aux_state, target.image_options
        )

    @classmethod
    def of_head(cls, head: str | Path, target: str | Path | None = None) -> Self:
        """Return the target as the head's run computed with it, or plain `target` if no run is on record.

        A `target` that names the run's model without a revision means the run's commit. Any other `target`,
        such as another quantisation, replaces only the files: the run's settings still apply.
        """
        origin = find_origin(str(head))
        if origin is None:
            if not target:
                raise UserError(f"Pass --target: {head} does not come from a run that names it.")
            return cls(str(target), image_options=_trained_image_options(head))
        is_the_runs = not target or str(target) == split_revision(origin.target)[0]
        settings = (origin.recipe or {}).get("target", {})
        return cls(
            source=origin.target if is_the_runs else str(target),
            index_cache={key: settings[key] for key in _INDEX_CACHE_KEYS if key in settings},
            latent_norm_eps=settings.get("latent_norm_eps"),
            aux_state=settings.get("aux_state"),
            image_options=settings.get("image_options") or _trained_image_options(head),
        )

    @property
    def settings(self) -> dict[str, Any]:
        """The recipe keys that differ from the target's own config, with their values."""
        given = {**self.index_cache, "latent_norm_eps": self.latent_norm_eps, "aux_state": self.aux_state}
        given |= {f"image_options.{name}": value for name, value in self.image_options.items()}
        return {f"target.{key}": value for key, value in given.items() if value is not None}

    def open(self, config_only: bool = False) -> "ModelWeights":
        """Open the target's files. With `config_only` they need not hold weights."""
        from eagle3_mla.model.target.checkpoint import ModelWeights

        weights = ModelWeights(self.source, self.index_cache, config_only, self.image_options)
        return weights.with_settings(self.latent_norm_eps, self.aux_state)


def _trained_image_options(head: str | Path) -> dict[str, Any]:
    """Return the image options in a head's own record, which goes with it to the Hub and into fine-tunes."""
    with suppress(UserError):  # whoever loads the head reports that it is missing or damaged
        if images := recorded_image_training(head):
            return dict(json.loads(images.options))
    return {}
