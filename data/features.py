"""The feature store: the target's hidden states in memory-mapped safetensors shards.

The manifest is written first and lists every shard that the store will hold. A shard's file appears
whole or not at all, so the files present say how far a capture has come.
"""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle3_mla.atomic import atomic_file
from eagle3_mla.data.samples import SPLITS, Sample, Split
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat

FEATURES = StoredFormat("eagle3-mla features", 1)
_OPEN_SHARDS = 256  # well below the usual limit on open files


@dataclass(frozen=True)
class Features:
    """One sample and its states. A sample whose capture failed has an empty mask and no labels."""

    sample: Sample
    aux: Tensor  # [tokens, aux layers * hidden], in ascending layer order
    final: Tensor  # [labels, hidden]: after the final norm, at `sample.label_positions`


class FeatureSource(Protocol):
    """The features of one split, by the samples' indices in the token store."""

    def __getitem__(self, index: int) -> Features: ...


@dataclass(frozen=True)
class Shard:
    split: Split
    first: int  # the index of its first sample
    count: int
    tokens: int

    @property
    def file(self) -> str:
        return f"{self.split}-{self.first:09d}.safetensors"


@dataclass(frozen=True)
class FeatureSettings:
    """All that decides the states. It holds no path and no training setting, so a store can be shared."""

    tokens: Mapping[str, str]  # the digest of each split of the token store
    target_config: str  # a fingerprint
    target_weights: Mapping[str, str]  # a digest of each weight file
    target_dtype: str
    aux_layers: Sequence[int]
    dtype: str


class FeatureStore:
    def __init__(self, folder: Path) -> None:
        manifest = FEATURES.read(folder)
        self.folder = folder
        self.settings = FeatureSettings(**manifest["settings"])
        self.shards = [Shard(**entry) for entry in manifest["shards"]]
        self.splits = {split: StoredFeatures(self, split) for split in SPLITS}

    @classmethod
    def create(cls, folder: Path, settings: FeatureSettings, shards: Sequence[Shard]) -> "FeatureStore":
        content = {"settings": asdict(settings), "final_state": "after the final norm, at labels only"}
        FEATURES.write(folder, {**content, "shards": [asdict(shard) for shard in shards]})
        return cls(folder)

    def __getitem__(self, split: Split) -> "StoredFeatures":
        return self.splits[split]

    def missing(self) -> list[Shard]:
        """The shards that are absent or cut short."""
        return [shard for shard in self.shards if not _is_whole(self.folder / shard.file)]

    def write(self, shard: Shard, features: Sequence[Features]) -> None:
        dtype = getattr(torch, self.settings.dtype)
        tensors = {
            "lengths": torch.tensor([len(item.sample.tokens) for item in features]),
            "labels": torch.tensor([len(item.final) for item in features]),
            "tokens": torch.from_numpy(np.concatenate([item.sample.tokens for item in features])),
            "mask": torch.from_numpy(np.concatenate([item.sample.mask for item in features])),
            "aux": torch.cat([item.aux.to("cpu", dtype) for item in features]),
            "final": torch.cat([item.final.to("cpu", dtype) for item in features]),
        }
        with atomic_file(self.folder / shard.file) as scratch:
            save_file(tensors, scratch)


class StoredFeatures:
    """One split of a store."""

    def __init__(self, store: FeatureStore, split: Split) -> None:
        self._folder = store.folder
        self._shards = [shard for shard in store.shards if shard.split == split]
        self._firsts = [shard.first for shard in self._shards]
        self._open: OrderedDict[int, _OpenShard] = OrderedDict()

    def __len__(self) -> int:
        return sum(shard.count for shard in self._shards)

    def __getitem__(self, index: int) -> Features:
        number = bisect.bisect_right(self._firsts, index) - 1
        opened = self._open.pop(number, None) or _OpenShard(self._folder / self._shards[number].file)
        self._open[number] = opened
        if len(self._open) > _OPEN_SHARDS:
            self._open.popitem(last=False)
        return opened.read(index - self._firsts[number])


class _OpenShard:
    def __init__(self, path: Path) -> None:
        try:
            self._file: Any = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise UserError(
                f"{path} is missing or damaged. Run `eagle3-mla capture` to make it again."
            ) from error
        self._token_starts = [0, *itertools.accumulate(self._file.get_tensor("lengths").tolist())]
        self._label_starts = [0, *itertools.accumulate(self._file.get_tensor("labels").tolist())]

    def read(self, index: int) -> Features:
        span, labels = (
            slice(*starts[index : index + 2]) for starts in (self._token_starts, self._label_starts)
        )
        tokens, mask, aux = (self._file.get_tensor(name)[span] for name in ("tokens", "mask", "aux"))
        return Features(Sample(tokens.numpy(), mask.numpy()), aux, self._file.get_tensor("final")[labels])


def _is_whole(path: Path) -> bool:
    try:
        safe_open(path, "pt")
    except (SafetensorError, OSError):
        return False
    return True
