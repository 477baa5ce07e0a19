"""SIGTERM and Ctrl-C, deferred until the step is done and saved."""

import signal
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from types import FrameType
from typing import Any

_SIGNALS = (signal.SIGTERM, signal.SIGINT)


class StoppedBySignal(SystemExit):
    """An exit with the status that a shell gives a process that this signal ended."""

    def __init__(self, number: int) -> None:
        super().__init__(128 + number)


class StopSignals:
    def __init__(self) -> None:
        self.received = 0
        self._ctrl_c = False
        self._original_handlers = {number: signal.getsignal(number) for number in _SIGNALS}

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Record signals instead of acting on them. An unhandled one stops the process afterwards."""
        with _handlers(dict.fromkeys(_SIGNALS, self._record)):
            yield
        if self.received:
            raise StoppedBySignal(self.received)

    @contextmanager
    def immediate(self, first: Callable[[], object] | None = None) -> Iterator[None]:
        """Let a signal act at once again within `deferred`. Use it for long work that follows a save.

        If the save is still being written, `first` waits for it.
        """

        def after_first(number: int, _: FrameType | None) -> None:
            with _handlers(dict.fromkeys(_SIGNALS, self._record)):
                assert first
                first()
            with _handlers(self._original_handlers):
                signal.raise_signal(number)

        with _handlers(dict.fromkeys(_SIGNALS, after_first) if first else self._original_handlers):
            if self.received:
                raise StoppedBySignal(self.received)
            yield

    def _record(self, number: int, _: FrameType | None) -> None:
        # Launchers and schedulers repeat a SIGTERM, and add one to a Ctrl-C. Only a person repeats Ctrl-C.
        if number == signal.SIGINT and self._ctrl_c:
            raise KeyboardInterrupt
        self._ctrl_c |= number == signal.SIGINT
        self.received = self.received or number


@contextmanager
def _handlers(handlers: Mapping[signal.Signals, Any]) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # only that one may set a handler
        handlers = {}
    before = {number: signal.signal(number, handler) for number, handler in handlers.items()}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
