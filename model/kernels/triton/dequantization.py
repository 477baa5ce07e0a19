"""Unpacking and scaling a quantised matrix in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import launch

_ROWS = 4  # in a block
_OCTETS = 128  # the runs of eight columns in a block


def as_read(values: Tensor, scales: Tensor) -> tuple[Tensor, Tensor]:
    """View both in the types by which `dequantized_tile` knows the format.

    Triton has no e8m0, and before sm_89 no e4m3.
    """
    if values.dtype == torch.uint8:
        return values.view(torch.int32), scales.view(torch.uint8)
    scales = scales.float() if scales.element_size() == 1 else scales
    return values if values.dtype == torch.int32 else values.view(torch.uint8), scales


def dequantize(
    values: Tensor, scales: Tensor, block: tuple[int, int], out: Tensor, factors: Tensor | None = None
) -> Tensor:
    rows, columns = out.shape
    values, scales = as_read(values.contiguous(), scales)
    launch(
        _dequantize,
        (triton.cdiv(rows, _ROWS), triton.cdiv(columns, 8 * _OCTETS)),
        *(values, scales, factors, out, *scales.stride(), *out.stride(), rows),
        0 if factors is None else factors.stride(0),
        COLUMNS=columns,
        HEIGHT=block[0],
        WIDTH=min(block[1], columns),
        ROWS=_ROWS,
        OCTETS=_OCTETS,
    )
    return out


@triton.jit
def _dequantize(
    VALUES: tl.tensor, SCALES: tl.tensor, FACTORS: tl.tensor, OUT: tl.tensor, scale_row_stride: tl.tensor,
    scale_column_stride: tl.tensor, out_row_stride: tl.tensor, out_column_stride: tl.tensor, rows: tl.tensor,
    factor_stride: tl.tensor, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    ROWS: tl.constexpr, OCTETS: tl.constexpr,
) -> None:  # fmt: skip
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None, None]
    octet = (tl.program_id(1) * OCTETS + tl.arange(0, OCTETS))[None, :, None]
    column = octet * 8 + tl.arange(0, 8)[None, None, :]
    tile = dequantized_tile(
        VALUES, SCALES, scale_row_stride, scale_column_stride, row, octet, rows, COLUMNS, HEIGHT, WIDTH
    )
    if FACTORS is not None:
        tile *= tl.load(FACTORS + row * factor_stride, row < rows, 0.0)
    OUT += row * out_row_stride + column.to(tl.int64) * out_column_stride
    tl.store(OUT, tile.to(OUT.dtype.element_ty), (row < rows) & (column < COLUMNS))


@triton.jit
def dequantized_tile(
    VALUES: tl.tensor, SCALES: tl.tensor, scale_row_stride: tl.tensor, scale_column_stride: tl.tensor,
    row: tl.tensor, octet: tl.tensor, rows: tl.tensor, COLUMNS: tl.constexpr, HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Return a float32 tile [rows, octets, 8], padded with zeros. A scale covers `HEIGHT` by `WIDTH` numbers.

    `VALUES` are int32 words of INT4 numbers, e4m3 numbers, or the bytes of e4m3 numbers. With `SCALES` in
    bytes the words hold FP4 numbers, and a scale is NVFP4's for a `WIDTH` of 16, and otherwise MXFP4's.
    """
    member = tl.arange(0, 8)[None, None, :]
    column = octet * 8 + member
    inside = (row < rows) & (column < COLUMNS)
    octet_inside = (row < rows) & (octet * 8 < COLUMNS)
    if VALUES.dtype.element_ty == tl.int32:
        words = tl.load(VALUES + row * ((COLUMNS + 7) // 8) + octet, octet_inside, 0)
        nibbles = (words >> (4 * member)) & 15
        if SCALES.dtype.element_ty == tl.uint8:  # noqa: SIM108 (Triton picks a branch when it compiles)
            numbers = _from_e2m1(nibbles)
        else:
            numbers = (nibbles - 8).to(tl.float32)
        if COLUMNS % 8 != 0:
            numbers = tl.where(inside, numbers, 0.0)
    elif VALUES.dtype.element_ty == tl.uint8:
        numbers = _from_e4m3(tl.load(VALUES + row * COLUMNS + column, inside, 0))
    else:
        numbers = tl.load(VALUES + row * COLUMNS + column, inside, 0.0).to(tl.float32)
    SCALES += row // HEIGHT * scale_row_stride
    if WIDTH % 8 == 0:  # the eight columns share their scale
        scales = tl.load(SCALES + octet * 8 // WIDTH * scale_column_stride, octet_inside, 0)
    else:
        scales = tl.load(SCALES + column // WIDTH * scale_column_stride, inside, 0)
    if SCALES.dtype.element_ty != tl.uint8:
        numbers *= scales.to(tl.float32)
    elif WIDTH == 16:
        numbers *= _from_e4m3(scales)
    else:
        numbers *= _from_e8m0(scales)
    return numbers


@triton.jit
def _from_e2m1(bits: tl.tensor) -> tl.tensor:
    """Decode e2m1. Moved into the fields of a float16, the bits stand for their value over 2 ** 14."""
    half = ((bits & 8) << 12) | ((bits & 7) << 9)
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 16384.0


@triton.jit
def _from_e8m0(bits: tl.tensor) -> tl.tensor:
    """Decode e8m0.

    The bits are a float32's exponent. The lowest value is a subnormal there, and the highest is NaN.
    """
    exponent = bits.to(tl.int32)
    is_end = (exponent == 0) | (exponent == 255)
    return ((exponent << 23) | tl.where(is_end, 1 << 22, 0)).to(tl.float32, bitcast=True)


@triton.jit
def _from_e4m3(bits: tl.tensor) -> tl.tensor:
    """Decode e4m3.

    Moved into the fields of a float16, the bits stand for a 256th of their value, subnormals included.
    """
    bits = bits.to(tl.uint16)
    magnitude = bits & 0x7F
    half = ((bits & 0x80) << 8) | (magnitude << 7)
    half = tl.where(magnitude == 0x7F, 0x7E00, half)  # e4m3's NaN becomes float16's
    return half.to(tl.uint16).to(tl.float16, bitcast=True).to(tl.float32) * 256.0
