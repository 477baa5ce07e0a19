"""Kimi-K3's feed-forward blocks."""

from dataclasses import replace

from torch import Tensor

from eagle3_mla.model.kernels.experts import frozen_experts
from eagle3_mla.model.kernels.k3.situ import Situ
from eagle3_mla.model.layers.experts import ExpertsConfig, MixtureOfExperts, RoutedExperts
from eagle3_mla.model.layers.feed_forward import SwiGLU
from eagle3_mla.model.layers.k3.config import K3Config
from eagle3_mla.model.layers.linear import Linear
from eagle3_mla.model.layers.norm import RMSNorm


class SituBlock(SwiGLU):
    def __init__(self, width: int, inner: int, activation: Situ) -> None:
        super().__init__(width, inner)
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(self.activation(self.gate_proj(x), self.up_proj(x)))


class LatentExperts(MixtureOfExperts):
    """Kimi-K3's mixture of experts.

    The routed experts work on a narrower projection of the input. The router reads the whole of it.
    """

    def __init__(self, config: ExpertsConfig, hidden: int, k3: K3Config, eps: float) -> None:
        super().__init__(replace(config, shared=0), hidden)
        self.activation = k3.activation
        self.experts = RoutedExperts(config, k3.expert_latent)
        if config.shared:
            self.shared_experts = SituBlock(hidden, config.shared * config.width, k3.activation)
        self.routed_expert_down_proj = Linear(hidden, k3.expert_latent)
        self.routed_expert_norm = RMSNorm(k3.expert_latent, eps)
        self.routed_expert_up_proj = Linear(k3.expert_latent, hidden)

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        gate_up = self.experts.gate_up_proj
        down = self.experts.down_proj
        latent = self.routed_expert_down_proj(tokens)
        topk_ids, topk_weights = self.gate(tokens)
        sums = frozen_experts(latent, topk_ids, topk_weights, gate_up, down, activation=self.activation)
        routed = self.from_latent(sums).view_as(x)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)

    def from_latent(self, sums: Tensor) -> Tensor:
        return self.routed_expert_up_proj(self.routed_expert_norm(sums))
