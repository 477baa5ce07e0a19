"""Linear layers, through the faster of the CPU's two matrix libraries.

PyTorch sends float32 products to MKL. oneDNN is over twice as fast on AMD processors, and on any x86
processor it multiplies a few rows by weights packed in advance for little more than the price of one.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.devices import cpu_field

HAS_ONEDNN = torch.backends.mkldnn.is_available() and cpu_field("vendor_id") != ""
MKL_IS_SLOW = HAS_ONEDNN and cpu_field("vendor_id") == "AuthenticAMD"
SMALL_WEIGHT = 1 << 16  # below this many elements, oneDNN's set-up costs more than it saves


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a weight of any strides."""
    if (
        MKL_IS_SLOW
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.numel() >= SMALL_WEIGHT
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    ):
        return _OneDnnLinear.apply(x, weight)
    return F.linear(x, weight)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        dense = weight.is_contiguous() or weight.T.is_contiguous()
        return onednn_linear(x, weight if dense else weight.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad_weight = weight_gradient(grad, x) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """`grad.T @ x`, summed over all leading dimensions."""
    grad, x = grad.reshape(-1, grad.shape[-1]), x.reshape(-1, x.shape[-1])
    # oneDNN copies its left operand if that is transposed, so on a CPU the narrower one goes there.
    if grad.is_cpu and x.shape[1] < grad.shape[1]:
        return linear(x.T, grad.T).T
    return linear(grad.T, x.T)
