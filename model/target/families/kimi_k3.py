"""Kimi-K3, whose layers are joined by attention residuals in place of one residual stream.

The layers come in blocks. What a block's layers add up to is its *block sum*, and the embedding counts as a
block of its own. Attention, the feed-forward block and the final norm each read a *mixture*: a softmax
average of the finished blocks and of the running sum, with weights that depend on the token.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.k3.delta_rule import SEGMENT
from eagle3_mla.model.kernels.k3.residual_mixture import residual_mixture
from eagle3_mla.model.layers.experts import MixtureOfExperts
from eagle3_mla.model.layers.feed_forward import SwiGLU
from eagle3_mla.model.layers.k3.attention import DeltaAttention, GatedMLA
from eagle3_mla.model.layers.k3.config import K3Config
from eagle3_mla.model.layers.k3.feed_forward import LatentExperts, SituBlock
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.storage import kimi_k3
from eagle3_mla.model.storage.quantization import Fp4
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.residual import STATES_IN_FLIGHT
from eagle3_mla.model.target.families.standard import Family, TargetLayer


class K3Layer(TargetLayer):
    def __init__(self, config: TargetConfig, index: int) -> None:
        super().__init__(config, index)
        assert config.k3
        self.finished_before = config.k3.blocks_before(index)
        self.finished_after = config.k3.blocks_before(index + 1)  # one more, if this layer starts a block
        self.self_attention_res_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.mlp_res_norm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.self_attention_res_proj = Linear(config.hidden_size, 1)
        self.mlp_res_proj = Linear(config.hidden_size, 1)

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


@dataclass
class AttentionResiduals:
    """A `Residual` for one row of tokens, which is updated in place. `stream` is the running sum.

    With every finished block it takes five times the memory of a DeepSeek layer, so windows are smaller.
    """

    stream_is_aux_state: ClassVar[bool] = False
    config: TargetConfig
    stream: Tensor
    blocks: Tensor  # [blocks, tokens, hidden], with room for all that will be finished

    @classmethod
    def start(cls, config: TargetConfig, embedded: Tensor) -> Self:
        (row,) = embedded
        return cls(config, embedded, row.new_empty(KimiK3(config).carried_states(), *row.shape))

    def view(self, tokens: slice) -> Self:
        return replace(self, stream=self.stream[:, tokens], blocks=self.blocks[:, tokens])

    def move_to(self, device: torch.device) -> None:
        self.stream = self.stream.to(device)
        self.blocks = self.blocks.to(device)

    def before_attention(self, layer: K3Layer) -> tuple[Tensor, Tensor]:
        scorer = layer.self_attention_res_norm.weight, layer.self_attention_res_proj.weight
        mixture = self._mixture(layer.finished_before, *scorer)
        state = self.stream.clone() if self.config.aux_state == "block_sum" else mixture
        return layer.input_layernorm(mixture), state

    def after_attention(self, layer: K3Layer, attended: Tensor) -> Tensor:
        if layer.finished_after > layer.finished_before:
            self.blocks[layer.finished_before] = self.stream[0]
            self.stream.copy_(attended)
        else:
            self.add(attended)
        mixture = self._mixture(layer.finished_after, layer.mlp_res_norm.weight, layer.mlp_res_proj.weight)
        return layer.post_attention_layernorm(mixture)

    def add(self, output: Tensor) -> None:
        self.stream += output

    def before_final_norm(self, output_weights: Sequence[Tensor]) -> Tensor:
        return self._mixture(len(self.blocks), *output_weights)

    def final(self, norm: RMSNorm, output_weights: Sequence[Tensor]) -> Tensor:
        return norm(self.before_final_norm(output_weights))

    def _mixture(self, finished: int, norm: Tensor, projection: Tensor) -> Tensor:
        """Mix the finished blocks with the running sum.

        A block's score is its product with the query, over its root mean square.
        """
        query = norm.float() * projection[0].float()
        return residual_mixture(self.blocks[:finished], self.stream[0], query, self.config.rms_norm_eps)[None]


class KimiK3(Family):
    layer_class = K3Layer
    residual_class = AttentionResiduals
    activation = "situ"
    has_latent_experts = True
    uses_rope = False
    decoding_obstacle = "our decoder has no linear attention"
    max_draft_heads = 64  # as in the published heads, where the target has 96
    needs_block_head = True
    sglang_ids_name_outputs = True
    expert_activation_copies = 2  # the plain SiTU works in float32

    as_deepseek = staticmethod(kimi_k3.as_deepseek)
    plain_name = staticmethod(kimi_k3.plain_name)
    native_name = staticmethod(kimi_k3.native_name)

    @property
    def _k3(self) -> K3Config:
        assert self.config.k3
        return self.config.k3

    def parse(self, json: Mapping[str, Any]) -> TargetConfig:
        config = replace(self.config, aux_state="mixture")
        if isinstance(config.quantization, Fp4):  # its config fails to exclude some 16-bit projections
            config = replace(config, quantization=replace(config.quantization, modules=r".*\.experts\."))
        try:
            return replace(config, k3=K3Config.from_config(json))
        except UserError as error:
            return replace(config, unsupported="; ".join(filter(None, [config.unsupported, str(error)])))

    def sizes(self) -> dict[str, int]:
        return {
            "num_heads": self._k3.delta.heads,
            "head_dim": self._k3.delta.width,
            "short_conv_kernel_size": self._k3.delta.taps,
            "attn_res_block_size": self._k3.block_layers,
            "routed_expert_hidden_size": self._k3.expert_latent,
        }

    def identity(self) -> dict[str, Any]:
        k3 = self._k3
        settings = {
            "delta": [k3.delta.heads, k3.delta.width, k3.delta.taps, k3.delta.lowest_gate],
            "delta_layers": sorted(k3.delta_layers),
            "block_layers": k3.block_layers,
            "expert_latent": k3.expert_latent,
            "activation": [k3.activation.gate_limit, k3.activation.up_limit],
        }
        return {"k3": settings}

    def output_shapes(self) -> dict[str, torch.Size]:
        return {
            "model.output_attn_res_norm.weight": torch.Size([self.config.hidden_size]),
            "model.output_attn_res_proj.weight": torch.Size([1, self.config.hidden_size]),
        }

    def recurrent_products(self) -> int:
        return sum(map(self.config.has_linear_attention, range(self.config.layers))) * self._k3.delta.products

    def carried_states(self) -> int:
        return self._k3.blocks_before(self.config.layers)

    def prefix_width(self) -> int:
        return self.config.hidden_size  # linear attention runs again from its input

    def extra_activations(self, dtype: torch.dtype) -> int:
        in_float32 = 12 * self.config.intermediate_size // dtype.itemsize  # the plain activation
        return in_float32 + STATES_IN_FLIGHT * self.config.hidden_size

    def scratch_bytes(self) -> int:
        return 80 * SEGMENT * self._k3.delta.heads * self._k3.delta.width  # a segment of the plain delta rule
