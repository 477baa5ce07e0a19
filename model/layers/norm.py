"""The norm of every model here."""

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.norm import add_rms_norm, rms_norm


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return rms_norm(x, self.weight, self.eps)

    def add_and_norm(self, stream: Tensor, added: Tensor) -> tuple[Tensor, Tensor]:
        """Add a block's output to the residual stream. Returns the normed stream, and the stream."""
        return add_rms_norm(stream, added, self.weight, self.eps)
