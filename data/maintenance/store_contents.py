"""What a store holds, and for which runs."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eagle3_mla.data.regenerate.answer_store import SHARED_ANSWERS, keyed_answers, shared_files, shared_folder
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FEATURES, FeatureStore
from eagle3_mla.data.stores.run_samples import store_folder
from eagle3_mla.data.stores.sample_keys import concat_keys
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.shard_file import shard_paths
from eagle3_mla.data.stores.tokens import SPLITS
from eagle3_mla.errors import UserError


@dataclass(frozen=True)
class RunUsage:
    run: str | None  # None for the run that made the store, where its folder is not known
    exists: bool
    train_samples: int
    held_out_samples: int
    stored_samples: int  # how many of those the store holds


@dataclass(frozen=True)
class FeatureContents:
    settings: FeatureSettings
    shards: int
    samples: int
    tokens: int
    bytes: int
    skipped_samples: int
    unused_samples: int  # in no run's latest selection
    unreadable_shards: list[str]
    window_bytes: int
    runs: list[RunUsage]


@dataclass(frozen=True)
class StoreContents:
    folder: str
    features: FeatureContents | None  # None where only answers have been stored so far
    answers: int
    answer_bytes: int


def open_store(path: Path) -> tuple[Path, FeatureStore | None]:
    """Return the folder of the store at `path`, or of the run there, and its features if it has any."""
    folder = store_folder(path.expanduser())
    if FEATURES.path(folder).exists():
        return folder, FeatureStore(folder)
    if not SHARED_ANSWERS.path(shared_folder(folder)).exists():
        raise UserError(f"{folder} holds no store. Name a run's features/, or the folder of a capture.dir.")
    return folder, None


def rolling_windows(folder: Path) -> list[Path]:
    """Return the rolling windows in a store."""
    return [
        path for path in folder.glob("window-*") if FEATURES.path(path).exists() and not path.is_symlink()
    ]


def shard_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in shard_paths(folder))


def store_contents(path: Path) -> StoreContents:
    folder, store = open_store(path)
    files = shared_files(folder)
    return StoreContents(
        str(folder),
        _features(store) if store else None,
        sum(1 for file in files for _ in keyed_answers(file).valid_lines()),
        sum(file.stat().st_size for file in files),
    )


def _features(store: FeatureStore) -> FeatureContents:
    shards = store.shards
    used = np.zeros(len(store.index), bool)

    def use(selection: Selection) -> RunUsage:
        train, held_out = map(selection.keys, SPLITS)
        positions = store.index.find(concat_keys([train, held_out]))
        used[positions[positions >= 0]] = True
        run = selection.run
        stored = int((positions >= 0).sum())
        return RunUsage(str(run) if run else None, not run or run.exists(), len(train), len(held_out), stored)

    runs = [use(selection) for selection in store.current_selections()]
    return FeatureContents(
        store.settings,
        len(shards),
        len(store.index),
        sum(shard.tokens for shard in shards),
        sum(shard.size for shard in shards),
        sum(len(shard.skipped) for shard in shards),
        int((~used).sum()),
        sorted({path.name for path in shard_paths(store.folder)} - {shard.file for shard in shards}),
        sum(map(shard_bytes, rolling_windows(store.folder))),
        runs,
    )
