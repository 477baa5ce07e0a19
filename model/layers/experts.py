"""DeepSeek's mixture of experts. Only the chosen experts ever run."""

from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.kernels.experts import gated, has_grouped_kernel, mix, run_expert, tokens_by_expert
from eagle3_mla.model.layers.feed_forward import SwiGLU


@dataclass(frozen=True)
class ExpertsConfig:
    first_layer: int  # the layers before it are dense
    routed: int
    active: int
    shared: int
    width: int
    groups: int
    active_groups: int
    sigmoid: bool  # else the scores are a softmax
    biased: bool  # a correction bias takes part in the choice, and a group scores by its best two
    normalize: bool
    scale: float


_GATHERED_WEIGHTS = 1 << 28  # copied out at one time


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
            logits = F.linear(x.float(), self.weight.float())
        scores = logits.sigmoid() if config.sigmoid else logits.softmax(-1)
        merit = scores + self.e_score_correction_bias if config.biased else scores
        if config.active_groups < config.groups:
            grouped = merit.unflatten(-1, (config.groups, -1))
            group_merit = grouped.topk(2 if config.biased else 1).values.sum(-1)
            best = group_merit.topk(config.active_groups).indices
            closed = torch.ones_like(group_merit, dtype=torch.bool).scatter(-1, best, False)
            merit = grouped.masked_fill(closed[..., None], -torch.inf).flatten(-2)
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

    def forward(self, x: Tensor, chosen: Tensor, weights: Tensor, graph_safe: bool) -> Tensor:
        if has_grouped_kernel(self.down_proj):
            return self.grouped(x.to(self.down_proj.dtype), chosen, weights)
        return self.gathered(x, chosen, weights) if graph_safe else self.one_by_one(x, chosen, weights)

    def grouped(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Sort the (token, expert) pairs by expert and multiply each expert's run in one kernel."""
        experts, order = chosen.flatten().sort()
        every_expert = torch.arange(len(self.down_proj), device=x.device)
        ends = torch.searchsorted(experts, every_expert, right=True, out_int32=True)
        inner = gated(F.grouped_mm(x[order // chosen.shape[1]], self.gate_up_proj.mT, offs=ends))
        results = F.grouped_mm(inner, self.down_proj.mT, offs=ends)
        return mix(torch.empty_like(results).index_copy_(0, order, results), weights)

    def gathered(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Copy each pair's expert out. Static shapes, for the few tokens of a recorded round."""
        inputs = x[:, None].expand(-1, chosen.shape[1], -1).flatten(0, 1)[:, None]
        size = max(_GATHERED_WEIGHTS // self.gate_up_proj.shape[1:].numel(), 1)
        results = [
            gated(rows @ self.gate_up_proj[experts].mT) @ self.down_proj[experts].mT
            for rows, experts in zip(inputs.split(size), chosen.flatten().split(size), strict=True)
        ]
        return mix(torch.cat(results)[:, 0], weights)

    def one_by_one(self, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """Run each expert on its tokens, after one read of how many they are."""
        total = torch.zeros_like(x, dtype=torch.float32)
        work = tokens_by_expert(chosen, weights, len(self.down_proj))
        # Indexing would give each expert a gradient of the size of all of them.
        experts = zip(self.gate_up_proj.unbind(), self.down_proj.unbind(), strict=True)
        for (tokens, shares), (gate_up, down) in zip(work, experts, strict=True):
            if len(tokens):
                total.index_add_(0, tokens, run_expert(x[tokens], gate_up, down) * shares)
        return total.to(x.dtype)

    def freeze(self) -> None:
        """As buffers, the weights may keep a narrow type, and no parallel back end handles them."""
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
