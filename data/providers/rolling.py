"""Rolling features: one training window at a time, in a small store of its own inside the run's."""

import shutil
from contextlib import suppress
from typing import ClassVar

import numpy as np

from eagle3_mla.console import say
from eagle3_mla.data.batches.windows import Window
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.shards import capture_missing
from eagle3_mla.data.capture.window_folder import window_folder
from eagle3_mla.data.providers.provider import FeatureProvider, ProviderTraits
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.locks import lock
from eagle3_mla.data.stores.sample_keys import Keys, same_tokens
from eagle3_mla.errors import UserError


class RollingProvider(FeatureProvider):
    """A provider that captures each window to the disk, except for samples that the store already has."""

    traits: ClassVar = ProviderTraits(captures_ahead=False, offloads_trainer=True, uses_disk=True)
    _window_samples: np.ndarray | None = None  # the samples of the window that was acquired last
    _window: StoredFeatures  # the window's features, except those that the store has

    def holds(self, window: Window) -> bool:
        return self._window_samples is not None and np.array_equal(self._window_samples, window.samples)

    def acquire(self, window: Window) -> None:
        keys = self._stored.keys[window.samples]
        store = self._open(keys)
        is_new = ~self._in_store[window.samples]
        missing = SampleSet.of_indices("train", self.samples, self._stored.keys, window.samples[is_new])
        if capture_missing(store, missing, self._inspector, self._open_backend):
            say(f"Captured a window of {sum(shard.tokens for shard in store.shards):,} tokens.")
        self._release_device()
        self._window_samples = window.samples
        self._window = StoredFeatures(store, keys)
        self.skipped[window.samples[is_new]] = self._window.skipped[is_new]

    def finish(self) -> None:
        shutil.rmtree(window_folder(self.job.recipe), ignore_errors=True)

    def _on_disk(self, index: int) -> tuple[StoredFeatures, int]:
        if self._in_store[index]:
            return self._stored, index
        assert self._window_samples is not None
        return self._window, int(np.searchsorted(self._window_samples, index))

    def _open(self, keys: Keys) -> FeatureStore:
        """Open the store of the window with these samples. The first rank to arrive deletes any other."""
        folder = window_folder(self.job.recipe)
        with lock(self.store.folder, folder.name):
            with suppress(UserError):
                window = FeatureStore(folder)
                if window.settings == self.job.settings and same_tokens(window.index.keys, keys).all():
                    return window
            shutil.rmtree(folder, ignore_errors=True)
            return FeatureStore.create(folder, self.job.settings)
