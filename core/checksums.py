"""Checksums of whole files. They are XXH3, which is faster than any disk."""

import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

from xxhash import xxh3_64

from eagle3_mla.errors import Damaged, UserError, raise_if_limit

Checksum = str | int  # a number is a CRC-32
CHANGED, MISSING = "is not as it was written", "is missing"


def blocks_of(path: Path) -> Iterator[bytes]:
    try:
        with path.open("rb") as file:
            while block := file.read(1 << 22):
                yield block
    except OSError as error:
        raise_if_limit(error)
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def file_checksum(path: Path) -> str:
    digest = xxh3_64()
    for block in blocks_of(path):
        digest.update(block)
    return digest.hexdigest()


def file_fault(path: Path, expected: Checksum) -> str | None:
    """What is wrong with a file, as the end of a sentence that begins with its name."""
    if not path.is_file():
        return MISSING
    found: Callable[[Path], Checksum] = _crc32 if isinstance(expected, int) else file_checksum
    return None if found(path) == expected else CHANGED


def verify_files(folder: Path, checksums: Mapping[str, Checksum], advice: str) -> None:
    for name, expected in checksums.items():
        if fault := file_fault(folder / name, expected):
            raise Damaged(folder / name, fault, advice)


def _crc32(path: Path) -> int:
    value = 0
    for block in blocks_of(path):
        value = zlib.crc32(block, value)
    return value
