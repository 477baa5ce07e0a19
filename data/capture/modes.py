"""Where training gets its features: from the store, from a rolling window, or straight from the target."""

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
from eagle3_mla.data.capture.backends.sharing import made_whole
from eagle3_mla.data.capture.checks import Inspector, warn_of_skipped
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.shards import fill
from eagle3_mla.data.features.fp8 import from_fp8, to_fp8
from eagle3_mla.data.features.sample import Features, ReadFeatures
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.locks import lock
from eagle3_mla.data.stores.sample_keys import Keys, same_tokens
from eagle3_mla.data.stores.tokens import Samples
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.machine import rank_device
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe

# Takes the head and the optimizer off the device for the length of a block. All ranks enter it together.
MakeRoom = Callable[[], AbstractContextManager[object]]


class Supply:
    """Features that were all captured before training."""

    def __init__(self, store: FeatureStore) -> None:
        self.store = store

    def ready(self, samples: np.ndarray, make_room: MakeRoom) -> None:
        """Every rank calls this with the samples of a window, before it asks for any of them."""

    def reader(self, samples: Sequence[int]) -> ReadFeatures:
        """For the samples of one step, in the order in which they will be read."""
        return self.store["train"].read

    def running_backend(self) -> Callable[[], Backend] | None:
        """Gives the back end that stays on the device while training, if there is one."""
        return None

    def close(self) -> None:
        """Let go of what is held in memory. What is on the disk stays, for a resumed run."""

    def finish(self) -> None:
        """Training is over: delete what was kept only for a resumed run."""


class _Capturing(Supply):
    """The target runs during training, for the samples that no other run has left in the store."""

    def __init__(self, job: Job, samples: Samples, store: FeatureStore) -> None:
        super().__init__(store)
        self.samples, self.job = samples, job
        self.stored = StoredFeatures(store, store.keys_of(samples))
        self.in_store = self.stored.present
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
        if not self.in_store[samples].all():
            self.backend()

    def running_backend(self) -> Callable[[], Backend] | None:
        return None if self.job.recipe.capture.uses_server else self.backend

    def reader(self, samples: Sequence[int]) -> ReadFeatures:
        if not (new := [index for index in samples if not self.in_store[index]]):
            return self.stored.read
        captured = list(
            made_whole(self.backend().run([self.samples[index] for index in new], lambda _: None))
        )
        warn_of_skipped("train", [new[place] for place in self.inspector.inspect(captured, "train", new)])
        found = {index: self._as_stored(item) for index, item in zip(new, captured, strict=True)}
        return lambda index, first_row: found[index] if index in found else self.stored.read(index, first_row)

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
        self._window: tuple[StoredFeatures, np.ndarray] | None = None

    def ready(self, samples: np.ndarray, make_room: MakeRoom) -> None:
        window, new = self._open(self.stored.keys[samples]), samples[~self.in_store[samples]]
        wanted = SampleSet.of(self.store, {"train": self.samples}).subset(new)
        with make_room():  # with a server too: a window takes long, and the run is saved before it
            if fill(window, wanted, self.inspector, self.backend):
                say(f"Captured a window of {sum(shard.tokens for shard in window.shards):,} tokens.")
            if not self.job.recipe.capture.uses_server:
                self.close()
        self._window = StoredFeatures(window, wanted.keys), new

    def reader(self, samples: Sequence[int]) -> ReadFeatures:
        assert self._window is not None
        window, held = self._window

        def read(index: int, first_row: int) -> Features:
            if self.in_store[index]:
                return self.stored.read(index, first_row)
            return window.read(int(np.searchsorted(held, index)), first_row)

        return read

    def finish(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)

    def _open(self, keys: Keys) -> FeatureStore:
        """The store of the window with these samples. The first rank to arrive deletes any other window."""
        with lock(self.store.folder, self.folder.name):
            with suppress(UserError):
                window = FeatureStore(self.folder)
                if window.settings == self.job.settings and same_tokens(window.index.keys, keys).all():
                    return window
            shutil.rmtree(self.folder, ignore_errors=True)
            return FeatureStore.create(self.folder, self.job.settings)


def open_supply(
    recipe: Recipe, samples: Samples, store: FeatureStore, target: ModelWeights | None = None
) -> Supply:
    if recipe.capture.mode == "stored":
        return Supply(store)
    job = Job(recipe, target or TargetSpec.of_recipe(recipe).open(), store.settings, rank_device())
    return (Rolling if recipe.capture.mode == "rolling" else Online)(job, samples, store)


def window_folder(recipe: Recipe) -> Path:
    """Runs that share a `capture.dir` each get a folder, named after a digest of their `output_dir`."""
    return recipe.features_dir / window_name(recipe.run_dir if recipe.capture.dir else None)


def window_name(run: Path | None) -> str:
    """None stands for the run whose own store it is."""
    return f"window-{fingerprint(str(run.resolve())) if run else 'current'}"
