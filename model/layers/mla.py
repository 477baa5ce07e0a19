"""Multi-head latent attention, for the head and the target alike."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.attention import fused_attention
from eagle3_mla.model.kernels.decoding.attention import latent_attention, store_latents
from eagle3_mla.model.layers.attention_scope import CacheScope, Scope
from eagle3_mla.model.layers.cache import CacheShape
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.layers.rope import RopeConfig, Rotation

_EXPAND_FROM_TOKENS = 128  # with this many queries, expanding the cache costs less than absorbed attention


@dataclass(frozen=True)
class MLAShape:
    heads: int
    q_lora_rank: int | None
    kv_lora_rank: int
    nope_width: int
    rope_width: int
    value_width: int

    @property
    def key_width(self) -> int:
        return self.nope_width + self.rope_width

    @property
    def cache(self) -> CacheShape:
        return CacheShape(1, 1, self.kv_lora_rank + self.rope_width)


class MLA(nn.Module):
    """Multi-head latent attention.

    Parameters have the checkpoints' names. `x` is the normed input [..., tokens, inputs], and per-head
    tensors are [..., tokens, heads, width]. A query or a key has its `nope` part first and its rotary part
    last. Training does not call `forward`: it puts its own attention between `queries`, `expand` and
    `output`.
    """

    def __init__(self, shape: MLAShape, inputs: int, outputs: int, rope: RopeConfig, eps: float) -> None:
        """Build the projections. `inputs` and `outputs` are widths, and `eps` is the two latent norms'."""
        super().__init__()
        self.shape = shape
        self.scale = rope.mla_softmax_factor / math.sqrt(shape.key_width)
        if shape.q_lora_rank is None:
            self.q_proj = Linear(inputs, shape.heads * shape.key_width)
        else:
            self.q_a_proj = Linear(inputs, shape.q_lora_rank)
            self.q_a_layernorm = RMSNorm(shape.q_lora_rank, eps)
            self.q_b_proj = Linear(shape.q_lora_rank, shape.heads * shape.key_width)
        self.kv_a_proj_with_mqa = Linear(inputs, shape.kv_lora_rank + shape.rope_width)
        self.kv_a_layernorm = RMSNorm(shape.kv_lora_rank, eps)
        self.kv_b_proj = Linear(shape.kv_lora_rank, shape.heads * (shape.nope_width + shape.value_width))
        self.o_proj = Linear(shape.heads * shape.value_width, outputs)

    def forward(self, x: Tensor, scope: Scope, cache: Tensor | None = None) -> Tensor:
        if isinstance(scope, CacheScope):
            assert cache is not None
            self.store(x, scope, cache)
            return self.attend_to_cache(x, scope, cache)
        queries = self.queries(x, scope.rotation)
        (latents,) = scope.with_prefix(self, self.latents(x, scope.rotation))
        return self.output(scope.attend(queries, *self.expand(latents), self.scale))

    def query_latent(self, x: Tensor) -> Tensor:
        return self.q_a_layernorm(self.q_a_proj(x))

    def queries(self, x: Tensor, rotation: Rotation, latent: Tensor | None = None) -> Tensor:
        """Return the rotated queries. `latent` is `query_latent(x)`, if the caller has it already."""
        return rotation.scale_queries(rotation(self._unrotated_queries(x, latent)))

    def _unrotated_queries(self, x: Tensor, latent: Tensor | None) -> Tensor:
        if self.shape.q_lora_rank is None:
            flat = self.q_proj(x)
        else:
            flat = self.q_b_proj(self.query_latent(x) if latent is None else latent)
        return flat.unflatten(-1, (self.shape.heads, -1))

    def latents(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Return the normed latent and the rotary key that all heads share: [..., kv_lora_rank + rope]."""
        latent, rope = self.kv_a_proj_with_mqa(x).split([self.shape.kv_lora_rank, self.shape.rope_width], -1)
        rope = rotation(rope.unsqueeze(-2)).squeeze(-2)
        return torch.cat([self.kv_a_layernorm(latent).to(rope.dtype), rope], -1)

    def expand(self, latents: Tensor) -> tuple[Tensor, Tensor]:
        """Return the keys [..., heads, nope + rope] and the values [..., heads, value] of the `latents`."""
        shape = self.shape
        latent, rope = latents.split([shape.kv_lora_rank, shape.rope_width], -1)
        both = self.kv_b_proj(latent).unflatten(-1, (shape.heads, -1))
        nope, values = both.split([shape.nope_width, shape.value_width], -1)
        return torch.cat([nope, rope.unsqueeze(-2).expand(*nope.shape[:-1], -1)], -1), values

    def cache_entries(self, x: Tensor, rotation: Rotation) -> Tensor:
        """Return what a cache keeps of each token: its `latents`. Sparse MLA appends the indexer's key."""
        return self.latents(x, rotation)

    def store(self, x: Tensor, scope: CacheScope, cache: Tensor) -> None:
        """Write the tokens' `cache_entries` to this layer's `cache` [1, rows, 1, slots, width]."""
        norm = self.kv_a_layernorm
        latents = cache[0, :, 0, :, : self.shape.cache.width]
        raw = scope.in_rows(self.kv_a_proj_with_mqa(x))
        store_latents(raw, norm.weight, norm.eps, scope.rotation.angles, latents, scope.slots)

    def attend_to_cache(self, x: Tensor, scope: CacheScope, cache: Tensor) -> Tensor:
        """Attend with the tokens `x`, which `store` has written already."""
        return self.attend_to_latents(x, scope, cache)

    def attend_to_latents(
        self,
        x: Tensor,
        scope: CacheScope,
        cache: Tensor,
        query_latent: Tensor | None = None,
        selected: Tensor | None = None,
    ) -> Tensor:
        """Attend to the cached latents.

        A few queries use absorbed attention, which reads the latents as they are. For many queries, the
        latents are expanded into keys and values. Sparse MLA passes the slots that it has `selected`.
        """
        shape = self.shape
        rotation = scope.rotation
        visible = scope.visible
        latents = cache[0, :, 0, : visible.context, : shape.cache.width]
        queries = scope.in_rows(self._unrotated_queries(x, query_latent))
        if queries.shape[1] >= _EXPAND_FROM_TOKENS:
            queries = rotation.scale_queries(rotation(queries))
            bias = visible.selected_bias(selected)
            attended = fused_attention(queries, *self.expand(latents), self.scale, bias.to(x.dtype))
        else:
            queries = rotation.scale_queries(queries)
            kv_b = self.kv_b_proj.weight.unflatten(0, (shape.heads, -1))
            attended = latent_attention(
                queries, rotation.angles, latents, kv_b, self.scale, visible, selected
            )
        return self.output(scope.packed(attended))

    def output(self, attended: Tensor) -> Tensor:
        return self.o_proj(attended.flatten(-2))
