"""The dense feed-forward block."""

from torch import Tensor, nn

from eagle3_mla.model.kernels.decoding.products import gated_product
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

    def decode(self, x: Tensor, graph_safe: bool) -> Tensor:
        """Run the block on a few tokens, with no gradient.

        It never reads the host, whatever `graph_safe` says.
        """
        if self.gate_proj.packed is not None:
            return self(x)
        return self.down_proj(gated_product(x, self.gate_proj.weight, self.up_proj.weight))
