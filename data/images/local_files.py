"""Reading the file that a row names. A log is other people's text, so its paths stay inside its folder."""

import hashlib
import os
import stat
from collections.abc import Sequence
from pathlib import Path
from urllib.parse import unquote, urlsplit

from eagle3_mla.data.conversations.conversation import BadImage
from eagle3_mla.data.images.checking import MAX_IMAGE_BYTES, UNREADABLE, require_byte_count
from eagle3_mla.data.images.folder import STORED_REFERENCE
from eagle3_mla.errors import raise_if_limit

OUTSIDE = "image outside the data's folder (see data.image_folders)"
NOT_FOUND = "image not found (see data.image_folders)"


def read_local(reference: str, folders: Sequence[Path]) -> tuple[Path, bytes]:
    """Return the file and its bytes. A relative path is tried in each folder, and must end in one of them."""
    try:
        return _read_stored(reference, folders) or _read_inside(_as_path(reference), folders)
    except ValueError:  # it has a null character, or is a malformed URL
        raise BadImage(UNREADABLE, "it is no path") from None
    except OSError as error:
        raise_if_limit(error)
        raise BadImage(UNREADABLE, str(error.strerror)) from None


def _as_path(reference: str) -> str:
    if not reference.lower().startswith("file:"):
        return reference
    url = urlsplit(reference)
    return unquote(url.path if url.netloc == "localhost" else url.netloc + url.path)


def _read_stored(reference: str, folders: Sequence[Path]) -> tuple[Path, bytes] | None:
    """Read an image of the run whose answers are the data. Whoever names it knows its digest."""
    if not (folders and (stored := STORED_REFERENCE.fullmatch(reference))):
        return None
    path = Path(os.path.realpath(folders[0] / reference))
    if not path.is_file():
        raise BadImage(NOT_FOUND, "a run's answers need its folder images/ beside answers/")
    if hashlib.sha256(content := _read(path)).hexdigest() != stored[2]:
        raise BadImage(UNREADABLE, "it is not as it was written")
    return path, content


def _read_inside(name: str, folders: Sequence[Path]) -> tuple[Path, bytes]:
    roots = [Path(os.path.realpath(folder)) for folder in folders]
    spellings = dict.fromkeys([name, name.replace("\\", "/")])  # the data may have been made on Windows
    candidates = (_allowed(root / spelling, roots) for spelling in spellings for root in roots)
    allowed = list(filter(None, candidates))
    if not allowed:
        raise BadImage(OUTSIDE)
    if not (found := next(filter(os.path.exists, allowed), None)):
        raise BadImage(NOT_FOUND)
    return found, _read(found)


def _allowed(path: Path, roots: Sequence[Path]) -> Path | None:
    """Return the path with its links resolved, unless it leads out of the roots."""
    real = Path(os.path.realpath(path))
    if any(map(real.is_relative_to, roots)):
        return real
    # A snapshot in the Hub's cache is made of links to its repository's blobs.
    parent = Path(os.path.realpath(path.parent))
    repositories = (each.parent for each in parent.parents if each.name == "snapshots")
    is_blob = any(real.parent == repository / "blobs" for repository in repositories)
    return real if is_blob and any(map(parent.is_relative_to, roots)) else None


def _read(path: Path) -> bytes:
    found = path.stat()
    if not stat.S_ISREG(found.st_mode):  # opening a pipe would wait for ever
        raise BadImage(UNREADABLE, "it is no plain file")
    require_byte_count(found.st_size)
    with path.open("rb") as file:
        return file.read(MAX_IMAGE_BYTES + 1)
