"""Running routed experts on their tokens."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.kernels.swiglu import swiglu


def tokens_by_expert(chosen: Tensor, weights: Tensor, experts: int) -> list[tuple[Tensor, Tensor]]:
    """For each expert, its tokens [count] and its weight in each of them [count, 1]. Reads the host once."""
    order = chosen.flatten().argsort(stable=True)
    counts = torch.bincount(chosen.flatten(), minlength=experts).tolist()
    tokens, shares = order // chosen.shape[1], weights.flatten()[order, None]
    return list(zip(tokens.split(counts), shares.split(counts), strict=True))


def run_expert(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    rows = len(x)
    # oneDNN builds and keeps a kernel for every row count that it meets, so a CPU gets few different ones.
    step = 1 << max(rows.bit_length() - 4, 0)
    if x.is_cpu and rows % step:
        x = F.pad(x, (0, 0, 0, -rows % step))
    return linear(gated(linear(x, gate_up)), down)[:rows]


def has_grouped_kernel(weight: Tensor) -> bool:
    """Anywhere else `grouped_mm` falls back to a loop that reads the host, which would break a graph."""
    return (
        weight.is_cuda
        and weight.dtype == torch.bfloat16
        and torch.version.hip is None
        and torch.cuda.get_device_capability(weight.device)[0] in (9, 10)
        and all(size % 8 == 0 for size in weight.shape[1:])
    )


def gated(gate_and_up: Tensor) -> Tensor:
    return swiglu(*gate_and_up.chunk(2, -1))


def mix(results: Tensor, weights: Tensor) -> Tensor:
    return (results.unflatten(0, weights.shape) * weights[..., None]).sum(1).to(results.dtype)
