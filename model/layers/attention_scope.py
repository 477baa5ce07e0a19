"""What the tokens of one pass may attend to: whole sequences, or the slots of a static cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.attention import KeyRanges, packed_attention
from eagle3_mla.model.layers.rope import Rope, Rotation


@dataclass(frozen=True)
class PackedScope:
    """Whole sequences side by side in a batch of one. Each is causal and sees only itself."""

    lengths: tuple[int, ...]
    rotation: Rotation
    ranges: KeyRanges

    @classmethod
    def of(cls, lengths: Sequence[int], rope: Rope) -> "PackedScope":
        device = rope.frequency_bits.device
        positions = torch.cat([torch.arange(length) for length in lengths]).to(device, non_blocking=True)
        extents = torch.cat([torch.full((length,), length) for length in lengths]).to(
            device, non_blocking=True
        )
        return cls(tuple(lengths), rope(positions[None], extents[None]), KeyRanges.causal(lengths, device))

    def to(self, device: torch.device) -> "PackedScope":
        return replace(self, rotation=self.rotation.to(device), ranges=self.ranges.to(device))

    def attend(self, queries: Tensor, keys: Tensor, values: Tensor, scale: float) -> Tensor:
        """All are [1, tokens, heads, width]; keys and values may have fewer heads."""
        return packed_attention(queries[0], keys[0], values[0], scale, self.lengths, self.ranges)[None]


@dataclass(frozen=True)
class CacheScope:
    """New tokens, [rows, tokens] of them, that are written to a cache and attend to its first slots."""

    rotation: Rotation
    rows: Tensor  # [rows, 1]: 0, 1, 2, ...
    slots: Tensor  # [rows, tokens]: where each token is written
    bias: Tensor  # [rows, 1, tokens, context]: 0 on the slots that a token sees, -inf elsewhere
    graph_safe: bool  # the pass may be recorded, so nothing in it may read the host

    @classmethod
    def of(
        cls,
        rotation: Rotation,
        start: Tensor,
        sees: Tensor,
        context: int,
        dtype: torch.dtype,
        graph_safe: bool = False,
    ) -> "CacheScope":
        """Every token sees the slots before `start` [rows].

        `sees` [rows, tokens, recent] says which it sees of the slots from `start` on. The tokens are
        written to the last of those.
        """
        rows, tokens, recent = sees.shape
        device = start.device
        # Column 0 stands for the slots before `start`, and the last for those after the recent ones.
        table = F.pad(F.pad(sees, (1, 0), value=True), (0, 1), value=False)
        column = (torch.arange(context, device=device) - start[:, None] + 1).clamp(0, recent + 1)
        visible = table.gather(2, column[:, None].expand(-1, tokens, -1))
        bias = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)
        slots = start[:, None] + torch.arange(recent - tokens, recent, device=device)
        return cls(rotation, torch.arange(rows, device=device)[:, None], slots, bias[:, None], graph_safe)

    @property
    def context(self) -> int:
        return self.bias.shape[-1]

    def to(self, device: torch.device) -> "CacheScope":
        tensors = (self.rows.to(device), self.slots.to(device), self.bias.to(device))
        return CacheScope(self.rotation.to(device), *tensors, graph_safe=self.graph_safe)

    def store(self, cache: Tensor, entries: Tensor) -> Tensor:
        """Write `entries` [rows, tokens, parts, groups, width] to a layer's cache; return the context."""
        cache[:, self.rows, :, self.slots] = entries
        return cache[..., : self.context, :]


Scope = PackedScope | CacheScope


def causal(rows: int, tokens: int, device: torch.device) -> Tensor:
    """The `sees` of `CacheScope.of` for consecutive tokens: a lower triangle."""
    return torch.ones(tokens, tokens, dtype=torch.bool, device=device).tril().expand(rows, -1, -1)
