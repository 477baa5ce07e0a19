"""Every loss with its gradient in one launch, over logits in the compute type. Sums are in float32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import Work, launch

_ABSENT = tl.constexpr(-1e30)  # the logit of a column past the vocabulary: finite, so that 0 times it is 0
_MAX_BLOCK = 4096


def divergence(
    loss: str,
    logits: Tensor,
    target: Tensor,
    mass: Tensor | None,
    mix: Tensor,
    offsets: Tensor | None,
    tokens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    logits = logits.contiguous()
    target = target.contiguous()
    steps, labels, size = logits.shape
    values = logits.new_empty(3, steps, labels, dtype=torch.float32)
    reads = 2 if mass is None else 3
    launch(
        _divergence, (steps * labels,), logits, target, mass, mix.contiguous(), offsets, tokens, values,
        steps, labels, size, work=Work(bytes=(reads + 1) * logits.nbytes + reads * target.nbytes),
        WITH_KL=loss != "lk_likelihood", WITH_ALPHA=loss != "kl", **_tile(size),
    )  # fmt: skip
    return values, logits


def log_sum_and_max(logits: Tensor) -> Tensor:
    rows, size = logits.shape
    out = logits.new_empty(2, rows, dtype=torch.float32)
    launch(_log_sum_and_max, (rows,), logits.contiguous(), out, rows, size, **_tile(size))
    return out


def _tile(size: int) -> dict[str, Any]:
    return {"BLOCK": min(triton.next_power_of_2(size), _MAX_BLOCK), "num_warps": 8}


@triton.jit
def _logits(ROW: tl.tensor, OFFSETS: tl.tensor, column: tl.tensor, size: tl.tensor) -> tuple[tl.tensor, ...]:
    """Load a block of a row as it is stored, and with the offsets of a sampled vocabulary."""
    stored = tl.where(column < size, tl.load(ROW + column, column < size, 0.0).to(tl.float32), _ABSENT)
    shifted = stored
    if OFFSETS is not None:
        shifted += tl.load(OFFSETS + column, column < size, 0.0)
    return stored, shifted


@triton.jit(do_not_specialize=["steps", "labels"])
def _divergence(
    DRAFT: tl.tensor, TARGET: tl.tensor, MASS: tl.tensor, MIX: tl.tensor, OFFSETS: tl.tensor,
    TOKENS: tl.tensor, VALUES: tl.tensor, steps: tl.tensor, labels: tl.tensor, size: tl.tensor,
    WITH_KL: tl.constexpr, WITH_ALPHA: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    # The TTT steps of a label are neighbours, so the target's row is in the cache for all but the first.
    label = tl.program_id(0) // steps
    step = tl.program_id(0) % steps
    row = step * labels + label
    DRAFT = DRAFT + row.to(tl.int64) * size
    TARGET = TARGET + label.to(tl.int64) * size
    block = tl.arange(0, BLOCK)

    # First pass: both softmax sums, each relative to its running maximum, and sum(p * (log p - log q)).
    top_q = -1e30
    top_p = -1e30
    best_q = -1e30
    best_p = -1e30
    q_at_best_p = 0.0
    sum_q = 0.0
    sum_p = 0.0
    gap = 0.0
    for start in range(0, size, BLOCK):
        stored_q, q = _logits(DRAFT, OFFSETS, start + block, size)
        stored_p, p = _logits(TARGET, OFFSETS, start + block, size)
        best, place = tl.max(stored_p, 0, return_indices=True)
        q_at_best_p = tl.where(best > best_p, tl.sum(tl.where(block == place, stored_q, 0.0)), q_at_best_p)
        best_q = tl.maximum(best_q, tl.max(stored_q))
        best_p = tl.maximum(best_p, best)
        new_q = tl.maximum(top_q, tl.max(q))
        new_p = tl.maximum(top_p, tl.max(p))
        weights = tl.exp(p - new_p)
        rescale = tl.exp(top_p - new_p)
        sum_q = sum_q * tl.exp(top_q - new_q) + tl.sum(tl.exp(q - new_q))
        sum_p = sum_p * rescale + tl.sum(weights)
        gap = gap * rescale + tl.sum(weights * (p - q))
        top_q = new_q
        top_p = new_p
    lse_q = top_q + tl.log(sum_q)
    lse_p = top_p + tl.log(sum_p)
    loss = gap / sum_p - lse_p + lse_q
    of_kl = 1.0
    alpha = 0.0

    if TOKENS is not None:  # the cross-entropy takes the place of the KL divergence
        token = tl.load(TOKENS + label)
        loss = lse_q - _logits(DRAFT, OFFSETS, token, size)[1] + 0 * loss

    # Second pass: alpha, and the part of it that comes from tokens with q < p.
    if MASS is not None:
        mass = tl.load(MASS + label)
        below = 0.0
        for start in range(0, size, BLOCK):
            q = tl.exp(_logits(DRAFT, OFFSETS, start + block, size)[1] - lse_q)
            p = tl.exp(_logits(TARGET, OFFSETS, start + block, size)[1] - lse_p) * mass
            alpha += tl.sum(tl.where(q < p, q, p))
            below += tl.sum(tl.where(q < p, q, 0.0))
        alpha = tl.where(alpha < 1e-20, 1e-20, alpha) + 0 * loss  # a NaN among the logits must not be lost
    if WITH_ALPHA:
        if WITH_KL:
            of_kl = tl.load(MIX + row)
            of_alpha = (of_kl - 1) * (1 if TOKENS is None else 2)
            loss = of_kl * loss - of_alpha * (1 - alpha)
        else:
            loss = -tl.log(alpha)
            of_kl = 0.0
            of_alpha = -1 / alpha
    tl.store(VALUES + row, loss)
    tl.store(VALUES + steps * labels + row, tl.where(q_at_best_p >= best_q, 1.0, 0.0))
    tl.store(VALUES + 2 * steps * labels + row, alpha)

    # Last pass: the gradient replaces the draft's logits.
    for start in range(0, size, BLOCK):
        q = tl.exp(_logits(DRAFT, OFFSETS, start + block, size)[1] - lse_q)
        p = tl.exp(_logits(TARGET, OFFSETS, start + block, size)[1] - lse_p)
        grad = of_kl * (q - p)
        if TOKENS is not None:
            grad = of_kl * (q - tl.where(start + block == token, 1.0, 0.0))
        if WITH_ALPHA:
            grad += of_alpha * (tl.where(q < p * mass, q, 0.0) - q * below)
        tl.debug_barrier()  # in a small block, several threads read each number that one of them replaces
        tl.store(DRAFT + start + block, grad.to(DRAFT.dtype.element_ty), start + block < size)


@triton.jit(do_not_specialize=["rows"])
def _log_sum_and_max(
    LOGITS: tl.tensor, OUT: tl.tensor, rows: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0)
    top = -1e30
    total = 0.0
    for start in range(0, size, BLOCK):
        x = _logits(LOGITS + row.to(tl.int64) * size, None, start + tl.arange(0, BLOCK), size)[0]
        new = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new) + tl.sum(tl.exp(x - new))
        top = new
    tl.store(OUT + row, top + tl.log(total))
    tl.store(OUT + rows + row, top)
