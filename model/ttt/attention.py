"""The attention of a TTT step.

A row attends, in one softmax, to the step-0 keys of its sample up to itself and to its own keys from
steps 1 to k. That is a plain pass over the keys before its run, a square causal pass over the run, and
k diagonal terms, merged by log-sum-exp. No score matrix is kept.
"""

import importlib.util
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.mergeable_attention import (
    CpuFlashKernel,
    CudaEfficientKernel,
    CudaFlashKernel,
    FlashAttnKernel,
    Kernel,
    MatmulKernel,
)
from eagle3_mla.model.layers.attention_scope import pad_width
from eagle3_mla.model.layers.mla import MLAShape


@dataclass(frozen=True)
class Run:
    """Consecutive trained rows, as indices into the pack's tokens. Runs follow one another in the queries."""

    sample_start: int
    start: int
    count: int


class Keys(NamedTuple):
    """What a layer's queries see of some tokens. Without an indexer, `index_keys` has no width."""

    keys: Tensor
    values: Tensor
    index_keys: Tensor


def kernel_inputs(kernel: Kernel, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """The step-0 keys and values as the kernel wants them. Padding once serves every step."""
    if not kernel.equal_widths:
        return keys, values.contiguous()
    width = max(keys.shape[-1], values.shape[-1])
    return pad_width(keys, width), pad_width(values, width)


def ttt_attention(
    kernel: Kernel,
    runs: Sequence[Run],
    scale: float,
    queries: Tensor,
    first: tuple[Tensor, Tensor],
    own: Sequence[tuple[Tensor, Tensor]],
    value_width: int,
) -> Tensor:
    """`first` comes from `kernel_inputs`; `own` holds the rows' keys and values of each later step."""
    flat = [tensor for pair in own for tensor in pair]
    with torch.autocast(queries.device.type, enabled=False):
        return _TttAttention.apply(kernel, runs, scale, value_width, queries, *first, *flat)


def _passes(runs: Sequence[Run]) -> Iterator[tuple[slice, slice, bool]]:
    """The rows, the keys, and whether it is causal, of each kernel call."""
    row = 0
    for run in runs:
        rows = slice(row, row + run.count)
        yield rows, slice(run.start, run.start + run.count), True
        if run.start > run.sample_start:
            yield rows, slice(run.sample_start, run.start), False
        row += run.count


class _TttAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, kernel: Kernel, runs: Sequence[Run], scale: float, width: int, q: Tensor, *tensors: Tensor
    ) -> Tensor:
        keys, values, *own = tensors
        exact = torch.promote_types(q.dtype, torch.float32)
        # Part 0 is the run, part 1 the keys before it, and the rest are the rows' own keys.
        lses = q.new_full((2 + len(own) // 2, *q.shape[:2]), -torch.inf, dtype=exact)
        outs = q.new_zeros(2, *q.shape[:2], width)
        padded = pad_width(q, keys.shape[-1])
        for rows, span, causal in _passes(runs):
            out, lse = kernel.forward(padded[rows], keys[span], values[span], causal, scale)
            outs[int(not causal), rows], lses[int(not causal), rows] = out[..., :width], lse
        exact_q = q.to(exact)
        for index, own_keys in enumerate(own[::2], 2):
            lses[index] = (exact_q * own_keys).sum(-1) * scale

        lse = lses.logsumexp(0)
        shares = (lses - lse).exp()[..., None]
        merged = outs[0] * shares[0]
        for part, share in zip([outs[1], *own[1::2]], shares[1:], strict=True):
            merged.addcmul_(part, share)
        merged = merged.to(q.dtype)
        ctx.save_for_backward(q, merged, lse, shares[2:], *tensors)
        ctx.settings = kernel, runs, scale
        return merged

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, merged, lse, shares, keys, values, *own = ctx.saved_tensors
        kernel, runs, scale = ctx.settings
        grad = grad.contiguous()
        grad_q = torch.zeros_like(q, dtype=lse.dtype)
        grad_keys, grad_values = torch.zeros_like(keys), torch.zeros_like(values)
        padded_q = pad_width(q, keys.shape[-1])
        padded_grad, padded_out = pad_width(grad, values.shape[-1]), pad_width(merged, values.shape[-1])
        for rows, span, causal in _passes(runs):
            part_q, part_keys, part_values = kernel.backward(
                padded_grad[rows],
                padded_q[rows],
                keys[span],
                values[span],
                padded_out[rows],
                lse[rows],
                causal,
                scale,
            )
            grad_q[rows] += part_q[..., : q.shape[-1]]
            grad_keys[span] += part_keys
            grad_values[span] += part_values

        grad_own = []
        exact_grad = grad.to(lse.dtype)
        mean = (exact_grad * merged).sum(-1, keepdim=True)
        for own_keys, own_values, share in zip(own[::2], own[1::2], shares, strict=True):
            grad_score = share * ((exact_grad * own_values).sum(-1, keepdim=True) - mean) * scale
            grad_q.addcmul_(own_keys, grad_score)
            grad_own += [q * grad_score.to(q.dtype), grad * share.to(q.dtype)]
        return None, None, None, None, grad_q.to(q.dtype), grad_keys, grad_values, *grad_own


def choose_kernel(name: str, shape: MLAShape, device: torch.device, dtype: torch.dtype) -> Kernel:
    """The first kernel of the back end `name` that agrees with plain matrix products on a small input."""
    candidates: list[type[Kernel]] = []
    flash = device.type == "cuda" and dtype != torch.float32
    if name == "flash_attn" and not flash:
        raise UserError("train.attention is flash_attn, which needs a GPU and bfloat16. Set it to auto.")
    if name == "flash_attn" or (name == "auto" and flash and importlib.util.find_spec("flash_attn")):
        candidates.append(FlashAttnKernel)
    if name in ("auto", "torch"):
        candidates += [CudaFlashKernel] if flash else []
        candidates.append(CudaEfficientKernel if device.type == "cuda" else CpuFlashKernel)
    for candidate in candidates:
        try:
            kernel = candidate()
            error = kernel_error(kernel, shape, device, dtype)
            if error < (1e-3 if dtype == torch.float32 else 3e-2):
                return kernel
            fault = f"differs from plain attention by {error:.1%}"
        except (RuntimeError, TypeError, UserError) as failure:
            fault = f"failed: {str(failure).partition(chr(10))[0]}"
        if name == "flash_attn":
            raise UserError(f"train.attention is flash_attn, but it {fault}. Set it to torch.")
        warn(f"{candidate.name} {fault}. A slower attention kernel takes over.")
    return MatmulKernel()


@torch.enable_grad()
def kernel_error(kernel: Kernel, shape: MLAShape, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of the output and the gradients, against float32 matrix products."""
    runs = [Run(0, 0, 5), Run(0, 41, 70), Run(111, 120, 1)]
    rows, tokens = 76, 121
    generator = torch.Generator().manual_seed(0)
    sizes = [(rows, shape.key_width), (tokens, shape.key_width), (tokens, shape.value_width)]
    sizes += [(rows, shape.key_width), (rows, shape.value_width), (rows, shape.value_width)]
    drawn = [torch.randn(count, 2, width, generator=generator).to(device, dtype) for count, width in sizes]

    def results(kernel: Kernel, dtype: torch.dtype) -> list[Tensor]:
        q, k, v, own_k, own_v, grad = (tensor.to(dtype, copy=True).requires_grad_() for tensor in drawn)
        first = kernel_inputs(kernel, k, v)
        out = ttt_attention(
            kernel, runs, shape.key_width**-0.5, q, first, [(own_k, own_v)], shape.value_width
        )
        return [out.detach(), *torch.autograd.grad(out, (q, k, v, own_k, own_v), grad)]

    pairs = zip(results(kernel, dtype), results(MatmulKernel(), torch.float32), strict=True)
    return float(torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs]).max())
