"""The training loss, for one pack. Start here to follow the loss through the other files.

For an autoregressive head, an optimizer step's loss is the sum over the TTT steps k of `step_decay` ** k
times step k's mean loss. That mean is over the labels of all packs and ranks, so the packs' parts add up.

`model/ttt/unroll.py` runs the head, `chunked_loss.py` applies the output head, and
`model/kernels/divergence.py` has the formula of each label's loss. `block_loss.py` is for block heads.
In shapes, `steps` is always the number of TTT steps, or of a block's drafts.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from eagle3_mla.model.devices import training_dtype
from eagle3_mla.model.draft_methods import drafting_pass, method_of
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.ttt.kernel_choice import check_attention_setting
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step.block_loss import block_loss
from eagle3_mla.train.step.chunked_loss import STATISTICS, Objective, head_loss
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample

_CROSS_ENTROPY_SHARE = 0.1  # in `ce_l1`


def objective_of(config: HeadConfig, settings: TrainSettings) -> Objective:
    method = method_of(config)
    return Objective(
        settings.loss,
        settings.outside_vocabulary,
        settings.compile,
        method.has_confidence,
        method.selector_top_k,
    )


def _unrolled_loss(
    unroll: Unroll,
    objective: Objective,
    teacher: Teacher,
    pack: Pack,
    scales: Tensor,
    mix: Tensor,
    sample: VocabularySample | None,
) -> tuple[Tensor, Tensor]:
    outputs = unroll(pack)
    lm_head = unroll.head.lm_head.weight
    tokens = pack.label_tokens if objective.loss == "ce_l1" else None
    return head_loss(
        objective, teacher, outputs, lm_head, pack.final, pack.weights, scales, mix, sample, tokens
    )


_LOSSES: dict[str, Callable[..., tuple[Tensor, Tensor]]] = {
    "autoregressive": _unrolled_loss,
    "block": block_loss,
}


class PackLoss(nn.Module):
    """The head with its teacher. `StepLoss` runs it on each pack of an optimizer step."""

    def __init__(
        self, head: Head, target_lm_head: Tensor, settings: TrainSettings, device: torch.device
    ) -> None:
        super().__init__()
        self.settings = settings
        self.dtype = training_dtype(settings.dtype, device)
        self.head = head.to(device)
        self.teacher = Teacher(target_lm_head, head.vocabulary, self.dtype).to(device)
        check_attention_setting(settings.attention, device, self.dtype)
        method = method_of(head.config)
        self.drafting_pass = drafting_pass(head, settings.recompute, settings.compile, settings.attention)
        self.objective = objective_of(head.config, settings)
        self.steps = method.trained_steps(settings)
        self._loss = _LOSSES[method.name]

    def set_loss(self, loss: str) -> None:
        self.objective = replace(self.objective, loss=loss)

    def forward(
        self, pack: Pack, scales: Tensor, alpha: Tensor, sample: VocabularySample | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return the pack's part of the optimizer step's loss, and its sums [STATISTICS, steps].

        `scales` [steps] comes from `scales_of`. `alpha` [steps] is the mean acceptance in the previous
        optimizer step, over all ranks, so that `lk_hybrid` does not depend on how the labels are packed.
        """
        if self.objective.loss == "ce_l1":
            mix = torch.full_like(alpha, _CROSS_ENTROPY_SHARE)
        else:
            mix = (-self.settings.lk_eta * alpha).exp()
        with torch.autocast(pack.aux.device.type, self.dtype, enabled=self.dtype != torch.float32):
            return self._loss(self.drafting_pass, self.objective, self.teacher, pack, scales, mix, sample)


def loss_scales(label_counts: np.ndarray, step_decay: float, one_mean: bool = False) -> Tensor:
    """Return each TTT step's weight in the loss, divided by its number of labels in the whole optimizer step.

    With `one_mean`, as for a block head, the loss is the weighted mean over the drafts of all steps.
    """
    weights = step_decay ** np.arange(len(label_counts))
    counts = weights @ label_counts if one_mean else label_counts
    return torch.from_numpy(weights / np.where(counts > 0, counts, 1)).float()


def scales_of(label_counts: np.ndarray, loss: str, step_decay: float, config: HeadConfig) -> Tensor:
    """Return the `loss_scales` that this loss and this kind of head use.

    Under `e2e_tv` the TTT steps weigh alike, since its products already favour the early ones.
    """
    if loss == "e2e_tv":
        return loss_scales(label_counts, 1) / len(label_counts)
    return loss_scales(label_counts, step_decay, method_of(config).averages_all_steps)


def step_means(sums: Tensor) -> dict[str, Tensor]:
    """Return each statistic by TTT step, from the sums of a whole optimizer step."""
    return dict(zip(STATISTICS[:-1], sums[:-1] / sums[-1].clamp(min=1), strict=True))
