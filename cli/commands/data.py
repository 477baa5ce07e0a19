"""`prepare` and `regenerate`."""

import itertools
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from eagle3_mla.cli.commands.application import Overrides, Overwrite, RecipeName, new_app
from eagle3_mla.cli.pipeline.run_defaults import load_recipe
from eagle3_mla.console import say, timestamps
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import write_json

app = new_app()


@app.command()
def prepare(
    recipe_name: RecipeName,
    overrides: Overrides = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Also write the counts to this file.")
    ] = None,
    show_samples: Annotated[
        int, typer.Option("--show", metavar="N", min=0, help="Print N samples, supervised tokens coloured.")
    ] = 0,
    overwrite: Overwrite = False,
) -> None:
    """Turn the conversations into tokens and loss masks.

    It reports how many rows were kept, and why the others were dropped.
    """
    recipe = load_recipe(recipe_name, overrides or ())
    from eagle3_mla.cli.pipeline.early_stages import run_to_tokens
    from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
    from eagle3_mla.data.prepare.preview import LEGEND, marked_text
    from eagle3_mla.data.prepare.stage import row_counts_of

    run = ResolvedRun(recipe)
    with timestamps():
        store = run_to_tokens(run, overwrite)
    if json_file:
        write_json(json_file, asdict(row_counts_of(store)))
    if show_samples:
        template = run.encoder.template
        say(f"\n{LEGEND}")
        samples = ((split, sample) for split, samples in store.splits.items() for sample in samples)
        for number, (split, sample) in enumerate(itertools.islice(samples, show_samples), 1):
            say(f"\nSample {number} ({split}): {sample.mask.sum():,} of {len(sample.mask):,} supervised")
            Console().print(marked_text(sample, template), soft_wrap=True)  # no line breaks are added


@app.command()
def regenerate(
    recipe_name: RecipeName,
    overrides: Overrides = None,
    overwrite: Overwrite = False,
    retry_dropped: Annotated[
        bool,
        typer.Option("--retry-dropped", help="Try again where an earlier run got no answer."),
    ] = False,
) -> None:
    """Replace the answers in the data with the target's own. Run it again to resume."""
    recipe = load_recipe(recipe_name, overrides or ())
    if recipe.data.regenerate.backend == "none":
        raise UserError(
            "The recipe does not ask for regeneration. Set data.regenerate.backend=local to run the target "
            "here, or data.regenerate.url to use a server."
        )
    from eagle3_mla.cli.pipeline.early_stages import run_to_answers
    from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun

    with timestamps():
        run_to_answers(ResolvedRun(recipe), overwrite, retry_dropped)
