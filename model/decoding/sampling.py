"""Choosing the target's next token."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.errors import UserError

_COLDEST = 1e-5  # below this a temperature is greedy, as in vLLM: dividing by it would overflow


@dataclass(frozen=True)
class Sampling:
    """Temperature first, then `top_k` (0 keeps all), then `top_p`. Temperature 0 is greedy."""

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise UserError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0 or self.seed < 0:
            raise UserError("The target's top-k and the seed cannot be negative.")

    def noise(self, stream: int, count: int) -> Tensor:
        """One uniform number for each token of a reply.

        They are drawn before decoding starts. So a CUDA graph needs no random state, and a reply is the
        same in any batch, with or without speculation.
        """
        return torch.from_numpy(np.random.default_rng([self.seed, stream]).random(count, np.float32))

    def choose(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Inverse transform sampling from `logits` [..., vocabulary], with the uniform `noise` [...]."""
        if self.temperature < _COLDEST:
            return logits.max(-1).indices
        logits, tokens = logits.float(), None
        if 0 < self.top_k < logits.shape[-1]:
            logits, tokens = logits.topk(self.top_k)
        elif self.top_p < 1:
            logits, tokens = logits.sort(descending=True)
        cumulative = ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1).cumsum(-1)
        total = cumulative[..., -1:]
        if self.top_p < 1:
            last_kept = torch.searchsorted(cumulative, total * self.top_p)
            total = cumulative.gather(-1, last_kept.clamp(max=logits.shape[-1] - 1))
        # 1 - noise is above 0 and at most 1, so the search never lands on a token of no probability.
        chosen = torch.searchsorted(cumulative, (1 - noise[..., None]) * total).clamp(
            max=logits.shape[-1] - 1
        )
        return (chosen if tokens is None else tokens.gather(-1, chosen))[..., 0]
