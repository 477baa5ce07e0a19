"""SiTU, the gated norm and the short convolution, each in one pass."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import as_rows, launch, row_tile

_TILE: dict[str, Any] = {"ROWS": 8, "BLOCK": 512, "num_warps": 8}


def _grid(rows: int, width: int) -> tuple[int, int]:
    return triton.cdiv(rows, _TILE["ROWS"]), triton.cdiv(width, _TILE["BLOCK"])


def situ(gate: Tensor, up: Tensor, gate_limit: float, up_limit: float) -> Tensor:
    out = gate.new_empty(gate.shape)
    gate = as_rows(gate)
    up = as_rows(up)
    rows, width = gate.shape
    arguments = gate, up, out, gate.stride(0), up.stride(0), rows, gate_limit, up_limit
    launch(_situ, _grid(rows, width), *arguments, WIDTH=width, **_TILE)
    return out


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = x.new_empty(x.shape)
    tile = row_tile(x.shape[-1])
    rows = x.shape[:-1].numel()
    arguments = x.contiguous(), gate.contiguous(), weight, out, rows, eps
    launch(_gated_norm, (triton.cdiv(rows, tile["ROWS"]),), *arguments, **tile)
    return out


def short_convolution(x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    out = x.new_empty(x.shape)
    rows, width = x.shape
    arguments = x.contiguous(), weight.contiguous(), positions, out, rows
    launch(_short_convolution, _grid(rows, width), *arguments, WIDTH=width, TAPS=weight.shape[1], **_TILE)
    return out


@triton.jit
def _limited(x: tl.tensor, limit: tl.tensor) -> tl.tensor:
    """Return limit * tanh(x / limit). Near 0 the difference would lose its digits, so a series takes over."""
    t = x / limit
    square = t * t
    series = t * (1 - square * (1 / 3 - square * (2 / 15 - square * (17 / 315))))
    return limit * tl.where(square < 0.04, series, 2 * tl.sigmoid(2 * t) - 1)


@triton.jit(do_not_specialize=["rows"])
def _situ(
    GATE: tl.tensor, UP: tl.tensor, OUT: tl.tensor, gate_stride: tl.tensor, up_stride: tl.tensor,
    rows: tl.tensor, gate_limit: tl.tensor, up_limit: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (row < rows) & (column < WIDTH)
    gate = tl.load(GATE + row * gate_stride + column, inside, 0.0).to(tl.float32)
    up = tl.load(UP + row * up_stride + column, inside, 0.0).to(tl.float32)
    out = _limited(gate, gate_limit) * tl.sigmoid(gate) * _limited(up, up_limit)
    tl.store(OUT + row * WIDTH + column, out.to(OUT.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _gated_norm(
    X: tl.tensor, GATE: tl.tensor, WEIGHT: tl.tensor, OUT: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    inside = (row < rows) & (column < WIDTH)
    place = row * WIDTH + column
    x = tl.load(X + place, inside, 0.0).to(tl.float32)
    gate = tl.sigmoid(tl.load(GATE + place, inside, 0.0).to(tl.float32))
    scale = tl.rsqrt(tl.sum(x * x, 1) / WIDTH + eps)[:, None]
    out = x * scale * tl.load(WEIGHT + column, column < WIDTH, 0.0) * gate
    tl.store(OUT + place, out.to(OUT.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def _short_convolution(
    X: tl.tensor, WEIGHT: tl.tensor, POSITIONS: tl.tensor, OUT: tl.tensor, rows: tl.tensor,
    WIDTH: tl.constexpr, TAPS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (row < rows) & (column < WIDTH)
    position = tl.load(POSITIONS + row, row < rows, 0)
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    for back in tl.static_range(TAPS):
        x = tl.load(X + (row - back) * WIDTH + column, inside & (position >= back), 0.0).to(tl.float32)
        total += x * tl.load(WEIGHT + column * TAPS + (TAPS - 1 - back), column < WIDTH, 0.0)
    tl.store(OUT + row * WIDTH + column, (total * tl.sigmoid(total)).to(OUT.dtype.element_ty), inside)
