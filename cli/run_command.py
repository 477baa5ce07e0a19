"""`run`."""

from eagle3_mla.cli.application import new_app
from eagle3_mla.cli.arguments import Overrides, Overwrite, RecipeName

app = new_app()


@app.command()
def run(recipe: RecipeName, overrides: Overrides = None, overwrite: Overwrite = False) -> None:
    """Run every missing stage, then report the head's acceptance and speedup."""
    from eagle3_mla.recipe import load_recipe

    settings = load_recipe(recipe, overrides or [])
    from eagle3_mla.cli.pipeline import run_to_head
    from eagle3_mla.cli.recipe_report import report

    run_to_head(settings, overwrite)
    report(settings)
