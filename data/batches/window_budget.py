"""What limits a training window: bytes on the disk, or tokens in host memory."""

from abc import ABC, abstractmethod

import numpy as np

from eagle3_mla.console import human_bytes
from eagle3_mla.data.features.size import TOKEN_BYTES, FeatureSize
from eagle3_mla.data.stores.tokens import Samples
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.capture import CaptureSettings

_HEADER_BYTES = 700  # a shard's header, counted for every sample, since one may have a shard to itself


class WindowBudget(ABC):
    capacity: float  # of one window
    shares: bool  # whether the target's states of a common prefix are the same for all samples

    @abstractmethod
    def unshared_size(self, samples: Samples) -> np.ndarray:
        """Return the size of each sample if it shares nothing."""

    @abstractmethod
    def sharing_savings(self, lengths: np.ndarray, shared: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        """Return what each sample saves by sharing that many tokens and vectors with the one before."""

    @abstractmethod
    def too_small(self, step: int) -> UserError:
        """Return the refusal of a step that exceeds the capacity."""


class DiskBudget(WindowBudget):
    """The budget of a rolling window, in bytes of shards: `capture.disk_gb`, less the held-out features."""

    def __init__(
        self, settings: CaptureSettings, target: TargetConfig, aux_count: int, held_out: Samples
    ) -> None:
        assert settings.disk_gb is not None
        self._settings = settings
        self._size = FeatureSize.of(target.hidden_size, aux_count, settings.dtype, settings.fp8_aux)
        self._held_out = int(self.unshared_size(held_out).sum())
        self.capacity = settings.disk_gb * 1e9 - self._held_out
        self.shares = target.shares_prefixes

    def unshared_size(self, samples: Samples) -> np.ndarray:
        states = samples.labels + samples.image_tokens
        return samples.lengths * self._size.per_token + states * self._size.per_label + _HEADER_BYTES

    def sharing_savings(self, lengths: np.ndarray, shared: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        # A shard's first sample has its prefix again. A shard is more than half full, on average.
        not_first = np.maximum(1 - 2 * (lengths - shared) / self._settings.shard_tokens, 0)
        return (
            shared * not_first * (self._size.per_token - TOKEN_BYTES)
            + vectors * not_first * self._size.per_label
        )

    def too_small(self, step: int) -> UserError:
        return UserError(
            f"capture.disk_gb={self._settings.disk_gb:g} is too small: the held-out features take "
            f"{human_bytes(self._held_out)} and one step up to {human_bytes(step)}. "
            "Raise it, or lower data.held_out or train.batch_labels."
        )


class TokenBudget(WindowBudget):
    """The budget of an online window, in tokens whose states are in the host memory of all ranks together."""

    def __init__(self, tokens: int, target: TargetConfig) -> None:
        self.capacity = tokens
        self.shares = target.shares_prefixes

    def unshared_size(self, samples: Samples) -> np.ndarray:
        return samples.lengths

    def sharing_savings(self, lengths: np.ndarray, shared: np.ndarray, vectors: np.ndarray) -> np.ndarray:
        return shared

    def too_small(self, step: int) -> UserError:
        return UserError(
            f"A window in host memory holds {self.capacity:,} tokens, and one step has up to {step:,}. Lower "
            "train.batch_labels, raise capture.window_tokens if there is memory for it, or set "
            "capture.mode=rolling with a capture.disk_gb."
        )
