"""Capturing the samples that a store lacks, together with whichever other processes do the same."""

from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path

from eagle3_mla.console import human_bytes, progress, warn
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.checks import Inspector, warn_of_skipped
from eagle3_mla.data.capture.claims import Claims
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.together import node_capture, serve_other_ranks
from eagle3_mla.data.capture.writing import capture_shards
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import SPLITS
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import free_disk, rank_count


def capture_missing(
    store: FeatureStore, requested: SampleSet, inspector: Inspector, start: Callable[[], Backend]
) -> bool:
    """Capture the missing samples, and return whether there were any. Only then is `start` called.

    All ranks of a run call this at the same points.
    """
    with node_capture(inspector.job):
        if missing := requested.missing_from(store):
            _capture_claims(store, missing.in_sharing_order(inspector.job.target.config), inspector, start)
    skipped = requested.subset(store.index.are_skipped(requested.keys))
    for number, split in enumerate(SPLITS):
        warn_of_skipped(split, skipped.indices[skipped.splits == number].tolist())
    return bool(missing)


def _capture_claims(
    store: FeatureStore, missing: SampleSet, inspector: Inspector, start: Callable[[], Backend]
) -> None:
    job = inspector.job
    check_disk(job, store, missing)
    backend = start()
    ranks = rank_count()
    shard_tokens = job.recipe.capture.shard_tokens
    claims = Claims(store, missing.keys, missing.lengths, missing.splits, shard_tokens, missing.shared)
    with (
        progress("Capture", missing.tokens, "tokens") as bar,
        closing(claims.groups(backend.tokens_per_call, ranks, partial(serve_other_ranks, job))) as groups,
    ):
        for group in groups:  # a rank sees only its own progress, and assumes the others keep pace
            shards = [missing.subset(indices) for indices in group]
            capture_shards(store, shards, inspector, backend, lambda done: bar.advance(done * ranks))
    store.refresh()


def check_disk(job: Job, store: FeatureStore, requested: SampleSet, extra_bytes: float = 0) -> None:
    """Refuse if the missing samples, and `extra_bytes` more bytes, do not fit on the disk."""
    settings = job.settings
    hidden = job.target.config.hidden_size
    size = FeatureSize.of(hidden, len(settings.aux_layers), settings.dtype, settings.fp8_aux)
    # Free space is read first, so a shard that another rank finishes in between is not counted twice.
    free = free_disk(store.folder) + _partial_bytes(store.folder)
    store.refresh()
    missing = requested.missing_from(store)
    need = missing.stored_bytes(size, job.recipe.capture.shard_tokens) + extra_bytes
    recording = job.recipe.recording_dir
    if need > free and recording.exists():
        warn(
            f"The states in {recording} take disk space until capture ends. Without them it runs the target."
        )
    require_disk(need, store.folder, free)


def require_disk(need: float, folder: Path, free: float) -> None:
    if need > free:
        raise UserError(
            f"The features need {human_bytes(need)} more, and {folder} has {human_bytes(free)} free. "
            "Free some space, set capture.dir to a larger disk, set capture.fp8_aux=true, or set "
            "capture.mode=rolling with a capture.disk_gb that fits. Finished shards are kept."
        )


def _partial_bytes(folder: Path) -> int:
    try:
        return sum(path.stat().st_size for path in folder.glob(".*.safetensors.*.partial"))
    except OSError:  # another rank has just moved its file into place
        return 0
