"""Choosing the target's next token."""

from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.errors import UserError

_MIN_TEMPERATURE = 1e-5  # below this a temperature is greedy, as in vLLM: dividing by it would overflow


@dataclass(frozen=True)
class Sampling:
    """The settings of sampling.

    Temperature first, then `top_k` (0 keeps all), then `top_p`. Temperature 0 is greedy.
    With `sample_drafts` a head draws its drafts at the same temperature, instead of taking its likeliest.
    """

    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    sample_drafts: bool = False

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < float("inf"):
            raise UserError(f"The temperature must be 0 or more, not {self.temperature}.")
        if not 0 < self.top_p <= 1:
            raise UserError(f"top-p must be above 0 and at most 1, not {self.top_p}.")
        if self.top_k < 0 or self.seed < 0:
            raise UserError("The target's top-k and the seed cannot be negative.")
        if self.sample_drafts and self.is_greedy:
            raise UserError("Sampled drafts need a temperature above 0.")

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE

    @property
    def draws(self) -> int:
        """The random numbers for one token: the target's draw, then a draft's draw and its test."""
        return 3 if self.sample_drafts else 1

    def noise(self, stream: int, count: int, draws: int | None = None) -> Tensor:
        """Return uniform numbers [count, draws] for the tokens of a reply.

        They are drawn before decoding starts. So a CUDA graph needs no random state, and a reply is the
        same in any batch. Unless drafts are sampled, it is also the same with and without speculation.
        """
        generator = np.random.default_rng([self.seed, stream])
        return torch.from_numpy(generator.random((draws or self.draws, count), np.float32)).T

    def choose(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Return a token for `logits` [..., vocabulary], drawn with the uniform `noise` [...]."""
        if self.is_greedy:
            return logits.max(-1).indices
        weights, tokens = self._kept(logits)
        chosen = draw(weights, noise)
        return chosen if tokens is None else tokens.gather(-1, chosen[..., None])[..., 0]

    def probabilities(self, logits: Tensor) -> Tensor:
        """Return the distribution that `choose` draws from, at a temperature above 0."""
        weights, tokens = self._kept(logits)
        weights = weights / weights.sum(-1, keepdim=True)
        return weights if tokens is None else weights.new_zeros(logits.shape).scatter(-1, tokens, weights)

    def tempered(self, logits: Tensor) -> Tensor:
        """Return the softmax at this temperature.

        vLLM and SGLang draw drafts from it, with no top-k or top-p.
        """
        logits = logits.float()
        return ((logits - logits.amax(-1, keepdim=True)) / self.temperature).softmax(-1)

    def _kept(self, logits: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the weights of the tokens that top-k and top-p keep, and their ids if out of order."""
        tokens = None
        if 0 < self.top_k < logits.shape[-1]:
            logits, tokens = logits.float().topk(self.top_k)
        elif self.top_p < 1:
            logits, tokens = logits.float().sort(descending=True)
        weights = self.tempered(logits)
        if self.top_p < 1:  # a token stays if those before it fall short of top-p
            cumulative = weights.cumsum(-1)
            weights = weights * (F.pad(cumulative[..., :-1], (1, 0)) < cumulative[..., -1:] * self.top_p)
        return weights, tokens


GREEDY = Sampling()


def draw(weights: Tensor, noise: Tensor) -> Tensor:
    """Sample an index [...] in proportion to `weights` [..., count], by the inverse transform."""
    cumulative = weights.cumsum(-1)
    # 1 - noise is above 0 and at most 1, so the search never lands on a token of no probability.
    chosen = torch.searchsorted(cumulative, (1 - noise[..., None]) * cumulative[..., -1:])
    return chosen[..., 0].clamp(max=weights.shape[-1] - 1)
