"""What only the first rank does: long work such as preparing the data, and reporting a user's mistake.

During long work the other ranks wait by polling files, since a collective would time out. Each writes a
`.question` file with a random name. When the work ends, the first rank writes an `.answer` file for each
question, and the waiting rank reads and deletes it. The first rank counts only the answers that get deleted.
So files that a killed launch left behind are never taken for an answer, nor counted as a rank.
"""

import itertools
import math
import os
import shutil
import signal
import sys
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eagle3_mla.atomic import write_text
from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch
from eagle3_mla.manifest import fingerprint, read_json, write_json

_POLL_SECONDS = 0.1
_LATE_SECONDS = 60  # warn if a rank has still not asked this long after the work ended
_TURN_SECONDS = 5  # how long each further rank of a node waits before it reports an error
_calls = itertools.count()


def on_first_rank(launch: Launch, folder: Path, work: Callable[[], object]) -> None:
    """Returns on every rank when the work is done. If it fails, every rank raises with its message."""
    if launch.ranks == 1:
        work()
        return
    # A second launch on the same folder has another address, so it cannot answer the ranks of this one.
    address = [os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT"), next(_calls)]
    box = folder / f".waiting-{fingerprint(address)}"
    if launch.rank:
        _wait(box)
        return
    try:
        work()
    except Exception as error:
        message = str(error) if isinstance(error, UserError) else f"The first rank failed with {error!r}."
        with suppress(UserError):  # if the folder cannot be written, the other ranks fail on it themselves
            _answer(box, launch.ranks - 1, message, patience=_LATE_SECONDS)
        raise
    _answer(box, launch.ranks - 1, None, patience=math.inf)


def _wait(box: Path) -> None:
    question = box / f"{uuid.uuid4().hex}.question"
    answer = question.with_suffix(".answer")
    write_text(question, "")
    while answer.name not in os.listdir(box):  # not `exists`: NFS caches that a file was absent
        time.sleep(_POLL_SECONDS)
    failure = read_json(answer)["failure"]
    answer.unlink()
    if failure is not None:
        raise UserError(failure)


def _answer(box: Path, others: int, failure: str | None, patience: float) -> None:
    """Answer questions until `others` ranks have read their answers, or `patience` seconds have passed."""
    answers: set[Path] = set()
    start, warned = time.monotonic(), False
    while len(answers - set(box.glob("*.answer"))) < others:
        for answer in {question.with_suffix(".answer") for question in box.glob("*.question")} - answers:
            write_json(answer, {"failure": failure})
            answers.add(answer)
        waited = time.monotonic() - start
        if waited > patience:
            return
        if waited > _LATE_SECONDS and not warned:
            warned = True
            warn(
                f"Still waiting for other ranks to appear in {box.parent}. Every node must see that folder "
                "and be given the same address for the main process."
            )
        time.sleep(_POLL_SECONDS)
    shutil.rmtree(box, ignore_errors=True)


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
        time.sleep(_TURN_SECONDS * (1 + (launch.local_rank or 0)))
        raise UserError(f"(rank {launch.rank}) {error}") from error
