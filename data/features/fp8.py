"""Aux states in 8 bits, as `capture.fp8_aux` stores them."""

import torch
from torch import Tensor

_FP8 = torch.float8_e4m3fn


def to_fp8(aux: Tensor, layers: int) -> tuple[Tensor, Tensor]:
    """The values, and scales [tokens, layers]: sizes differ a hundredfold between tokens and layers."""
    states = aux.unflatten(-1, (layers, -1)).float()
    scales = (states.abs().amax(-1) / torch.finfo(_FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    return (states / scales[..., None]).to(_FP8).flatten(-2), scales


def from_fp8(values: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    states = values.float().unflatten(-1, (scales.shape[-1], -1))
    return states.mul_(scales[..., None]).to(dtype).flatten(-2)
