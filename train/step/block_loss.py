"""A block head's loss: that of its logits, plus that of its confidence head or its selector."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.blocks.block_pass import BlockPass
from eagle3_mla.model.blocks.layout import DraftsByLabel
from eagle3_mla.model.heads.block import ScoredDrafts
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.train.step.chunked_loss import LossTargets, Objective, row_losses
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample


def block_loss(
    block_pass: BlockPass,
    objective: Objective,
    teacher: Teacher,
    pack: Pack,
    scales: Tensor,
    mix: Tensor,
    sample: VocabularySample | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the loss and the sums, as `head_loss` does. A draft is told the text's token before it."""
    head = block_pass.head
    by_block = block_pass.by_block(pack)

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(by_block.device, non_blocking=True)

    table = DraftsByLabel.of(pack)
    labels, drafts, steps, filled = map(on_device, (table.labels, table.drafts, table.steps, table.filled))
    outputs = F.embedding(drafts, by_block.flatten(0, 1))
    weights = pack.weights[steps, labels] * filled
    previous = pack.next_tokens[pack.rows[labels]]
    tokens = pack.label_tokens[labels]
    chains = on_device(table.by_block(*by_block.shape[:2])) if objective.loss == "e2e_tv" else None
    targets = LossTargets(pack.final[labels], weights * scales[steps], mix[steps], tokens, chains)
    found = row_losses(
        objective, teacher, outputs, head.lm_head.weight, targets, sample, head.logit_bias(previous)
    )
    losses, hits, alpha = found.values
    auxiliary = head.auxiliary_loss(
        ScoredDrafts(outputs, previous, tokens, alpha, found.top_logits, found.top_ids)
    )
    values = torch.stack([losses + auxiliary.detach(), hits, alpha, torch.ones_like(weights)]) * weights
    at_step = steps[..., None] == torch.arange(len(scales), device=steps.device)
    return found.total + (auxiliary * targets.scales).sum(), (values[..., None] * at_step).sum((1, 2))
