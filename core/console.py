"""Messages and progress bars. Text is printed as it is: brackets in it are never markup."""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

from rich import filesize
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn, TimeRemainingColumn
from rich.text import Text

from eagle3_mla.launch import Launch

_LOG_LINE_SECONDS = 30  # how often progress is printed where there is no terminal to redraw
# Control codes, line separators, the marks that reverse the direction of text, and what is no character.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

_output = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(value: object, *, multiline: bool = False) -> str:
    """Return the text with its control characters escaped, so that it cannot drive a terminal.

    Everything else, such as joined emoji and wide spaces, stays. `multiline` also keeps line breaks and tabs.
    """

    def escape(match: re.Match[str]) -> str:
        return match[0] if multiline and match[0] in "\n\t" else match[0].encode("unicode_escape").decode()

    return _UNPRINTABLE.sub(escape, str(value))


def is_main_process() -> bool:
    return Launch.from_environment().rank == 0


def say(message: str) -> None:
    """Print a line, once for all ranks."""
    if is_main_process():
        _output.print(printable(message, multiline=True), soft_wrap=True)


def show(renderable: RenderableType) -> None:
    """Print a table or styled text, once for all ranks."""
    if is_main_process():
        _output.print(renderable)


def warn(message: str) -> None:
    if is_main_process():
        _print_to_stderr("Warning: ", "bold yellow", message)


def warn_here(message: str) -> None:
    """Warn on whichever rank met it."""
    _print_to_stderr("Warning: ", "bold yellow", message)


def print_error(message: str) -> None:
    """Print an error on whichever rank met it."""
    _print_to_stderr("Error: ", "bold red", message)


def _print_to_stderr(label: str, style: str, message: str) -> None:
    _errors.print(Text.assemble((label, style), printable(message, multiline=True)), soft_wrap=True)


class _RateColumn(ProgressColumn):
    """A column with the rate in the task's own unit. rich's speed columns know only bytes and iterations."""

    def render(self, task: Task) -> Text:
        rate = task.speed or 0
        unit = task.fields["unit"]
        done = f"{task.percentage:.0f}%" if task.total else f"{task.completed:,} {unit}"
        return Text(f"{done}, {rate:,.{0 if rate >= 10 else 2}f} {unit}/s")


class Bar:
    """A progress bar that shows the work done, its rate and the time left."""

    def __init__(self, display: Progress) -> None:
        self._display = display
        (self._task,) = display.tasks
        self._last_line = display.get_time()
        display.advance(self._task.id, 0)  # rich measures the rate from the first advance on

    def advance(self, amount: int = 1, note: str = "") -> None:
        task = self._task
        now = self._display.get_time()
        self._display.advance(task.id, amount)
        self._display.update(task.id, note=note)
        if not _output.is_terminal and now - self._last_line >= _LOG_LINE_SECONDS:
            self._last_line = now
            left = f"{TimeRemainingColumn().render(task)} left" if task.total else ""
            parts = [_RateColumn().render(task).plain, left, note]
            say(f"{task.description}: {', '.join(filter(None, parts))}")


@contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Bar]:
    """Show a bar on a terminal, or a line now and then in a log. `done` is what earlier runs finished."""
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        _RateColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=_output,
        transient=True,
        refresh_per_second=2,
        speed_estimate_period=math.inf,  # the default of 30 s gives no rate where one step takes longer
    )
    display.add_task(title, total=total, completed=done, unit=unit, note="")
    with display if _output.is_terminal and is_main_process() else nullcontext():
        yield Bar(display)


def human_bytes(count: float) -> str:
    return filesize.decimal(round(count))
