"""Digests that tell one target's weights from another's, down to a single bit."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

from filelock import FileLock

from eagle3_mla.atomic import write_text
from eagle3_mla.cache_folder import cache_folder
from eagle3_mla.console import progress
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.storage.safetensors_file import SafetensorsFile

_READERS = 8
_REMEMBERED_FROM = 1 << 26  # bytes; a smaller file is hashed about as fast as it is looked up


def weight_file_digests(files: Sequence[SafetensorsFile]) -> list[str]:
    """Return each file's digest.

    A large file is read once on each machine, and again only after it has been written to or replaced.
    """
    size = sum(file.path.stat().st_size for file in files)
    with progress("Hashing the target", size, "bytes") as bar, ThreadPoolExecutor(_READERS) as threads:
        digests = []
        for file, digest in zip(files, threads.map(_digest, files), strict=True):
            digests.append(digest)
            bar.advance(file.path.stat().st_size)
        return digests


def _digest(file: SafetensorsFile) -> str:
    def work() -> str:
        return f"{file.sampled_digest()}-{file.checksum()}"

    return work() if file.path.stat().st_size < _REMEMBERED_FROM else _remembered(file, work)


def _remembered(file: SafetensorsFile, work: Callable[[], str]) -> str:
    """Return the cached digest, or compute it.

    No program can set a file's change time, so an edit always shows in it.
    """
    status = file.path.stat()
    key = [str(file.path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
    note = cache_folder() / "weights" / fingerprint(key)
    with ExitStack() as held:
        with suppress(OSError, NotImplementedError):  # a cache that cannot be written only costs time
            note.parent.mkdir(parents=True, exist_ok=True)
            held.enter_context(FileLock(note.with_suffix(".lock")))  # the other ranks wait for one reading
            digest, _, check = note.read_text(errors="replace").partition(" ")
            if check == fingerprint(digest):
                return digest
        digest = work()
        with suppress(UserError, OSError):
            write_text(note, f"{digest} {fingerprint(digest)}")
        return digest
