"""The target model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.layers.attention_scope import CacheScope, PackedScope, Scope
from eagle3_mla.model.layers.cache import Cache
from eagle3_mla.model.layers.experts import MixtureOfExperts
from eagle3_mla.model.layers.feed_forward import SwiGLU
from eagle3_mla.model.layers.grouped_attention import GroupedAttention
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.mla import MLA, MLAShape
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.layers.rope import Rope
from eagle3_mla.model.layers.sparse_mla import Selection, SparseMLA
from eagle3_mla.model.target.config import TargetConfig


@dataclass(frozen=True)
class States:
    """Aux id s is the residual stream entering layer s. With N layers, id N is the final state."""

    aux: Tensor  # [rows, tokens, aux layers * hidden]
    final: Tensor  # [rows, tokens, hidden], after the final norm


class TargetLayer(nn.Module):
    def __init__(self, config: TargetConfig, index: int) -> None:
        super().__init__()
        hidden = config.hidden_size
        self.input_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.self_attn = self.build_attention(config, index)
        self.post_attention_layernorm = RMSNorm(hidden, config.rms_norm_eps)
        self.mlp = self.build_feed_forward(config, index)

    @staticmethod
    def build_attention(config: TargetConfig, layer: int) -> nn.Module:
        shape, hidden = config.attention, config.hidden_size
        if not isinstance(shape, MLAShape):
            return GroupedAttention(shape, hidden)
        if config.index:
            return SparseMLA(shape, config.index, layer, hidden, config.rope, config.latent_norm_eps)
        return MLA(shape, hidden, hidden, config.rope, config.latent_norm_eps)

    @staticmethod
    def build_feed_forward(config: TargetConfig, layer: int) -> MixtureOfExperts | SwiGLU:
        if config.experts and config.has_experts(layer):
            return MixtureOfExperts(config.experts, config.hidden_size)
        return SwiGLU(config.hidden_size, config.intermediate_size)

    def attend(
        self, normed: Tensor, x: Tensor, scope: Scope, cache: Tensor | None, selection: Selection
    ) -> tuple[Tensor, Tensor, Selection]:
        """`x` is the residual stream, and `normed` its input norm.

        Returns the feed-forward block's input, the stream after attention, and the keys that sparse
        attention selected, which the next layer is given.
        """
        normed = scope.contained(normed) if isinstance(scope, PackedScope) else normed
        if isinstance(self.self_attn, SparseMLA):
            attended, selection = self.self_attn.attend_sparsely(normed, scope, cache, selection)
        else:
            attended = self.self_attn(normed, scope, cache)
        return *self.post_attention_layernorm.of_sum(x, attended), selection

    def feed_forward(self, normed: Tensor, scope: Scope) -> Tensor:
        """The caller adds the result to the stream, in one kernel with the norm that follows."""
        return (
            self.mlp.decode(normed, scope.graph_safe) if isinstance(scope, CacheScope) else self.mlp(normed)
        )


def _add_and_norm(norm: RMSNorm, x: Tensor, added: Tensor | None) -> tuple[Tensor, Tensor]:
    """The normed stream, and the stream."""
    return (norm(x), x) if added is None else norm.of_sum(x, added.to(x.device))


class Target(nn.Module):
    """`stages` lists the devices that hold the layers, in order, each with its number of layers.

    Everything else is on the first of them. Build one with `load_target`.
    """

    layer_class = TargetLayer

    def __init__(self, config: TargetConfig, stages: Sequence[tuple[torch.device, int]]) -> None:
        super().__init__()
        self.config, self.stages = config, tuple(stages)
        self.rope = Rope(config.rope, config.attention.rope_width, config.rope_interleaved)
        self.embedding = nn.Parameter(torch.empty(config.vocab_size, config.hidden_size))
        self.layers = nn.ModuleList(self.layer_class(config, index) for index in range(config.layers))
        self.norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.lm_head = Linear(config.hidden_size, config.vocab_size)

    @property
    def device(self) -> torch.device:
        return self.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.embedding.dtype

    def new_cache(self, rows: int, slots: int) -> Cache:
        return Cache.empty(self.config.cache, self.stages, rows, slots, self.dtype)

    def forward(
        self, tokens: Tensor, scope: Scope, cache: Cache | None = None, aux_layers: Sequence[int] = ()
    ) -> States:
        """`tokens` is [rows, tokens]. A `CacheScope` needs a cache; a `PackedScope` has none."""
        x = F.embedding(tokens, self.embedding)
        caches = cache.layers() if cache else [None] * len(self.layers)
        aux = [x[..., :0]]
        selection: Selection = ()
        first, added = 0, None  # `added` is the last layer's output, which is not yet in the stream `x`
        for device, count in self.stages:
            x, scope = x.to(device), scope.to(device)
            selection = tuple(chosen.to(device) for chosen in selection)
            for index in range(first, first + count):
                layer = self.layers[index]
                assert isinstance(layer, TargetLayer)
                normed, x = _add_and_norm(layer.input_layernorm, x, added)
                if index in aux_layers:
                    aux.append(x.to(self.device))
                normed, x, selection = layer.attend(normed, x, scope, caches[index], selection)
                added = layer.feed_forward(normed, scope)
            first += count
        final, _ = _add_and_norm(self.norm, x.to(self.device), added)
        return States(torch.cat([*aux, final] if len(self.layers) in aux_layers else aux, -1), final)
