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
    lock = FileLock(folder / ".lock", timeout=0)
    holder = folder / ".lock-holder"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        require_locks(folder)
        lock.acquire()
    except Timeout as error:
        who = f" ({holder.read_text(errors='replace')})" if holder.is_file() else ""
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
