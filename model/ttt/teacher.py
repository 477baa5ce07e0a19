"""The target's next-token distribution, rebuilt from its stored final state."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from eagle3_mla.model.kernels.linear import linear


@dataclass(frozen=True)
class Labels:
    """The last two are known only if the tokens outside the draft vocabulary were looked at."""

    log_probabilities: Tensor  # [rows, draft vocabulary], float32, renormalised on it
    mass: Tensor | None  # [rows]: the probability inside the draft vocabulary
    best_is_inside: Tensor | None  # [rows]


class Teacher(nn.Module):
    inside: Tensor  # the target's output rows of the draft vocabulary
    outside: Tensor

    def __init__(self, lm_head: Tensor, vocabulary: Tensor, dtype: torch.dtype) -> None:
        super().__init__()
        is_outside = torch.ones(len(lm_head), dtype=torch.bool).index_fill(0, vocabulary.cpu(), False)
        self.register_buffer("inside", lm_head[vocabulary.cpu()].to(dtype), persistent=False)
        self.register_buffer("outside", lm_head[is_outside].to(dtype), persistent=False)

    def forward(self, final: Tensor, whole_vocabulary: bool) -> Labels:
        """`final` is [rows, hidden], after the final norm. The whole vocabulary costs several times more."""
        final = final.to(self.inside.dtype)
        logits = linear(final, self.inside).float()
        log_probabilities = logits.log_softmax(-1)
        if not len(self.outside):
            ones = logits.new_ones(len(final))
            return Labels(log_probabilities, ones, ones.bool())
        if not whole_vocabulary:
            return Labels(log_probabilities, None, None)
        others = linear(final, self.outside).float()
        mass = (logits.logsumexp(-1) - others.logsumexp(-1)).sigmoid()
        return Labels(log_probabilities, mass, logits.amax(-1) >= others.amax(-1))

    def on_sample(self, ids: Tensor, offsets: Tensor) -> Callable[[Tensor], Labels]:
        """A teacher of these draft ids alone, which adds `offsets` to their logits."""
        rows = self.inside[ids]

        def labels(final: Tensor) -> Labels:
            logits = linear(final.to(rows.dtype), rows).float().add_(offsets)
            return Labels(logits.log_softmax(-1), None, None)

        return labels
