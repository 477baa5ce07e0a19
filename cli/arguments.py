"""Arguments that several commands take."""

from typing import Annotated

import typer

RecipeName = Annotated[
    str, typer.Argument(metavar="RECIPE", help="A YAML file, or the name of a shipped recipe.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Settings that replace the recipe's, as in seed=1."),
]
Overwrite = Annotated[
    bool,
    typer.Option("--overwrite", help="Replace answers, features and checkpoints made with other settings."),
]
