"""One thing that is verified."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Part:
    path: Path
    size: int  # the bytes that `check` reads
    check: Callable[[], bool]  # raises an error for damage, and returns whether there were checksums
    repair: Callable[[], str] | None = None  # returns what it did
    add_checksums: Callable[[], None] | None = None


def size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())
