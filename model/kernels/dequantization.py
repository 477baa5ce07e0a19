"""Quantised matrices, and turning them back into numbers: each stored value times the scale of its block."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from eagle3_mla.model.devices import dtype_name
from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton

_TRIAL_NUMBERS = 1 << 24


@dataclass(frozen=True)
class QuantizedFormat:
    name: str  # FP8, INT4 or FP4
    block: tuple[int, int]
    scales: torch.dtype

    def __str__(self) -> str:
        return f"{self.name} with a {dtype_name(self.scales)} scale for {self.block[0]} x {self.block[1]}"


@dataclass(frozen=True)
class Quantized:
    """A matrix that stays on the device as `dequantize` takes it, or a stack of them.

    In a stack, the height of a block divides the rows of each matrix.
    """

    values: Tensor
    scales: Tensor
    block: tuple[int, int]
    columns: int
    factors: Tensor | None = None  # NVFP4's: float32, one for each row

    @property
    def shape(self) -> torch.Size:
        return torch.Size([*self.values.shape[:-1], self.columns])

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.tensors)

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values, self.scales) + (() if self.factors is None else (self.factors,))

    def map(self, change: Callable[[Tensor], Tensor]) -> "Quantized":
        factors = None if self.factors is None else change(self.factors)
        return replace(self, values=change(self.values), scales=change(self.scales), factors=factors)

    def __len__(self) -> int:
        return len(self.values)

    def __getitem__(self, matrices: int | Tensor) -> "Quantized":
        return self.map(lambda part: part[matrices])

    def empty_stack(self, count: int, device: torch.device) -> "Quantized":
        """Allocate a stack of `count` such matrices."""
        return self.map(lambda part: part.new_empty(count, *part.shape, device=device))

    def unbind(self) -> list["Quantized"]:
        return [self[index] for index in range(len(self))]

    def chunk(self, count: int, dim: int) -> list["Quantized"]:
        """Split along the rows, as `Tensor.chunk` does. The cuts must fall between blocks."""

        def piece(index: int) -> "Quantized":
            return self.map(lambda part: part.chunk(count, dim)[index])

        return list(map(piece, range(count)))


Matrix = Tensor | Quantized
Storage = torch.dtype | QuantizedFormat


def storage_of(matrix: Matrix) -> Storage:
    if isinstance(matrix, Tensor):
        return matrix.dtype
    return _format(matrix.values, matrix.scales, matrix.block, matrix.columns)


def _format(values: Tensor, scales: Tensor, block: tuple[int, int], columns: int) -> QuantizedFormat:
    name = {torch.int32: "INT4", torch.uint8: "FP4"}.get(values.dtype, "FP8")
    return QuantizedFormat(name, (block[0], min(block[1], columns)), scales.dtype)


def dequantized(matrix: Matrix, dtype: torch.dtype) -> Tensor:
    if isinstance(matrix, Tensor):
        return matrix.to(dtype)
    out = matrix.values.new_empty(matrix.shape, dtype=dtype)
    rows = matrix.map(lambda part: part.flatten(0, out.ndim - 2))
    dequantize(rows.values, rows.scales, rows.block, out.flatten(0, -2), rows.factors)
    return out


def dequantize(
    values: Tensor, scales: Tensor, block: tuple[int, int], out: Tensor, factors: Tensor | None = None
) -> Tensor:
    """Dequantize into `out`, and return returns `out` [rows, columns].

    Blocks at the lower and right edges may be partial.
    `values` are e4m3 numbers, bytes of two FP4 numbers, or int32 words of eight INT4 numbers: column 8j + i
    is nibble i of word j, less 8. `block` is the rows and columns that share one of the `scales`, and a
    scale in uint8 is an exponent of two, plus 127. `factors` multiply whole rows.
    """
    columns = out.shape[1]
    version = choose(DEQUANTIZATION, out, stored=_format(values, scales, block, columns), columns=columns)
    return version(values, scales, block, out, factors)


def _plain(
    values: Tensor, scales: Tensor, block: tuple[int, int], out: Tensor, factors: Tensor | None = None
) -> Tensor:
    rows, columns = out.shape
    height, width = block
    scales = scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales
    # A product of two 16-bit numbers is rounded once either way, so only other cases need float32.
    scales = scales if scales.dtype == out.dtype else scales.float()
    if values.dtype == torch.int32:
        numbers = _nibbles(values, columns).to(scales.dtype).sub_(8)
    else:
        numbers = _from_fp4(_nibbles(values, columns)) if values.dtype == torch.uint8 else values.float()
    scales = scales.repeat_interleave(height, 0)[:rows] if height > 1 else scales
    whole = columns // width
    numbers[:, : whole * width].unflatten(1, (whole, width)).mul_(scales[:, :whole, None])
    numbers[:, whole * width :].mul_(scales[:, -1:])
    return out.copy_(numbers if factors is None else numbers.mul_(factors[:, None]))


def _from_fp4(nibbles: Tensor) -> Tensor:
    """Decode FP4. Moved into the fields of a float16, the bits stand for their value over 2 ** 14."""
    bits = nibbles.short()
    return (((bits & 8) << 12) | ((bits & 7) << 9)).view(torch.float16).float().mul_(2**14)


def _nibbles(words: Tensor, columns: int) -> Tensor:
    pairs = words.view(torch.uint8)
    return torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)[:, :columns]


def random_matrix(rand: RandomInputs, stored: Storage, *size: int) -> Matrix:
    """Return a random matrix, or a stack, whose product with standard normal numbers is of their size."""
    *stack, rows, columns = size
    if isinstance(stored, torch.dtype):
        return rand(*size, dtype=stored).mul_(columns**-0.5)
    if stored.name == "FP4":
        return _random_fp4(rand, stored, size)
    if stored.name == "INT4":
        words = (*stack, rows, math.ceil(columns / 8))
        values = torch.randint(
            -(2**31), 2**31, words, generator=rand.generator, dtype=torch.int32, device=rand.device
        )
    else:
        values = rand(*size, dtype=torch.float8_e4m3fn)
    blocks = math.ceil(rows / stored.block[0]), math.ceil(columns / stored.block[1])
    scales = rand(*stack, *blocks, dtype=torch.float32).exp2() * columns**-0.5 / 4
    return Quantized(values, scales.to(stored.scales), stored.block, columns)


def _random_fp4(rand: RandomInputs, stored: QuantizedFormat, size: tuple[int, ...]) -> Quantized:
    *rows, columns = size
    pairs = (*rows, columns // 2)
    values = torch.randint(256, pairs, generator=rand.generator, dtype=torch.uint8, device=rand.device)
    exponents = rand(*rows, columns // stored.block[1], dtype=torch.float32)
    typical = columns**-0.5 / 4
    if stored.scales == torch.uint8:
        return Quantized(values, (exponents + math.log2(typical) + 127).byte(), stored.block, columns)
    factors = rand(*rows, dtype=torch.float32).exp2() * typical
    return Quantized(values, exponents.exp2().to(stored.scales), stored.block, columns, factors)


def _trial(rand: RandomInputs, stored: QuantizedFormat, columns: int) -> Trial:
    matrix = random_matrix(rand, stored, max(min(rand.rows, _TRIAL_NUMBERS // columns), 1), columns)
    assert isinstance(matrix, Quantized)
    inputs = matrix.values, matrix.scales, matrix.block
    return lambda version: [
        version(*inputs, matrix.values.new_empty(matrix.shape, dtype=rand.dtype), matrix.factors)
    ]


# Every version rounds the same product once, so they must agree exactly.
DEQUANTIZATION = Operation(
    "dequantization", _plain, {TRITON: in_triton("dequantization", "dequantize")}, _trial, {4: 0.0, 2: 0.0}
)
