"""The manifest of a feature store of version 1, which held the samples of one run, split by split."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from eagle3_mla.data.stores.sample_keys import Keys, concat_keys
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.tokens import Split
from eagle3_mla.manifest import fingerprint

ShardKeys = Callable[[], Mapping[str, Keys]]  # returns the keys of each shard that is present, by file name


@dataclass(frozen=True)
class MigratedStore:
    """A feature store's manifest in the current version, and what the old one held besides."""

    manifest: dict[str, Any]
    earlier_stamps: list[str]  # shards that carry one of these belong to the store too
    selection: Selection | None  # the samples of the run that made the store, if only the manifest lists them


def migrate_store(stored: Mapping[str, Any], shard_keys: ShardKeys) -> MigratedStore:
    """Return the current view of a manifest of any version."""
    manifest = dict(stored)
    old = manifest.get("format_1", {})  # some manifests of version 2 list the old shards here
    if manifest["version"] == 1:
        shards = manifest.pop("shards")
        settings = dict(manifest["settings"])
        stamp = fingerprint([settings, shards])
        old = {"stamp": stamp, "tokens": settings.pop("tokens"), "shards": shards}
        manifest |= {"version": 2, "settings": settings}
    if not old:
        return MigratedStore(manifest, [], None)
    manifest["format_1"] = {"stamp": old["stamp"]}
    selection = None
    if "shards" in old:
        selection = Selection(None, old["tokens"], partial(_split_keys, old["shards"], shard_keys))
    return MigratedStore(manifest, [old["stamp"]], selection)


def _split_keys(shards: Sequence[Mapping[str, Any]], shard_keys: ShardKeys, split: Split) -> Keys:
    """Return a split's keys. Zeros, which find nothing, stand for the samples of a shard that is absent."""
    present = shard_keys()
    return concat_keys(
        present.get(f"{split}-{shard['first']:09d}.safetensors", np.zeros((shard["count"], 2), np.uint64))
        for shard in shards
        if shard["split"] == split
    )
