"""Linear layers, through the faster of the CPU's two matrix libraries.

PyTorch sends float32 products to MKL. oneDNN is over twice as fast on AMD processors, and on any x86
processor it multiplies a few rows by weights packed in advance for little more than the price of one.
"""

import time
from collections.abc import Callable
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.devices import cpu_field

_HAS_ONEDNN = torch.backends.mkldnn.is_available() and cpu_field("vendor_id") != ""
_MKL_IS_SLOW = _HAS_ONEDNN and cpu_field("vendor_id") == "AuthenticAMD"
_SMALL_WEIGHT = 1 << 16  # below this many elements, oneDNN's set-up costs more than it saves
_MKL_FEW_ROWS = 3  # where MKL is fast at all, it has a path of its own up to here


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T`, for a weight of any strides."""
    if (
        _MKL_IS_SLOW
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.numel() >= _SMALL_WEIGHT
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    ):
        return _OneDnnLinear.apply(x, weight)
    return F.linear(x, weight)


class Linear(nn.Module):
    """No bias, and no initialisation: the weight is loaded, or drawn by the module that owns it."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.packed: Tensor | None = None
        self.plain_rows = 0  # up to this many rows, the plain weight is the faster one

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is not None and x.numel() > self.plain_rows * x.shape[-1]:
            return _onednn(x, self.packed)
        return linear(x, self.weight)


def prepack(model: nn.Module) -> None:
    """Ready a frozen model for decoding on a CPU, if memory allows a second copy of its weights."""
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, Linear)
        and layer.packed is None
        and layer.weight.is_cpu
        and layer.weight.numel() >= _SMALL_WEIGHT
    ]
    size = sum(layer.weight.nbytes for layer in layers)
    if not (_HAS_ONEDNN and layers) or size > psutil.virtual_memory().available / 2:
        return
    dtype = layers[0].weight.dtype
    if dtype != torch.float32 and not (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported()):
        return
    for layer in layers:
        layer.packed = torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 8)

    rows = [torch.ones(1, layer.weight.shape[1], dtype=dtype) for layer in layers]
    plain = _best_time(lambda: [linear(x, layer.weight) for x, layer in zip(rows, layers, strict=True)])
    packed = _best_time(lambda: [layer(x) for x, layer in zip(rows, layers, strict=True)])
    for layer in layers:
        layer.plain_rows = _MKL_FEW_ROWS if plain < packed and not _MKL_IS_SLOW else 0


def _best_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def _onednn(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        dense = weight.is_contiguous() or weight.T.is_contiguous()
        return _onednn(x, weight if dense else weight.contiguous())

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
