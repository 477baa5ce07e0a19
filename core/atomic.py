"""Files and folders that appear whole or not at all."""

import errno
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from eagle3_mla.errors import UserError

PARTIAL_SUFFIX = ".partial"
_REMOVED_SUFFIX = ".removed"
_UMASK = os.umask(0o077)  # the umask can be read only by setting it
os.umask(_UMASK)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a scratch path to write; it replaces `path` if the block ends without an error."""
    scratch = path.with_name(f".{path.name}.{os.getpid()}{PARTIAL_SUFFIX}")
    with _explain_write_errors(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            _flush(scratch)
            os.replace(scratch, path)
        finally:
            scratch.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path, ours: Collection[str] = ()) -> Iterator[Path]:
    """Yield an empty scratch folder to fill; it replaces `path` if the block ends without an error.

    What else is in `path` is the user's, and stays. `ours` names further files that an earlier call wrote.
    """
    scratch = path.with_name(f".{path.name}{PARTIAL_SUFFIX}")
    replaced = path.with_name(f".{path.name}.replaced")
    with _explain_write_errors(path):
        shutil.rmtree(scratch, ignore_errors=True)
        scratch.mkdir(parents=True)
        try:
            yield scratch
            for file in scratch.rglob("*"):
                if file.is_file():
                    _flush(file)
            written = {*ours, *(file.name for file in scratch.iterdir())}
            if path.exists():
                _retire(replaced, path, written)  # left by a killed process
                path.rename(replaced)
            scratch.rename(path)
            _flush_names(path.parent)
            _retire(replaced, path, written)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def _retire(old: Path, new: Path, ours: Collection[str]) -> None:
    """Delete the folder `old`, once the user's files in it have moved to `new`."""
    if old.is_symlink():
        old.unlink()
    elif old.is_dir():
        for entry in [entry for entry in old.iterdir() if entry.name not in ours]:
            entry.rename(new / entry.name)
        shutil.rmtree(old, ignore_errors=True)


def remove_folder(path: Path, ours: Collection[str]) -> None:
    """Delete the files named `ours` from a folder, all at once even if interrupted. The user's files stay.

    The folder goes too, unless it holds any of those.
    """
    with _explain_write_errors(path):
        finish_removals(path.parent, ours)
        path.rename(path.with_name(f".{path.name}{_REMOVED_SUFFIX}"))
        finish_removals(path.parent, ours)


def finish_removals(parent: Path, ours: Collection[str]) -> None:
    """Complete the removals that `remove_folder` began in `parent`, even in a process that was killed."""
    for removed in parent.glob(f".*{_REMOVED_SUFFIX}"):
        original = removed.with_name(removed.name[1:].removesuffix(_REMOVED_SUFFIX))
        if not removed.is_symlink() and any(entry.name not in ours for entry in removed.iterdir()):
            original.mkdir(exist_ok=True)
        _retire(removed, original, ours)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def _flush(path: Path) -> None:
    """Give the file the usual permissions, and force it to the disk."""
    # safetensors writes files that only their owner can read, and a server often runs as somebody else.
    with suppress(OSError):
        path.chmod(0o666 & ~_UMASK)
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _flush_names(folder: Path) -> None:
    """Make a rename outlast a power cut, on the file systems that can."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _explain_write_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, IsADirectoryError, FileExistsError) as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
    except Exception as error:
        # safetensors reports a full disk in an exception of its own, with the system's words in it.
        full = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT))
        if not isinstance(error, UserError) and any(words in str(error) for words in full):
            raise UserError(
                f"The disk is full: {path} was not written. Free some space and run the same command "
                "again; finished work is kept."
            ) from error
        if isinstance(error, OSError) and error.errno == errno.EROFS:
            raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place.") from error
        raise
