"""Capture with the whole target on one device."""

from collections.abc import Sequence

import numpy as np
import torch

from eagle3_mla.data.capture.job import Advance, Captured, Job, batches_of
from eagle3_mla.data.samples import Sample
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.views import Packed


class Resident:
    appetite = 0

    def __init__(self, job: Job) -> None:
        self.job = job
        self.target = load_target(job.checkpoint, job.settings.target_dtype, [job.device])
        del self.target.lm_head  # no logits are computed here

    @torch.no_grad()
    def run(self, samples: Sequence[Sample], advance: Advance) -> Captured:
        job, target = self.job, self.target
        for batch in batches_of(samples, job.recipe.capture.batch_tokens):
            lengths = [len(sample.tokens) for sample in batch]
            tokens = torch.from_numpy(np.concatenate([sample.tokens for sample in batch])).to(job.device)
            states = target(tokens[None], Packed.of(lengths, target.rope), None, job.settings.aux_layers)
            advance(sum(lengths))
            yield from map(job.features, batch, states.aux[0].split(lengths), states.final[0].split(lengths))
