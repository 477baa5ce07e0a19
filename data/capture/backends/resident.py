"""Capture with the whole target on one device."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch

from eagle3_mla.data.capture.backends.interface import FeatureStream, Job, ProgressCallback, layer_share
from eagle3_mla.data.capture.backends.sharing import Pass, shared_prefix_lengths
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.model import Target


class ResidentBackend:
    tokens_per_call = 0

    def __init__(self, job: Job) -> None:
        self.job = job
        self.target = load_target(job.target, job.settings.target_dtype, [job.device], dequantize=True)
        del self.target.lm_head  # no logits are computed here

    def run(self, samples: Sequence[Sample], advance: ProgressCallback) -> FeatureStream:
        job = self.job
        shared = shared_prefix_lengths(self.target.config, samples)
        for item in capture_resident(
            self.target, samples, job.settings.aux_layers, job.recipe.capture.batch_tokens, shared, advance
        ):
            yield item.converted(job.to_host)


@torch.no_grad()
def capture_resident(
    target: Target,
    samples: Sequence[Sample],
    aux_layers: Sequence[int],
    batch_tokens: int,
    shared: Sequence[int] = (),
    advance: ProgressCallback = lambda _: None,
) -> Iterator[Features]:
    """Yield each sample's features, left on the target's device and in its dtype.

    They lack the `shared` rows. A batch can take minutes on a CPU, so `advance` is called after each layer.
    """
    passes = Pass.over(samples, shared or [0] * len(samples), batch_tokens)
    scopes = PackedScope.of_passes(
        [one.lengths for one in passes], [one.shared for one in passes], target.rope
    )
    for one, scope in zip(passes, scopes, strict=True):
        vectors = one.image_vectors(target.tower)
        vectors = None if vectors is None else vectors.to(target.device)
        tokens = one.tokens.to(target.device)[None]
        total = sum(len(sample.tokens) for sample in one.samples)  # progress counts shared tokens too
        after_layer = partial(_advance_by_layer, advance, total, target.config.layers)
        states = target(tokens, scope, aux_layers=aux_layers, image_vectors=vectors, after_layer=after_layer)
        yield from one.features(states.aux[0], states.final[0, one.label_rows], vectors)


def _advance_by_layer(advance: ProgressCallback, tokens: int, layers: int, index: int) -> None:
    advance(layer_share(tokens, layers, layers_done=index + 1))
