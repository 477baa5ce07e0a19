"""DeepSeek's mixture of experts. Only the chosen experts ever run."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.experts import (
    gathered,
    grouped,
    has_grouped_kernel,
    one_by_one,
    router_logits,
    trained_experts,
)
from eagle3_mla.model.kernels.linear import in_compute_type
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


class Router(nn.Module):
    """Works in float32 whatever the model's dtype: close scores decide which experts run."""

    def __init__(self, config: ExpertsConfig, hidden_size: int) -> None:
        super().__init__()
        self.config = config
        self.weight = nn.Parameter(torch.empty(config.routed, hidden_size))
        if config.biased:
            self.e_score_correction_bias = nn.Parameter(torch.empty(config.routed))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """The chosen experts and their weights, each [tokens, active]."""
        config = self.config
        with torch.autocast(x.device.type, enabled=False) if self.weight.requires_grad else nullcontext():
            logits = router_logits(x, self.weight)
        scores = logits.sigmoid() if config.sigmoid else logits.softmax(-1)
        merit = scores + self.e_score_correction_bias if config.biased else scores
        if config.active_groups < config.groups:
            by_group = merit.unflatten(-1, (config.groups, -1))
            group_merit = by_group.topk(2 if config.biased else 1).values.sum(-1)
            best = group_merit.topk(config.active_groups).indices
            closed = torch.ones_like(group_merit, dtype=torch.bool).scatter(-1, best, False)
            merit = by_group.masked_fill(closed[..., None], -torch.inf).flatten(-2)
        chosen = merit.topk(config.active).indices
        weights = scores.gather(-1, chosen)
        if config.normalize:
            weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
        return chosen, weights * config.scale


class RoutedExperts(nn.Module):
    def __init__(self, config: ExpertsConfig, hidden_size: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(config.routed, 2 * config.width, hidden_size))
        self.down_proj = nn.Parameter(torch.empty(config.routed, hidden_size, config.width))

    def forward(self, x: Tensor, chosen: Tensor, shares: Tensor, graph_safe: bool) -> Tensor:
        """`graph_safe` says that the pass may be recorded as a CUDA graph, and so must not read the host."""
        gate_up, down = in_compute_type(self.gate_up_proj), in_compute_type(self.down_proj)
        if down.requires_grad and not graph_safe:
            return trained_experts(x, chosen, shares, gate_up, down)
        if has_grouped_kernel(down):
            return grouped(x.to(down.dtype), chosen, shares, gate_up, down)
        return (gathered if graph_safe else one_by_one)(x, chosen, shares, gate_up, down)

    def freeze(self) -> None:
        """Turn the weights into buffers, which may stay 16-bit, and which DDP, ZeRO and FSDP leave alone."""
        for name, weight in list(self.named_parameters()):
            delattr(self, name)
            self.register_buffer(name, weight.detach())


class MixtureOfExperts(nn.Module):
    def __init__(self, config: ExpertsConfig, hidden_size: int) -> None:
        super().__init__()
        self.gate = Router(config, hidden_size)
        self.experts = RoutedExperts(config, hidden_size)
        self.shared_experts = SwiGLU(hidden_size, config.shared * config.width) if config.shared else None

    def forward(self, x: Tensor, graph_safe: bool) -> Tensor:
        tokens = x.flatten(0, -2)
        routed = self.experts(tokens, *self.gate(tokens), graph_safe).view_as(x)
        return routed if self.shared_experts is None else routed + self.shared_experts(x)
