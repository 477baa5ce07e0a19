"""Muon's momentum in one pass, and matrix products of which only a triangle is computed."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import Work, dot, launch, shared_memory

_BLOCK = 8192


def nesterov(grad: Tensor, momentum: Tensor, decay: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    assert momentum.is_contiguous()
    ahead = torch.empty_like(momentum, dtype=dtype)
    blocks = triton.cdiv(grad.numel(), _BLOCK)
    squares = grad.new_empty(blocks, dtype=torch.float32)
    launch(
        _nesterov, (blocks,), grad.contiguous(), momentum, ahead, squares, grad.numel(), decay,
        work=Work(bytes=3 * grad.nbytes + ahead.nbytes), BLOCK=_BLOCK, num_warps=8,
    )  # fmt: skip
    return ahead, squares.sum().sqrt()


def symmetric_product(
    a: Tensor, b: Tensor, added: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """Return alpha * a @ b.T + beta * added. `a` and `b` have the same strides, and `added` is contiguous."""
    assert a.stride() == b.stride()
    size, inner = a.shape
    out = a.new_empty(len(a), len(a))
    m = 128
    n = 256 if shared_memory(a.device) > 200_000 else 128
    k = 64
    if a.dtype == torch.float32:
        m = 64
        n = 64
        k = 32
    grid = triton.cdiv(size, m), triton.cdiv(size, n)
    tiles = sum(min(triton.cdiv((row + 1) * m, n), grid[1]) for row in range(grid[0]))
    launch(
        _symmetric_product, grid, a, b, added, out, *a.stride(), size, alpha, beta,
        work=Work("product", 2 * tiles * m * n * inner), INNER=inner, M=m, N=n, K=k,
        num_warps=8, num_stages=3,
    )  # fmt: skip
    return out


@triton.jit
def _nesterov(
    GRAD: tl.tensor, MOMENTUM: tl.tensor, AHEAD: tl.tensor, SQUARES: tl.tensor, count: tl.tensor,
    decay: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = place < count
    grad = tl.load(GRAD + place, inside, 0.0)
    momentum = tl.load(MOMENTUM + place, inside, 0.0)
    momentum += (1 - decay) * (grad - momentum)
    ahead = grad + decay * (momentum - grad)
    tl.store(MOMENTUM + place, momentum, inside)
    tl.store(AHEAD + place, ahead.to(AHEAD.dtype.element_ty), inside)
    tl.store(SQUARES + tl.program_id(0), tl.sum(ahead * ahead))


@triton.jit
def _symmetric_product(
    A: tl.tensor, B: tl.tensor, ADDED: tl.tensor, OUT: tl.tensor, row_stride: tl.tensor,
    inner_stride: tl.tensor, size: tl.tensor, alpha: tl.tensor, beta: tl.tensor, INNER: tl.constexpr,
    M: tl.constexpr, N: tl.constexpr, K: tl.constexpr,
) -> None:  # fmt: skip
    if tl.program_id(1) * N >= (tl.program_id(0) + 1) * M:  # the tile lies above the diagonal
        return
    row = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    column = (tl.program_id(1) * N + tl.arange(0, N)).to(tl.int64)[None, :]
    total = tl.zeros([M, N], tl.float32)
    for start in range(0, INNER, K):
        inner = (start + tl.arange(0, K)).to(tl.int64)
        across = inner[None, :]
        down = inner[:, None]
        a = tl.load(A + row * row_stride + across * inner_stride, (row < size) & (across < INNER), 0.0)
        b = tl.load(B + column * row_stride + down * inner_stride, (column < size) & (down < INNER), 0.0)
        total = dot(a, b, total)
    inside = (row < size) & (column < size)
    total *= alpha
    if ADDED is not None:
        total += beta * tl.load(ADDED + row * size + column, inside, 0.0).to(tl.float32)
    result = total.to(OUT.dtype.element_ty)
    tl.store(OUT + row * size + column, result, inside & (column <= row))
    tl.store(OUT + column * size + row, result, inside & (column < row))
