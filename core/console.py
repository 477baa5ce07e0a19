"""Messages and progress bars. Text is printed as it is: brackets in it are never markup."""

import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, TextColumn
from rich.text import Text

from eagle3_mla.launch import Launch

_LOG_LINE_SECONDS = 30  # how often progress is printed where there is no terminal to redraw
# Control codes, line separators, the marks that reverse the direction of text, and what is no character.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

_output = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(value: object, *, multiline: bool = False) -> str:
    """Text with its control characters written as escapes, so that it cannot drive a terminal.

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
        _complain("Warning: ", "bold yellow", message)


def print_error(message: str) -> None:
    """Print an error on whichever rank met it."""
    _complain("Error: ", "bold red", message)


def _complain(label: str, style: str, message: str) -> None:
    _errors.print(Text.assemble((label, style), printable(message, multiline=True)), soft_wrap=True)


class Bar:
    """Work done, its rate and the time left."""

    def __init__(self, display: Progress, title: str, total: int | None, unit: str, done: int) -> None:
        self._display, self._title, self._total, self._unit = display, title, total, unit
        self._done = self._done_before = done
        self._start = self._last_line = time.monotonic()
        self._task = display.add_task(title, total=total, completed=done, status="")

    def advance(self, amount: int = 1, note: str = "") -> None:
        self._done += amount
        now = time.monotonic()
        rate = (self._done - self._done_before) / max(now - self._start, 1e-9)
        parts = [f"{self._done / self._total:.0%}" if self._total else f"{self._done:,} {self._unit}"]
        parts.append(f"{rate:,.{0 if rate >= 10 else 2}f} {self._unit}/s")
        if self._total and rate > 0:
            parts.append(f"{timedelta(seconds=round(max(self._total - self._done, 0) / rate))} left")
        status = ", ".join([*parts, note] if note else parts)
        self._display.update(self._task, completed=self._done, status=status)
        if not _output.is_terminal and now - self._last_line >= _LOG_LINE_SECONDS:
            self._last_line = now
            say(f"{self._title}: {status}")


@contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Bar]:
    """A bar on a terminal, and a line now and then in a log. `done` is what earlier runs finished."""
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        TextColumn("{task.fields[status]}", markup=False),
        console=_output,
        transient=True,
        refresh_per_second=2,
        disable=not (_output.is_terminal and is_main_process()),
    )
    if display.disable:
        yield Bar(display, title, total, unit, done)
        return
    with display:
        yield Bar(display, title, total, unit, done)


def human_bytes(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 1000:
            return f"{count:.0f} {unit}" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"
