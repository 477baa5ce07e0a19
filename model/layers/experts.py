"""DeepSeek's mixture of experts. Only the chosen experts ever run."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.decoding.products import few_token_experts, product
from eagle3_mla.model.kernels.dequantization import Quantized
from eagle3_mla.model.kernels.experts import Activation, frozen_experts, trained_experts
from eagle3_mla.model.kernels.linear import in_compute_type
from eagle3_mla.model.kernels.routing import Routing, decoding_top_experts, router_logits, top_experts
from eagle3_mla.model.kernels.swiglu import swiglu
from eagle3_mla.model.layers.feed_forward import SwiGLU


@dataclass(frozen=True)
class ExpertsConfig:
    first_layer: int  # the layers before it are dense
    routed: int
    active: int  # the routed experts that each token uses
    shared: int  # the experts that every token uses
    width: int  # the inner width of one expert
    groups: int
    active_groups: int  # a token's experts all come from this many groups
    sigmoid: bool  # whether the scores are a sigmoid of the logits; otherwise a softmax
    biased: bool  # a bias is added to the scores for the choice, and a group is rated by its best two
    normalize: bool  # whether the chosen experts' weights are made to sum to 1, before `scale`
    scale: float

    def touched(self, tokens: float) -> float:
        """Return how many routed experts this many tokens use, if each chooses evenly and for itself."""
        return self.routed * (1 - (1 - self.active / self.routed) ** tokens)


class Router(nn.Module):
    """The router. It works in float32 whatever the model's dtype: close scores decide which experts run."""

    def __init__(self, config: ExpertsConfig, hidden_size: int) -> None:
        super().__init__()
        self.routing = Routing(
            config.active, config.groups, config.active_groups, config.sigmoid, config.normalize, config.scale
        )
        self.weight = nn.Parameter(torch.empty(config.routed, hidden_size))
        self.e_score_correction_bias = nn.Parameter(torch.empty(config.routed)) if config.biased else None

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the chosen experts and their weights, each [tokens, active]."""
        with torch.autocast(x.device.type, enabled=False) if self.weight.requires_grad else nullcontext():
            logits = router_logits(x, self.weight)
        return top_experts(logits, self.e_score_correction_bias, self.routing)

    def decode(self, x: Tensor) -> tuple[Tensor, Tensor]:
        logits = product(x, self.weight, torch.float32)
        return decoding_top_experts(logits, self.e_score_correction_bias, self.routing)


class RoutedExperts(nn.Module):
    def __init__(self, config: ExpertsConfig, hidden_size: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(config.routed, 2 * config.width, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(config.routed, hidden_size, config.width))

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        gate_up = in_compute_type(self.gate_up_proj)
        down = in_compute_type(self.down_proj)
        return (trained_experts if down.requires_grad else frozen_experts)(
            x, topk_ids, topk_weights, gate_up, down
        )

    def freeze(self) -> None:
        """Turn the weights into buffers, which may stay 16-bit, and which DDP, ZeRO and FSDP leave alone."""
        for name, weight in list(self.named_parameters()):
            delattr(self, name)
            self.register_buffer(name, weight.detach())


class QuantizedExperts(nn.Module):
    """Quantised experts, which take the place of frozen `RoutedExperts`."""

    def __init__(self, gate_up: Quantized, down: Quantized) -> None:
        super().__init__()
        self.gate_up_proj = gate_up
        self.down_proj = down

    def forward(self, x: Tensor, topk_ids: Tensor, topk_weights: Tensor) -> Tensor:
        return frozen_experts(x, topk_ids, topk_weights, self.gate_up_proj, self.down_proj)


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ExpertsConfig, hidden_size: int) -> None:
        super().__init__()
        self.activation: Activation = swiglu
        self.gate = Router(config, hidden_size)
        self.experts = RoutedExperts(config, hidden_size)
        self.shared_experts = SwiGLU(hidden_size, config.shared * config.width) if config.shared else None

    def forward(self, x: Tensor) -> Tensor:
        tokens = x.flatten(0, -2)
        routed = self.experts(tokens, *self.gate(tokens)).view_as(x)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)

    def decode(self, x: Tensor, graph_safe: bool) -> Tensor:
        """Run the experts on a few tokens, with no gradient. If `graph_safe`, the host is not read."""
        tokens = x.flatten(0, -2)
        weights = (self.experts.gate_up_proj, self.experts.down_proj)
        shared = self.shared_experts.decode(tokens, graph_safe) if self.shared_experts else None
        return few_token_experts(tokens, *self.gate.decode(tokens), *weights, shared, graph_safe).view_as(x)
