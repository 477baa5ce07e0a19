"""Recipes: typed YAML with `key=value` overrides."""

from eagle3_mla.recipe.loading import load_recipe
from eagle3_mla.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe"]
