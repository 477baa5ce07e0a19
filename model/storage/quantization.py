"""The quantised formats that publishers ship, and turning them back into numbers."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.dequantization import dequantize


@dataclass(frozen=True)
class BlockFp8:
    """Block FP8: `weight` in e4m3, times a `weight_scale_inv` for each block.

    Blocks at the edges may be partial.
    """

    block: tuple[int, int]
    name = "block FP8"
    suffixes = ("", "_scale_inv")  # what follows `.weight` in the names of the values and of the scales

    @property
    def bytes_per_weight(self) -> float:
        return 1 + 4 / math.prod(self.block)

    def holds(self, values: Tensor, scales: Tensor, shape: torch.Size) -> bool:
        return values.dtype == torch.float8_e4m3fn and values.shape == shape and scales.is_floating_point()

    def pack(self, weight: Tensor, powers_of_two: bool) -> tuple[Tensor, Tensor]:
        """Return the values and the scales. `powers_of_two` is what a config calls the scale format ue8m0."""
        rows, columns = weight.shape
        largest = torch.finfo(torch.float8_e4m3fn).max
        height = min(self.block[0], rows)
        width = min(self.block[1], columns)
        padded = F.pad(weight.float(), (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).clamp(min=1e-12)
        scales = scales.log2().ceil().exp2() if powers_of_two else scales
        values = (blocks / scales).clamp(-largest, largest).view_as(padded)[:rows, :columns]
        return values.to(torch.float8_e4m3fn).contiguous(), scales[:, 0, :, 0].contiguous()


@dataclass(frozen=True)
class ScaledFp8(BlockFp8):
    """FP8: `weight` in e4m3, times a `weight_scale` for each block, or for each row or tensor."""

    block: tuple[int, int] = (1, 1 << 30)
    name = "FP8"
    suffixes = ("", "_scale")

    def as_grid(self, scales: Tensor, rows: int) -> Tensor:
        """Return the stored scales as a matrix with one entry for each block."""
        if self.block == ScaledFp8.block:
            if scales.numel() == 1:
                return scales.reshape(1, 1).expand(rows, 1)
            return scales[:, None] if scales.ndim == 1 else scales
        # ModelOpt keeps the two axes along which it reduced each block.
        return scales.squeeze((1, 3)) if scales.ndim == 4 else scales


@dataclass(frozen=True)
class MxFp8(ScaledFp8):
    """MXFP8: `weight` in e4m3, times a power of two for 32 numbers.

    `weight_scale` holds the exponent, plus 127.
    """

    block: tuple[int, int] = (1, 32)
    name = "MXFP8"

    @property
    def bytes_per_weight(self) -> float:
        return 1 + 1 / self.block[1]

    def as_grid(self, scales: Tensor, rows: int) -> Tensor:
        return scales.view(torch.float8_e8m0fnu) if scales.dtype == torch.uint8 else scales


@dataclass(frozen=True)
class PackedInt4:
    """compressed-tensors' INT4: column 8j + i is nibble i of word j, and stands for (nibble - 8) * scale."""

    block: tuple[int, int]  # (1, the size of a group)
    name = "INT4"
    suffixes = ("_packed", "_scale")

    @property
    def bytes_per_weight(self) -> float:
        return 0.5 + 2 / self.block[1]

    def holds(self, values: Tensor, scales: Tensor, shape: torch.Size) -> bool:
        words = shape[0], math.ceil(shape[-1] / 8)
        return values.dtype == torch.int32 and values.shape == words and scales.is_floating_point()


@dataclass(frozen=True)
class Fp4:
    """FP4: two e2m1 numbers in a byte, the low nibble first.

    NVFP4 has an e4m3 scale for 16 of them, and a third tensor with one more scale for the whole matrix.
    MXFP4 has a power of two for 32 of them.
    """

    block: tuple[int, int]
    suffixes: tuple[str, ...]
    modules: str = ""  # a regular expression for those that the config says are quantised; for sizes only

    @property
    def name(self) -> str:
        return "NVFP4" if self.block[1] == 16 else "MXFP4"

    @property
    def bytes_per_weight(self) -> float:
        return 0.5 + 1 / self.block[1]

    def holds(self, values: Tensor, scales: Tensor, shape: torch.Size) -> bool:
        scale_type = torch.float8_e4m3fn if self.name == "NVFP4" else torch.uint8
        fits = values.shape == (shape[0], shape[-1] // 2) and shape[-1] % self.block[1] == 0
        return fits and (values.dtype, scales.dtype) == (torch.uint8, scale_type)

    def factor(self, stored: Tensor) -> Tensor:
        """Return what NVFP4's third tensor multiplies a matrix by.

        compressed-tensors stores the reciprocal.
        """
        return 1 / stored.float() if self.suffixes[2] == "_global_scale" else stored.float()


Quantization = BlockFp8 | PackedInt4 | Fp4
_ROUTED_EXPERTS = re.compile(r".*\.experts(?=\.)")


def routed_experts_of(module: str) -> str:
    """Return the name of the layer's routed experts if `module` is a part of them, and else `module`."""
    found = _ROUTED_EXPERTS.match(module)
    return found[0] if found else module


@dataclass(frozen=True)
class ModuleFormats:
    """A release that gives each module its own format. None stands for a module that is not quantised."""

    by_name: frozenset[tuple[str, Quantization | None]]  # a name may be that of all of a layer's experts
    by_pattern: tuple[tuple[str, Quantization | None], ...] = ()  # for other modules; the first match counts

    @cached_property
    def name(self) -> str:
        names = {each.name for _, each in (*self.by_name, *self.by_pattern) if each}
        return " and ".join(sorted(names, reverse=True))

    @cached_property
    def _named(self) -> dict[str, Quantization | None]:
        return dict(self.by_name)

    def of(self, module: str) -> Quantization | None:
        """Return the format of a module. The config may name it with a multimodal release's prefix."""
        spellings = module, f"language_model.{module}", module.replace("model.", "model.language_model.", 1)
        for name in (*spellings, *map(routed_experts_of, spellings)):
            if name in self._named:
                return self._named[name]
        for pattern, quantization in self.by_pattern:
            if any(re.match(pattern, name) for name in spellings):
                return quantization
        return None


@dataclass(frozen=True)
class StoredWeight:
    """A weight as its file holds it. It travels to the device in this form, and is dequantized there."""

    values: Tensor
    scales: Tensor | None = None
    quantization: Quantization | None = None
    global_scale: Tensor | None = None  # NVFP4's

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return tuple(part for part in (self.values, self.scales, self.global_scale) if part is not None)

    @property
    def row_factors(self) -> Tensor | None:
        """The global scale as the kernels take it, so that matrices with different ones can be joined."""
        if self.global_scale is None or not isinstance(self.quantization, Fp4):
            return None
        return self.quantization.factor(self.global_scale).reshape(1).expand(len(self.values))

    def fits(self, shape: torch.Size) -> bool:
        if self.quantization is None or self.scales is None:
            return self.values.shape == shape
        blocks = tuple(math.ceil(a / b) for a, b in zip(shape, self.quantization.block, strict=False))
        single = self.global_scale
        if single is not None and not (single.numel() == 1 and single.is_floating_point()):
            return False
        return self.scales.shape == blocks and self.quantization.holds(self.values, self.scales, shape)

    def map(self, change: Callable[[Tensor], Tensor]) -> "StoredWeight":
        """Return the weight with `change` applied to each of its `tensors`, in their order."""
        names = ("values", "scales", "global_scale")
        changed: dict = dict(zip(names, map(change, self.tensors), strict=False))
        return replace(self, **changed)

    def to(self, device: torch.device) -> "StoredWeight":
        return self.map(lambda tensor: tensor.to(device))

    def write_to(self, out: Tensor) -> Tensor:
        """Dequantize or copy into `out`, which is on the same device and may have any floating type."""
        if self.quantization is None or self.scales is None:
            return out.copy_(self.values)
        return dequantize(self.values, self.scales, self.quantization.block, out, self.row_factors)
