"""Where training gets its features: from the store, from a rolling window, or straight from the target."""

import hashlib
import shutil
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from eagle3_mla.console import say
from eagle3_mla.data.capture.backends.choice import open_backend
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.checks import Inspector, warn_of_skipped
from eagle3_mla.data.capture.shard_locks import lock
from eagle3_mla.data.capture.shards import Part, Parts, fill, plan_shards
from eagle3_mla.data.stores.features import Features, FeatureSource, FeatureStore, from_fp8, to_fp8
from eagle3_mla.data.stores.tokens import Samples
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.machine import rank_device
from eagle3_mla.model.target.checkpoint import ModelWeights, open_target
from eagle3_mla.recipe import Recipe

# Takes the head and the optimizer off the device for the length of a block. All ranks enter it together.
MakeRoom = Callable[[], AbstractContextManager[object]]


class Supply:
    """Features that were all captured before training."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store

    def ready(self, samples: np.ndarray, make_room: MakeRoom) -> None:
        """Every rank calls this with the samples of a window, before it asks for any of them."""

    def features(self, samples: Sequence[int]) -> FeatureSource:
        return {index: self.store["train"][index] for index in samples}  # FP8 is widened once a sample

    def close(self) -> None:
        """Let go of what is held in memory. What is on the disk stays, for a resumed run."""

    def finish(self) -> None:
        """Training is over: delete what was kept only for a resumed run."""


class _Capturing(Supply):
    def __init__(self, job: Job, samples: Samples, store: FeatureStore) -> None:
        super().__init__(store)
        self.samples, self.job = samples, job
        self.inspector = Inspector(self.job)
        self._backend: Backend | None = None

    def backend(self) -> Backend:
        self._backend = self._backend or open_backend(self.job, int(self.samples.lengths.max()))
        return self._backend

    def close(self) -> None:
        self._backend = None
        torch.cuda.empty_cache()


class Online(_Capturing):
    """The target stays beside the head, or behind its server, and each rank captures what it trains on."""

    def ready(self, samples: np.ndarray, make_room: MakeRoom) -> None:
        self.backend()

    def features(self, samples: Sequence[int]) -> FeatureSource:
        if not samples:
            return {}
        captured = list(self.backend().run([self.samples[index] for index in samples], lambda tokens: None))
        warn_of_skipped("train", self.inspector.inspect(captured, "train", samples))
        return {index: self._as_stored(item) for index, item in zip(samples, captured, strict=True)}

    def _as_stored(self, item: Features) -> Features:
        """Round the aux states as a store would, so that online and stored training learn the same."""
        settings = self.job.settings
        if not settings.fp8_aux:
            return item
        return replace(item, aux=from_fp8(*to_fp8(item.aux, len(settings.aux_layers)), item.aux.dtype))


class Rolling(_Capturing):
    """One window at a time, as a small store of its own inside the run's."""

    def __init__(self, job: Job, samples: Samples, store: FeatureStore) -> None:
        super().__init__(job, samples, store)
        self.folder = window_folder(job.recipe)
        self._window: tuple[FeatureStore, np.ndarray] | None = None

    def ready(self, samples: np.ndarray, make_room: MakeRoom) -> None:
        parts: Parts = {"train": Part(self.samples, samples)}
        window = self._open(parts)
        with make_room():  # with a server too: a window takes long, and the run is saved before it
            if fill(window, parts, self.inspector, self.backend):
                say(f"Captured a window of {sum(shard.tokens for shard in window.shards):,} tokens.")
            if not self.job.recipe.capture.uses_server:
                self.close()
        self._window = window, samples

    def features(self, samples: Sequence[int]) -> FeatureSource:
        assert self._window is not None
        window, held = self._window
        places = np.searchsorted(held, samples).tolist()
        return {index: window["train"][place] for index, place in zip(samples, places, strict=True)}

    def finish(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _open(self, parts: Parts) -> FeatureStore:
        """The store of the window with these samples. The first rank to arrive deletes any other window."""
        chosen = hashlib.sha256(parts["train"].indices.tobytes()).hexdigest()
        settings = replace(self.job.settings, tokens={"train": fingerprint([self.samples.digest, chosen])})
        with lock(self.store.folder, self.folder.name):
            with suppress(UserError):
                if (window := FeatureStore(self.folder)).settings == settings:
                    return window
            shutil.rmtree(self.folder, ignore_errors=True)
            shards = plan_shards(parts, self.job.recipe.capture.shard_tokens)
            return FeatureStore.create(self.folder, settings, shards)


def open_supply(
    recipe: Recipe, samples: Samples, store: FeatureStore, target: ModelWeights | None = None
) -> Supply:
    if recipe.capture.mode == "stored":
        return Supply(store)
    job = Job(recipe, target or open_target(recipe), store.settings, rank_device())
    return (Rolling if recipe.capture.mode == "rolling" else Online)(job, samples, store)


def window_folder(recipe: Recipe) -> Path:
    """Runs that share a `capture.dir` each get a folder, named after a digest of their `output_dir`."""
    owner = fingerprint(str(recipe.run_dir.resolve())) if recipe.capture.dir else "current"
    return recipe.features_dir / f"window-{owner}"
