"""How a family joins its layers. The resident and the streamed loop both drive this interface."""

from collections.abc import Sequence
from typing import Any, ClassVar, Protocol, Self

import torch
from torch import Tensor

from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.target.config import TargetConfig

# The most aux states of batches that wait on the device for their copy, where the stream is not that state.
STATES_IN_FLIGHT = 4


class Residual(Protocol):
    """What some tokens carry from layer to layer. Tensors are [rows, tokens, hidden].

    For each layer, call `before_attention`, `after_attention` and `add`. The streamed loop adds to `stream`
    in place instead of calling `add`.
    """

    # The stream between two layers is the aux state, and after the last layer the final norm's input.
    stream_is_aux_state: ClassVar[bool]
    stream: Tensor

    @classmethod
    def start(cls, config: TargetConfig, embedded: Tensor) -> Self: ...

    def view(self, tokens: slice) -> Self:
        """Return the residual of some of the tokens, in the same memory."""

    def move_to(self, device: torch.device) -> None: ...

    def before_attention(self, layer: Any) -> tuple[Tensor, Tensor]:
        """Return attention's normed input, and the layer's aux state."""

    def after_attention(self, layer: Any, attended: Tensor) -> Tensor:
        """Take attention's output, and return the feed-forward block's normed input."""

    def add(self, output: Tensor) -> None:
        """Take the feed-forward block's output."""

    def before_final_norm(self, output_weights: Sequence[Tensor]) -> Tensor:
        """Return what the final norm reads. The weights are those of `Family.output_shapes`."""

    def final(self, norm: RMSNorm, output_weights: Sequence[Tensor]) -> Tensor:
        """Return the final state, after the `norm`."""
