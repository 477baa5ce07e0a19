"""The quantised formats that publishers ship, and turning them back into numbers."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.errors import UserError


@dataclass(frozen=True)
class BlockFp8:
    """`weight` in e4m3, times a `weight_scale_inv` for each block. Blocks at the edges may be partial."""

    block: tuple[int, int]
    name = "block FP8"
    suffixes = ("", "_scale_inv")  # after `.weight`: the values, then the scales

    @property
    def bytes_per_weight(self) -> float:
        return 1 + 4 / math.prod(self.block)

    def holds(self, values: Tensor, shape: torch.Size) -> bool:
        return values.dtype == torch.float8_e4m3fn and values.shape == shape

    def unpack(self, values: Tensor, scales: Tensor, columns: int) -> Tensor:
        return values.float()


@dataclass(frozen=True)
class PackedInt4:
    """compressed-tensors: column 8j + i is nibble i of word j, and stands for (nibble - 8) * scale."""

    block: tuple[int, int]  # one row, by the group's size
    name = "INT4"
    suffixes = ("_packed", "_scale")

    @property
    def bytes_per_weight(self) -> float:
        return 0.5 + 2 / self.block[1]

    def holds(self, values: Tensor, shape: torch.Size) -> bool:
        return values.dtype == torch.int32 and values.shape == (shape[0], math.ceil(shape[-1] / 8))

    def unpack(self, values: Tensor, scales: Tensor, columns: int) -> Tensor:
        pairs = values.view(torch.uint8)
        nibbles = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2)[:, :columns]
        return nibbles.to(scales.dtype).sub_(8)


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
        if self.quantization is None or self.scales is None:
            return out.copy_(self.values)
        (rows, columns), (height, width) = out.shape, self.quantization.block
        # A product of two 16-bit numbers is rounded once either way, so only other cases need float32.
        scales = self.scales if self.scales.dtype == out.dtype else self.scales.float()
        values = self.quantization.unpack(self.values, scales, columns)
        scales = scales.repeat_interleave(height, 0)[:rows] if height > 1 else scales
        whole = columns // width
        values[:, : whole * width].unflatten(1, (whole, width)).mul_(scales[:, :whole, None])
        values[:, whole * width :].mul_(scales[:, -1:])
        return out.copy_(values)


def parse_quantization(config: Mapping[str, Any] | None) -> Quantization | None:
    """`config` is a `quantization_config`."""
    if not config:
        return None
    method = config.get("quant_method")
    if method == "fp8" and config.get("weight_block_size") and config.get("fmt", "e4m3") == "e4m3":
        rows, columns = config["weight_block_size"]
        return BlockFp8((int(rows), int(columns)))
    if method == "compressed-tensors" and config.get("format") == "pack-quantized":
        sizes = {_int4_group_size(group) for group in config["config_groups"].values()}
        if len(sizes) == 1 and 0 not in sizes and not config.get("transform_config"):
            return PackedInt4((1, sizes.pop()))
    kind = " ".join(str(part) for part in (method, config.get("format")) if part)
    raise UserError(
        f"its quantisation ({kind or 'unnamed'}) is neither block FP8 nor compressed-tensors INT4 "
        "in symmetric groups"
    )


def _int4_group_size(group: Mapping[str, Any]) -> int:
    """0 for any other scheme."""
    weights = group["weights"]
    wanted = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    reordered = weights.get("actorder") in (True, "group", "dynamic")
    if reordered or group.get("input_activations") or any(weights.get(k, v) != v for k, v in wanted.items()):
        return 0
    return max(int(weights["group_size"]), 0)
