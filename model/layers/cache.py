"""The static key-value cache of a stack of layers."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class CacheShape:
    """What one layer caches for one token.

    Grouped-query attention has two parts (key and value) and a group for each key-value head. MLA has one
    part and one group: the latent, followed by the rotary key.
    """

    parts: int
    groups: int
    width: int

    @property
    def numbers(self) -> int:
        return self.parts * self.groups * self.width


@dataclass(frozen=True)
class Cache:
    """A key-value cache, with one block [layers, parts, rows, groups, slots, width] for each device.

    A device's layers share one tensor, so that one operation moves a slot in all of them.
    """

    blocks: tuple[Tensor, ...]

    @classmethod
    def empty(
        cls,
        shape: CacheShape,
        stages: Sequence[tuple[torch.device, int]],
        rows: int,
        slots: int,
        dtype: torch.dtype,
    ) -> "Cache":
        """Allocate a cache. `stages` are the devices in order, each with its number of layers."""
        size = (shape.parts, rows, shape.groups, slots, shape.width)
        # Not uninitialised memory: attention multiplies a masked slot by 0, and 0 * NaN would be NaN.
        return cls(tuple(torch.zeros(count, *size, dtype=dtype, device=device) for device, count in stages))

    def layers(self) -> list[Tensor]:
        return [block[index] for block in self.blocks for index in range(len(block))]

    def rows(self, rows: slice) -> "Cache":
        return Cache(tuple(block[:, :, rows] for block in self.blocks))

    def move_slots(self, source: Tensor, destination: Tensor) -> None:
        """In every row and layer, copy the slots `source` [rows, count] to `destination`."""
        for block in self.blocks:
            rows = torch.arange(len(source), device=block.device)[:, None]
            block[:, :, rows, :, destination.to(block.device)] = block[:, :, rows, :, source.to(block.device)]

    def move_row(self, source: int, destination: int, slots: int) -> None:
        for block in self.blocks:
            block[:, :, destination, :, :slots] = block[:, :, source, :, :slots]
