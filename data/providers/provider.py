"""The interface through which the training loop gets features, and the provider of stored features."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar, Protocol

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.batches.windows import RunSteps, Window
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.capture.checks import Inspector
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.together import release_weight_cache
from eagle3_mla.data.features.states import Destinations, StateFormat, StateReader
from eagle3_mla.data.providers.repair import ShardRepair
from eagle3_mla.data.providers.window_clock import WindowClock
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.shard_file import LostSamples
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.devices import DTYPES


class Peers(Protocol):
    """The ranks that train together."""

    rank: int
    count: int
    device: torch.device

    def gather(self, value: Any) -> list[Any]:
        """Return all ranks' values, in rank order."""


@dataclass(frozen=True)
class ProviderTraits:
    """What a kind of provider asks of the machine. `plan` prices a run by these."""

    captures_ahead: bool  # all samples are captured once, before training
    offloads_trainer: bool  # the trainer leaves the device while a window is captured
    uses_disk: bool  # the features that are trained on are written and read back

    @property
    def keeps_target(self) -> bool:
        """Whether the target, unless it is behind a server, stays on the device beside the head."""
        return not (self.captures_ahead or self.offloads_trainer)

    @property
    def holds_windows(self) -> bool:
        """Whether a whole window of features stays in host memory."""
        return self.offloads_trainer and not self.uses_disk


class FeatureProvider:
    """A provider of stored features. The loop acquires each of `windows()` in turn, and reads its steps.

    Every rank calls `acquire` and `repair` at the same points.
    """

    traits: ClassVar = ProviderTraits(captures_ahead=True, offloads_trainer=False, uses_disk=True)

    def __init__(
        self,
        job: Job,
        tokens: TokenStore,
        store: FeatureStore,
        steps: RunSteps,
        peers: Peers,
        start: Callable[[], Backend],
    ) -> None:
        """Locate the samples in the store. `start` opens the back end, if one turns out to be needed."""
        self.job = job
        self.tokens = tokens
        self.store = store
        self.steps = steps
        self.peers = peers
        self.samples = tokens["train"]
        settings = store.settings
        self.format = StateFormat(
            job.target.config.hidden_size, len(settings.aux_layers), DTYPES[settings.dtype], settings.fp8_aux
        )
        self._stored = StoredFeatures(store, store.keys_of(self.samples))
        self._in_store = self._stored.present
        if self.traits.offloads_trainer:
            # Another run may be filling the store, and the ranks must agree on what a window has to capture.
            self._in_store = np.logical_and.reduce(peers.gather(self._in_store))
        self.skipped = self._stored.skipped  # for each sample, whether it has states that are not finite
        # For each sample, the only rank that can read it, or `ANY_RANK`. None if all ranks can read all.
        self.owners: np.ndarray | None = None
        self._inspector = self._new_inspector()
        self._repair = ShardRepair(self._inspector, self._barrier)
        self._start = start
        self._backend: Backend | None = None

    @cached_property
    def clock(self) -> WindowClock:
        """The clock with which callers time `acquire`."""
        return WindowClock(self.steps.window_ends())

    def windows(self, steps: range) -> Iterator[Window]:
        return self.steps.windows(steps)

    def holds(self, window: Window) -> bool:
        """Return whether the window's steps can be read without `acquire`. It is the same on every rank."""
        return True

    def acquire(self, window: Window) -> None:
        """Capture a window in place of the one before, which no rank may still be reading."""

    def reader(self, samples: Sequence[int]) -> StateReader:
        """Return what reads these samples of one step. Afterwards `skipped` is known for them."""
        return self

    def read_into(self, index: int, destinations: Destinations) -> None:
        features, place = self._on_disk(index)
        features.read_into(place, destinations)

    def repair(self, lost: Sequence[LostSamples]) -> None:
        """Capture damaged shards again. The trainer must have left the device, as for `acquire`."""
        self._repair.run(lost, SampleSet.of(self.store, self.tokens.splits), self._open_backend)
        self.store.refresh()
        self._release_device()

    def non_finite(self, samples: Iterable[int]) -> list[int]:
        """Scan these samples, and return those that are not finite and not yet skipped.

        Capture scans what it gives, so they can only have come from a store of an early release.
        """
        found = []
        for index in samples:
            if self._is_on_disk(index) and not self.skipped[index]:
                features, place = self._on_disk(index)
                if not len(features[place].final):
                    found.append(index)
        return found

    def use_output_head(self, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Offer the trainer's copy of the target's output head, for the checks that run beside it."""

    def close(self) -> None:
        """Release what is held in memory. What is on the disk stays, for a resumed run."""
        self._backend = None
        release_weight_cache()
        torch.cuda.empty_cache()

    def finish(self) -> None:
        """Delete what was kept only for a resumed run. Call it when training is over."""

    def _is_on_disk(self, index: int) -> bool:
        return bool(self.traits.uses_disk or self._in_store[index])

    def _on_disk(self, index: int) -> tuple[StoredFeatures, int]:
        return self._stored, index

    def _new_inspector(self) -> Inspector:
        return Inspector(self.job)

    def _open_backend(self) -> Backend:
        self._backend = self._backend or self._start()
        return self._backend

    def _release_device(self) -> None:
        """Free the device for the trainer's return."""
        # A streamed target has left already, and has host memory that the next window will use again.
        comes_back = isinstance(self._backend, StreamedBackend) and self.traits.offloads_trainer
        if not (comes_back or self.job.recipe.capture.uses_server):
            self._backend = None
        torch.cuda.empty_cache()

    def _barrier(self) -> None:
        self.peers.gather(None)
