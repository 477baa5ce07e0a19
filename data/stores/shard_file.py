"""One shard of a feature store: a safetensors file that appears whole and never changes.

docs/formats.md lists its tensors.
"""

import re
import shutil
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor
from xxhash import xxh3_64, xxh3_128_hexdigest

from eagle3_mla.atomic import PARTIAL_SUFFIX, atomic_file
from eagle3_mla.data.features.state_file import BrokenFile, StateFile
from eagle3_mla.data.migrations.shards import OLD_SHARD_NAME, added_columns, lacks_checksums, remove_checksums
from eagle3_mla.data.stores.sample_keys import Keys, joined
from eagle3_mla.errors import Damaged, UserError, raise_if_limit

SHARD_NAME = re.compile(rf"shard-[0-9a-f]{{32}}\.safetensors|{OLD_SHARD_NAME.pattern}")
_LEFTOVER = re.compile(rf"\.({SHARD_NAME.pattern})\.(writing|\d+{re.escape(PARTIAL_SUFFIX)})")
_REQUIRED = {"keys", "skipped", "lengths", "labels", "tokens", "mask", "aux", "final"}
_STATES = ("aux", "aux_scales")  # tensors with a row for each token that is not shared


@dataclass(frozen=True, eq=False)
class Shard:
    """What the index knows of a shard."""

    file: str
    size: int  # in bytes
    tokens: int  # that have aux states of their own
    keys: Keys
    skipped: Sequence[int]  # the rows of samples whose states were not finite


@dataclass(frozen=True)
class StoredSample:
    key: Keys  # [1, 2]
    tensors: dict[str, Tensor]  # its part of each tensor, in the stored type
    skipped: bool = False

    def checksum(self) -> int:
        digest = xxh3_64(self.key.tobytes() + bytes([self.skipped]))
        for name in sorted(self.tensors):
            if self.tensors[name].numel():
                digest.update(self.tensors[name].contiguous().view(torch.uint8).numpy().data)
        return digest.intdigest()


class UnreadableShard(Damaged):
    def __init__(self, path: Path, fault: str) -> None:
        repair = "Run `eagle3-mla verify --repair` on its store, and then" if path.exists() else "Run"
        super().__init__(path, fault, f"{repair} `eagle3-mla capture` to capture its samples again.")


class ForeignShard(UnreadableShard):
    """It lacks the stamp of the manifest's settings. Either of the two files may be the wrong one."""

    def __init__(self, path: Path) -> None:
        super().__init__(path, "was made with other settings")


class LostSamples(UnreadableShard):
    """A shard that failed while it was in use, with the keys of all its samples."""

    def __init__(self, path: Path, fault: str, keys: Keys) -> None:
        super().__init__(path, fault)
        self.keys = keys

    def __reduce__(self) -> tuple[Any, ...]:
        return LostSamples, (self.path, self.fault, self.keys)


class ShardFile:
    """An open shard. `stamps` are those of the store's settings, one of which it must carry."""

    def __init__(self, path: Path, stamps: Collection[str]) -> None:
        self.path = path
        try:
            self._file = StateFile(path)
        except (BrokenFile, FileNotFoundError) as error:
            raise_if_limit(error)
            raise UnreadableShard(path, "is missing or damaged") from error
        except OSError as error:
            raise_if_limit(error)
            raise UserError(f"Cannot read {path}: {error.strerror or error}.") from error
        if self._file.notes.get("settings") not in stamps:
            raise ForeignShard(path)
        self._added = added_columns(path, self._file)
        self._names = {*self._file.shapes, *self._added}
        if not self._names >= _REQUIRED or not ("checksums" in self._names or lacks_checksums(path)):
            raise UnreadableShard(path, "is damaged")
        self.lengths, self.labels = self._array("lengths"), self._array("labels")
        shares = "prefix_lengths" in self._names
        self.shared = self._array("prefix_lengths") if shares else np.zeros_like(self.lengths)
        if self.shared.shape != self.lengths.shape or self.shared[:1].any():
            raise UnreadableShard(path, "is damaged")
        self.own_lengths = self.lengths - self.shared
        for name, sizes in self._sizes().items():
            if [sizes.sum()] != self._file.shapes[name][:1]:
                raise UnreadableShard(path, "is damaged")
        self._checksums = self._array("checksums").tolist() if "checksums" in self._names else None

    @property
    def has_checksums(self) -> bool:
        return self._checksums is not None

    def verify(self) -> list[int]:
        """Read and verify every sample, and return their checksums."""
        keys = self.describe().keys
        return [self.read(row, keys[row : row + 1]).checksum() for row in range(len(keys))]

    def describe(self) -> Shard:
        keys = self._array("keys")
        if "keys" not in self._added and shard_name(keys) != self.path.name:
            raise UnreadableShard(self.path, "does not hold the samples that it is named after")
        skipped = np.flatnonzero(self._array("skipped")).tolist()
        return Shard(self.path.name, self._file.size, int(self.own_lengths.sum()), keys, skipped)

    def read(self, row: int, key: Keys) -> StoredSample:
        """The sample that the index has under `key`, as stored, and verified if the shard has checksums."""
        tensors = {name: self._tensor(name, _span(sizes, row)) for name, sizes in self._sizes().items()}
        sample = StoredSample(key, tensors, bool(self._array("skipped")[row : row + 1].any()))
        if self._checksums is not None and self._checksums[row : row + 1] != [sample.checksum()]:
            raise UnreadableShard(self.path, f"is damaged: its sample {row} does not match its checksum")
        return sample

    def read_from(self, position: int, row: int, keys: Keys) -> StoredSample:
        """A sample with its aux states from `position` on, shared or not. `keys` are the whole shard's."""
        sample, pieces = self.read(row, keys[row : row + 1]), []
        holder, stop = sample, int(self.lengths[row])
        while True:
            shared = int(self.shared[row])
            rows = slice(max(position - shared, 0), stop - shared)
            pieces.append({name: holder.tensors[name][rows] for name in _STATES if name in self._names})
            if shared <= position:
                break
            row, stop = int(np.flatnonzero(self.shared[:row] < shared)[-1]), shared
            holder = self.read(row, keys[row : row + 1])
        if len(pieces) > 1:
            pieces = [{name: torch.cat([piece[name] for piece in pieces[::-1]]) for name in pieces[0]}]
        return replace(sample, tensors=sample.tensors | pieces[0])

    def _sizes(self) -> dict[str, np.ndarray]:
        """The rows that each sample has in each tensor."""
        sizes = {"tokens": self.lengths, "mask": self.lengths, "final": self.labels}
        return sizes | {name: self.own_lengths for name in _STATES if name in self._names}

    def _array(self, name: str) -> np.ndarray:
        return self._tensor(name).numpy()

    def _tensor(self, name: str, rows: slice = slice(None)) -> Tensor:
        try:
            if name in self._added:
                return torch.tensor(self._added[name]()[rows])
            return self._file.read(name, rows)
        except BrokenFile as error:
            raise UnreadableShard(self.path, "is cut short, or its disk has failed") from error


def remove_shard(path: Path) -> None:
    path.unlink(missing_ok=True)
    remove_checksums(path)


def is_unverified(folder: Path, shard: Shard) -> bool:
    return lacks_checksums(folder / shard.file)


def shard_name(keys: Keys) -> str:
    return f"shard-{xxh3_128_hexdigest(keys.tobytes())}.safetensors"


def write_shard(folder: Path, samples: Sequence[StoredSample], stamp: str) -> Shard:
    keys = joined(sample.key for sample in samples)
    tensors = {name: torch.cat([sample.tensors[name] for sample in samples]) for name in samples[0].tensors}
    tensors |= {
        "lengths": torch.tensor([len(sample.tensors["tokens"]) for sample in samples]),
        "labels": torch.tensor([len(sample.tensors["final"]) for sample in samples]),
        "keys": torch.from_numpy(keys),
        "checksums": torch.from_numpy(np.array([sample.checksum() for sample in samples], np.uint64)),
        "skipped": torch.tensor([sample.skipped for sample in samples]),
    }
    shared = tensors["lengths"] - torch.tensor([len(sample.tensors["aux"]) for sample in samples])
    tensors |= {"prefix_lengths": shared} if shared.any() else {}
    # safetensors writes through a private file of a random name, so it gets a folder that can be found
    # again after a kill, and the shard gets the permissions that other users of the store need.
    path = folder / shard_name(keys)
    workspace = folder / f".{path.name}.writing"
    with atomic_file(path) as scratch:
        try:
            workspace.mkdir(exist_ok=True)
            save_file(tensors, workspace / "states", {"settings": stamp})
            (workspace / "states").rename(scratch)
        finally:
            shutil.rmtree(workspace, ignore_errors=True)
    skipped = [row for row, sample in enumerate(samples) if sample.skipped]
    return Shard(path.name, path.stat().st_size, len(tensors["aux"]), keys, skipped)


def shard_paths(folder: Path) -> list[Path]:
    """Every file that is named as a shard is, sound or not."""
    return [path for path in folder.glob("*.safetensors") if SHARD_NAME.fullmatch(path.name)]


def remove_leftovers(folder: Path, in_progress: Collection[str] = ()) -> None:
    """Delete what killed processes left half written. The shards named `in_progress` are spared."""
    for path in folder.glob(".*.safetensors.*"):
        if (found := _LEFTOVER.fullmatch(path.name)) and found[1] not in in_progress:
            if path.is_dir():
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink(missing_ok=True)


def _span(sizes: np.ndarray, row: int) -> slice:
    return slice(int(sizes[:row].sum()), int(sizes[: row + 1].sum()))
