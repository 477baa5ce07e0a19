"""Token stores without the columns `sources` and `checksums`, and without checksums of their files.

Their digests cover every sample. So they are verified first, and no checksum is taken of damaged tokens.
"""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from eagle3_mla.checksums import CHANGED, file_checksum
from eagle3_mla.errors import Damaged

# A store's `details` have this key if its rows were read and split by rules that have changed since.
OUTDATED_RULES = "outdated_rules"
_ADVICE = "The recipe's next launch prepares the tokens again."


@dataclass(frozen=True)
class MigratedTokens:
    """A token store's manifest in the current version, and the columns that have no file yet."""

    manifest: dict[str, Any]
    added_columns: dict[str, NDArray[Any]]  # by file name


def migrate_tokens(folder: Path, stored: Mapping[str, Any]) -> MigratedTokens:
    """Return the current view of a store of any version. Only an old store's columns are read."""
    manifest = dict(stored)
    if stored["version"] > 1 and all("files" in entry for entry in stored["splits"].values()):
        return MigratedTokens(manifest, {})
    added: dict[str, NDArray[Any]] = {}
    manifest["splits"] = {}
    for split, entry in stored["splits"].items():
        columns: dict[str, NDArray[Any]] = {f"{split}.checksums": _verified_checksums(folder, split, entry)}
        on_disk = ["tokens", "mask", "lengths", "labels"]
        if stored["version"] == 1:
            columns[f"{split}.sources"] = np.zeros(entry["samples"], "<i4")
        else:
            on_disk.append("sources")
        files = {f"{split}.{name}": file_checksum(folder / f"{split}.{name}") for name in on_disk}
        files |= {name: xxh3_64_hexdigest(column.tobytes()) for name, column in columns.items()}
        manifest["splits"][split] = entry | {"files": files}
        added |= columns
    if stored["version"] == 1:
        details = stored["details"] | {OUTDATED_RULES: True}
        manifest |= {"version": 2, "source_names": ["data"], "details": details}
    return MigratedTokens(manifest, added)


def _verified_checksums(folder: Path, split: str, entry: Mapping[str, Any]) -> NDArray[np.uint64]:
    """Return the checksum of each sample, if together they have the split's digest."""
    sizes = {"tokens": 4 * entry["tokens"], "mask": entry["tokens"]}
    sizes |= dict.fromkeys(("lengths", "labels"), 8 * entry["samples"])
    paths = {name: folder / f"{split}.{name}" for name in sizes}
    for name, path in paths.items():
        if not path.is_file() or path.stat().st_size != sizes[name]:
            raise Damaged(path, "is missing or cut short", _ADVICE)
    lengths = np.fromfile(paths["lengths"], "<i8")
    labels = np.fromfile(paths["labels"], "<i8")
    if ((lengths < 0) | (lengths > entry["tokens"])).any():
        raise Damaged(paths["lengths"], CHANGED, _ADVICE)
    digest = hashlib.sha256()
    checksums = np.empty(len(lengths), "<u8")
    with paths["tokens"].open("rb") as tokens, paths["mask"].open("rb") as mask:
        for row, length in enumerate(lengths):
            sample = tokens.read(4 * length) + mask.read(length)
            digest.update(sample + length.tobytes() + labels[row].tobytes())
            checksums[row] = xxh3_64_intdigest(sample)
    if digest.hexdigest()[:16] != entry["digest"]:
        raise Damaged(folder / f"{split}.*", CHANGED, _ADVICE)
    return checksums
