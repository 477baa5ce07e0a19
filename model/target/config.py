"""A target's architecture and sizes."""

from dataclasses import dataclass

from eagle3_mla.model.layers.cache import CacheShape
from eagle3_mla.model.layers.experts import ExpertsConfig
from eagle3_mla.model.layers.grouped_attention import GroupedShape
from eagle3_mla.model.layers.k3.config import K3Config
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.rope import LongRope, RopeConfig
from eagle3_mla.model.layers.sparse_mla import IndexConfig, layer_cache
from eagle3_mla.model.storage.quantization import ModuleFormats, Quantization
from eagle3_mla.recipe.target import AuxState


@dataclass(frozen=True)
class TargetConfig:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    rms_norm_eps: float
    max_positions: int
    tied_embeddings: bool
    attention: MLAShape | GroupedShape
    rope: RopeConfig
    rope_interleaved: bool
    experts: ExpertsConfig | None
    latent_norm_eps: float  # of MLA's two latent norms
    index: IndexConfig | None = None
    quantization: Quantization | ModuleFormats | None = None
    unsupported: str = ""  # why our runtime cannot run it, if so. Its sizes still serve to derive a head
    k3: K3Config | None = None  # what Kimi-K3 has beyond DeepSeek's layers
    aux_state: AuxState | None = None  # for a target whose aux states have several definitions
    image_token: int | None = None  # what engines have at an image's positions, if the target takes images

    @property
    def cache(self) -> CacheShape:
        return layer_cache(self.attention, self.index)

    @property
    def expert_input(self) -> int:
        """The width that a routed expert reads and writes."""
        return self.k3.expert_latent if self.k3 else self.hidden_size

    @property
    def shares_prefixes(self) -> bool:
        """Whether a token's states are known to be the same whatever follows it."""
        return not self.unsupported and not isinstance(self.rope.scaling, LongRope)

    def has_linear_attention(self, layer: int) -> bool:
        return self.k3 is not None and layer in self.k3.delta_layers

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and layer >= self.experts.first_layer
