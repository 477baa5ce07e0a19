"""DFlash2's convolution in one launch, and its three gradients in one more. Sums are in float32.

A program takes a few rows and a few groups of channels, as a tile [rows, groups, channels of a group].
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import launch

_ROWS = 16
_CHANNELS = 256


def convolve(x: Tensor, base: Tensor, taps: Tensor) -> Tensor:
    return _Convolve.apply(x.contiguous(), base.contiguous(), taps.contiguous())


def _tiling(x: Tensor, taps: Tensor) -> tuple[tuple[int, int], dict[str, Any]]:
    count, groups = taps.shape[-2:]
    size = x.shape[-1] // groups
    padded = triton.next_power_of_2(size)
    held = max(_CHANNELS // padded, 1)
    grid = triton.cdiv(x.shape[0] * x.shape[1], _ROWS), triton.cdiv(groups, held)
    return grid, {
        "TAPS": count,
        "GROUPS": groups,
        "SIZE": size,
        "ROWS": _ROWS,
        "HELD": held,
        "PADDED": padded,
    }


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, base: Tensor, taps: Tensor) -> Tensor:
        out = torch.empty_like(x)
        grid, options = _tiling(x, taps)
        launch(_forward, grid, x, base, taps, out, x.shape[0] * x.shape[1], x.shape[1], **options)
        ctx.save_for_backward(x, base, taps)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        x, base, taps = ctx.saved_tensors
        grid, options = _tiling(x, taps)
        grad_x = torch.empty_like(x)
        grad_taps = torch.empty_like(taps)
        base_parts = base.new_empty(grid[0], *base.shape, dtype=torch.float32)  # one for each tile of rows
        launch(
            _backward, grid, x, base, taps, grad.contiguous(), grad_x, base_parts, grad_taps,
            x.shape[0] * x.shape[1], x.shape[1], **options,
        )  # fmt: skip
        return grad_x, base_parts.sum(0).to(base.dtype), grad_taps


@triton.jit
def _tile(
    GROUPS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, HELD: tl.constexpr, PADDED: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Return the tile's rows, groups and channels, and which of the channels exist."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None, None]
    group = (tl.program_id(1) * HELD + tl.arange(0, HELD))[None, :, None]
    member = tl.arange(0, PADDED)[None, None, :]
    return row, group, group * SIZE + member, (group < GROUPS) & (member < SIZE)


@triton.jit
def _read(PLACES: tl.tensor, present: tl.tensor) -> tl.tensor:
    return tl.load(PLACES, present, 0.0).to(tl.float32)


@triton.jit(do_not_specialize=["rows", "block"])
def _forward(
    X: tl.tensor, BASE: tl.tensor, OWN: tl.tensor, OUT: tl.tensor, rows: tl.tensor, block: tl.tensor,
    TAPS: tl.constexpr, GROUPS: tl.constexpr, SIZE: tl.constexpr, ROWS: tl.constexpr, HELD: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, group, channel, exists = _tile(GROUPS, SIZE, ROWS, HELD, PADDED)
    width = GROUPS * SIZE
    out = tl.zeros([ROWS, HELD, PADDED], tl.float32)
    for back in tl.static_range(TAPS):
        reaches = (row < rows) & (row % block >= back)
        tap = _read(OWN + (row * TAPS + back) * GROUPS + group, reaches & (group < GROUPS))
        earlier = _read(X + (row - back) * width + channel, reaches & exists)
        out += (tap + _read(BASE + back * width + channel, exists)) * earlier
    tl.store(OUT + row * width + channel, out.to(OUT.dtype.element_ty), (row < rows) & exists)


@triton.jit(do_not_specialize=["rows", "block"])
def _backward(
    X: tl.tensor, BASE: tl.tensor, OWN: tl.tensor, GRAD: tl.tensor, GRAD_X: tl.tensor, GRAD_BASE: tl.tensor,
    GRAD_OWN: tl.tensor, rows: tl.tensor, block: tl.tensor, TAPS: tl.constexpr, GROUPS: tl.constexpr,
    SIZE: tl.constexpr, ROWS: tl.constexpr, HELD: tl.constexpr, PADDED: tl.constexpr,
) -> None:  # fmt: skip
    row, group, channel, exists = _tile(GROUPS, SIZE, ROWS, HELD, PADDED)
    width = GROUPS * SIZE
    valid = row < rows
    grad = _read(GRAD + row * width + channel, valid & exists)
    grad_x = tl.zeros([ROWS, HELD, PADDED], tl.float32)
    for back in tl.static_range(TAPS):
        # As an output, the row took the row `back` places before it.
        of_tap = grad * _read(X + (row - back) * width + channel, valid & (row % block >= back) & exists)
        of_own = tl.sum(of_tap, 2, keep_dims=True).to(GRAD_OWN.dtype.element_ty)
        tl.store(GRAD_OWN + (row * TAPS + back) * GROUPS + group, of_own, valid & (group < GROUPS))
        part = (tl.program_id(0).to(tl.int64) * TAPS + back) * width
        tl.store(GRAD_BASE + part + channel, tl.sum(of_tap, 0, keep_dims=True), exists)
        # As an input, it was taken by the row `back` places after it.
        taken = valid & (row % block + back < block)
        tap = _read(OWN + ((row + back) * TAPS + back) * GROUPS + group, taken & (group < GROUPS))
        later = _read(GRAD + (row + back) * width + channel, taken & exists)
        grad_x += (tap + _read(BASE + back * width + channel, exists)) * later
    tl.store(GRAD_X + row * width + channel, grad_x.to(GRAD_X.dtype.element_ty), valid & exists)
