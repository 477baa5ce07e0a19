"""The part of training's arithmetic and memory that depends on how the head drafts."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

from eagle3_mla.model.cost.stages import Stage
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.recipe.train import TrainSettings

_CONVOLUTION_BYTES = 44  # what the four plain convolutions of a layer keep, for each number of a row
_RECOMPUTED_TOKENS = 4096  # the tokens whose activations are recomputed at one time


@dataclass(frozen=True)
class RowFlops:
    """The floating-point operations for one row in each part of a head, forward and backward."""

    fc: float
    layers: float  # all of them
    keys: float  # the projections of one layer's keys and values


@dataclass(frozen=True)
class ActivationBytes:
    """What the backward pass needs of one token or of one draft row."""

    token: float  # before the layers
    keys: float  # of a token in one layer: keys, values, and a gradient that is being summed
    row: float  # in one layer
    row_keys: float  # those of `row` that stay when it is recomputed


@dataclass(frozen=True)
class MethodCost(ABC):
    head: HeadConfig
    settings: TrainSettings

    stage: ClassVar[Stage]

    @property
    def rows(self) -> float:
        """The draft rows that are computed for each supervised token."""
        return method_of(self.head).rows_per_label(self.settings)

    @property
    @abstractmethod
    def loss_rows(self) -> float:
        """The rows that get logits for each supervised token."""

    @property
    @abstractmethod
    def passes(self) -> int:
        """How often a pack goes through the layers."""

    @abstractmethod
    def products(self, flops: RowFlops, vocabulary: float) -> tuple[float, float]:
        """Return the operations for each token and for each label, without the logits."""

    @abstractmethod
    def queries(self) -> tuple[float, float]:
        """Return the attention queries for each token and for each label, summed over the layers."""

    @abstractmethod
    def activations(self, size: ActivationBytes, tokens: float, held_tokens: float, labels: float) -> float:
        """Return a pack's bytes. `held_tokens` includes those of earlier packs that it shares tokens with."""


class _AutoregressiveCost(MethodCost):
    """The cost of an autoregressive head. The layers before the last run step 0 on every token."""

    stage = "autoregressive training"

    @property
    def loss_rows(self) -> float:
        return self.rows

    @property
    def passes(self) -> int:
        return self.settings.ttt_steps

    def products(self, flops: RowFlops, vocabulary: float) -> tuple[float, float]:
        earlier = (self.head.layers - 1) / self.head.layers
        per_label = (self.rows - earlier) * flops.layers - flops.keys
        if not kind_of(self.head).reads_aux_states:  # its `fc` runs anew at each later step
            per_label += (self.rows - 1) * flops.fc
        return flops.fc + flops.keys + earlier * flops.layers, per_label

    def queries(self) -> tuple[float, float]:
        earlier = self.head.layers - 1
        return earlier, self.head.layers * self.rows - earlier

    def activations(self, size: ActivationBytes, tokens: float, held_tokens: float, labels: float) -> float:
        head = self.head
        per_token = size.token + size.row * (head.layers - 1)
        per_row = size.row * head.layers
        keys = tokens * size.keys * head.layers
        if not self.settings.recompute:
            return keys + held_tokens * per_token + labels * self.rows * per_row
        kept = held_tokens * (2 * len(head.aux_layers) + 4) * head.hidden_size
        kept += labels * self.rows * (8 * head.hidden_size + size.row_keys)
        return keys + kept + max(min(held_tokens, _RECOMPUTED_TOKENS) * per_token, labels * per_row)


class _BlockCost(MethodCost):
    """The cost of a block head. Each layer runs once, and a token of the context only makes keys in it."""

    stage = "block training"

    @property
    def loss_rows(self) -> float:
        """The slots of `DraftsByLabel` for each supervised token."""
        per_label = method_of(self.head).trained_steps(self.settings) / self.settings.anchor_every
        return math.ceil(per_label) * min(per_label, 1)

    @property
    def passes(self) -> int:
        return 1

    def products(self, flops: RowFlops, vocabulary: float) -> tuple[float, float]:
        markov = vocabulary * (method_of(self.head).markov_rank or 0)
        per_label = self.rows * flops.layers + (2 + 4 * self.loss_rows) * markov
        return flops.fc + flops.keys * self.head.layers, per_label

    def queries(self) -> tuple[float, float]:
        return 0, self.head.layers * self.rows

    def activations(self, size: ActivationBytes, tokens: float, held_tokens: float, labels: float) -> float:
        head = self.head
        per_row = size.row
        if head.block and head.block.convolution:
            per_row += _CONVOLUTION_BYTES * head.hidden_size
        layer = tokens * size.keys + labels * self.rows * per_row
        if self.settings.recompute:
            return (
                held_tokens * size.token + 2 * layer + labels * self.rows * 8 * head.hidden_size * head.layers
            )
        return held_tokens * size.token + layer * head.layers


def method_cost(head: HeadConfig, settings: TrainSettings) -> MethodCost:
    return {"autoregressive": _AutoregressiveCost, "block": _BlockCost}[method_of(head).name](head, settings)
