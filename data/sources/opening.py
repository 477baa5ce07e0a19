"""Opening a file whatever its compression and text encoding."""

import io
import json
import os
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TextIO

from xopen import xopen

from eagle3_mla.errors import UserError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
_ZIP_START = b"PK\x03\x04"


def format_suffix(path: Path) -> str:
    """Return the suffix without compression, as in `.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[IO[bytes]]:
    """Yield the decompressed bytes. Errors while reading them become a message that names the file."""
    try:
        # Opened by its descriptor, the file has no name, so xopen goes by the contents and not the suffix.
        with open(os.open(path, os.O_RDONLY), "rb") as file, _decompressed(file, path) as contents:
            yield contents
    except UserError:
        raise
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text ({error}). Save it as UTF-8.") from error
    except Exception as error:  # each decompressor has errors of its own
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path}: {cause}.") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Open the file as text.

    In UTF-8, invalid bytes become lone surrogates, so that they spoil their own row and no other.
    """
    with open_bytes(path) as file:
        encoding = json.detect_encoding(file.read(4))
    with open_bytes(path) as file:
        yield io.TextIOWrapper(file, encoding, "surrogateescape" if "utf-8" in encoding else "strict")


def _decompressed(file: io.BufferedReader, path: Path) -> IO[bytes]:
    if file.peek().startswith(_ZIP_START):
        return _only_member(zipfile.ZipFile(file), path)
    return xopen(file, "rb", threads=0)


def _only_member(archive: zipfile.ZipFile, path: Path) -> IO[bytes]:
    names = [name for name in archive.namelist() if not name.endswith("/") and "__MACOSX" not in name]
    if len(names) != 1:
        raise UserError(
            f"{path} is an archive of {len(names)} files. Unpack it and give the folder; save a "
            "spreadsheet as CSV."
        )
    try:
        return archive.open(names[0])
    except (RuntimeError, NotImplementedError) as error:
        raise UserError(f"Cannot open {path} ({error}). Unpack it first.") from error
