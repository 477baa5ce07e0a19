"""Taking an expert's tokens out of the residual stream, and adding its results back, each in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import Work, launch, row_tile


def gather_norm(x: Tensor, tokens: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(len(tokens), x.shape[1])
    tile = row_tile(x.shape[1])
    launch(
        _gather_norm,
        (triton.cdiv(len(tokens), tile["ROWS"]),),
        *(x, tokens.contiguous(), weight, out, *x.stride(), len(tokens), eps),
        work=Work(bytes=2 * out.numel() * out.element_size()),
        **tile,
    )
    return out


def add_scaled(total: Tensor, tokens: Tensor, results: Tensor, shares: Tensor) -> Tensor:
    rows, width = results.shape
    launch(
        _add_scaled,
        (triton.cdiv(rows, 4), triton.cdiv(width, 1024)),
        *(total, tokens.contiguous(), results.contiguous(), shares.contiguous(), *total.stride(), rows),
        work=Work(bytes=results.numel() * (results.element_size() + 2 * total.element_size())),
        WIDTH=width,
        ROWS=4,
        BLOCK=1024,
        num_warps=8,
    )
    return total


@triton.jit
def _gather_norm(
    X: tl.tensor, TOKENS: tl.tensor, WEIGHT: tl.tensor, OUT: tl.tensor, row_stride: tl.tensor,
    column_stride: tl.tensor, rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    token = tl.load(TOKENS + row, row < rows, 0).to(tl.int64)
    x = tl.load(X + token * row_stride + column * column_stride, inside, 0.0).to(tl.float32)
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    weight = tl.load(WEIGHT + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(OUT + row * WIDTH + column, (x * scale * weight).to(OUT.dtype.element_ty), inside)


@triton.jit
def _add_scaled(
    TOTAL: tl.tensor, TOKENS: tl.tensor, RESULTS: tl.tensor, SHARES: tl.tensor, row_stride: tl.tensor,
    column_stride: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Add the scaled results. No token occurs twice, so no atomics are needed."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (row < rows) & (column < WIDTH)
    place = TOTAL + tl.load(TOKENS + row, row < rows, 0).to(tl.int64) * row_stride + column * column_stride
    results = tl.load(RESULTS + row * WIDTH + column, inside, 0.0).to(tl.float32)
    shares = tl.load(SHARES + row, row < rows, 0.0).to(tl.float32)
    total = tl.load(place, inside, 0.0).to(tl.float32) + results * shares
    tl.store(place, total.to(TOTAL.dtype.element_ty), inside)
