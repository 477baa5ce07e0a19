"""The text and the target's states on which `check` compares readings."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.capture.backends.sharing import Pass
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.lineage import Lineage
from eagle3_mla.data.stores.run_samples import open_features
from eagle3_mla.data.stores.sample_keys import concat_keys
from eagle3_mla.data.stores.tokens import Sample, Split
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.capacity import decoding_obstacle_here
from eagle3_mla.model.decoding.not_finite import NotFinite
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.model import Target
from eagle3_mla.model.vision.image import image_positions
from eagle3_mla.serving_eval.check.misreadings import SampleStates
from eagle3_mla.serving_eval.evaluate.workload import BUILT_IN_PROMPTS, Workload, WorkloadSettings

LABELS = 96  # the most that are measured in one sample
_BATCH_TOKENS = 2048


@dataclass(frozen=True)
class Probe:
    """The text that `check` measures on.

    `features`, a store or a run's folder, gives the text if there are no `prompts`, and the states too if
    the target cannot run.
    """

    features: Path | None = None
    prompts: str | None = None
    limit: int = 24
    trust_remote_code: bool = False
    force: bool = False  # measure even if that takes long or needs a download
    head: str | None = None  # its run says which samples of a shared store are held out
    image_folders: Sequence[Path] = ()  # into which the prompts' image paths may lead, besides their own
    image_hosts: Sequence[str] = ()  # from which the prompts' images may be fetched


def target_obstacle(weights: ModelWeights, download: bool) -> str | None:
    if obstacle := decoding_obstacle_here(weights.config):
        return f"the target cannot run here ({obstacle})"
    return "the target is not downloaded" if weights.share_to_download() and not download else None


def probe_states(weights: ModelWeights, probe: Probe, layers: Sequence[int]) -> tuple[SampleStates, str]:
    """Return the samples with their states, and a description of them for the report.

    The states are those at `layers` if the target runs here, and otherwise those in the store.
    """
    obstacle = target_obstacle(weights, probe.force)
    if probe.features and (obstacle or not probe.prompts):
        stored, trained = _stored_states(probe.features, probe, weights)
        text = f"{len(stored.samples)} samples of {probe.features}"
        text += f" ({trained} of them from training, where a head scores too well)" if trained else ""
        if obstacle:
            return stored, f"{text}, with its layers only, because {obstacle}"
        target = load_target(weights)
        captured: Iterable[Features] = (_captured_again(target, item, layers) for item in stored.samples)
    elif obstacle:
        raise UserError(f"{obstacle}, and there are no --features")
    else:
        settings = WorkloadSettings(
            probe.prompts or BUILT_IN_PROMPTS,
            probe.limit,
            max_new_tokens=LABELS,
            trust_remote_code=probe.trust_remote_code,
            image_folders=probe.image_folders,
            image_hosts=probe.image_hosts,
        )
        workload = Workload.for_decoder(weights, settings)
        target = load_target(weights)
        samples = list(_answers(target, workload))
        text = f"the target's answers to {len(samples)} questions of {settings.prompts}"
        captured = capture_resident(target, samples, layers, _BATCH_TOKENS)
    features = [item.converted(Tensor.cpu) for item in captured]
    if not all(item.is_finite() for item in features) or not target.lm_head.weight.isfinite().all():
        raise NotFinite.of(target, target.dtype)
    return SampleStates(features, tuple(layers)), text


def _stored_states(folder: Path, probe: Probe, weights: ModelWeights) -> tuple[SampleStates, int]:
    """Return held-out samples first, then training samples, which also show how a head was trained.

    Also returns how many of them were trained on.
    """
    features = open_features(folder, [probe.head] if probe.head else [])
    store = features.store
    store.check_target(weights)
    splits: tuple[Split, ...] = ("held_out", "train")
    every = (
        (split, features[split].keys[index : index + 1], features[split][index])
        for split in splits
        for index in np.flatnonzero(features[split].present).tolist()
    )
    labelled = ((split, key, _truncate(item)) for split, key, item in every if len(item.final))
    if not (chosen := list(itertools.islice(labelled, probe.limit))):
        raise UserError(f"{folder} holds no captured sample")
    trained = (
        Lineage(probe.head).trained_on(store, concat_keys(key for _, key, _ in chosen))
        if probe.head
        else None
    )
    count = sum(split == "train" for split, _, _ in chosen) if trained is None else int(trained.sum())
    items = [item for _, _, item in chosen]
    settings = store.settings
    return SampleStates(items, tuple(settings.aux_layers), settings.aux_state), count


def _truncate(item: Features) -> Features:
    end = item.sample.label_positions[:LABELS][-1] + 2
    sample = Sample(item.sample.tokens[:end], item.sample.mask[:end])
    count = image_positions(sample.tokens)
    vectors = item.image_vectors[:count] if item.image_vectors is not None and count else None
    return Features(sample, item.aux[:end], item.final[:LABELS], image_vectors=vectors)


@torch.no_grad()
def _captured_again(target: Target, item: Features, layers: Sequence[int]) -> Features:
    """Capture a stored sample at other layers. A store has the vectors of its images, and not their files."""
    one = Pass([item.sample], [0])
    (scope,) = PackedScope.of_passes([one.lengths], [one.shared], target.rope)
    vectors = None if item.image_vectors is None else item.image_vectors.to(target.device)
    states = target(one.tokens.to(target.device)[None], scope, aux_layers=layers, image_vectors=vectors)
    return replace(item, aux=states.aux[0], final=states.final[0, one.label_rows], known_finite=False)


def _answers(target: Target, workload: Workload) -> Iterator[Sample]:
    requests = list(workload.first_turns.values())
    longest = max(len(request.prompt) + request.max_new_tokens for request in requests)
    decoder = PlainDecoder(target, DecoderSettings(len(requests), longest, workload.stop_tokens))
    for reply in generate_all(decoder, requests):
        tokens = np.array([*reply.request.prompt, *reply.tokens], np.int32)
        sample = Sample(
            tokens, np.arange(len(tokens)) >= len(reply.request.prompt), tuple(reply.request.images)
        )
        if len(sample.label_positions):
            yield sample
