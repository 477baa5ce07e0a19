"""Checksums of whole files. They are XXH3, which is faster than any disk."""

import hashlib
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from xxhash import xxh3_64

from eagle3_mla.errors import Damaged, UserError, raise_if_limit

Checksum = str | int  # a number is a CRC-32, which checkpoints of version 1 list
CHANGED = "is not as it was written"
MISSING = "is missing"


@dataclass(frozen=True)
class Part:
    """One thing that `eagle3-mla verify` verifies. Each format lists its parts beside its writer."""

    path: Path
    size: int  # the bytes that `check` reads
    check: Callable[[], bool]  # raises an error for damage, and returns whether there were checksums
    repair: Callable[[], str] | None = None  # returns what it did
    add_checksums: Callable[[], None] | None = None

    @classmethod
    def known_damage(cls, damage: Damaged, repair: Callable[[], str]) -> "Part":
        def fail() -> bool:
            raise damage

        return cls(damage.path, 0, fail, repair)


def size_of(paths: Iterable[Path]) -> int:
    return sum(path.stat().st_size for path in paths if path.is_file())


def file_checksum(path: Path, new_digest: Callable[[], Any] = xxh3_64) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, new_digest).hexdigest()
    except OSError as error:
        raise_if_limit(error)
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def file_fault(path: Path, expected: Checksum) -> str | None:
    """Return what is wrong with a file, as the end of a sentence that begins with its name."""
    if not path.is_file():
        return MISSING
    found = int(file_checksum(path, _Crc32), 16) if isinstance(expected, int) else file_checksum(path)
    return None if found == expected else CHANGED


def verify_files(folder: Path, checksums: Mapping[str, Checksum], advice: str) -> None:
    for name, expected in checksums.items():
        if fault := file_fault(folder / name, expected):
            raise Damaged(folder / name, fault, advice)


class _Crc32:
    value = 0

    def update(self, block: bytes) -> None:
        self.value = zlib.crc32(block, self.value)

    def hexdigest(self) -> str:
        return f"{self.value:08x}"
