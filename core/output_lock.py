"""One run at a time in an `output_dir`."""

import errno
import fcntl
import os
import socket
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from eagle3_mla.atomic import write_text
from eagle3_mla.errors import UserError

_LOCK = ".lock"
_HOLDER = ".lock-holder"
_WAIT_SECONDS = 0.5  # far longer than `is_held` takes


def require_locks(folder: Path) -> None:
    """Refuse a file system without `flock`. A folder that cannot be written to raises `OSError`.

    filelock would fall back to marker files there, which a kill on another machine leaves behind for good.
    """
    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe.fileno(), fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):
                raise
            raise UserError(
                f"The file system of {folder} has no locks ({error.strerror}), so nothing would keep two "
                "runs from writing there at once. Mount it with locks (on Lustre: -o flock), or put "
                "output_dir and capture.dir on another."
            ) from error


@contextmanager
def output_lock(folder: Path) -> Iterator[None]:
    """Hold the folder's lock during the block.

    The system frees the lock when its process ends, even by a kill, so no stale lock is left.
    """
    lock = FileLock(folder / _LOCK, timeout=_WAIT_SECONDS)
    holder = folder / _HOLDER
    try:
        folder.mkdir(parents=True, exist_ok=True)
        require_locks(folder)
        lock.acquire()
    except Timeout as error:
        who = f" ({name})" if (name := holder_of(folder)) else ""
        raise UserError(
            f"Another run{who} is writing to {folder}. Wait for it, stop it, or set another output_dir."
        ) from error
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}. Set another output_dir.") from error
    try:
        write_text(holder, f"process {os.getpid()} on {socket.gethostname()}")
        yield
    finally:
        with suppress(OSError):
            holder.unlink()
        lock.release()


def holder_of(folder: Path) -> str | None:
    """Return the process that holds the folder's lock, or that was killed while it did."""
    try:
        return (folder / _HOLDER).read_text(errors="replace")
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_held(folder: Path) -> bool:
    """Return whether a process holds the folder's lock. Nothing is written, and no run is kept out.

    The lock is tried only while a holder is on record. So the try succeeds only after a kill, and a launch
    in that instant waits for it to end.
    """
    if holder_of(folder) is None:
        return False
    try:
        with (folder / _LOCK).open("rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        pass
    return False
