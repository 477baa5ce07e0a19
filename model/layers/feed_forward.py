"""The dense feed-forward block."""

import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.kernels.norm import is_training_eagerly
from eagle3_mla.model.kernels.swiglu import Gated
from eagle3_mla.model.layers.linear import Linear


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner)
        self.up_proj = Linear(width, inner)
        self.down_proj = Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(Gated.apply(gate, up) if is_training_eagerly(gate) else F.silu(gate) * up)
