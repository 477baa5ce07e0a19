"""The quantised formats that publishers ship, and turning them back into numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.widening import widen


@dataclass(frozen=True)
class BlockFp8:
    """`weight` in e4m3, times a `weight_scale_inv` for each block. Blocks at the edges may be partial."""

    block: tuple[int, int]
    name = "block FP8"
    suffixes = ("", "_scale_inv")  # what follows `.weight` in the names of the values and of the scales

    @property
    def bytes_per_weight(self) -> float:
        return 1 + 4 / math.prod(self.block)

    def holds(self, values: Tensor, shape: torch.Size) -> bool:
        return values.dtype == torch.float8_e4m3fn and values.shape == shape

    def pack(self, weight: Tensor, powers_of_two: bool) -> tuple[Tensor, Tensor]:
        """The values and the scales. `powers_of_two` is what a config calls the scale format ue8m0."""
        (rows, columns), largest = weight.shape, torch.finfo(torch.float8_e4m3fn).max
        height, width = min(self.block[0], rows), min(self.block[1], columns)
        padded = F.pad(weight.float(), (0, -columns % width, 0, -rows % height))
        blocks = padded.unflatten(1, (-1, width)).unflatten(0, (-1, height))
        scales = (blocks.abs().amax((1, 3), keepdim=True) / largest).clamp(min=1e-12)
        scales = scales.log2().ceil().exp2() if powers_of_two else scales
        values = (blocks / scales).clamp(-largest, largest).view_as(padded)[:rows, :columns]
        return values.to(torch.float8_e4m3fn).contiguous(), scales[:, 0, :, 0].contiguous()


@dataclass(frozen=True)
class ScaledFp8(BlockFp8):
    """Mistral's and compressed-tensors' FP8: a `weight_scale` for each block, or for each row or tensor."""

    block: tuple[int, int] = (1, 1 << 30)
    name = "FP8"
    suffixes = ("", "_scale")


@dataclass(frozen=True)
class PackedInt4:
    """compressed-tensors: column 8j + i is nibble i of word j, and stands for (nibble - 8) * scale."""

    block: tuple[int, int]  # (1, the size of a group)
    name = "INT4"
    suffixes = ("_packed", "_scale")

    @property
    def bytes_per_weight(self) -> float:
        return 0.5 + 2 / self.block[1]

    def holds(self, values: Tensor, shape: torch.Size) -> bool:
        return values.dtype == torch.int32 and values.shape == (shape[0], math.ceil(shape[-1] / 8))


Quantization = BlockFp8 | PackedInt4


@dataclass(frozen=True)
class StoredWeight:
    """A weight as its file holds it. It travels to the device in this form, and is widened there."""

    values: Tensor
    scales: Tensor | None = None
    quantization: Quantization | None = None

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        return (self.values,) if self.scales is None else (self.values, self.scales)

    def fits(self, shape: torch.Size) -> bool:
        if self.quantization is None or self.scales is None:
            return self.values.shape == shape
        blocks = tuple(math.ceil(a / b) for a, b in zip(shape, self.quantization.block, strict=False))
        scales_fit = self.scales.shape == blocks and self.scales.is_floating_point()
        return scales_fit and self.quantization.holds(self.values, shape)

    def to(self, device: torch.device) -> "StoredWeight":
        scales = None if self.scales is None else self.scales.to(device)
        return StoredWeight(self.values.to(device), scales, self.quantization)

    def write_to(self, out: Tensor) -> Tensor:
        """Fills and returns `out`, which is on the same device and may have any floating type."""
        if self.quantization is None or self.scales is None:
            return out.copy_(self.values)
        return widen(self.values, self.scales, self.quantization.block, out)


def parse_quantization(config: Mapping[str, Any] | None) -> Quantization | None:
    """`config` is the `quantization_config` of a model's config.json."""
    if not config:
        return None
    method = config.get("quant_method")
    if method == "fp8" and config.get("weight_block_size") and config.get("fmt", "e4m3") == "e4m3":
        rows, columns = config["weight_block_size"]
        return BlockFp8((int(rows), int(columns)))
    if method == "fp8" and config.get("fmt", "e4m3") == "e4m3":
        return ScaledFp8()
    if method == "compressed-tensors" and config.get("format") == "float-quantized":
        schemes = {_fp8_scheme(group["weights"]) for group in config["config_groups"].values()}
        if len(schemes) == 1 and None not in schemes and not config.get("transform_config"):
            return schemes.pop()
    if method == "compressed-tensors" and config.get("format") == "pack-quantized":
        sizes = {_int4_group_size(group) for group in config["config_groups"].values()}
        if len(sizes) == 1 and 0 not in sizes and not config.get("transform_config"):
            return PackedInt4((1, sizes.pop()))
    kind = " ".join(str(part) for part in (method, config.get("format")) if part)
    raise UserError(
        f"its quantisation ({kind or 'unnamed'}) is neither FP8 nor compressed-tensors INT4 "
        "in symmetric groups"
    )


def _fp8_scheme(weights: Mapping[str, Any]) -> ScaledFp8 | None:
    if (weights.get("num_bits"), weights.get("type"), weights.get("symmetric", True)) != (8, "float", True):
        return None
    if weights.get("strategy") == "block":
        rows, columns = weights["block_structure"]
        return ScaledFp8((int(rows), int(columns)))
    return ScaledFp8() if weights.get("strategy") in ("tensor", "channel") else None


def _int4_group_size(group: Mapping[str, Any]) -> int:
    """The size of the groups of symmetric, weight-only INT4. 0 for any other scheme."""
    weights = group["weights"]
    wanted = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    if reordered or group.get("input_activations") or any(weights.get(k, v) != v for k, v in wanted.items()):
        return 0
    return max(int(weights["group_size"]), 0)
