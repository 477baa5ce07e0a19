"""The dense feed-forward block."""

from torch import Tensor, nn

from eagle3_mla.model.kernels.swiglu import swiglu
from eagle3_mla.model.layers.linear import Linear


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner)
        self.up_proj = Linear(width, inner)
        self.down_proj = Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(swiglu(self.gate_proj(x), self.up_proj(x)))
