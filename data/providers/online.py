"""Features that never touch the disk. Samples that another run has left in the store are read from there."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.console import progress, say
from eagle3_mla.data.batches.windows import Window
from eagle3_mla.data.capture.backends.interface import Advance
from eagle3_mla.data.capture.checks import Inspector, warn_of_skipped
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.together import together
from eagle3_mla.data.capture.writing import checked_groups
from eagle3_mla.data.features.states import Destinations, StateReader
from eagle3_mla.data.providers.exchange import ANY_RANK
from eagle3_mla.data.providers.held_features import HeldFeatures
from eagle3_mla.data.providers.provider import FeatureProvider, Traits


@dataclass(frozen=True)
class _HeldOrStored:
    held: HeldFeatures
    stored: StateReader

    def read_into(self, index: int, destinations: Destinations) -> None:
        (self.held if index in self.held else self.stored).read_into(index, destinations)


class _Online(FeatureProvider):
    def _lacking(self, samples: np.ndarray) -> SampleSet:
        """Return those of these samples that the store does not hold."""
        new = samples[~self._in_store[samples]]
        return SampleSet.of_indices("train", self.samples, self._stored.keys, new)

    def _capture(self, wanted: SampleSet, advance: Advance) -> tuple[HeldFeatures, list[int]]:
        """Return the features, and the samples that are not finite."""
        if not wanted:
            return HeldFeatures([], []), []
        ((features, failed),) = checked_groups([wanted], self._inspector, self._open_backend(), advance)
        return HeldFeatures(wanted.indices.tolist(), features), wanted.indices[failed].tolist()

    def _note_failures(self, captured: SampleSet, failed: Sequence[int]) -> None:
        warn_of_skipped("train", failed)
        self.left_out[captured.indices] = np.isin(captured.indices, failed)


class OnlineStepProvider(_Online):
    """The target stays beside the head, or behind its server, and each rank captures what it trains on."""

    traits: ClassVar = Traits(captures_ahead=False, takes_turns=False, uses_disk=False)

    def reader(self, samples: Sequence[int]) -> StateReader:
        wanted = self._lacking(np.array(samples, np.int64))
        held, failed = self._capture(wanted, lambda tokens: None)
        self._note_failures(wanted, failed)
        return _HeldOrStored(held, self._stored)

    def holds(self, window: Window) -> bool:
        return self._backend is not None or bool(self._in_store.all())

    def acquire(self, window: Window) -> None:
        self._open_backend()

    def use_output_head(self, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
        self._inspector.output_head.use(parts)

    def _new_inspector(self) -> Inspector:
        return Inspector(self.job, tokens_between=self.job.recipe.capture.shard_tokens)

    def _leave_device(self) -> None:
        torch.cuda.empty_cache()


class OnlineWindowProvider(_Online):
    """A window stays in host memory while it is trained on. Each rank captures and holds a part of it."""

    traits: ClassVar = Traits(captures_ahead=False, takes_turns=True, uses_disk=False)
    _held: np.ndarray | None = None  # the samples of the window that was acquired last
    _features = HeldFeatures([], [])  # those that this rank captured

    def holds(self, window: Window) -> bool:
        return self._held is not None and np.array_equal(self._held, window.samples)

    def acquire(self, window: Window) -> None:
        self._drop_window()
        peers = self.peers
        wanted = self._lacking(window.samples).in_sharing_order(self.job.target.config)
        owners = _even_parts(wanted.lengths - wanted.shared, peers.count)
        mine = wanted.subset(owners == peers.rank)
        with together(self.job), progress("Capture", wanted.tokens, "tokens") as bar:
            self._features, failed = self._capture(mine, lambda tokens: bar.advance(tokens * peers.count))
        self._leave_device()
        self._note_failures(wanted, [index for part in peers.gather(failed) for index in part])
        self._held = window.samples
        if peers.count > 1:
            self.owners = np.full(len(self.samples), ANY_RANK, np.int32)
            self.owners[wanted.indices] = owners
        if wanted:
            say(f"Captured a window of {wanted.tokens:,} tokens into host memory.")

    def reader(self, samples: Sequence[int]) -> StateReader:
        return _HeldOrStored(self._features, self._stored)

    def close(self) -> None:
        self._drop_window()
        super().close()

    def _drop_window(self) -> None:
        self._held = None
        self._features = HeldFeatures([], [])


def _even_parts(sizes: np.ndarray, count: int) -> np.ndarray:
    """Return each item's number among `count` consecutive parts of about equal size."""
    middles = 2 * np.cumsum(sizes) - sizes
    return middles * count // max(2 * int(sizes.sum()), 1)
