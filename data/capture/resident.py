"""Capture with the whole target on one device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch

from eagle3_mla.data.features import Features
from eagle3_mla.data.samples import Sample
from eagle3_mla.model.target.runtime import Target
from eagle3_mla.model.views import Packed


def group_by_tokens(lengths: Sequence[int], limit: int) -> Iterator[range]:
    """Consecutive samples that together stay within `limit` tokens; a longer one stands alone."""
    first, tokens = 0, 0
    for index, length in enumerate(lengths):
        if tokens and tokens + length > limit:
            yield range(first, index)
            first, tokens = index, 0
        tokens += length
    if tokens:
        yield range(first, len(lengths))


@torch.no_grad()
def capture_resident(
    target: Target, samples: Sequence[Sample], aux_layers: Sequence[int], batch_tokens: int
) -> Iterator[Features]:
    for group in group_by_tokens([len(sample.tokens) for sample in samples], batch_tokens):
        batch = [samples[index] for index in group]
        lengths = [len(sample.tokens) for sample in batch]
        tokens = torch.from_numpy(np.concatenate([sample.tokens for sample in batch])).to(target.device)
        states = target(tokens[None], Packed.of(lengths, target.rope), aux_layers=aux_layers)
        aux, final = states.aux[0].cpu().split(lengths), states.final[0].cpu().split(lengths)
        for index, sample in enumerate(batch):
            yield Features(sample, aux[index], final[index][sample.label_positions])
