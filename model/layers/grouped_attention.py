"""Llama's grouped-query attention."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.decoding.attention import grouped_attention
from eagle3_mla.model.layers.attention_scope import PackedScope, Scope
from eagle3_mla.model.layers.cache import CacheShape
from eagle3_mla.model.layers.linear import Linear


@dataclass(frozen=True)
class GroupedShape:
    """Llama's attention: each group of query heads shares a key and a value."""

    heads: int
    groups: int
    width: int

    @property
    def rope_width(self) -> int:
        return self.width

    @property
    def cache(self) -> CacheShape:
        return CacheShape(2, self.groups, self.width)


class GroupedAttention(nn.Module):
    def __init__(self, shape: GroupedShape, hidden_size: int) -> None:
        super().__init__()
        self.shape = shape
        self.qkv_proj = Linear(hidden_size, (shape.heads + 2 * shape.groups) * shape.width)
        self.o_proj = Linear(shape.heads * shape.width, hidden_size)

    def forward(self, x: Tensor, scope: Scope, cache: Tensor | None = None) -> Tensor:
        heads = self.shape.heads
        groups = self.shape.groups
        scale = self.shape.width**-0.5
        flat = self.qkv_proj(x) if isinstance(scope, PackedScope) else scope.in_rows(self.qkv_proj(x))
        rotating, values = flat.unflatten(-1, (-1, self.shape.width)).split(heads + groups, -2)
        queries, keys = scope.rotation(rotating).split([heads, groups], -2)
        if isinstance(scope, PackedScope):
            keys, values = scope.with_prefix(self, keys, values)
            attended = scope.attend(queries, keys, values, scale)
        else:
            assert cache is not None
            stored = scope.store(cache, torch.stack([keys, values], 2))
            attended = scope.packed(grouped_attention(queries, stored[0], stored[1], scale, scope.visible))
        return self.o_proj(attended.flatten(-2))
