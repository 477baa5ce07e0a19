"""The norm and the feed-forward block of every model here."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.kernels.linear import Linear


class RMSNorm(nn.Module):
    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        x = x.to(self.weight.dtype)
        if x.is_cpu and _is_training_eagerly(self.weight):
            return _CpuRMSNorm.apply(x, self.weight, self.eps)
        return F.rms_norm(x, self.weight.shape, self.weight, self.eps)


class SwiGLU(nn.Module):
    def __init__(self, width: int, inner: int) -> None:
        super().__init__()
        self.gate_proj = Linear(width, inner)
        self.up_proj = Linear(width, inner)
        self.down_proj = Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.gate_proj(x), self.up_proj(x)
        return self.down_proj(_Gated.apply(gate, up) if _is_training_eagerly(gate) else F.silu(gate) * up)


def _is_training_eagerly(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()


class _CpuRMSNorm(torch.autograd.Function):
    """On a CPU, PyTorch composes the norm of several operations and keeps the result of each."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (x.norm(dim=-1, keepdim=True).square() / x.shape[-1] + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        normed = x * scale
        product = grad * normed
        grad_x = None
        if ctx.needs_input_grad[0]:
            along = (product @ weight).unsqueeze(-1) / x.shape[-1]
            grad_x = normed.mul_(-along).addcmul_(grad, weight).mul_(scale)
        return grad_x, product.flatten(0, -2).sum(0), None


class _Gated(torch.autograd.Function):
    """silu(gate) * up, without keeping silu(gate): the widest activation of the layer."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)
