"""Muon for the layer's matrices, AdamW for the rest, and the learning rate's schedule."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import torch
from torch import Tensor

from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.kernels.muon import muon_update
from eagle3_mla.recipe.train import TrainSettings

_TUNED_WIDTH = 576  # the hidden size at which these rates were chosen
_TUNED_RATES = {"muon": 4e-3, "adamw": 1e-3}
_FINE_TUNING = 0.25  # the share of those rates that a trained head takes
_BETAS = (0.9, 0.95)
Role = Literal["matrix", "table", "gain"]


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except in the groups marked `muon`. One object, since accelerate and DeepSpeed take one.

    `torch.optim.Muon` always orthogonalises in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, groups: list[dict[str, Any]], lr: float, dtype: torch.dtype) -> None:
        super().__init__(groups, lr, _BETAS, weight_decay=0, fused=True)
        self.dtype = dtype

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"] if group["muon"] else ():
                if weight.grad is not None:
                    self._muon_update(weight, group)
                    weight.grad = None  # so that AdamW skips it
        super().step()

    def _muon_update(self, weight: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        grad = weight.grad
        assert grad is not None
        if not state:
            state.update(step=torch.zeros((), device=weight.device), momentum=torch.zeros_like(weight))
        # This gives the update the size of a typical AdamW one, so that both share a learning rate.
        rate = group["lr"] * 0.2 * math.sqrt(max(weight.shape[-2:]))
        if group["weight_decay"]:
            weight.mul_(1 - group["lr"] * group["weight_decay"])
        # Routed experts are a stack of matrices, and each is orthogonalised by itself.
        stacks = (x if weight.ndim == 3 else [x] for x in (weight, grad, state["momentum"]))
        for matrix, gradient, momentum in zip(*stacks, strict=True):
            muon_update(matrix, gradient, momentum, rate, self.dtype)


def peak_learning_rate(settings: TrainSettings, hidden_size: int, fine_tuning: bool = False) -> float:
    default = _TUNED_RATES[settings.optimizer] * math.sqrt(_TUNED_WIDTH / hidden_size)
    return settings.learning_rate or default * (_FINE_TUNING if fine_tuning else 1)


def role(name: str, shape: Sequence[int]) -> Role:
    """Return a parameter's role.

    A matrix maps states to states, and suits Muon. A table has a row for each token. Gains never decay.
    """
    if len(shape) == 1 or any(part in name for part in ("base_kernel", "confidence_head")):
        return "gain"
    return "table" if any(part in name for part in ("lm_head", "markov_head", "codebook")) else "matrix"


def build_optimizer(head: Head, settings: TrainSettings, dtype: torch.dtype) -> MuonAdamW:
    def trained(wanted: Role) -> list[Tensor]:
        named = head.named_parameters()
        return [
            weight for name, weight in named if weight.requires_grad and role(name, weight.shape) == wanted
        ]

    groups = [
        {
            "params": trained("matrix"),
            "muon": settings.optimizer == "muon",
            "weight_decay": settings.weight_decay,
        },
        {"params": trained("gain"), "muon": False},
    ]
    if tables := trained("table"):
        groups.append({"params": tables, "muon": False, "weight_decay": settings.weight_decay})
    return MuonAdamW(groups, peak_learning_rate(settings, head.config.hidden_size), dtype)


def learning_rate_factor(step: int, total: int, settings: TrainSettings) -> float:
    """Return a step's share of the peak rate: linear warm-up, a constant stretch, then linear decay.

    `step` counts from 0.
    """
    rising = (step + 1) / (settings.warmup * total + 1)
    falling = (total - step) / (settings.cooldown * total + 1)
    return min(rising, 1.0, falling)
