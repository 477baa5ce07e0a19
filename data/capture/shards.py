"""Capturing the shards that a store lacks, together with whichever other processes do the same."""

import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from eagle3_mla.console import human_bytes, progress, warn
from eagle3_mla.data.capture.backends.interface import Backend, Job, group_by_tokens
from eagle3_mla.data.capture.checks import Inspector, warn_of_skipped
from eagle3_mla.data.capture.shard_locks import claims
from eagle3_mla.data.stores.features import FeatureSize, FeatureStore, Shard
from eagle3_mla.data.stores.tokens import Samples, Split
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import free_disk, rank_count


@dataclass(frozen=True)
class Part:
    """The samples that one split of a store holds, in its order."""

    samples: Samples
    indices: np.ndarray

    @classmethod
    def whole(cls, samples: Samples) -> "Part":
        return cls(samples, np.arange(len(samples)))

    def of(self, shard: Shard) -> list[int]:
        return self.indices[shard.first : shard.first + shard.count].tolist()


Parts = Mapping[Split, Part]


def plan_shards(parts: Parts, shard_tokens: int) -> list[Shard]:
    shards = []
    for split, part in parts.items():
        lengths = part.samples.lengths[part.indices].tolist()
        for group in group_by_tokens(lengths, shard_tokens):
            shards.append(Shard(split, group.start, len(group), sum(lengths[group.start : group.stop])))
    return shards


def fill(store: FeatureStore, parts: Parts, inspector: Inspector, start: Callable[[], Backend]) -> bool:
    """Capture the missing shards, and return whether there were any. Only then is `start` called."""
    job = inspector.job
    shards = [shard for shard in store.shards if shard.split in parts]
    missing = store.missing(list(parts))
    if missing:
        check_disk(job, store, parts)
        backend, ranks = start(), rank_count()
        with (
            progress("Capture", _tokens(shards), "tokens", _tokens(shards) - _tokens(missing)) as bar,
            closing(claims(store, missing, backend.tokens_per_call, ranks)) as groups,
        ):
            for group in groups:  # a rank sees only its own progress, and assumes the others keep pace
                _capture(store, group, parts, inspector, backend, lambda done: bar.advance(done * ranks))
    for split in parts:
        skipped = (store.skipped(shard) or [] for shard in shards if shard.split == split)
        warn_of_skipped(split, list(itertools.chain.from_iterable(skipped)))
    return bool(missing)


def check_disk(job: Job, store: FeatureStore, parts: Parts, besides: float = 0) -> None:
    """Refuse if the missing shards, and `besides` more bytes, do not fit on the disk."""
    settings, hidden = job.settings, job.target.config.hidden_size
    size = FeatureSize.of(hidden, len(settings.aux_layers), settings.dtype, settings.fp8_aux)
    # Free space is read first, so a shard that another rank finishes in between is not counted twice.
    free = free_disk(store.folder) + _half_written(store.folder)
    missing = store.missing(list(parts))
    labels = sum(int(parts[s.split].samples.labels[parts[s.split].of(s)].sum()) for s in missing)
    need, recording = size.total(_tokens(missing), labels) + besides, job.recipe.recording_dir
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
    shards: Sequence[Shard],
    parts: Parts,
    inspector: Inspector,
    backend: Backend,
    advance: Callable[[int], None],
) -> None:
    samples = [parts[shard.split].samples[i] for shard in shards for i in parts[shard.split].of(shard)]
    with closing(backend.run(samples, advance)) as captured:
        for shard in shards:
            features = list(itertools.islice(captured, shard.count))
            skipped = inspector.inspect(features, shard.split, parts[shard.split].of(shard))
            store.write(shard, features, skipped)
            del features


def _tokens(shards: Iterable[Shard]) -> int:
    return sum(shard.tokens for shard in shards)


def _half_written(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.glob(".*.safetensors.*/*"))
    except OSError:  # another rank has just moved its file into place
        return 0
