"""Sampled drafts, verified by rejection sampling, so that the output still follows the target.

With the target's distribution p and the head's q, a draft x is kept with the chance min(1, p(x) / q(x)).
In place of a rejected one, the target draws from max(p - q, 0). A token that the head cannot draft has q = 0.
"""

import torch
from torch import Tensor

from eagle3_mla.model.decoding.sampling import Sampling, draw


class SampledChain:
    """The sampled drafts of one round. It is the drafter's `pick`, and then verifies what it picked."""

    def __init__(self, sampling: Sampling, vocabulary: Tensor, noise: Tensor) -> None:
        """Start a round.

        `noise` [rows, depth + 1, 3] holds `Sampling.draws` for the token after each node of the chain.
        """
        self.sampling = sampling
        self.vocabulary = vocabulary
        self.for_target, self.for_draft, self.for_test = noise.unbind(-1)
        self.drawn_from: list[Tensor] = []

    def __call__(self, step: int, logits: Tensor) -> Tensor:
        self.drawn_from.append(self.sampling.tempered(logits))
        return self.vocabulary[draw(self.drawn_from[-1], self.for_draft[:, step, None])]

    def choices(self, logits: Tensor, drafts: Tensor) -> Tensor:
        """Return the token after each node [rows, depth + 1]: the next draft if accepted, or else another.

        `logits` are the target's at these nodes, and `drafts` [rows, depth] are the picked tokens.
        """
        p = self.sampling.probabilities(logits)
        q = torch.zeros_like(p)  # after the last draft it stays 0, so the target draws from p itself
        q[:, :-1].index_copy_(2, self.vocabulary, torch.cat(self.drawn_from, 1))
        wanted, offered = (each[:, :-1].gather(2, drafts[..., None])[..., 0] for each in (p, q))
        is_accepted = self.for_test[:, :-1] * offered < wanted
        residual = (p - q).clamp(min=0)
        # If p and q differ only by rounding, a draft may be rejected though nothing is left over.
        others = draw(residual.where(residual.sum(-1, keepdim=True) > 0, p), self.for_target)
        return torch.cat([drafts.where(is_accepted, others[:, :-1]), others[:, -1:]], 1)
