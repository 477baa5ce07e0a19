"""A pack in, its loss out."""

import numpy as np
import torch
from torch import Tensor, nn

from eagle3_mla.model.devices import training_dtype
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.ttt.kernel_choice import choose_kernel
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step.chunked_loss import STATISTICS, Objective, head_loss
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample


class PackLoss(nn.Module):
    """The head with its teacher. `StepLoss` runs it on each pack of an optimizer step."""

    def __init__(
        self, head: Head, target_lm_head: Tensor, settings: TrainSettings, device: torch.device
    ) -> None:
        super().__init__()
        self.settings, self.dtype = settings, training_dtype(settings.dtype, device)
        self.head = head.to(device)
        self.teacher = Teacher(target_lm_head, head.vocabulary, self.dtype).to(device)
        kernel = choose_kernel(settings.attention, head.config.attention, device, self.dtype)
        self.unroll = Unroll(head, kernel, settings.recompute, settings.compile, settings.attention)
        self.objective = Objective(settings.loss, settings.outside_vocabulary, settings.compile)

    def forward(
        self, pack: Pack, scales: Tensor, alpha: Tensor, sample: VocabularySample | None = None
    ) -> tuple[Tensor, Tensor]:
        """The pack's part of the step's loss, and its sums for `head_loss`'s statistics.

        `scales` comes from `loss_scales`. `alpha` [steps] is the mean acceptance of the step before, over
        all ranks, so that the hybrid loss does not depend on how a step is shared out.
        """
        with torch.autocast(pack.aux.device.type, self.dtype, enabled=self.dtype != torch.float32):
            outputs = self.unroll(pack)
        mix = (-self.settings.lk_eta * alpha).exp()
        lm_head = self.head.lm_head.weight
        return head_loss(
            self.objective, self.teacher, outputs, lm_head, pack.final, pack.weights, scales, mix, sample
        )


def loss_scales(label_counts: np.ndarray, step_decay: float) -> Tensor:
    """Each TTT step's weight in the loss, divided by its number of labels in the whole optimizer step."""
    weights = step_decay ** np.arange(len(label_counts))
    return torch.from_numpy(weights / np.maximum(label_counts, 1)).float()


def step_means(sums: Tensor) -> dict[str, Tensor]:
    """Each statistic by TTT step, from the sums of a whole optimizer step."""
    return dict(zip(STATISTICS[:-1], sums[:-1] / sums[-1].clamp(min=1), strict=True))
