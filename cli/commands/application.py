"""How every command starts and ends."""

import io
import sys

import typer

from eagle3_mla.console import print_error
from eagle3_mla.errors import UserError


def new_app(help: str | None = None) -> typer.Typer:
    return typer.Typer(help=help, add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def run_app(app: typer.Typer) -> None:
    """A user's mistake ends in one message and status 2."""
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):  # users' text may not fit the terminal's encoding
            stream.reconfigure(errors="backslashreplace")
    try:
        app()
    except UserError as error:
        print_error(str(error))
        sys.exit(2)
