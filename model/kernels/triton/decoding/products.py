"""A few tokens times weights that are read in place, and dequantized in registers if they are quantised.

A very few rows are each multiplied as a vector, by many small programs that keep the memory busy. More
rows go through the tensor cores in tiles, which read each weight once. Both kernels serve a single matrix
and routed experts, with or without SwiGLU's gate.
"""

from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.decoding.products import token_class
from eagle3_mla.model.kernels.dequantization import Matrix
from eagle3_mla.model.kernels.triton.decoding.grouping import group_pairs, weighted_sum
from eagle3_mla.model.kernels.triton.dequantization import as_read, dequantized_tile
from eagle3_mla.model.kernels.triton.launch import Work, dot, launch

# The rows of a tile, by token class. With no entry, rows are multiplied as vectors.
_DENSE_TILES = {4: 16, 32: 32, 256: 64}
_EXPERT_TILES = {32: 16, 256: 32}


def product(x: Tensor, weight: Matrix, up: Matrix | None, result: torch.dtype) -> Tensor:
    rows = x.reshape(-1, x.shape[-1]).contiguous()
    weights = _Weights(weight, up)
    out = x.new_empty(len(rows), weights.outputs, dtype=result)
    if size := _DENSE_TILES.get(token_class(len(rows))):
        weights.by_tiles(rows, out, size)
    else:
        weights.by_vectors(rows, out)
    return out.view(*x.shape[:-1], -1)


def experts(
    x: Tensor, chosen: Tensor, shares: Tensor, gate_up: Matrix, down: Matrix, shared: Tensor | None, _: bool
) -> Tensor:
    x = x.contiguous()
    chosen = chosen.contiguous()
    shares = shares.contiguous()
    first = _Weights(*gate_up.chunk(2, 1))
    second = _Weights(down, None)
    inner = x.new_empty(chosen.numel(), first.outputs)
    shared = None if shared is None else shared.contiguous()
    if size := _EXPERT_TILES.get(token_class(len(x))):
        members = group_pairs(chosen, len(down), size)
        results = x.new_empty(len(inner), second.outputs)
        first.by_tiles(x, inner, size, chosen, members)
        second.by_tiles(inner, results, size, chosen, members)
        return weighted_sum(results, shares, shared)
    first.by_vectors(x, inner, chosen)
    out = torch.empty_like(x)
    second.by_vectors(inner, out, chosen, shares, shared)
    return out


@dataclass(frozen=True)
class _Weights:
    """The weights of a product.

    With `up`, a result is silu(x @ weight.T) * (x @ up.T). The two are stored alike.
    """

    weight: Matrix
    up: Matrix | None

    @property
    def outputs(self) -> int:
        return self.weight.shape[-2]

    def by_vectors(
        self,
        x: Tensor,
        out: Tensor,
        chosen: Tensor | None = None,
        shares: Tensor | None = None,
        added: Tensor | None = None,
    ) -> None:
        """Multiply row by row.

        With `chosen`, one of `x` and `out` has a row for each token, and the other for each pair.
        """
        pairs = max(len(x), len(out))
        step = min(max(triton.next_power_of_2(x.shape[1]) // 2, 16), 1024)
        launch(
            _vector_product, (len(out), triton.cdiv(self.outputs, 4)), x, *self._arguments(), chosen, shares,
            added, out, work=self._work(pairs, pairs if chosen is not None else 1), TERMS=pairs // len(out),
            COPIES=pairs // len(x), BLOCK=4, STEP=step, **self._constants(),
        )  # fmt: skip

    def by_tiles(
        self, x: Tensor, out: Tensor, size: int, chosen: Tensor | None = None, members: Tensor | None = None
    ) -> None:
        tiles = triton.cdiv(len(out), size)
        read = 1.0
        if members is not None:  # the experts that independent choices would touch
            tiles = len(members)
            read = len(self.weight) * (1 - (1 - 1 / len(self.weight)) ** len(out))
        block = 32 if size < 64 else 64
        step = 256 // out.itemsize // (1 if size < 64 else 2)
        launch(
            _tile_product, (tiles, triton.cdiv(self.outputs, block)), x, *self._arguments(), chosen, members,
            out, len(out), work=self._work(len(out), read), COPIES=len(out) // len(x), ROWS=size, BLOCK=block,
            STEP=step, num_stages=3, **self._constants(),
        )  # fmt: skip

    def _arguments(self) -> tuple[Any, ...]:
        parts = _tensors(self.weight)
        stacked = len(self.weight.shape) > 2
        strides = (part.stride(0) if stacked and part is not None else 0 for part in parts)
        return *parts, *((None,) * 3 if self.up is None else _tensors(self.up)), *strides

    def _constants(self) -> dict[str, int]:
        outputs, inputs = self.weight.shape[-2:]
        height, width = (1, inputs) if isinstance(self.weight, Tensor) else self.weight.block
        return {"OUTPUTS": outputs, "INPUTS": inputs, "HEIGHT": height, "WIDTH": min(width, inputs)}

    def _work(self, rows: int, matrices_read: float) -> Work:
        count = 1 if self.up is None else 2
        stack = self.weight.shape[:-2].numel()
        flops = 2 * rows * count * self.weight.shape[-2:].numel()
        return Work("product", flops, matrices_read * count * self.weight.nbytes / stack)


def _tensors(matrix: Matrix) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return values, scales and the rows' factors. Within one matrix each is contiguous."""
    if isinstance(matrix, Tensor):
        return matrix, None, None
    values, scales = as_read(matrix.values, matrix.scales)
    converts_fp8 = values.is_cuda and torch.cuda.get_device_capability(values.device) >= (8, 9)
    return matrix.values if converts_fp8 and values.dtype == torch.uint8 else values, scales, matrix.factors


@triton.jit
def _row_factors(FACTORS: tl.tensor, offset: tl.tensor, row: tl.tensor, OUTPUTS: tl.constexpr) -> tl.tensor:
    return tl.load(FACTORS + offset + row, row < OUTPUTS, 0.0)


@triton.jit
def _weight_tile(
    VALUES: tl.tensor, SCALES: tl.tensor, value_offset: tl.tensor, scale_offset: tl.tensor, row: tl.tensor,
    start: tl.tensor, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
    BLOCK: tl.constexpr, STEP: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load [BLOCK, STEP] weights from column `start` on, padded with zeros. The offsets are the matrix's."""
    if SCALES is None:
        column = start + tl.arange(0, STEP)[None, :]
        inside = (row[:, None] < OUTPUTS) & (column < INPUTS)
        tile = tl.load(VALUES + value_offset + row[:, None] * INPUTS + column, inside, 0.0)
    else:
        octet = (start // 8 + tl.arange(0, STEP // 8))[None, :, None]
        blocks = (INPUTS + WIDTH - 1) // WIDTH
        tile = dequantized_tile(
            VALUES + value_offset, SCALES + scale_offset, blocks, 1, row[:, None, None], octet, OUTPUTS,
            INPUTS, HEIGHT, WIDTH,
        ).reshape(BLOCK, STEP)  # fmt: skip
    return tile


@triton.jit
def _vector_product(
    X: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, FACTORS: tl.tensor, UP: tl.tensor,
    UP_SCALES: tl.tensor, UP_FACTORS: tl.tensor, value_stride: tl.tensor, scale_stride: tl.tensor,
    factor_stride: tl.tensor, CHOSEN: tl.tensor, SHARES: tl.tensor, ADDED: tl.tensor,
    OUT: tl.tensor, TERMS: tl.constexpr, COPIES: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply row by row. A row of `OUT` sums `TERMS` pairs, and a row of `X` serves `COPIES` of them."""
    row = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK, STEP], tl.float32)
    up = tl.zeros([BLOCK, STEP], tl.float32)
    for term in tl.static_range(TERMS):
        pair = row * TERMS + term
        expert = 0 if CHOSEN is None else tl.load(CHOSEN + pair)
        values = expert * value_stride
        scales = expert * scale_stride
        factor = 1.0
        up_factor = 1.0
        if FACTORS is not None:
            factor = _row_factors(FACTORS, expert * factor_stride, output, OUTPUTS)[:, None]
        if UP_FACTORS is not None:
            up_factor = _row_factors(UP_FACTORS, expert * factor_stride, output, OUTPUTS)[:, None]
        for start in range(0, INPUTS, STEP):
            column = start + tl.arange(0, STEP)[None, :]
            x = tl.load(X + pair // COPIES * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
            if SHARES is not None:
                x *= tl.load(SHARES + pair)
            total += (
                x
                * factor
                * _weight_tile(
                    VALUES, SCALES, values, scales, output, start, OUTPUTS, INPUTS, HEIGHT, WIDTH, BLOCK, STEP
                ).to(tl.float32)
            )
            if UP is not None:
                up += (
                    x
                    * up_factor
                    * _weight_tile(
                        UP,
                        UP_SCALES,
                        values,
                        scales,
                        output,
                        start,
                        OUTPUTS,
                        INPUTS,
                        HEIGHT,
                        WIDTH,
                        BLOCK,
                        STEP,
                    ).to(tl.float32)
                )
    result = tl.sum(total, 1)
    if UP is not None:
        result *= tl.sigmoid(result) * tl.sum(up, 1)
    if ADDED is not None:
        result += tl.load(ADDED + row * OUTPUTS + output, output < OUTPUTS, 0.0).to(tl.float32)
    tl.store(OUT + row * OUTPUTS + output, result.to(OUT.dtype.element_ty), output < OUTPUTS)


@triton.jit(do_not_specialize=["rows"])
def _tile_product(
    X: tl.tensor, VALUES: tl.tensor, SCALES: tl.tensor, FACTORS: tl.tensor, UP: tl.tensor,
    UP_SCALES: tl.tensor, UP_FACTORS: tl.tensor, value_stride: tl.tensor, scale_stride: tl.tensor,
    factor_stride: tl.tensor, CHOSEN: tl.tensor, MEMBERS: tl.tensor, OUT: tl.tensor,
    rows: tl.tensor, COPIES: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr, STEP: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, HEIGHT: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """Multiply tile by tile. A tile is consecutive rows of `OUT`, or the `MEMBERS` that share an expert."""
    kind: tl.constexpr = OUT.dtype.element_ty
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    expert = 0
    if MEMBERS is not None:
        first = tl.load(MEMBERS + tl.program_id(0) * ROWS)
        if first < 0:
            return
        row = tl.load(MEMBERS + row)
        expert = tl.load(CHOSEN + first)
    row = row.to(tl.int64)[:, None]
    output = tl.program_id(1).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    is_row = (row >= 0) & (row < rows)
    values = expert * value_stride
    scales = expert * scale_stride
    total = tl.zeros([ROWS, BLOCK], tl.float32)
    up = tl.zeros([ROWS, BLOCK], tl.float32)
    for start in range(0, INPUTS, STEP):
        column = start + tl.arange(0, STEP)[None, :]
        x = tl.load(X + row // COPIES * INPUTS + column, is_row & (column < INPUTS), 0.0).to(kind)
        tile = _weight_tile(
            VALUES, SCALES, values, scales, output, start, OUTPUTS, INPUTS, HEIGHT, WIDTH, BLOCK, STEP
        )
        total = dot(x, tl.trans(tile.to(kind)), total)
        if UP is not None:
            tile = _weight_tile(
                UP, UP_SCALES, values, scales, output, start, OUTPUTS, INPUTS, HEIGHT, WIDTH, BLOCK, STEP
            )
            up = dot(x, tl.trans(tile.to(kind)), up)
    if FACTORS is not None:
        total *= _row_factors(FACTORS, expert * factor_stride, output, OUTPUTS)[None, :]
    if UP_FACTORS is not None:
        up *= _row_factors(UP_FACTORS, expert * factor_stride, output, OUTPUTS)[None, :]
    if UP is not None:
        total *= tl.sigmoid(total) * up
    tl.store(OUT + row * OUTPUTS + output[None, :], total.to(kind), is_row & (output[None, :] < OUTPUTS))
