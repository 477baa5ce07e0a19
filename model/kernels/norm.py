"""RMS normalisation, alone or with the residual addition before it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import (
    TRITON,
    Operation,
    RandomInputs,
    Trial,
    in_triton,
    with_gradients,
)
from eagle3_mla.model.kernels.linear import compute_dtype


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    return _chosen(x, None, weight, eps)[0]


def add_rms_norm(x: Tensor, added: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Return the normed sum, and the sum itself in the weight's type: the residual stream."""
    return _chosen(x, added, weight, eps)


def _chosen(x: Tensor, added: Tensor | None, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Run the chosen version of the norm.

    Under autocast the normed result has the compute type, since matrix products read it.
    """
    result = compute_dtype(weight)
    switches = {"adds": added is not None, "training": weight.requires_grad}
    norm = choose(NORM, weight, forced=None, width=len(weight), input=x.dtype, result=result, **switches)
    return norm(x, added, weight, eps, result)


def _plain(
    x: Tensor, added: Tensor | None, weight: Tensor, eps: float, result: torch.dtype
) -> tuple[Tensor, Tensor]:
    x = x.to(weight.dtype) if added is None else x.to(weight.dtype) + added
    if x.is_cpu and is_training_eagerly(weight):
        return _CpuRMSNorm.apply(x, weight, eps).to(result), x
    return F.rms_norm(x, weight.shape, weight, eps).to(result), x


def is_training_eagerly(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled() and not torch.compiler.is_compiling()


class _CpuRMSNorm(torch.autograd.Function):
    """An RMS norm that saves only its input. On a CPU, PyTorch's own saves each step's result."""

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


def _trial(
    rand: RandomInputs, width: int, input: torch.dtype, result: torch.dtype, adds: bool, training: bool
) -> Trial:
    # Half of a wider tensor, as the latents and the aux states are.
    x = rand(rand.rows, 2 * width, dtype=input)[:, width:].requires_grad_(training)
    weight = rand(width, grad=training)
    added = rand(rand.rows, width, dtype=result, grad=training) if adds else None
    inputs = [x, weight] if added is None else [x, weight, added]
    outputs = 2 if adds else 1
    grads = [rand(rand.rows, width, dtype=result), rand(rand.rows, width)][:outputs]
    return lambda norm: with_gradients(norm(x, added, weight, 0.1, result)[:outputs], inputs, grads)


NORM = Operation("RMS norm", _plain, {TRITON: in_triton("norm", "norm")}, _trial)
