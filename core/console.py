"""Messages and progress bars. Text is printed as it is: brackets in it are never markup."""

import re
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field

from rich import filesize
from rich.console import Console, RenderableType
from rich.progress import BarColumn, Progress, ProgressColumn, Task, TextColumn
from rich.text import Text

from eagle3_mla.launch import Launch

_LOG_LINE_SECONDS = 30  # how often progress is printed where there is no terminal to redraw
_FIRST_RATE_SECONDS = 5
# Control codes, line separators, the marks that reverse the direction of text, and what is no character.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")

_output = Console(markup=False, highlight=False, emoji=False)
_errors = Console(markup=False, highlight=False, emoji=False, stderr=True)


@dataclass
class Activity:
    """What this process is doing. A run's heartbeat reads it from another thread."""

    bars: list["Bar"] = field(default_factory=list)  # the open ones, the outermost first
    position: dict[str, int] = field(default_factory=dict)  # in training: window, windows and total_steps
    is_logging: bool = False  # messages get timestamps, unless they go to a terminal
    on_move: Callable[[], object] | None = None

    def move(self, **position: int) -> None:
        self.position.update(position)
        if self.on_move:
            self.on_move()


activity = Activity()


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
        text = printable(message, multiline=True)
        _output.print(_timestamp(_output) + text if text[:1].strip() else text, soft_wrap=True)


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
    text = Text.assemble(_timestamp(_errors), (label, style), printable(message, multiline=True))
    _errors.print(text, soft_wrap=True)


@contextmanager
def timestamps(enabled: bool = True) -> Iterator[None]:
    """Begin the block's messages with the time, unless they go to a terminal or continue an earlier one."""
    before = activity.is_logging
    activity.is_logging = enabled
    try:
        yield
    finally:
        activity.is_logging = before


def _timestamp(console: Console) -> str:
    return f"{human_time(time.time())} " if activity.is_logging and not console.is_terminal else ""


class Bar:
    """A progress bar that shows the work done, its rate and the time left.

    The rate is that of about the latter half of the time so far. There is none until the first advance lies
    in the former half. So neither a slow start, such as loading or compiling, nor a first burst decides it.
    """

    def __init__(self, display: Progress, unit: str) -> None:
        # The seconds that the pauses to come will take, or None while that is not known.
        self.pauses_left: Callable[[], float | None] = lambda: 0
        self._display = display
        self._unit = unit
        (self._task,) = display.tasks
        self._start = self._last_line = display.get_time()
        self._marks: deque[tuple[float, float]] = deque()  # the seconds of work, and what was done by then
        self._mark_opened = 0.0
        self._rate: float | None = None

    @property
    def title(self) -> str:
        return self._task.description

    @property
    def share_done(self) -> float | None:
        return min(self._task.completed / self._task.total, 1) if self._task.total else None

    def seconds_left(self) -> float | None:
        pauses = self.pauses_left()
        if not (self._rate and self._task.total) or pauses is None:
            return None
        return max(self._task.total - self._task.completed, 0) / self._rate + pauses

    def describe(self) -> str:
        share = self.share_done
        parts = [f"{self._task.completed:,} {self._unit}" if share is None else f"{share:.0%}"]
        if rate := self._rate:
            parts.append(f"{rate:,.{0 if rate >= 10 else 2}f} {self._unit}/s")
        if (left := self.seconds_left()) is not None:
            parts.append(f"{human_duration(left)} left")
        return ", ".join(parts)

    def advance(self, amount: int = 1, note: str = "") -> None:
        now = self._display.get_time()
        self._display.advance(self._task.id, amount)
        if note != self._task.fields["note"]:
            self._display.update(self._task.id, note=note)
        self._measure(now - self._start)
        if now - self._last_line >= _LOG_LINE_SECONDS and not _output.is_terminal:
            self._last_line = now
            with timestamps():
                say(f"{self.title}: {', '.join(filter(None, [self.describe(), note]))}")

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Leave the block's time out of the rate. `pauses_left` then has to account for such blocks."""
        start = self._display.get_time()
        yield
        self._start += self._display.get_time() - start

    def _measure(self, seconds: float) -> None:
        marks = self._marks
        if marks and seconds <= self._mark_opened * 1.01:  # a burst is one mark, which also keeps them few
            marks.pop()
        else:
            self._mark_opened = seconds
        marks.append((seconds, self._task.completed))
        while len(marks) > 2 and marks[1][0] <= seconds / 2:
            marks.popleft()
        before, done = marks[0]
        if before <= seconds * 0.55 and seconds >= _FIRST_RATE_SECONDS:
            self._rate = (self._task.completed - done) / (seconds - before)


class _DescriptionColumn(ProgressColumn):
    def render(self, task: Task) -> Text:
        return Text(task.fields["bar"].describe())


@contextmanager
def progress(title: str, total: int | None, unit: str, done: int = 0) -> Iterator[Bar]:
    """Show a bar on a terminal, or a line now and then in a log. `done` is what earlier runs finished."""
    display = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(bar_width=20),
        _DescriptionColumn(),
        TextColumn("{task.fields[note]}", markup=False),
        console=_output,
        transient=True,
        refresh_per_second=2,
    )
    task = display.add_task(title, total=total, completed=done, note="")
    bar = Bar(display, unit)
    display.update(task, bar=bar)
    activity.bars.append(bar)
    try:
        with display if _output.is_terminal and is_main_process() else nullcontext():
            yield bar
    finally:
        activity.bars.remove(bar)


def human_time(moment: float) -> str:
    """Return a Unix time as the local date and time."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(moment))


def human_duration(seconds: float) -> str:
    minutes, second = divmod(round(seconds), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def human_bytes(count: float) -> str:
    return filesize.decimal(round(count))
