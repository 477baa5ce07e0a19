"""Capturing the samples that a store lacks, together with whichever other processes do the same."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eagle3_mla.console import human_bytes, progress, warn
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.checks import Inspector, warn_of_skipped
from eagle3_mla.data.capture.claims import Claims
from eagle3_mla.data.stores.features import FeatureSize, FeatureStore
from eagle3_mla.data.stores.sample_keys import Keys, KeyTable, joined, keys_of
from eagle3_mla.data.stores.tokens import SPLITS, Sample, Samples, Split
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import free_disk, rank_count


@dataclass(frozen=True)
class Wanted:
    """Some samples of a token store. Each array has an entry for each of them."""

    source: Mapping[Split, Samples]
    splits: np.ndarray  # places in `SPLITS`
    indices: np.ndarray  # within the split
    keys: Keys
    lengths: np.ndarray
    labels: np.ndarray

    @classmethod
    def of(cls, store: FeatureStore | None, source: Mapping[Split, Samples]) -> "Wanted":
        parts = source.values()
        return cls(
            source,
            np.repeat([SPLITS.index(split) for split in source], [len(part) for part in parts]),
            np.concatenate([np.arange(len(part)) for part in parts]),
            joined(store.keys_of(part) if store else keys_of(part) for part in parts),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.labels for part in parts]),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, place: int) -> Sample:
        return self.source[SPLITS[self.splits[place]]][self.indices[place]]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def subset(self, chosen: np.ndarray) -> "Wanted":
        columns = (self.splits, self.indices, self.keys, self.lengths, self.labels)
        return Wanted(self.source, *(column[chosen] for column in columns))

    def distinct(self) -> "Wanted":
        return self.subset(KeyTable(self.keys).find(self.keys) == np.arange(len(self)))

    def absent_from(self, store: FeatureStore) -> "Wanted":
        """What capture has to do: a sample that comes twice is stored once."""
        return self.subset(store.index.find(self.keys) < 0).distinct()


def fill(store: FeatureStore, wanted: Wanted, inspector: Inspector, start: Callable[[], Backend]) -> bool:
    """Capture the missing samples, and return whether there were any. Only then is `start` called."""
    job = inspector.job
    if missing := wanted.absent_from(store):
        check_disk(job, store, missing)
        backend, ranks = start(), rank_count()
        claims = Claims(store, missing.keys, missing.lengths, missing.splits, job.recipe.capture.shard_tokens)
        with (
            progress("Capture", missing.tokens, "tokens") as bar,
            closing(claims.groups(backend.tokens_per_call, ranks)) as groups,
        ):
            for group in groups:  # a rank sees only its own progress, and assumes the others keep pace
                shards = [missing.subset(places) for places in group]
                _capture(store, shards, inspector, backend, lambda done: bar.advance(done * ranks))
        store.refresh()
    skipped = wanted.subset(store.index.are_skipped(wanted.keys))
    for number, split in enumerate(SPLITS):
        warn_of_skipped(split, skipped.indices[skipped.splits == number].tolist())
    return bool(missing)


def check_disk(job: Job, store: FeatureStore, wanted: Wanted, besides: float = 0) -> None:
    """Refuse if the missing samples, and `besides` more bytes, do not fit on the disk."""
    settings, hidden = job.settings, job.target.config.hidden_size
    size = FeatureSize.of(hidden, len(settings.aux_layers), settings.dtype, settings.fp8_aux)
    # Free space is read first, so a shard that another rank finishes in between is not counted twice.
    free = free_disk(store.folder) + _half_written(store.folder)
    store.refresh()
    missing = wanted.absent_from(store)
    need, recording = (
        size.total(missing.tokens, int(missing.labels.sum())) + besides,
        job.recipe.recording_dir,
    )
    if need > free and recording.exists():
        warn(f"The states in {recording} take room until capture ends. Without them it runs the target.")
    require_disk(need, store.folder, free)


def require_disk(need: float, folder: Path, free: float) -> None:
    if need > free:
        raise UserError(
            f"The features need {human_bytes(need)} more, and {folder} has {human_bytes(free)} free. "
            "Free some space, set capture.dir to a larger disk, set capture.fp8_aux=true, or set "
            "capture.mode=rolling with a capture.disk_gb that fits. Finished shards are kept."
        )


def _capture(
    store: FeatureStore,
    shards: Sequence[Wanted],
    inspector: Inspector,
    backend: Backend,
    advance: Callable[[int], None],
) -> None:
    samples = [shard[place] for shard in shards for place in range(len(shard))]
    with closing(backend.run(samples, advance)) as captured:
        for shard in shards:
            features = list(itertools.islice(captured, len(shard)))
            skipped = inspector.inspect(features, SPLITS[shard.splits[0]], shard.indices.tolist())
            store.write(shard.keys, features, skipped)
            del features


def _half_written(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.glob(".*.safetensors.*/*"))
    except OSError:  # another rank has just moved its file into place
        return 0
