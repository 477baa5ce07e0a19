"""The report on a terminal."""

from rich import box
from rich.table import Table
from rich.text import Text

from eagle3_mla.console import printable, say, show
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.report.tables import Rows, summary, trials


def print_report(report: Report) -> None:
    for head in report.heads:
        if head.trials:
            show(table(trials(head)))
    say(f"\n{report.conditions.target}: {report.conditions}")
    show(table(summary(report)))
    say("Acceptance length counts the target's own token. In brackets: the 95% interval.")
    for note in report.notes:
        say(note)
    for head in report.heads:
        for engine, command in head.commands.items():
            say(f"\n{engine}:\n{command}")


def table(rows: Rows) -> Table:
    drawn = Table(box=box.ROUNDED)
    for title in rows.header:
        drawn.add_column(_text(title), overflow="fold")
    for section in rows.sections:
        for row in section:
            drawn.add_row(*map(_text, row))
        drawn.add_section()
    return drawn


def _text(cell: str) -> Text:
    return Text(printable(cell))
