"""Capture layer by layer, for a target that does not fit."""

from collections.abc import Sequence

import numpy as np
import torch

from eagle3_mla.data.capture.backends.interface import Advance, Captured, Job, batches_of
from eagle3_mla.data.stores.features import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.devices import DTYPES
from eagle3_mla.model.target.loading import final_norm
from eagle3_mla.model.target.streaming import stream_layers


class Streamed:
    def __init__(self, job: Job, window_tokens: int) -> None:
        self.job, self.tokens_per_call = job, window_tokens
        self.norm = final_norm(job.checkpoint, job.device, job.dtype)

    def run(self, samples: Sequence[Sample], advance: Advance) -> Captured:
        for window in batches_of(samples, self.tokens_per_call):
            features = self._capture(window, advance)[::-1]
            while features:  # each is freed once it has been written
                yield features.pop()

    @torch.no_grad()
    def _capture(self, samples: Sequence[Sample], advance: Advance) -> list[Features]:
        job, config, aux_layers = self.job, self.job.checkpoint.config, list(self.job.settings.aux_layers)
        lengths = [len(sample.tokens) for sample in samples]
        tokens = torch.from_numpy(np.concatenate([sample.tokens for sample in samples]))
        batches = [[len(s.tokens) for s in b] for b in batches_of(samples, job.recipe.capture.batch_tokens)]
        stored = DTYPES[job.settings.dtype]
        aux = [torch.empty(length, len(aux_layers), config.hidden_size, dtype=stored) for length in lengths]
        done = 0
        for layer, x in enumerate(stream_layers(job.checkpoint, tokens, batches, job.device, job.dtype)):
            if layer in aux_layers:
                for place, states in zip(aux, x.split(lengths), strict=True):
                    states = self.norm(states) if layer == config.layers else states
                    place[:, aux_layers.index(layer)] = job.kept(states)
            advance(len(tokens) * layer // config.layers - done)
            done = len(tokens) * layer // config.layers
        return [
            Features(sample, states.flatten(1), job.kept(self.norm(last[sample.label_positions])))
            for sample, states, last in zip(samples, aux, x.split(lengths), strict=True)
        ]
