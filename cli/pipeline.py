"""The order of the stages, and the checks that come before any long work."""

from eagle3_mla.data.capture.stage import capture
from eagle3_mla.data.features import FeatureStore
from eagle3_mla.data.prepare import prepare
from eagle3_mla.data.regenerate.stage import regenerate
from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.initial_head import head_config
from eagle3_mla.train.loop import run_checkpoints, train


def run_to_features(recipe: Recipe, overwrite: bool = False) -> FeatureStore:
    config = head_config(recipe, Checkpoint(recipe.target.model))
    regenerate(recipe, overwrite)
    return capture(recipe, prepare(recipe), config.aux_layers, overwrite)


def run_to_head(recipe: Recipe, overwrite: bool = False) -> None:
    config = head_config(recipe, Checkpoint(recipe.target.model))
    regenerate(recipe, overwrite)
    tokens = prepare(recipe)
    run_checkpoints(recipe, tokens).refuse_other_run(overwrite)
    train(recipe, tokens, capture(recipe, tokens, config.aux_layers, overwrite))
