"""The gate of a SwiGLU block."""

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
from eagle3_mla.model.kernels.norm import is_training_eagerly


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """Return silu(gate) * up. The two may be halves of one tensor."""
    return choose(SWIGLU, gate, width=gate.shape[-1], training=gate.requires_grad)(gate, up)


def _plain(gate: Tensor, up: Tensor) -> Tensor:
    return _Gated.apply(gate, up) if is_training_eagerly(gate) else F.silu(gate) * up


class _Gated(torch.autograd.Function):
    """A gate that recomputes silu(gate) in the backward pass, since that is the layer's widest activation."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up)
        return F.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        return torch.ops.aten.silu_backward(grad * up, gate), F.silu(gate).mul_(grad)


def _trial(rand: RandomInputs, width: int, training: bool) -> Trial:
    inputs = [
        half.requires_grad_(training) for half in rand(rand.rows, 2 * width).unflatten(1, (2, -1)).unbind(1)
    ]
    grad = rand(rand.rows, width)
    return lambda version: with_gradients([version(*inputs)], inputs, [grad])


SWIGLU = Operation("SwiGLU", _plain, {TRITON: in_triton("swiglu", "swiglu")}, _trial)
