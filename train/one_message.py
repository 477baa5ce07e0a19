"""A mistake that every rank meets is reported once."""

import signal
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager

from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch

_TURN_SECONDS = 5


@contextmanager
def one_message() -> Iterator[None]:
    """The first rank raises at once, and the launcher ends the others while they wait for their turn.

    A rank whose turn comes has met the error alone, or is the first on another node. It reports it too.
    """
    try:
        yield
    except UserError as error:
        launch = Launch.from_environment()
        if launch.rank == 0:
            raise
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(2))
        time.sleep(_TURN_SECONDS * (1 + (launch.local_rank or 0)))
        raise UserError(f"(rank {launch.rank}) {error}") from error
