"""Aux states in 8 bits, as `capture.fp8_aux` stores them."""

import torch
from torch import Tensor

FP8 = torch.float8_e4m3fn
# The numbers that are in float32 at one time. On a CPU they stay in its cache, and touch no new memory.
_CPU_CHUNK = 1 << 18
_GPU_CHUNK = 1 << 26


def to_fp8(aux: Tensor, layers: int) -> tuple[Tensor, Tensor]:
    """Return the values, and scales [tokens, layers]: sizes differ a hundredfold among tokens and layers."""
    values = aux.new_empty(aux.shape, dtype=FP8)
    scales = aux.new_empty(len(aux), layers, dtype=torch.float32)
    quantize_into(aux, values, scales)
    return values, scales


def quantize_into(aux: Tensor, values: Tensor, scales: Tensor) -> None:
    for rows in _chunks(aux):
        states = aux[rows].unflatten(-1, (scales.shape[-1], -1)).to(torch.float32, copy=True)
        largest = states.abs().amax(-1)
        scales[rows] = (largest / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
        values[rows] = states.div_(scales[rows, :, None]).flatten(-2)


def from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    aux = values.new_empty(values.shape, dtype=dtype)
    for rows in _chunks(values):
        states = values[rows].float().unflatten(-1, (scales.shape[-1], -1))
        aux[rows] = states.mul_(scales[rows, :, None]).flatten(-2)
    return aux


def _chunks(states: Tensor) -> list[slice]:
    rows = max((_CPU_CHUNK if states.is_cpu else _GPU_CHUNK) // states.shape[-1], 1)
    return [slice(start, start + rows) for start in range(0, len(states), rows)]
