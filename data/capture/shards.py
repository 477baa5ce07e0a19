"""Capturing the samples that a store lacks, together with whichever other processes do the same."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from eagle3_mla.console import human_bytes, progress, warn
from eagle3_mla.data.capture.backends.interface import Backend, Job, group_by_tokens
from eagle3_mla.data.capture.backends.sharing import LatestStates, shared_under
from eagle3_mla.data.capture.checks import Inspector, warn_of_skipped
from eagle3_mla.data.capture.claims import Claims
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.prefixes import sharing_order
from eagle3_mla.data.stores.sample_keys import Keys, KeyTable, joined, keys_of
from eagle3_mla.data.stores.tokens import SPLITS, Sample, Samples, Split
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import free_disk, rank_count
from eagle3_mla.model.target.config import TargetConfig


@dataclass(frozen=True)
class Wanted:
    """Some samples of a token store. Each array has an entry for each of them."""

    source: Mapping[Split, Samples]
    splits: np.ndarray  # places in `SPLITS`
    indices: np.ndarray  # within the split
    keys: Keys
    lengths: np.ndarray
    labels: np.ndarray
    shared: np.ndarray  # the first tokens that are those of the sample before; see `in_sharing_order`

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
            np.zeros(sum(map(len, parts)), np.int64),
        )

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, place: int) -> Sample:
        return self.source[SPLITS[self.splits[place]]][self.indices[place]]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def subset(self, chosen: np.ndarray) -> "Wanted":
        columns = (self.splits, self.indices, self.keys, self.lengths, self.labels, self.shared)
        return Wanted(self.source, *(column[chosen] for column in columns))

    def in_sharing_order(self, config: TargetConfig) -> "Wanted":
        """Within each split, since no shard mixes them."""
        if not config.shares_prefixes:
            return self
        places, shared = [], []
        for split in range(len(SPLITS)):
            part = self.subset(members := np.flatnonzero(self.splits == split))
            order, lengths = sharing_order(part.__getitem__, len(part))
            places.append(members[order])
            shared.append(lengths)
        return replace(self.subset(np.concatenate(places)), shared=np.concatenate(shared))

    def tokens_saved(self, shard_tokens: int) -> int:
        """The shared ones, less those of each shard's first sample: a shard needs no other to be read."""
        shards = (
            group_by_tokens((self.lengths - self.shared).tolist(), shard_tokens) if self.shared.any() else ()
        )
        return int(self.shared.sum()) - sum(int(self.shared[shard.start]) for shard in shards)

    def stored_bytes(self, size: FeatureSize, shard_tokens: int) -> float:
        return size.total(self.tokens, int(self.labels.sum()), self.tokens_saved(shard_tokens))

    def distinct(self) -> "Wanted":
        return self.subset(KeyTable(self.keys).find(self.keys) == np.arange(len(self)))

    def absent_from(self, store: FeatureStore) -> "Wanted":
        """What capture has to do: a sample that comes twice is stored once."""
        return self.subset(store.index.find(self.keys) < 0).distinct()


def fill(store: FeatureStore, wanted: Wanted, inspector: Inspector, start: Callable[[], Backend]) -> bool:
    """Capture the missing samples, and return whether there were any. Only then is `start` called."""
    job = inspector.job
    if missing := wanted.absent_from(store):
        missing, shard_tokens = missing.in_sharing_order(job.target.config), job.recipe.capture.shard_tokens
        check_disk(job, store, missing)
        backend, ranks = start(), rank_count()
        claims = Claims(store, missing.keys, missing.lengths, missing.splits, shard_tokens, missing.shared)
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
        missing.stored_bytes(size, job.recipe.capture.shard_tokens) + besides,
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
    shared, latest = iter(shared_under(inspector.job.target.config, samples)), LatestStates()
    with closing(backend.run(samples, advance)) as captured:
        for shard in shards:
            features: list[Features] = []
            for item, common in zip(itertools.islice(captured, len(shard)), shared, strict=False):
                if common and not (features and features[-1].is_finite()):  # that one's rows are not stored
                    common = min(common, features[-1].first_row if features else 0)
                features.append(latest.take(item, common))
            skipped = inspector.inspect(features, SPLITS[shard.splits[0]], shard.indices.tolist())
            store.write(shard.keys, features, skipped)
            del features


def _half_written(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.glob(".*.safetensors.*/*"))
    except OSError:  # another rank has just moved its file into place
        return 0
