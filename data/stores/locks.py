"""The locks between the processes that share a store's folder.

They are all file locks, which the system frees when their process ends, even by a kill.
"""

import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout

from eagle3_mla.errors import UserError
from eagle3_mla.output_lock import require_locks

Activity = Literal["capture", "regeneration"]


def locks_folder(folder: Path) -> Path:
    return folder / ".locks"


@contextmanager
def lock(folder: Path, name: str = "store") -> Iterator[None]:
    """Wait for a lock. The one named `store` guards the manifest, the index and all claims."""
    held = FileLock(locks_folder(folder) / f"{name}.lock")
    try:
        locks_folder(folder).mkdir(parents=True, exist_ok=True)
        require_locks(locks_folder(folder))
        held.acquire()
    except OSError as error:
        raise UserError(f"Cannot write in {folder}: {error.strerror}. Choose another place.") from error
    try:
        yield
    finally:
        held.release()


def is_locked(path: Path) -> bool:
    if not path.exists():
        return False
    try:
        with FileLock(path, timeout=0):
            return False
    except Timeout:
        return True
    except OSError as error:
        raise UserError(f"Cannot tell whether a process holds {path}: {error.strerror}.") from error


@contextmanager
def activity_lock(folder: Path, activity: Activity) -> Iterator[None]:
    """Keep the store from being pruned or replaced during the block. It first waits for a running prune."""
    name = f"{activity}-{uuid.uuid4().hex}"
    with ExitStack() as held:
        with lock(folder):
            for path in locks_folder(folder).glob(f"{activity}-*.lock"):
                if not is_locked(path):  # its process was killed
                    path.unlink(missing_ok=True)
            held.enter_context(lock(folder, name))
        held.callback((locks_folder(folder) / f"{name}.lock").unlink, missing_ok=True)
        yield


def require_idle(folder: Path, *activities: Activity) -> None:
    """Call it with the store's lock held, which keeps others from starting."""
    for activity in activities:
        if any(map(is_locked, locks_folder(folder).glob(f"{activity}-*.lock"))):
            raise UserError(f"A {activity} is running in {folder}. Wait for it, or stop it.")
