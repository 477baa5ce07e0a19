"""The gate of a SwiGLU block."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Gated(torch.autograd.Function):
    """silu(gate) * up, without keeping silu(gate): the widest activation of the layer."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
