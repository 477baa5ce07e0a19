"""Which window a run is in, and how long the captures of the others will take."""

import bisect
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from eagle3_mla.console import activity


class WindowClock:
    """An estimate of the captures to come. Each is taken to last in proportion to its window's steps."""

    def __init__(self, ends: Sequence[int], now: Callable[[], float] = time.monotonic) -> None:
        """Start the clock. `ends` has the step that follows each of the run's windows."""
        self.count = len(ends)
        self._bounds = [0, *ends]
        self._now = now
        self._captured_to = 0  # the step that follows the last captured window
        self._timed = 0.0, 0  # the seconds of the captures that were timed, and the steps of their windows
        self._since: float | None = None  # when the present capture began

    def number_at(self, step: int) -> int:
        """Return the number, from 1, of the window that has this step."""
        return min(bisect.bisect_right(self._bounds, step), self.count)

    def enter(self, step: int) -> None:
        """Make it known to `status` that the run is in the window with this step."""
        if self.count > 1:
            activity.move(window=self.number_at(step), windows=self.count)

    def describe(self, step: int) -> str:
        """Return what goes before a step's number in a line of progress."""
        return f"window {self.number_at(step)}/{self.count}, " if self.count > 1 else ""

    def captured(self, step: int, seconds: float | None) -> None:
        """Record that the window with this step is at hand. `seconds` is None unless all was captured now."""
        number = self.number_at(step)
        self._captured_to = self._bounds[number]
        if seconds is not None:
            total, steps = self._timed
            self._timed = total + seconds, steps + self._bounds[number] - self._bounds[number - 1]

    @contextmanager
    def capturing(self, step: int, is_whole: bool) -> Iterator[None]:
        """Time the block, which captures the window with this step. `is_whole` is False if some is stored."""
        self._captured_to = self._bounds[self.number_at(step) - 1]
        start = self._since = self._now()
        yield
        self._since = None
        self.captured(step, self._now() - start if is_whole else None)

    def seconds_left(self) -> float | None:
        """Return the time of the captures to come, or None if there are some and none has been timed."""
        seconds, steps = self._timed
        remaining = self._bounds[-1] - self._captured_to
        if not (remaining and steps):
            return None if remaining else 0
        since = self._since
        if since is None:
            return seconds / steps * remaining
        present = self._bounds[self.number_at(self._captured_to)] - self._captured_to
        return seconds / steps * remaining - min(self._now() - since, seconds / steps * present)
