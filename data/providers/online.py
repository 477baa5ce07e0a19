"""Features that never touch the disk. Samples that another run has left in the store are read from there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.console import progress, say
from eagle3_mla.data.batches.windows import Window
from eagle3_mla.data.capture.backends.interface import ProgressCallback
from eagle3_mla.data.capture.checks import Inspector, warn_of_skipped
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.together import node_capture
from eagle3_mla.data.capture.writing import checked_groups
from eagle3_mla.data.features.states import Destinations, StateReader
from eagle3_mla.data.providers.exchange import ANY_RANK
from eagle3_mla.data.providers.host_features import HostFeatures
from eagle3_mla.data.providers.provider import FeatureProvider, ProviderTraits


@dataclass(frozen=True)
class _HostOrStored:
    in_memory: HostFeatures
    stored: StateReader

    def read_into(self, index: int, destinations: Destinations) -> None:
        (self.in_memory if index in self.in_memory else self.stored).read_into(index, destinations)


class _OnlineProvider(FeatureProvider):
    def _missing(self, samples: np.ndarray) -> SampleSet:
        """Return those of these samples that the store does not hold."""
        new = samples[~self._in_store[samples]]
        return SampleSet.of_indices("train", self.samples, self._stored.keys, new)

    def _capture(self, missing: SampleSet, advance: ProgressCallback) -> tuple[HostFeatures, list[int]]:
        """Return the features, and the samples that are not finite."""
        if not missing:
            return HostFeatures([], []), []
        ((features, failed),) = checked_groups([missing], self._inspector, self._open_backend(), advance)
        return HostFeatures(missing.indices.tolist(), features), missing.indices[failed].tolist()

    def _record_failures(self, captured: SampleSet, failed: Sequence[int]) -> None:
        warn_of_skipped("train", failed)
        self.skipped[captured.indices] = np.isin(captured.indices, failed)


class OnlineStepProvider(_OnlineProvider):
    """A provider with which each rank captures a step's samples when it trains on them.

    The target stays beside the head, or behind its server.
    """

    traits: ClassVar = ProviderTraits(captures_ahead=False, offloads_trainer=False, uses_disk=False)

    def reader(self, samples: Sequence[int]) -> StateReader:
        missing = self._missing(np.array(samples, np.int64))
        in_memory, failed = self._capture(missing, lambda tokens: None)
        self._record_failures(missing, failed)
        return _HostOrStored(in_memory, self._stored)

    def holds(self, window: Window) -> bool:
        return self._backend is not None or bool(self._in_store.all())

    def acquire(self, window: Window) -> None:
        self._open_backend()

    def use_output_head(self, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._inspector.output_head.use(parts)

    def _new_inspector(self) -> Inspector:
        return Inspector(self.job, tokens_between=self.job.recipe.capture.shard_tokens)

    def _release_device(self) -> None:
        torch.cuda.empty_cache()


class OnlineWindowProvider(_OnlineProvider):
    """A provider that keeps a training window in host memory. Each rank captures and holds a part of it."""

    traits: ClassVar = ProviderTraits(captures_ahead=False, offloads_trainer=True, uses_disk=False)
    _window_samples: np.ndarray | None = None  # the samples of the window that was acquired last
    _features = HostFeatures([], [])  # those that this rank captured

    def holds(self, window: Window) -> bool:
        return self._window_samples is not None and np.array_equal(self._window_samples, window.samples)

    def acquire(self, window: Window) -> None:
        self._drop_window()
        peers = self.peers
        missing = self._missing(window.samples).in_sharing_order(self.job.target.config)
        owners = _even_parts(missing.lengths - missing.shared, peers.count)
        local = missing.subset(owners == peers.rank)
        with node_capture(self.job), progress("Capture", missing.tokens, "tokens") as bar:
            self._features, failed = self._capture(local, lambda tokens: bar.advance(tokens * peers.count))
        self._release_device()
        self._record_failures(missing, [index for part in peers.gather(failed) for index in part])
        self._window_samples = window.samples
        if peers.count > 1:
            self.owners = np.full(len(self.samples), ANY_RANK, np.int32)
            self.owners[missing.indices] = owners
        if missing:
            say(f"Captured a window of {missing.tokens:,} tokens into host memory.")

    def reader(self, samples: Sequence[int]) -> StateReader:
        return _HostOrStored(self._features, self._stored)

    def close(self) -> None:
        self._drop_window()
        super().close()

    def _drop_window(self) -> None:
        self._window_samples = None
        self._features = HostFeatures([], [])


def _even_parts(sizes: np.ndarray, count: int) -> np.ndarray:
    """Return each item's number among `count` consecutive parts of about equal size."""
    middles = 2 * np.cumsum(sizes) - sizes
    return middles * count // max(2 * int(sizes.sum()), 1)
