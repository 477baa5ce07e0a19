"""Turning a quantised matrix back into numbers: each stored value times the scale of its block."""

import math

import torch
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Draw, Operation, Trial, in_triton

_TRIAL_NUMBERS = 1 << 24


def widen(values: Tensor, scales: Tensor, block: tuple[int, int], out: Tensor) -> Tensor:
    """Fills and returns `out` [rows, columns]. Blocks at the lower and right edges may be partial.

    `values` are e4m3 numbers, or int32 words of eight INT4 numbers: column 8j + i is nibble i of word j,
    less 8. `block` is the rows and columns that share one of the `scales`.
    """
    columns = out.shape[1]
    version = choose(
        WIDENING,
        out,
        stored="INT4" if values.dtype == torch.int32 else "FP8",
        columns=columns,
        block=(block[0], min(block[1], columns)),
        scales=scales.dtype,
    )
    return version(values, scales, block, out)


def _plain(values: Tensor, scales: Tensor, block: tuple[int, int], out: Tensor) -> Tensor:
    (rows, columns), (height, width) = out.shape, block
    # A product of two 16-bit numbers is rounded once either way, so only other cases need float32.
    scales = scales if scales.dtype == out.dtype else scales.float()
    numbers = (
        _nibbles(values, columns).to(scales.dtype).sub_(8) if values.dtype == torch.int32 else values.float()
    )
    scales = scales.repeat_interleave(height, 0)[:rows] if height > 1 else scales
    whole = columns // width
    numbers[:, : whole * width].unflatten(1, (whole, width)).mul_(scales[:, :whole, None])
    numbers[:, whole * width :].mul_(scales[:, -1:])
    return out.copy_(numbers)


def _nibbles(words: Tensor, columns: int) -> Tensor:
    pairs = words.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)[:, :columns]


def _trial(draw: Draw, stored: str, columns: int, block: tuple[int, int], scales: torch.dtype) -> Trial:
    rows = max(min(draw.rows, _TRIAL_NUMBERS // columns), 1)
    if stored == "INT4":
        size = (rows, math.ceil(columns / 8))
        values = torch.randint(
            -(2**31), 2**31, size, generator=draw.generator, dtype=torch.int32, device=draw.device
        )
    else:
        values = draw(rows, columns, dtype=torch.float8_e4m3fn)
    blocks = math.ceil(rows / block[0]), math.ceil(columns / block[1])
    factors = draw(*blocks, dtype=torch.float32).exp2().to(scales)
    return lambda version: [
        version(values, factors, block, values.new_empty(rows, columns, dtype=draw.dtype))
    ]


# Every version rounds the same product once, so they must agree exactly.
WIDENING = Operation("widening", _plain, {TRITON: in_triton("widening", "widen")}, _trial, {4: 0.0, 2: 0.0})
