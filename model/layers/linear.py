"""The linear layers, and packing their weights for decoding on a CPU."""

import time
from collections.abc import Callable

import psutil
import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.decoding.products import product
from eagle3_mla.model.kernels.dequantization import Quantized
from eagle3_mla.model.kernels.linear import (
    HAS_ONEDNN,
    MKL_IS_SLOW,
    SMALL_WEIGHT,
    linear,
    mixed_linear,
    onednn_linear,
)

_MKL_FEW_ROWS = 3  # on Intel processors, MKL has a fast path for up to this many rows


class Linear(nn.Module):
    """A linear layer with no bias and no initialisation: its weight is loaded, or drawn by its owner."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs))
        self.packed: Tensor | None = None
        self.plain_rows = 0  # up to this many rows, the plain weight is the faster one

    def forward(self, x: Tensor) -> Tensor:
        if self.packed is not None and x.numel() > self.plain_rows * x.shape[-1]:
            return onednn_linear(x, self.packed)
        return mixed_linear(x, self.weight)


class QuantizedLinear(nn.Module):
    """A quantised, frozen `Linear`. Its weight is no parameter, so that no cast can dequantize it."""

    packed = None

    def __init__(self, weight: Quantized) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight)


def prepack(model: nn.Module) -> None:
    """Give a frozen model on a CPU a copy of its weights in oneDNN's layout, if memory allows."""
    layers = [
        layer
        for layer in model.modules()
        if isinstance(layer, Linear)
        and layer.packed is None
        and layer.weight.is_cpu
        and layer.weight.numel() >= SMALL_WEIGHT
    ]
    size = sum(layer.weight.nbytes for layer in layers)
    if not (HAS_ONEDNN and layers) or size > psutil.virtual_memory().available / 2:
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
        layer.plain_rows = _MKL_FEW_ROWS if plain < packed and not MKL_IS_SLOW else 0


def _best_time(work: Callable[[], object]) -> float:
    times = []
    for _ in range(3):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)
