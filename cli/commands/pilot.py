"""`pilot`."""

from typing import Annotated

import typer

from eagle3_mla.cli.commands.application import JsonFile, Overrides, RecipeName, new_app
from eagle3_mla.cli.pipeline.run_defaults import load_recipe
from eagle3_mla.console import timestamps
from eagle3_mla.manifest import write_json
from eagle3_mla.model.cost.gpus import GPUS
from eagle3_mla.train.parallel.one_message import one_message

app = new_app()


@app.command()
def pilot(
    recipe_name: RecipeName,
    overrides: Overrides = None,
    share: Annotated[
        float | None,
        typer.Option(metavar="S", help="Of the recipe's data. Default: 0.125, or less if the disk is short."),
    ] = None,
    hardware: Annotated[
        str | None,
        typer.Option(
            metavar="[Nx]GPU",
            help=f"The GPUs that the run would train on, as in 8xH100: {', '.join(GPUS)}. Default: this "
            "machine's, or else one of those that serve.",
        ),
    ] = None,
    price: Annotated[float | None, typer.Option(metavar="P", help="Of a GPU-hour of training.")] = None,
    serve_on: Annotated[
        str | None,
        typer.Option(metavar="[Nx]GPU", help="The GPUs that serve. Default: as few H200 as hold the target."),
    ] = None,
    batch_size: Annotated[int, typer.Option(metavar="N", help="Requests that are served at once.")] = 16,
    serving_hours: Annotated[
        float, typer.Option(metavar="H", help="For how long the head will be served, to repay its training.")
    ] = 720,
    overwrite: Annotated[
        bool, typer.Option("--overwrite", help="Replace what an earlier pilot made with other settings.")
    ] = False,
    json_file: JsonFile = None,
) -> None:
    """Train on a small part of the data, and predict the acceptance, speedup and cost of more.

    Run it again to resume. The recipe's run reuses the pilot's answers and features.
    """
    with one_message(), timestamps():
        recipe = load_recipe(recipe_name, overrides or ())
        from eagle3_mla.cli.pilot import pilot as piloting

        result = piloting.pilot(
            recipe,
            share=share,
            hardware=hardware,
            price=price,
            serve_on=serve_on,
            batch_size=batch_size,
            serving_hours=serving_hours,
            overwrite=overwrite,
        )
    if result and json_file:
        write_json(json_file, result.as_json())
