"""Regeneration as the commands run it. It needs no torch unless the target runs here."""

from eagle3_mla.data.regenerate.stage import regenerate
from eagle3_mla.recipe import Recipe


def write_answers(recipe: Recipe, overwrite: bool = False, retry_dropped: bool = False) -> None:
    """Which states are recorded follows from the head, of which the stage knows nothing."""
    aux_layers: tuple[int, ...] = ()
    if recipe.data.regenerate.record_features:
        from eagle3_mla.model.target.checkpoint import open_target
        from eagle3_mla.train.first_weights.head import head_config

        aux_layers = head_config(recipe, open_target(recipe, config_only=True)).aux_layers
    regenerate(recipe, overwrite, retry_dropped, aux_layers)
