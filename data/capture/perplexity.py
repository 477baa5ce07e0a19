"""Whether features look like a working model's: how well they predict the text that they came from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.features.sample import Features
from eagle3_mla.model.kernels.linear import linear

_LABELS, _VOCABULARY_CHUNK = 2048, 2048
_FAR, _FEWEST_FAR = 1024, 128  # where `far_perplexity` starts, and the labels that it needs


@dataclass(frozen=True)
class Plausibility:
    perplexity: float
    agreement: float  # the share of tokens that were the target's first choice
    labels: int
    far_perplexity: float | None  # deep in long samples, where wrong positions show
    loss_error: float = 0.0  # the standard error of the perplexity's logarithm

    def at_best(self) -> "Plausibility":
        """With three standard errors in its favour, for figures from few labels."""
        doubt = 3 * math.sqrt(max(self.agreement * (1 - self.agreement), 1 / self.labels) / self.labels)
        perplexity = self.perplexity / math.exp(min(3 * self.loss_error, 60))
        return Plausibility(perplexity, min(self.agreement + doubt, 1), self.labels, None)

    @property
    def worst(self) -> float:
        return max(self.perplexity, self.far_perplexity or 0)

    def __str__(self) -> str:
        far = f" ({self.far_perplexity:,.2f} past position {_FAR:,})" if self.far_perplexity else ""
        return (
            f"the target's perplexity on {self.labels:,} supervised tokens is {self.perplexity:,.2f}{far}, "
            f"and {self.agreement:.0%} of them are its first choice"
        )


@torch.no_grad()
def measure(
    features: Sequence[Features], lm_head: Tensor, device: torch.device, labels: int = _LABELS
) -> Plausibility | None:
    """Measure on about that many labels, spread evenly over the samples. None if they have no label."""
    stride = max(math.ceil(sum(len(item.final) for item in features) / labels), 1)
    final = torch.cat([item.final[::stride] for item in features]).to(device, torch.float32)
    if not len(final):
        return None
    positions = [item.sample.label_positions[::stride] for item in features]
    following = [item.sample.tokens[places + 1] for item, places in zip(features, positions, strict=True)]
    text = torch.from_numpy(np.concatenate(following)).long()
    totals, best, choices = [], [], []
    for start in range(0, len(lm_head), _VOCABULARY_CHUNK):
        logits = linear(final, lm_head[start : start + _VOCABULARY_CHUNK].to(device, torch.float32))
        top = logits.max(-1)
        totals.append(logits.logsumexp(-1))
        best.append(top.values)
        choices.append(top.indices + start)
    first_choice = torch.stack(choices).gather(0, torch.stack(best).argmax(0, keepdim=True))[0].cpu()
    loss = torch.stack(totals).logsumexp(0) - (final * lm_head[text].to(device, torch.float32)).sum(-1)
    far = loss.cpu()[torch.from_numpy(np.concatenate(positions) >= _FAR)]
    far_perplexity = _perplexity(far) if len(far) >= _FEWEST_FAR else None
    spread = loss.clamp(max=20).std().nan_to_num(0) if len(text) > 1 else 20  # huge losses excuse nothing
    error = float(spread) / math.sqrt(len(text))
    agreement = float((first_choice == text).float().mean())
    return Plausibility(_perplexity(loss), agreement, len(text), far_perplexity, error)


def _perplexity(loss: Tensor) -> float:
    return math.exp(float(loss.mean().nan_to_num(torch.inf).clamp(max=60)))
