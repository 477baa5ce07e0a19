"""The two ways in which a head drafts. Code outside `model/` asks the method, and never tests the config.

The loss and the drafter of each method are in tables keyed by `name`, in `train/` and `serving_eval/`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import ClassVar, Literal

from eagle3_mla.errors import UserError
from eagle3_mla.model.blocks.block_pass import BlockPass
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.block_config import BlockConfig
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.recipe.train import TrainSettings

DraftingPass = Unroll | BlockPass


@dataclass(frozen=True)
class DraftMethod(ABC):
    config: HeadConfig
    depth: int | None = None  # the drafts of a round, if training fixes their number
    mask_token: int | None = None
    markov_rank: int | None = None
    has_confidence: bool = False  # the head estimates each draft's acceptance
    selector_top_k: int = 0  # the best logits of a row, among which the head chooses

    name: ClassVar[Literal["autoregressive", "block"]]
    training_pass: ClassVar[Callable[..., DraftingPass]]
    drafts_trees: ClassVar[bool]
    averages_all_steps: ClassVar[bool]  # the loss is one mean over all drafts, not a sum of each step's mean

    @abstractmethod
    def trained_steps(self, settings: TrainSettings) -> int:
        """Return how many drafts in a row are trained."""

    @abstractmethod
    def anchor_stride(self, settings: TrainSettings) -> int:
        """Return the distance between the labels at which drafts start."""

    @abstractmethod
    def rows_per_label(self, settings: TrainSettings) -> float:
        """Return the draft rows that are computed for each supervised token."""

    @abstractmethod
    def check_settings(self, settings: TrainSettings) -> None:
        """Refuse the settings that belong to the other method."""

    @property
    def shares_prefixes(self) -> bool:
        """Whether samples that begin alike may share those tokens in a pack."""
        return True

    def with_depth(self, depth: int | None) -> HeadConfig:
        """Return the config for training at this depth, if one is given. The depth changes no weight."""
        return self.config

    def _refuse(self, settings: TrainSettings, key: str, advice: str) -> None:
        if key in settings.model_fields_set and getattr(settings, key) != getattr(TrainSettings(), key):
            raise UserError(f"train.{key} does not apply to {kind_of(self.config).a_head}. {advice}")


class Autoregressive(DraftMethod):
    """Each draft takes a pass of its own, as in EAGLE and MTP. Training unrolls those passes."""

    name = "autoregressive"
    training_pass = Unroll
    drafts_trees = True
    averages_all_steps = False

    def trained_steps(self, settings: TrainSettings) -> int:
        return settings.ttt_steps

    def anchor_stride(self, settings: TrainSettings) -> int:
        return 1

    def rows_per_label(self, settings: TrainSettings) -> float:
        return settings.ttt_steps

    def check_settings(self, settings: TrainSettings) -> None:
        self._refuse(settings, "anchor_every", "It is for block heads.")

    @property
    def shares_prefixes(self) -> bool:
        return self.config.layers == 1  # the layers before the last run on every token


class Block(DraftMethod):
    """One pass makes all drafts, as in DSpark and DFlash2."""

    name = "block"
    training_pass = BlockPass
    drafts_trees = False
    averages_all_steps = True

    @property
    def _block(self) -> BlockConfig:
        assert self.config.block
        return self.config.block

    def trained_steps(self, settings: TrainSettings) -> int:
        return self._block.drafts

    def anchor_stride(self, settings: TrainSettings) -> int:
        return settings.anchor_every

    def rows_per_label(self, settings: TrainSettings) -> float:
        return self._block.rows(self._block.drafts) / settings.anchor_every

    def check_settings(self, settings: TrainSettings) -> None:
        self._refuse(settings, "ttt_steps", "Its depth is draft.block_drafts.")
        self._refuse(settings, "image_input", "It sees an image through the target's states alone.")
        if settings.attention == "flash_attn":
            a_head = kind_of(self.config).a_head
            raise UserError(f"train.attention is flash_attn, which has no mask for {a_head}. Set it to auto.")

    def with_depth(self, depth: int | None) -> HeadConfig:
        return replace(self.config, block=replace(self._block, drafts=depth or self._block.drafts))


def method_of(config: HeadConfig) -> DraftMethod:
    if not (block := config.block):
        return Autoregressive(config)
    return Block(
        config,
        depth=block.drafts,
        mask_token=block.mask_token,
        markov_rank=block.markov.rank if block.markov else None,
        has_confidence=bool(block.markov and block.markov.confidence),
        selector_top_k=block.selector.top_k if block.selector else 0,
    )


def drafting_pass(
    head: Head, recompute: bool = False, compile: bool = False, attention: str = "auto"
) -> DraftingPass:
    """Return what drafts for the labels of a pack. The arguments are those of `Unroll`."""
    return type(method_of(head.config)).training_pass(head, recompute, compile, attention)
