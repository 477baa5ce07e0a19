"""The feature store: the target's hidden states in memory-mapped safetensors shards.

The manifest is written first and lists every shard that the store will hold. A shard's file appears
whole or not at all, so the files present say how far a capture has come.
"""

import bisect
import json
import shutil
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from eagle3_mla.atomic import PARTIAL_SUFFIX, atomic_file
from eagle3_mla.data.stores.feature_identity import FeatureSettings, config_digest, weight_digests
from eagle3_mla.data.stores.tokens import SPLITS, Sample, Split
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat, fingerprint
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.staleness import Identity

FEATURES = StoredFormat("eagle3-mla features", 1)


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


class FeatureStore:
    def __init__(self, folder: Path) -> None:
        manifest = FEATURES.read(folder)
        self.folder = folder
        try:
            self.settings = FeatureSettings(**manifest["settings"])
            self.shards = [Shard(**entry) for entry in manifest["shards"]]
        except (KeyError, TypeError) as error:
            raise UserError(f"{FEATURES.path(folder)} is damaged ({error}). Delete {folder}.") from error
        self.stamp = fingerprint([manifest["settings"], manifest["shards"]])  # stored in each shard
        self.splits = {split: StoredFeatures(self, split) for split in SPLITS}

    @classmethod
    def create(cls, folder: Path, settings: FeatureSettings, shards: Sequence[Shard]) -> "FeatureStore":
        content = {"settings": asdict(settings), "final_state": "after the final norm, at labels only"}
        FEATURES.write(folder, {**content, "shards": [asdict(shard) for shard in shards]})
        return cls(folder)

    def __getitem__(self, split: Split) -> "StoredFeatures":
        return self.splits[split]

    def check_target(self, target: ModelWeights) -> None:
        """Refuse a target other than the one that gave these states."""
        stored = Identity({}, None, self.settings.target_config, self.settings.target_weights)
        if changes := Identity({}, None, config_digest(target), weight_digests(target)).changes_since(stored):
            raise UserError(
                f"The features in {self.folder} were not captured from {target.files.name}: {changes[0]}. "
                "Use the target that they came from, or capture them again."
            )

    def skipped(self, shard: Shard) -> list[int] | None:
        """The samples whose capture failed. None if the shard is absent, cut short or of another store."""
        try:
            notes = safe_open(self.folder / shard.file, "np").metadata() or {}
        except (SafetensorError, OSError):
            return None
        return json.loads(notes["skipped"]) if notes.get("settings") == self.stamp else None

    def missing(self, splits: Sequence[Split] = SPLITS) -> list[Shard]:
        return [shard for shard in self.shards if shard.split in splits and self.skipped(shard) is None]

    def write(self, shard: Shard, features: Sequence[Features], skipped: Sequence[int] = ()) -> None:
        dtype = DTYPES[self.settings.dtype]
        tensors = {
            "lengths": torch.tensor([len(item.sample.tokens) for item in features]),
            "labels": torch.tensor([len(item.final) for item in features]),
            "tokens": torch.from_numpy(np.concatenate([item.sample.tokens for item in features])),
            "mask": torch.from_numpy(np.concatenate([item.sample.mask for item in features])),
            "final": torch.cat([item.final.to("cpu", dtype) for item in features]),
        }
        if self.settings.fp8_aux:
            pairs = [to_fp8(item.aux.cpu(), len(self.settings.aux_layers)) for item in features]
            tensors["aux"], tensors["aux_scales"] = (torch.cat(part) for part in zip(*pairs, strict=True))
        else:
            tensors["aux"] = torch.cat([item.aux.to("cpu", dtype) for item in features])
        # safetensors writes through a private file of a random name, so it gets a folder that can be found
        # again after a kill, and the shard gets the permissions that other users of the store need.
        workspace = self.folder / f".{shard.file}.writing"
        with atomic_file(self.folder / shard.file) as scratch:
            try:
                workspace.mkdir(exist_ok=True)
                notes = {"settings": self.stamp, "skipped": json.dumps(list(skipped))}
                save_file(tensors, workspace / "states", notes)
                (workspace / "states").rename(scratch)
                shutil.copymode(FEATURES.path(self.folder), scratch)
            finally:
                shutil.rmtree(workspace, ignore_errors=True)

    def remove_leftovers(self, shard: Shard) -> None:
        """Delete what a killed process left half written of this shard."""
        shutil.rmtree(self.folder / f".{shard.file}.writing", ignore_errors=True)
        for leftover in self.folder.glob(f".{shard.file}.*{PARTIAL_SUFFIX}"):
            leftover.unlink()


class StoredFeatures:
    """One split of a store. A shard is mapped only while features from it are in use."""

    def __init__(self, store: FeatureStore, split: Split) -> None:
        self._folder, self._stamp = store.folder, store.stamp
        self._shards = [shard for shard in store.shards if shard.split == split]
        self._firsts = [shard.first for shard in self._shards]

    def __len__(self) -> int:
        return self._shards[-1].first + self._shards[-1].count if self._shards else 0

    def __getitem__(self, index: int) -> Features:
        if not 0 <= index < len(self):
            raise IndexError(index)
        shard = self._shards[bisect.bisect_right(self._firsts, index) - 1]
        file = self._open(self._folder / shard.file)
        span, labels = (_span(file.get_tensor(name), index - shard.first) for name in ("lengths", "labels"))
        tokens, mask, aux = (file.get_tensor(name)[span] for name in ("tokens", "mask", "aux"))
        final = file.get_tensor("final")[labels]
        if aux.element_size() == 1:
            aux = from_fp8(aux, file.get_tensor("aux_scales")[span], final.dtype)
        return Features(Sample(tokens.numpy().copy(), mask.numpy().copy()), aux, final)

    def _open(self, path: Path) -> Any:
        remedy = "Run `eagle3-mla capture` to make it again."
        try:
            file = safe_open(path, "pt")
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is missing or damaged. {remedy}") from error
        if (file.metadata() or {}).get("settings") != self._stamp:
            raise UserError(f"{path} was made with other settings. {remedy}")
        return file


def _span(sizes: Tensor, index: int) -> slice:
    start = int(sizes[:index].sum())
    return slice(start, start + int(sizes[index]))


_FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class FeatureSize:
    """The bytes that a store takes for each token, and for each label on top."""

    per_token: int
    per_label: int

    @classmethod
    def of(cls, hidden_size: int, aux_layers: int, dtype: str, fp8_aux: bool) -> "FeatureSize":
        state = hidden_size * DTYPES[dtype].itemsize
        return cls(4 + 1 + aux_layers * (hidden_size + 4 if fp8_aux else state), state)

    def total(self, tokens: float, labels: float) -> float:
        return tokens * self.per_token + labels * self.per_label


def to_fp8(aux: Tensor, layers: int) -> tuple[Tensor, Tensor]:
    """The values, and scales [tokens, layers]: sizes differ a hundredfold between tokens and layers."""
    states = aux.unflatten(-1, (layers, -1)).float()
    scales = (states.abs().amax(-1) / torch.finfo(_FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    return (states / scales[..., None]).to(_FP8).flatten(-2), scales


def from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    states = values.float().unflatten(-1, (scales.shape[-1], -1))
    return states.mul_(scales[..., None]).to(dtype).flatten(-2)
