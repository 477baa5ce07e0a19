"""RoPE in one pass, which also copies the part of each head that does not rotate."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import launch

_ROWS = 32  # a row is one head of one token


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    return _Rotate.apply(x, *tables(x.shape[:-2], cos, sin), interleaved)


def tables(tokens: torch.Size, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Return `cos` and `sin` with a row for each token, as `rotated` reads them."""
    return [table.expand(*tokens, 1, -1).contiguous() for table in (cos, sin)]


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
        ctx.save_for_backward(cos, sin)
        ctx.interleaved = interleaved
        return _turn(x, cos, sin, interleaved, 1.0)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        cos, sin = ctx.saved_tensors
        return _turn(grad, cos, sin, ctx.interleaved, -1.0), None, None, None  # the rotation the other way


def _turn(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, direction: float) -> Tensor:
    out = x.new_empty(x.shape)
    x = x.flatten(0, -3)
    x = x if x.stride(2) == 1 else x.contiguous()
    tokens, heads, width = x.shape
    rotary = cos.shape[-1]
    launch(
        _rotate, (triton.cdiv(tokens * heads, _ROWS),), x, cos, sin, out, *x.stride()[:2], tokens * heads,
        direction, HEADS=heads, KEPT=width - rotary, ROTARY=rotary, INTERLEAVED=interleaved, ROWS=_ROWS,
        KEPT_BLOCK=triton.next_power_of_2(max(width - rotary, 1)),
        ROTARY_BLOCK=triton.next_power_of_2(rotary),
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["rows"])
def _rotate(
    X: tl.tensor, COS: tl.tensor, SIN: tl.tensor, OUT: tl.tensor, token_stride: tl.tensor,
    head_stride: tl.tensor, rows: tl.tensor, direction: tl.tensor, HEADS: tl.constexpr, KEPT: tl.constexpr,
    ROTARY: tl.constexpr, INTERLEAVED: tl.constexpr, ROWS: tl.constexpr, KEPT_BLOCK: tl.constexpr,
    ROTARY_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    token = row // HEADS
    source = X + token * token_stride + row % HEADS * head_stride
    out = OUT + row * (KEPT + ROTARY)
    if KEPT > 0:
        kept = tl.arange(0, KEPT_BLOCK)[None, :]
        copied = (row < rows) & (kept < KEPT)
        tl.store(out + kept, tl.load(source + kept, copied), copied)
    column = tl.arange(0, ROTARY_BLOCK)[None, :]
    turned = rotated(source + KEPT, COS, SIN, token, row < rows, direction, ROTARY, ROTARY_BLOCK, INTERLEAVED)
    tl.store(out + KEPT + column, turned.to(OUT.dtype.element_ty), (row < rows) & (column < ROTARY))


@triton.jit
def rotated(
    SOURCE: tl.tensor, COS: tl.tensor, SIN: tl.tensor, token: tl.tensor, valid: tl.tensor,
    direction: tl.tensor, ROTARY: tl.constexpr, BLOCK: tl.constexpr, INTERLEAVED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a rotated float32 tile [rows, BLOCK], padded with zeros.

    `SOURCE`, `token` and `valid` are [rows, 1].
    """
    column = tl.arange(0, BLOCK)[None, :]
    partner = column ^ 1 if INTERLEAVED else (column + ROTARY // 2) % ROTARY
    inside = valid & (column < ROTARY)
    angle = token * ROTARY + column
    turned = tl.load(SOURCE + column, inside, 0.0).to(tl.float32) * tl.load(COS + angle, inside, 0.0)
    partners = tl.load(SOURCE + partner, inside, 0.0).to(tl.float32)
    return turned + partners * tl.load(SIN + angle, inside, 0.0) * direction
