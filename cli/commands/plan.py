"""`plan`."""

import math
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from eagle3_mla.cli.commands.application import Overrides, RecipeName, new_app
from eagle3_mla.console import say
from eagle3_mla.recipe import load_recipe

app = new_app()


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise typer.BadParameter("it must be above 0")
    return value


def _number(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help, callback=_positive)


@app.command()
def plan(
    recipe_name: RecipeName,
    overrides: Overrides = None,
    tokens: Annotated[float | None, _number("N", "Tokens in the data, as in 2e8. Default: counted.")] = None,
    gpus: Annotated[int, typer.Option(metavar="N", min=1, help="Ranks that share the work.")] = 1,
    gpu_memory: Annotated[float | None, _number("GB", "Of each GPU. Default: this machine's.")] = None,
    host_memory: Annotated[float | None, _number("GB", "For all ranks. Default: this machine's.")] = None,
    free_disk: Annotated[float | None, _number("GB", "Default: this machine's.")] = None,
    disk_speed: Annotated[float, _number("GB/S", "At which each rank can read.")] = 3,
    tflops: Annotated[float | None, _number("N", "Sustained by each GPU. Default: 400, an H100's.")] = None,
) -> None:
    """Say what a recipe needs in memory, disk and time, and what to change if it will not fit.

    Of the target it reads only the config. It leaves nothing on the disk.
    """
    recipe = load_recipe(recipe_name, overrides or ())
    from eagle3_mla.data.capture.stage import check_capture
    from eagle3_mla.train.plan.data_size import expected_data
    from eagle3_mla.train.plan.needs import Hardware, Plan
    from eagle3_mla.train.plan.report import report

    checkpoint = check_capture(recipe, config_only=True)
    hardware = Hardware.assumed(recipe, gpus, gpu_memory, host_memory, free_disk, disk_speed, tflops)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        data = expected_data(recipe, tokens, Path(scratch))
        for line in report(Plan(recipe, checkpoint, data, hardware)):
            say(line)
