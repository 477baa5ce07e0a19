"""Opening a file whatever its compression and text encoding."""

import bz2
import codecs
import gzip
import io
import lzma
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, TextIO

from eagle3_mla.errors import UserError

COMPRESSED_SUFFIXES = (".gz", ".bz2", ".xz", ".zst", ".zstd", ".zip")
# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def format_suffix(path: Path) -> str:
    """`.jsonl` for both `a.jsonl` and `a.JSONL.gz`."""
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED_SUFFIXES else name.suffix


@contextmanager
def open_bytes(path: Path) -> Iterator[Any]:
    """The decompressed bytes. Errors while reading them become a message that names the file."""
    try:
        with ExitStack() as stack:
            yield stack.enter_context(_decompress(stack.enter_context(path.open("rb")), path))
    except UnicodeError as error:
        raise UserError(f"{path} is not valid text ({error}). Save it as UTF-8.") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        cause = getattr(error, "strerror", None) or f"it is damaged or cut short ({error})"
        raise UserError(f"Cannot read {path}: {cause}.") from error


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    """Bytes that are not UTF-8 become lone surrogates, so they spoil their own row and no other."""
    with open_bytes(path) as file:
        encoding = _encoding(file.read(4))
    with open_bytes(path) as file:
        errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
        yield io.TextIOWrapper(file, encoding, errors)


def _decompress(file: io.BufferedReader, path: Path) -> Any:
    start = file.peek(6)
    if start.startswith(b"\x1f\x8b"):
        return gzip.open(file)
    if start.startswith(b"BZh") and start[4:6] in (b"1A", b"\x17r"):
        return bz2.open(file)
    if start.startswith(b"\xfd7zXZ"):
        return lzma.open(file)
    if start.startswith(b"\x28\xb5\x2f\xfd"):
        import pyarrow

        return pyarrow.CompressedInputStream(file, "zstd")
    if start.startswith(b"PK\x03\x04"):
        return _only_member(zipfile.ZipFile(file), path)
    return file


def _only_member(archive: zipfile.ZipFile, path: Path) -> Any:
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


def _encoding(start: bytes) -> str:
    for mark, encoding in _MARKS.items():
        if start.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of an ASCII first character.
    if len(start) >= 2 and (start[0] == 0) != (start[1] == 0):
        return "utf-16-be" if start[0] == 0 else "utf-16-le"
    return "utf-8-sig"
