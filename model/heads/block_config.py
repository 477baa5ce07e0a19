"""What the config of a block head has beyond that of any head."""

from dataclasses import dataclass
from typing import ClassVar


@dataclass(frozen=True)
class AttentionMask:
    """What a block's row sees in one layer. By default: the whole context, and every row of its block."""

    window: int | None = None  # it sees nothing that lies this many positions before it, or more
    causal: bool = False  # it does not see the later rows of its block


@dataclass(frozen=True)
class Markov:
    """DSpark's parts: a low-rank bias on the logits from the token before, and a confidence head."""

    rank: int
    confidence: bool = True
    confidence_reads_token: bool = True


@dataclass(frozen=True)
class Convolution:
    taps: int
    group_size: int  # neighbouring channels that share the input-dependent part of a tap


@dataclass(frozen=True)
class Selector:
    rank: int
    top_k: int


@dataclass(frozen=True)
class BlockConfig:
    USUAL_DRAFTS: ClassVar[int] = 7

    drafts: int  # in a block of the length that was trained
    mask_token: int | None  # None in the config of a new head, until the training text is known
    anchor_drafts: bool  # the anchor's row makes the first draft; otherwise the block has one row more
    attention_masks: tuple[AttentionMask, ...]  # of each layer
    markov: Markov | None = None
    convolution: Convolution | None = None
    selector: Selector | None = None

    def rows(self, drafts: int) -> int:
        """Return the length of a block that makes so many drafts."""
        return drafts if self.anchor_drafts else drafts + 1
