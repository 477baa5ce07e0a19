"""The attention of a TTT step.

A row attends, in one softmax, to the step-0 keys of its sample up to itself and to its own keys from
steps 1 to k. That is a plain pass over the keys before its run, a square causal pass over the run, and
k diagonal terms, merged by log-sum-exp. No score matrix is kept.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from eagle3_mla.model.kernels.attention import pad_width
from eagle3_mla.model.kernels.mergeable_attention import (
    Kernel,
)
from eagle3_mla.model.ttt.pack import RowRange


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
    runs: Sequence[RowRange],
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


def _passes(runs: Sequence[RowRange]) -> Iterator[tuple[slice, slice, bool]]:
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
        ctx: Any,
        kernel: Kernel,
        runs: Sequence[RowRange],
        scale: float,
        width: int,
        q: Tensor,
        *tensors: Tensor,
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
