"""The `regenerate` stage."""

from eagle3_mla.data.rows.sources import SourceFiles
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.schema import Recipe


def regenerate(recipe: Recipe, overwrite: bool = False) -> None:
    if recipe.data.regenerate.backend != "none":
        answer_source(recipe)


def answer_source(recipe: Recipe) -> SourceFiles:
    raise UserError("Regeneration is not available yet. Set data.regenerate.backend=none.")
