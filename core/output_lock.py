"""One run at a time in an `output_dir`."""

import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from eagle3_mla.atomic import write_text
from eagle3_mla.console import warn
from eagle3_mla.errors import UserError


@contextmanager
def output_lock(folder: Path) -> Iterator[None]:
    """The system frees the lock when its process ends, even by a kill, so no stale lock is left."""
    lock, holder = FileLock(folder / ".lock", timeout=0), folder / ".lock-holder"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout as error:
        who = f" ({holder.read_text(errors='replace')})" if holder.is_file() else ""
        raise UserError(
            f"Another run{who} is writing to {folder}. Wait for it, stop it, or set another output_dir."
        ) from error
    except NotImplementedError:
        warn(f"The file system of {folder} has no locks. See to it that no other run writes there.")
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Set another output_dir.") from error
    try:
        write_text(holder, f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        with suppress(OSError):
            holder.unlink()
        lock.release()
