"""Capturing a shard again that training finds damaged. The rest of the store stays as it is."""

from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from eagle3_mla.console import warn
from eagle3_mla.data.capture.backends.interface import Backend
from eagle3_mla.data.capture.checks import Inspector
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.shards import capture_missing
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.locks import activity_lock, lock
from eagle3_mla.data.stores.sample_keys import concat_keys, same_tokens
from eagle3_mla.data.stores.shard_file import LostSamples, remove_shard
from eagle3_mla.errors import Damaged

_MAX_REPAIRS = 2  # of one shard in one launch


class ShardRepair:
    def __init__(self, inspector: Inspector, barrier: Callable[[], None]) -> None:
        self._inspector = inspector
        self._barrier = barrier
        self._repaired: list[Path] = []

    def run(self, lost: Sequence[LostSamples], wanted: SampleSet, start: Callable[[], Backend]) -> None:
        """Replace these shards by new ones with their `wanted` samples. Every rank calls this."""
        for shard in lost:
            self._require_repairable(shard)
            warn(f"{shard.path} {shard.fault}. Its samples are captured again.")
        self._barrier()  # no rank is still about to read them
        for shard in lost:
            with lock(shard.path.parent):
                remove_shard(shard.path)
        self._barrier()  # no rank is still about to delete what another captures
        for folder in sorted({shard.path.parent for shard in lost}):  # the store, or a rolling window
            keys = concat_keys(shard.keys for shard in lost if shard.path.parent == folder)
            needed = wanted.subset(np.flatnonzero(same_tokens(wanted.keys, keys)))
            with activity_lock(folder, "capture"):
                capture_missing(FeatureStore(folder), needed, self._inspector, start)

    def _require_repairable(self, shard: LostSamples) -> None:
        job = self._inspector.job
        self._repaired.append(shard.path)
        if self._repaired.count(shard.path) > _MAX_REPAIRS:
            advice = "It was captured again in vain, so the disk may be failing. The run is saved."
            raise Damaged(shard.path, shard.fault, advice)
        if not job.recipe.capture.uses_server and not job.target.is_on_disk():
            advice = f"The run is saved. On a machine that has the target's weights: {shard.advice}"
            raise Damaged(shard.path, shard.fault, advice)
