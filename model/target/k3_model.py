"""Kimi-K3, whose layers are joined by attention residuals in place of one residual stream.

The layers come in blocks. What a block's layers add up to is its *block sum*, and the embedding counts as a
block of its own. Attention, the feed-forward block and the final norm each read a *mixture*: a softmax
average of the finished blocks and of the running sum, with weights that depend on the token.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.kernels.k3.residual_mixture import residual_mixture
from eagle3_mla.model.layers.attention_scope import PackedScope, Scope
from eagle3_mla.model.layers.cache import Cache
from eagle3_mla.model.layers.experts import MixtureOfExperts
from eagle3_mla.model.layers.feed_forward import SwiGLU
from eagle3_mla.model.layers.k3.attention import DeltaAttention, GatedMLA
from eagle3_mla.model.layers.k3.feed_forward import LatentExperts, SituBlock
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.model import States, Target, TargetLayer

OUTPUT_SCORER = "model.output_attn_res_norm.weight", "model.output_attn_res_proj.weight"


def residual_query(norm: Tensor, projection: Tensor) -> Tensor:
    """A block's score is its product with this vector, over its root mean square."""
    return norm.float() * projection[0].float()


def room_for_blocks(config: TargetConfig, running: Tensor) -> Tensor:
    """[blocks, tokens, hidden], for all that will be finished."""
    assert config.k3
    return running.new_empty(config.k3.blocks_before(config.layers), *running.shape)


class K3Layer(TargetLayer):
    def __init__(self, config: TargetConfig, index: int) -> None:
        super().__init__(config, index)
        assert config.k3
        hidden, self.eps, self.aux_state = config.hidden_size, config.rms_norm_eps, config.aux_state
        self.finished, self.starts_block = config.k3.blocks_before(index), index % config.k3.block_layers == 0
        self.self_attention_res_norm, self.mlp_res_norm = RMSNorm(hidden, self.eps), RMSNorm(hidden, self.eps)
        self.self_attention_res_proj, self.mlp_res_proj = Linear(hidden, 1), Linear(hidden, 1)

    @staticmethod
    def build_attention(config: TargetConfig, layer: int) -> nn.Module:
        assert config.k3 and isinstance(config.attention, MLAShape)
        if config.has_linear_attention(layer):
            return DeltaAttention(config.k3.delta, config.hidden_size, config.rms_norm_eps)
        return GatedMLA(config.attention, config.hidden_size, config.latent_norm_eps)

    @staticmethod
    def build_feed_forward(config: TargetConfig, layer: int) -> MixtureOfExperts | SwiGLU:
        assert config.k3
        if config.experts and config.has_experts(layer):
            return LatentExperts(config.experts, config.hidden_size, config.k3, config.rms_norm_eps)
        return SituBlock(config.hidden_size, config.intermediate_size, config.k3.activation)

    def attend_to_blocks(self, blocks: Tensor, running: Tensor, scope: PackedScope) -> tuple[Tensor, Tensor]:
        """Adds attention's output to `running` [tokens, hidden], and updates `blocks`, both in place.

        Returns this layer's aux state, and the feed-forward block's normed input.
        """
        query = residual_query(self.self_attention_res_norm.weight, self.self_attention_res_proj.weight)
        mixture = residual_mixture(blocks[: self.finished], running, query, self.eps)
        state = running.clone() if self.aux_state == "block_sum" else mixture
        attended = self.self_attn(scope.contained(self.input_layernorm(mixture))[None], scope)[0]
        if self.starts_block:
            blocks[self.finished] = running
            running.copy_(attended)
        else:
            running += attended
        query = residual_query(self.mlp_res_norm.weight, self.mlp_res_proj.weight)
        mixture = residual_mixture(blocks[: self.finished + self.starts_block], running, query, self.eps)
        return state, self.post_attention_layernorm(mixture)


class K3Target(Target):
    """For whole sequences on one device. Aux id s is a state entering layer s, as `aux_state` defines it."""

    layer_class = K3Layer
    output_query: Tensor

    def forward(
        self, tokens: Tensor, scope: Scope, cache: Cache | None = None, aux_layers: Sequence[int] = ()
    ) -> States:
        assert isinstance(scope, PackedScope)
        running = F.embedding(tokens[0], self.embedding)
        blocks, aux = room_for_blocks(self.config, running), [running[:, :0]]
        for index, layer in enumerate(self.layers):
            assert isinstance(layer, K3Layer)
            state, normed = layer.attend_to_blocks(blocks, running, scope)
            aux += [state] * (index in aux_layers)
            running += layer.mlp(normed)
        final = self.norm(residual_mixture(blocks, running, self.output_query, self.norm.eps))
        aux += [final] * (len(self.layers) in aux_layers)
        return States(torch.cat(aux, -1)[None], final[None])
