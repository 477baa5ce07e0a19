"""Whether features look like a working model's: how well they predict the text that they came from."""

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.features.sample import Features
from eagle3_mla.model.host_memory import HostArena
from eagle3_mla.model.kernels.linear import add_product, linear
from eagle3_mla.recipe.capture import CaptureSettings

_LABELS = 2048
_VOCABULARY_CHUNK = {False: 2048, True: 8192}  # by whether it runs on a GPU
_FAR = 1024  # the position at which `near_perplexity` ends and `far_perplexity` starts
_MIN_NEAR = 64  # labels
_MIN_FAR = 128
_MAX_PERPLEXITY = 10  # the default of capture.max_perplexity
_MAX_REFERENCE = 6  # SmolLM2-135M has 3.9 on the built-in text, and 11.8 without its last layer
_MAX_GROWTH = 3  # in text that is merely hard, far positions have at most this times the near perplexity
MAX_TEXT_PERPLEXITY = 1000  # a perplexity above this is no language's, as with another tokenizer's ids


@dataclass(frozen=True)
class Plausibility:
    perplexity: float
    agreement: float  # the share of tokens that were the target's first choice
    labels: int
    far_perplexity: float | None  # measured deep in long samples, where wrong positions show
    loss_error: float = 0.0  # the standard error of the perplexity's logarithm
    near_perplexity: float | None = None  # measured at about the positions of the built-in text
    reference_perplexity: float | None = None  # the built-in text's, if that was scored
    toy_target: bool = False  # it is too small to predict text even if it is read correctly

    def optimistic(self) -> "Plausibility":
        """Return the figures with three standard errors in their favour, as is fair for few labels."""
        margin = 3 * math.sqrt(max(self.agreement * (1 - self.agreement), 1 / self.labels) / self.labels)
        perplexity = self.perplexity / math.exp(min(3 * self.loss_error, 60))
        return replace(
            self, perplexity=perplexity, agreement=min(self.agreement + margin, 1), far_perplexity=None
        )

    @property
    def worst(self) -> float:
        return max(self.perplexity, self.far_perplexity or 0)

    def exceeded_limit(self, settings: CaptureSettings) -> str | None:
        """Return the limit by which the capture is wrong, if there is one."""
        limit = perplexity_limit(settings, self.toy_target)
        if self.worst > limit and not self._is_hard_text(limit):
            return f"capture.max_perplexity={limit:g}"
        if self.agreement < settings.min_agreement:
            return f"capture.min_agreement={settings.min_agreement:g}"
        return None

    def passes_reference(self, limit: float) -> bool:
        """Return whether the built-in text was scored, and as a working model scores it."""
        return (self.reference_perplexity or math.inf) <= min(limit, _MAX_REFERENCE)

    def _is_hard_text(self, limit: float) -> bool:
        """Return whether hard text explains the high perplexity.

        The built-in text vouches for near positions only, so far ones must not be much worse.
        """
        ceiling = min(_MAX_GROWTH * (self.near_perplexity or 0), MAX_TEXT_PERPLEXITY)
        return self.passes_reference(limit) and self.worst <= ceiling

    def __str__(self) -> str:
        far = f" ({self.far_perplexity:,.2f} past position {_FAR:,})" if self.far_perplexity else ""
        figures = (
            f"the target's perplexity on {self.labels:,} supervised tokens is {self.perplexity:,.2f}{far}, "
            f"and {self.agreement:.0%} of them are its first choice"
        )
        if self.reference_perplexity is None:
            return figures
        return f"{figures}; on a built-in text it is {self.reference_perplexity:,.2f}"


def perplexity_limit(settings: CaptureSettings, toy_target: bool) -> float:
    return settings.max_perplexity or (math.inf if toy_target else _MAX_PERPLEXITY)


class OutputHead:
    """The target's output head, as `measure` reads it: in the stored type, and on a stream of its own.

    On that stream the measurement does not wait for the kernels that another thread has queued.
    """

    def __init__(self, weight: Tensor, device: torch.device) -> None:
        self.weight = weight
        self.device = device
        self.stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._parts: Sequence[tuple[Tensor, Tensor]] = ()

    def use(self, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Read a copy that is on the device anyway. Each part is some token ids, and their rows."""
        self._parts = parts

    def chunks(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Yield token ids and their rows, on the device, until all tokens have come."""
        if not self._parts:
            weight = self.weight
            if self.stream:
                weight = HostArena(weight.nbytes, pinned=True).empty(weight.shape, weight.dtype).copy_(weight)
            self._parts = [(torch.arange(len(weight), device=self.device), weight)]
        size = _VOCABULARY_CHUNK[self.device.type == "cuda"]
        for ids, rows in self._parts:
            for start in range(0, len(ids), size):
                chunk = slice(start, start + size)
                yield ids[chunk], rows[chunk].to(self.device, non_blocking=True)


@torch.no_grad()
def measure(features: Sequence[Features], head: OutputHead, labels: int = _LABELS) -> Plausibility | None:
    """Measure on about that many labels, spread evenly over the samples. None if they have no label."""
    counts = [len(item.final) for item in features]
    if not sum(counts):
        return None
    stride = math.ceil(sum(counts) / labels)
    chosen = [slice(-before % stride, None, stride) for before in itertools.accumulate(counts, initial=0)]
    pairs = list(zip(features, chosen, strict=False))
    final = torch.cat([item.final[rows] for item, rows in pairs])
    positions = [item.sample.label_positions[rows] for item, rows in pairs]
    following = [item.sample.tokens[places + 1] for item, places in zip(features, positions, strict=True)]
    text = torch.from_numpy(np.concatenate(following)).long()
    with torch.cuda.stream(head.stream) if head.stream else nullcontext():
        log_total, first_choice = _over_vocabulary(final.to(head.device), head)
    loss = log_total - (final.float() * head.weight[text].float()).sum(-1)
    is_far = torch.from_numpy(np.concatenate(positions) >= _FAR)
    far = loss[is_far]
    near = loss[~is_far]
    far_perplexity = _perplexity(far) if len(far) >= _MIN_FAR else None
    near_perplexity = _perplexity(near) if len(near) >= min(_MIN_NEAR, len(loss)) else None
    spread = loss.clamp(max=20).std().nan_to_num(0) if len(text) > 1 else 20  # huge losses excuse nothing
    error = float(spread) / math.sqrt(len(text))
    agreement = float((first_choice == text).float().mean())
    return Plausibility(_perplexity(loss), agreement, len(text), far_perplexity, error, near_perplexity)


def _over_vocabulary(final: Tensor, head: OutputHead) -> tuple[Tensor, Tensor]:
    """Return each label's log-sum-exp and its likeliest token, on the host."""
    totals = []
    best = []
    choices = []
    for ids, rows in head.chunks():
        if final.is_cuda:
            logits = final.new_zeros(len(final), len(rows), dtype=torch.float32)
            add_product(logits, final.to(rows.dtype), rows.T)
        else:
            logits = linear(final.float(), rows.float())
        top = logits.max(-1)
        totals.append(logits.logsumexp(-1))
        best.append(top.values)
        choices.append(ids[top.indices])
    first_choice = torch.stack(choices).gather(0, torch.stack(best).argmax(0, keepdim=True))[0]
    return torch.stack(totals).logsumexp(0).cpu(), first_choice.cpu()


def _perplexity(loss: Tensor) -> float:
    return math.exp(float(loss.mean().nan_to_num(torch.inf).clamp(max=60)))
