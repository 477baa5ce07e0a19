"""Choosing each token's experts. It is done in float32, because close scores decide which experts run."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import (
    TRITON,
    NotApplicable,
    Operation,
    RandomInputs,
    Trial,
    in_triton,
)


@dataclass(frozen=True)
class Routing:
    """The part of `ExpertsConfig` that turns a router's logits into experts and their weights."""

    active: int
    groups: int
    active_groups: int
    sigmoid: bool
    normalize: bool
    scale: float

    def __str__(self) -> str:
        scores = ("sigmoid" if self.sigmoid else "softmax") + (" normalised" if self.normalize else "")
        return f"top {self.active} in {self.active_groups} of {self.groups} groups, {scores} x {self.scale:g}"


def top_experts(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Return the chosen experts and their weights, each [tokens, active].

    `bias` counts for the choice alone.
    """
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    choice_scores = scores if bias is None else scores + bias
    if routing.active_groups < routing.groups:
        by_group = choice_scores.unflatten(-1, (routing.groups, -1))
        group_scores = by_group.topk(1 if bias is None else 2).values.sum(-1)
        best = group_scores.topk(routing.active_groups).indices
        closed = torch.ones_like(group_scores, dtype=torch.bool).scatter(-1, best, False)
        choice_scores = by_group.masked_fill(closed[..., None], -torch.inf).flatten(-2)
    chosen = choice_scores.topk(routing.active).indices
    weights = scores.gather(-1, chosen)
    if routing.normalize:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return chosen, weights * routing.scale


def decoding_top_experts(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    """Run `top_experts` with no gradient, which may then be one kernel."""
    version = choose(TOP_EXPERTS, logits, experts=logits.shape[1], biased=bias is not None, routing=routing)
    return version(logits, bias, routing)


def _top_experts_trial(rand: RandomInputs, experts: int, biased: bool, routing: Routing) -> Trial:
    logits = rand(min(rand.rows, 16), experts)
    bias = rand(experts).mul_(0.1) if biased else None
    return lambda version: version(logits, bias, routing)


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, summed and returned in float32."""
    if x.dtype == weight.dtype != torch.float32 and not (x.requires_grad or weight.requires_grad):
        return choose(ROUTER_LOGITS, x, width=x.shape[-1], experts=len(weight))(x, weight)
    return _plain_router_logits(x, weight)


def _plain_router_logits(x: Tensor, weight: Tensor) -> Tensor:
    return F.linear(x.float(), weight.float())


def _cublas_router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """Multiply in 16 bits.

    A product of 16-bit numbers is exact in float32, so tensor cores give the same sums, much sooner.
    """
    if not x.is_cuda:
        raise NotApplicable("it needs a GPU")
    return torch.mm(x, weight.T, out_dtype=torch.float32)


def _router_trial(rand: RandomInputs, width: int, experts: int) -> Trial:
    x = rand(rand.rows, width)
    weight = rand(experts, width)
    return lambda version: [version(x, weight)]


ROUTER_LOGITS: Operation[Callable[[Tensor, Tensor], Tensor]] = Operation(
    "router logits", _plain_router_logits, {"cuBLAS": lambda: _cublas_router_logits}, _router_trial, {2: 1e-4}
)
TOP_EXPERTS = Operation(
    "routing", top_experts, {TRITON: in_triton("decoding.routing", "top_experts")}, _top_experts_trial
)
