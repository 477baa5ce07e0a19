"""Verifying and repairing a feature store, with its rolling windows."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from eagle3_mla.checksums import CHANGED, Part, file_checksum, size_of
from eagle3_mla.data.maintenance.store_contents import rolling_windows
from eagle3_mla.data.migrations.shards import write_checksums
from eagle3_mla.data.stores.features import FEATURES, FeatureStore
from eagle3_mla.data.stores.sample_keys import Keys, concat_keys
from eagle3_mla.data.stores.shard_file import ForeignShard, ShardFile, remove_shard, shard_paths
from eagle3_mla.data.stores.tokens import SPLITS
from eagle3_mla.errors import Damaged, UserError

_NEXT_LAUNCH = "the recipe's next launch"


def store_manifest_part(folder: Path) -> Iterator[Part]:
    """Yield the manifest's part.

    A manifest that none of the shards agrees with is blamed in their place, so that none is deleted.
    """

    def check() -> bool:
        verified = FEATURES.is_verified(folder)
        if _matches_no_shard(FeatureStore(folder)):
            raise Damaged(FEATURES.path(folder), "describes other settings than those of all the shards")
        return verified

    def restore() -> str:
        if FEATURES.copy_path(folder).exists():
            outcome = FEATURES.restore(folder)
            if not _matches_no_shard(FeatureStore(folder)):
                return outcome
        raise UserError("Restore the manifest that belongs to these shards, or choose another capture.dir.")

    return (replace(part, check=check, repair=restore) for part in FEATURES.parts(folder))


def _matches_no_shard(store: FeatureStore) -> bool:
    has_foreign = False
    for path in shard_paths(store.folder):
        try:
            ShardFile(path, store.stamps)
        except UserError as error:
            has_foreign |= isinstance(error, ForeignShard)
        else:
            return False
    return has_foreign


def store_parts(folder: Path) -> Iterator[Part]:
    for directory in (folder, *rolling_windows(folder)):
        try:
            store = FeatureStore(directory)
        except UserError:  # there are no features, or the manifest has been reported
            continue
        if directory == folder and _matches_no_shard(store):
            continue
        yield from (_shard(store, path) for path in sorted(shard_paths(directory)))
        yield from _selections(store)


def _shard(store: FeatureStore, path: Path) -> Part:
    def check() -> bool:
        (file := ShardFile(path, store.stamps)).verify()
        return file.has_checksums

    def delete() -> str:
        remove_shard(path)
        return _rewrite_index(store)

    def add_checksums() -> None:
        write_checksums(path, ShardFile(path, store.stamps).verify())

    return Part(path, size_of([path]), check, delete, add_checksums)


def _rewrite_index(store: FeatureStore) -> str:
    store.refresh()
    store.index.file.replace(store.shards)
    return f"taken out of the store; {_NEXT_LAUNCH} captures its samples again"


def _selections(store: FeatureStore) -> Iterator[Part]:
    """Yield the records of the runs' samples, and the shards of those samples that are gone."""

    def fail(path: Path) -> bool:
        file_checksum(path)  # raises another error for a file that cannot be read, which may be intact
        raise Damaged(path, CHANGED)

    def delete(path: Path) -> str:
        path.unlink()
        return f"deleted; {_NEXT_LAUNCH} writes it again"

    for path in store.selections.damaged():
        yield Part(path, 0, partial(fail, path), partial(delete, path))
    used: list[Keys] = []
    for selection in store.current_selections():
        with suppress(UserError):
            used += map(selection.keys, SPLITS)
    for damage in store.index.missing(concat_keys(used)):
        yield Part.known_damage(damage, partial(_rewrite_index, store))
