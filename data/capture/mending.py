"""Capturing a shard again that training finds damaged. The rest of the store stays as it is."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from eagle3_mla.console import warn
from eagle3_mla.data.capture.backends.choice import open_backend
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.checks import Inspector
from eagle3_mla.data.capture.modes import MakeRoom
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.shards import fill
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.locks import announce, lock
from eagle3_mla.data.stores.sample_keys import joined, same_tokens
from eagle3_mla.data.stores.shard_file import LostSamples, remove_shard
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import Damaged
from eagle3_mla.model.machine import rank_device
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe

Result = TypeVar("Result")
Gather = Callable[[Any], list[Any]]  # gives every rank the values of all ranks
_MOST_REPAIRS = 2  # of one shard in one launch


class Mender:
    def __init__(
        self,
        recipe: Recipe,
        tokens: TokenStore,
        store: FeatureStore,
        target: ModelWeights | None = None,
        gather: Gather = lambda value: [value],
    ) -> None:
        self._recipe, self._tokens, self._store, self._target = recipe, tokens, store, target
        self._gather, self._repaired = gather, list[Path]()
        # Gives a back end that is on the device anyway, beside which a second might not fit.
        self.running_backend: Callable[[], Backend] | None = None

    def read(self, work: Callable[[], Result], make_room: MakeRoom) -> Result:
        """Do `work`, which reads features, until it meets no damage on any rank. Every rank calls this."""
        while True:
            result, lost = None, None
            try:
                result = work()
            except LostSamples as error:
                lost = error
            if not (found := {each.path: each for each in self._gather(lost) if each}):
                return result  # type: ignore[return-value]
            with make_room():
                self._capture_again(found.values())

    def _capture_again(self, lost: Iterable[LostSamples]) -> None:
        target = self._target or TargetSpec.of_recipe(self._recipe).open()
        job, shards = Job(self._recipe, target, self._store.settings, rank_device()), list(lost)
        for shard in shards:
            self._require_repairable(shard, target)
            warn(f"{shard.path} {shard.fault}. Its samples are captured again.")
        self._gather(None)  # no rank is still about to read them
        for shard in shards:
            with lock(shard.path.parent):
                remove_shard(shard.path)
        self._gather(None)  # or to delete what another has captured
        for folder in sorted({shard.path.parent for shard in shards}):  # the store, or a rolling window
            wanted = SampleSet.of(self._store, self._tokens.splits)
            keys = joined(shard.keys for shard in shards if shard.path.parent == folder)
            wanted = wanted.subset(np.flatnonzero(same_tokens(wanted.keys, keys)))
            with announce(folder, "capture"):
                start = partial(open_backend, job, int(wanted.lengths.max(initial=0)))
                fill(FeatureStore(folder), wanted, Inspector(job), self.running_backend or start)
        self._store.refresh()
        torch.cuda.empty_cache()

    def _require_repairable(self, shard: LostSamples, target: ModelWeights) -> None:
        self._repaired.append(shard.path)
        if self._repaired.count(shard.path) > _MOST_REPAIRS:
            advice = "It was captured again in vain, so the disk may be failing. The run is saved."
            raise Damaged(shard.path, shard.fault, advice)
        if not self._recipe.capture.uses_server and not target.is_on_disk():
            advice = f"The run is saved. On a machine that has the target's weights: {shard.advice}"
            raise Damaged(shard.path, shard.fault, advice)
