"""Reporting a user's mistake once, however many ranks meet it. This needs no torch."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch

TURN_SECONDS = 5  # how long each further rank of a node waits before it reports an error


@contextmanager
def one_message() -> Iterator[None]:
    """Print a `UserError` once, and not once for each rank.

    The first rank raises it at once. The others sleep, each longer than the one before, and the launcher
    normally ends them meanwhile. A rank that wakes up has met the error alone, or is on another node, so it
    reports the error itself.
    """
    try:
        yield
    except UserError as error:
        launch = Launch.from_environment()
        if launch.rank == 0:
            raise
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
        time.sleep(TURN_SECONDS * (1 + (launch.local_rank or 0)))
        raise UserError(f"(rank {launch.rank}) {error}") from error
