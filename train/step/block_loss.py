"""A block head's loss: that of its logits, plus that of its confidence head or its selector."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.blocks.layout import DraftsByLabel
from eagle3_mla.model.heads.block import BlockHead
from eagle3_mla.model.heads.dflash2 import DFlash2Head
from eagle3_mla.model.ttt.pack import Pack
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.train.step.chunked_loss import Objective, Wanted, row_losses
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample


def block_loss(
    objective: Objective,
    teacher: Teacher,
    head: BlockHead,
    by_block: Tensor,
    pack: Pack,
    scales: Tensor,
    mix: Tensor,
    sample: VocabularySample | None = None,
) -> tuple[Tensor, Tensor]:
    """As `head_loss`, for the outputs of `BlockPass.by_block`. A draft is told the text's token before it."""

    def on_device(array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(by_block.device, non_blocking=True)

    table = DraftsByLabel.of(pack)
    labels, drafts, steps, filled = map(on_device, (table.labels, table.drafts, table.steps, table.filled))
    outputs, weights = F.embedding(drafts, by_block.flatten(0, 1)), pack.weights[steps, labels] * filled
    previous, tokens = pack.next_tokens[pack.rows[labels]], pack.label_tokens[labels]
    chains = on_device(table.by_block(*by_block.shape[:2])) if objective.loss == "e2e_tv" else None
    wanted = Wanted(pack.final[labels], weights * scales[steps], mix[steps], tokens, chains)
    found = row_losses(
        objective, teacher, outputs, head.lm_head.weight, wanted, sample, head.logit_bias(previous)
    )
    (losses, hits, alpha), others = found.values, torch.zeros_like(weights)
    if (confidence := head.confidence(outputs, previous)) is not None:
        others = F.binary_cross_entropy_with_logits(confidence, alpha.clamp(max=1), reduction="none")
    if isinstance(head, DFlash2Head):
        scores = head.scores(head.among(found.top_logits, found.top_ids, outputs), previous)
        others = -(scores.log_softmax(-1) * (found.top_ids == tokens[:, None])).sum(-1)
    values = torch.stack([losses + others.detach(), hits, alpha, torch.ones_like(weights)]) * weights
    at_step = steps[..., None] == torch.arange(len(scales), device=steps.device)
    return found.total + (others * wanted.scales).sum(), (values[..., None] * at_step).sum((1, 2))
