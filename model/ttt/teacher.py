"""The target's next-token distribution, rebuilt from its stored final state."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.divergence import log_sum_and_max
from eagle3_mla.model.kernels.linear import linear


@dataclass(frozen=True)
class Labels:
    """The target's distribution at some labels.

    `mass` and `best_is_inside` are known only if the logits outside the draft vocabulary were computed too.
    """

    logits: Tensor  # [rows, draft vocabulary], in the compute type
    mass: Tensor | None = None  # [rows]: the probability inside the draft vocabulary
    best_is_inside: Tensor | None = None  # [rows]: whether the head can draft the target's best token


class Teacher(nn.Module):
    """The target's frozen output head, split into the rows inside and outside the draft vocabulary."""

    inside: Tensor  # the rows of the target's output head for the draft vocabulary
    outside: Tensor  # those for all other tokens

    def __init__(self, lm_head: Tensor, vocabulary: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        is_outside = torch.ones(len(lm_head), dtype=torch.bool).index_fill(0, vocabulary.cpu(), False)
        self._inside_ids = vocabulary.cpu()
        self._outside_ids = is_outside.nonzero().flatten()
        self.register_buffer("inside", lm_head[vocabulary.cpu()].to(dtype), persistent=False)
        self.register_buffer("outside", lm_head[is_outside].to(dtype), persistent=False)

    def parts(self) -> list[tuple[Tensor, Tensor]]:
        """Return the whole output head as two tables, each after the token ids of its rows."""
        device = self.inside.device
        return [(self._inside_ids.to(device), self.inside), (self._outside_ids.to(device), self.outside)]

    def forward(self, final: Tensor, whole_vocabulary: bool) -> Labels:
        """Return the labels.

        `final` is [rows, hidden], after the final norm. The whole vocabulary costs several times more.
        """
        final = final.to(self.inside.dtype)
        logits = linear(final, self.inside)
        if not len(self.outside):
            ones = logits.new_ones(len(final), dtype=torch.float32)
            return Labels(logits, ones, ones.bool())
        if not whole_vocabulary:
            return Labels(logits)
        log_odds, lead = log_sum_and_max(logits) - log_sum_and_max(linear(final, self.outside))
        return Labels(logits, log_odds.sigmoid(), lead >= 0)
