"""The `eagle3-mla` command."""

from eagle3_mla.cli.commands import compare as compare_command
from eagle3_mla.cli.commands import data as data_commands
from eagle3_mla.cli.commands import head as head_commands
from eagle3_mla.cli.commands import pilot as pilot_command
from eagle3_mla.cli.commands import plan as plan_command
from eagle3_mla.cli.commands import status as status_command
from eagle3_mla.cli.commands import store as store_commands
from eagle3_mla.cli.commands import train as train_commands
from eagle3_mla.cli.commands import verify as verify_command
from eagle3_mla.cli.commands.application import Version, new_app, run_app

app = new_app("Train EAGLE-3 draft heads with MLA attention for Kimi and DeepSeek models.")
app.add_typer(plan_command.app)
app.add_typer(pilot_command.app)
app.add_typer(data_commands.app)
app.add_typer(train_commands.app)
app.add_typer(status_command.app)
app.add_typer(compare_command.app)
app.add_typer(head_commands.app)
app.add_typer(verify_command.app)
app.add_typer(store_commands.app, name="store")


@app.callback()
def _options(version: Version = False) -> None:
    """Declare the options that come before a command."""


def main() -> None:
    run_app(app)
