"""Long work that only the first rank does, such as preparing the data.

The other ranks wait on the launcher's key-value store, since a collective would time out.
"""

import itertools
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cache

import torch.distributed as dist

from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch

_POLL_SECONDS = 0.1
# The first rank may host the store, so it stays until the others have read.
_READING_TIME = timedelta(seconds=60)
_calls = itertools.count()


def on_first_rank(launch: Launch, work: Callable[[], object]) -> None:
    """Return on every rank when the work is done. If it fails, every rank raises with its message."""
    if launch.ranks == 1:
        work()
        return
    with _explain_lost_contact():
        store = dist.PrefixStore(
            f"eagle3-mla/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}/{next(_calls)}", _store()
        )
    if launch.rank:
        _wait(store, launch)
        return
    try:
        work()
    except Exception as error:
        _report_outcome(
            store,
            launch,
            str(error) if isinstance(error, UserError) else f"The first rank failed with {error!r}.",
        )
        raise
    _report_outcome(store, launch, "")


@cache
def _store() -> dist.Store:
    """Connect as `init_process_group` does. The connection is kept, since the process group may share it."""
    return next(dist.rendezvous("env://"))[0]


def _wait(store: dist.Store, launch: Launch) -> None:
    with _explain_lost_contact():
        while not store.check(["failure"]):  # not `wait`, during which Python handles no signal
            time.sleep(_POLL_SECONDS)
        failure = store.get("failure").decode()
        store.set(f"read by {launch.rank}", "")
    if failure:
        raise UserError(failure)


def _report_outcome(store: dist.Store, launch: Launch, failure: str) -> None:
    store.set("failure", failure.encode(errors="backslashreplace").decode())
    with suppress(dist.DistError):
        store.wait([f"read by {rank}" for rank in range(1, launch.ranks)], _READING_TIME)


@contextmanager
def _explain_lost_contact() -> Iterator[None]:
    try:
        yield
    except (dist.DistError, ValueError) as error:
        raise UserError(
            f"The ranks cannot reach each other ({str(error).splitlines()[0]}). The first rank must be "
            "running, and every node must be given the same address and port for the main process."
        ) from error
