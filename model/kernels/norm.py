"""RMS normalisation."""

from typing import Any

import torch
from torch import Tensor


def is_training_eagerly(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()


class CpuRMSNorm(torch.autograd.Function):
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
