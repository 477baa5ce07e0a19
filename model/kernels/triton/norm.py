"""The residual addition and the RMS norm in one pass, forward and backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import as_rows, launch, row_tile

BACKWARD_PROGRAMS = 256  # each sums the weight's gradient over its rows, so no atomics are needed


def norm(
    x: Tensor, added: Tensor | None, weight: Tensor, eps: float, result: torch.dtype
) -> tuple[Tensor, Tensor]:
    normed, total = _Norm.apply(x, added, weight, eps, result)
    return normed, x if added is None else total


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, added: Tensor | None, weight: Tensor, eps: float, result: torch.dtype
    ) -> tuple[Tensor, Tensor | None]:
        rows = as_rows(x)
        other = None if added is None else as_rows(added)
        normed = x.new_empty(x.shape, dtype=result)
        total = None if added is None else x.new_empty(x.shape, dtype=weight.dtype)
        tile = row_tile(len(weight))
        strides = rows.stride(0), 0 if other is None else other.stride(0)
        grid = (triton.cdiv(len(rows), tile["ROWS"]),)
        launch(_forward, grid, rows, other, weight, normed, total, *strides, len(rows), eps, **tile)
        ctx.save_for_backward(rows if total is None else total, weight)
        ctx.set_materialize_grads(False)
        ctx.eps = eps
        ctx.shape = x.shape
        ctx.dtypes = (x.dtype, None if added is None else added.dtype)
        return normed, total

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, grad_total: Tensor | None) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad = x.new_zeros(x.shape) if grad is None else grad  # if only the residual stream was used
        x = as_rows(x)
        grad = as_rows(grad)
        tile = row_tile(len(weight))
        grad_total = None if grad_total is None else grad_total.contiguous()
        grad_x, grad_added = (
            x.new_empty(ctx.shape, dtype=dtype) if wanted else None
            for dtype, wanted in zip(ctx.dtypes, ctx.needs_input_grad, strict=False)
        )
        programs = min(triton.cdiv(len(x), tile["ROWS"]), BACKWARD_PROGRAMS)
        sums = x.new_empty(programs, len(weight), dtype=torch.float32)
        tensors = x, weight, grad, grad_total, grad_x, grad_added, sums
        launch(_backward, (programs,), *tensors, x.stride(0), grad.stride(0), len(x), ctx.eps, **tile)
        return grad_x, grad_added, sums.sum(0), None, None


@triton.jit(do_not_specialize=["rows"])
def _forward(
    X: tl.tensor, ADDED: tl.tensor, WEIGHT: tl.tensor, NORMED: tl.tensor, TOTAL: tl.tensor,
    x_stride: tl.tensor, added_stride: tl.tensor, rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
    if ADDED is not None:
        x += tl.load(ADDED + row * added_stride + column, inside, 0.0).to(tl.float32)
        total = x.to(TOTAL.dtype.element_ty)
        tl.store(TOTAL + row * WIDTH + column, total, inside)
        x = total.to(tl.float32)  # the norm reads the stream as it is stored
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    weight = tl.load(WEIGHT + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(NORMED + row * WIDTH + column, (x * scale * weight).to(NORMED.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _backward(
    X: tl.tensor, WEIGHT: tl.tensor, GRAD: tl.tensor, GRAD_TOTAL: tl.tensor, GRAD_X: tl.tensor,
    GRAD_ADDED: tl.tensor, SUMS: tl.tensor, x_stride: tl.tensor, grad_stride: tl.tensor, rows: tl.tensor,
    eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    column = tl.arange(0, BLOCK)[None, :]
    weight = tl.load(WEIGHT + column, column < WIDTH, 0.0).to(tl.float32)
    grad_weight = tl.zeros([ROWS, BLOCK], tl.float32)
    for first in range(tl.program_id(0) * ROWS, rows, tl.num_programs(0) * ROWS):
        row = (first + tl.arange(0, ROWS)).to(tl.int64)[:, None]
        inside = (row < rows) & (column < WIDTH)
        x = tl.load(X + row * x_stride + column, inside, 0.0).to(tl.float32)
        grad = tl.load(GRAD + row * grad_stride + column, inside, 0.0).to(tl.float32)
        scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
        unit = tl.where(inside, x * scale, 0.0)
        grad_weight += grad * unit
        grad *= weight
        grad = (grad - unit * (tl.sum(grad * unit, 1) / WIDTH)[:, None]) * scale
        if GRAD_TOTAL is not None:
            grad += tl.load(GRAD_TOTAL + row * WIDTH + column, inside, 0.0).to(tl.float32)
        if GRAD_X is not None:
            tl.store(GRAD_X + row * WIDTH + column, grad.to(GRAD_X.dtype.element_ty), inside)
        if GRAD_ADDED is not None:
            tl.store(GRAD_ADDED + row * WIDTH + column, grad.to(GRAD_ADDED.dtype.element_ty), inside)
    tl.store(SUMS + tl.program_id(0) * WIDTH + column, tl.sum(grad_weight, 0)[None, :], column < WIDTH)
