"""The family of DeepSeek and Llama, with one residual stream. Other families override what differs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from eagle3_mla.model.layers.attention_scope import CacheScope, PackedScope, Scope
from eagle3_mla.model.layers.experts import MixtureOfExperts
from eagle3_mla.model.layers.feed_forward import SwiGLU
from eagle3_mla.model.layers.grouped_attention import GroupedAttention
from eagle3_mla.model.layers.mla import MLA, MLAShape
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.layers.sparse_mla import Selection, SparseMLA
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.residual import Residual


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
        shape = config.attention
        hidden = config.hidden_size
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
        self, normed: Tensor, scope: Scope, cache: Tensor | None, selection: Selection
    ) -> tuple[Tensor, Selection]:
        """Return attention's output, and the keys that sparse attention selected, for the next layer."""
        normed = scope.without_nan(normed) if isinstance(scope, PackedScope) else normed
        if isinstance(self.self_attn, SparseMLA):
            return self.self_attn.attend_sparsely(normed, scope, cache, selection)
        return self.self_attn(normed, scope, cache), selection

    def feed_forward(self, normed: Tensor, scope: Scope) -> Tensor:
        if isinstance(scope, CacheScope):
            return self.mlp.decode(normed, scope.graph_safe)
        return self.mlp(normed)


@dataclass
class ResidualStream:
    """The usual `Residual`. A block's output waits for the next norm, which adds it in the same kernel."""

    stream_is_aux_state: ClassVar[bool] = True
    stream: Tensor
    pending: Tensor | None = None

    @classmethod
    def start(cls, config: TargetConfig, embedded: Tensor) -> Self:
        return cls(embedded)

    def view(self, tokens: slice) -> Self:
        return type(self)(self.stream[:, tokens])

    def move_to(self, device: torch.device) -> None:
        self.stream = self.stream.to(device)

    def before_attention(self, layer: TargetLayer) -> tuple[Tensor, Tensor]:
        normed = self._normed(layer.input_layernorm)
        return normed, self.stream

    def after_attention(self, layer: TargetLayer, attended: Tensor) -> Tensor:
        self.add(attended)
        return self._normed(layer.post_attention_layernorm)

    def add(self, output: Tensor) -> None:
        self.pending = output

    def before_final_norm(self, output_weights: Sequence[Tensor]) -> Tensor:
        return self.stream if self.pending is None else self.stream + self.pending

    def final(self, norm: RMSNorm, output_weights: Sequence[Tensor]) -> Tensor:
        return self._normed(norm)

    def _normed(self, norm: RMSNorm) -> Tensor:
        if self.pending is None:
            return norm(self.stream)
        normed, self.stream = norm.add_and_norm(self.stream, self.pending.to(self.stream.device))
        self.pending = None
        return normed


@dataclass(frozen=True)
class Family:
    """All that the rest of the code may ask about a target's architecture, beyond the sizes in its config."""

    config: TargetConfig

    layer_class: ClassVar[type[TargetLayer]] = TargetLayer
    residual_class: ClassVar[type[Residual]] = ResidualStream
    activation: ClassVar[str] = "silu"  # the only `hidden_act` that is implemented
    has_latent_experts: ClassVar[bool] = False  # they work on a projection of the stream
    uses_rope: ClassVar[bool] = True
    decoding_obstacle: ClassVar[str | None] = None  # why our decoder cannot run it, as a clause
    max_draft_heads: ClassVar[int | None] = None  # the attention heads of a new draft head, if it has fewer
    needs_block_head: ClassVar[bool] = False  # in SGLang and TensorRT-LLM
    sglang_ids_name_outputs: ClassVar[bool] = False  # in a capture server, whatever the first id is
    expert_activation_copies: ClassVar[int] = 1  # in memory, in units of the compute type

    @staticmethod
    def as_deepseek(text_config: Mapping[str, Any]) -> Mapping[str, Any]:
        """Return the settings under DeepSeek's keys."""
        return text_config

    @staticmethod
    def plain_name(stored: str, /) -> str:
        """Return a stored tensor's name in a plain DeepSeek model."""
        return stored

    @staticmethod
    def native_name(plain: str, /) -> str:
        """Return a tensor's name in the publisher's files, without a multimodal release's prefix."""
        return plain

    def parse(self, json: Mapping[str, Any]) -> TargetConfig:
        """Return the config with the family's own settings. `unsupported` names any that are refused."""
        return self.config

    def sizes(self) -> dict[str, int]:
        """Return the family's own sizes, which must be positive, by their keys in the config."""
        return {}

    def identity(self) -> dict[str, Any]:
        """Return the family's own keys for `identity.py`. They are a stored format."""
        return {}

    def output_shapes(self) -> dict[str, torch.Size]:
        """Return the tensors that are neither in a layer nor shared with a head."""
        return {}

    def recurrent_products(self) -> int:
        """Return the multiplications that linear attention makes for one token, in all layers."""
        return 0

    def carried_states(self) -> int:
        """Return how many states of a token the residual holds beside its stream."""
        return 0

    def prefix_width(self) -> int:
        """Return the numbers that a layer keeps of each token of a shared prefix."""
        return self.config.cache.numbers

    def extra_activations(self, dtype: torch.dtype) -> int:
        """Return the numbers that a pass holds for each token, beyond those of a DeepSeek layer."""
        return 0

    def scratch_bytes(self) -> int:
        """Return the memory of a pass that does not grow with its tokens."""
        return 0
