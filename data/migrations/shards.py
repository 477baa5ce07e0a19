"""Feature shards of version 1, which lack the columns `keys`, `skipped` and `checksums`.

They may hold terabytes, so they are never rewritten. Their keys are computed once, for the store's index.
Checksums take a reading of all their states, so only `verify --repair` writes them, beside each shard.
"""

import json
import re
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from eagle3_mla.atomic import atomic_file
from eagle3_mla.data.stores.sample_keys import ANY_MASK, Keys, keys_of
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.storage.safetensors_file import SafetensorsFile

OLD_SHARD_NAME = re.compile(r"(?:train|held_out)-(\d{9})\.safetensors")  # a split, and its first sample


def added_columns(path: Path, file: SafetensorsFile) -> dict[str, Callable[[], np.ndarray]]:
    """Return a reader for each column that an old shard lacks. For a current shard that is none."""
    name = OLD_SHARD_NAME.fullmatch(path.name)
    if not name or "skipped" not in file.metadata:
        return {}
    skipped = partial(_skipped, file, int(name[1]))
    columns: dict[str, Callable[[], np.ndarray]] = {
        "skipped": skipped,
        "keys": lambda: _keys(file, skipped()),
    }
    if _checksums_path(path).exists():
        columns["checksums"] = partial(_checksums, path)
    return columns


def lacks_checksums(path: Path) -> bool:
    return bool(OLD_SHARD_NAME.fullmatch(path.name)) and not _checksums_path(path).exists()


def write_checksums(path: Path, checksums: Sequence[int]) -> None:
    """Store a checksum for each sample of the shard at `path`."""
    with atomic_file(_checksums_path(path)) as scratch:
        np.array(checksums, "<u8").tofile(scratch)


def remove_checksums(path: Path) -> None:
    _checksums_path(path).unlink(missing_ok=True)


def _checksums_path(path: Path) -> Path:
    return path.with_suffix(".checksums")


def _checksums(path: Path) -> np.ndarray:
    listed = _checksums_path(path).read_bytes()
    return np.frombuffer(listed, "<u8", len(listed) // 8)


def _skipped(file: SafetensorsFile, first: int) -> np.ndarray:
    """Return whether each sample was skipped. The metadata numbers those through their whole split."""
    return np.isin(first + np.arange(file.shape("lengths")[0]), json.loads(file.metadata["skipped"]))


def _keys(file: SafetensorsFile, skipped: np.ndarray) -> Keys:
    ends = np.cumsum(file.read("lengths").numpy())[:-1]
    tokens = np.split(file.read("tokens").numpy(), ends)
    masks = np.split(file.read("mask").numpy(), ends)
    keys = keys_of(map(Sample, tokens, masks))
    keys[skipped, 1] = ANY_MASK  # their masks were erased
    return keys
