"""Capture of samples with images, against transformers' whole models."""

from contextlib import closing

import pytest
import torch

from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.sharing import with_shared_rows
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.features.states import IMAGE_VECTORS
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.recorded_states import Recorder, Recording, recorded_layers
from eagle3_mla.data.stores.sample_keys import keys_of
from eagle3_mla.data.stores.shard_file import ShardFile, write_shard
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.decoding.plain import DecoderSettings, Request
from eagle3_mla.model.decoding.recording import RecordingDecoder
from eagle3_mla.model.decoding.scheduler import generate
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe
from tests.fixtures.vision_targets import NAMES, picture, vision_target

LAYERS = [2, 4, 5]
SYSTEM = [30 + index % 200 for index in range(130)]
BACKENDS = {"resident": ResidentBackend, "streamed": lambda job: StreamedBackend(job, 400)}


def job_of(target, folder, **capture):
    recipe = Recipe.model_validate(
        {
            "output_dir": str(folder),
            "target": {"model": str(target.folder), "dtype": "float32"},
            "data": {"path": "unused.jsonl"},
            "capture": {"dtype": "float32", "batch_tokens": 64, **capture},
        }
    )
    weights = TargetSpec.of_recipe(recipe).open()
    device = torch.device("cpu")
    return Job(recipe, weights, FeatureSettings.of(recipe, weights, LAYERS, device), device)


def samples_of(target):
    """They share a prefix with no image, with one, and with two. The last has none, and the fifth is cut."""
    first, second, third = picture(0), picture(1, 17, 30), picture(2, 17, 30)
    two_turns = target.sample([7, 8, 9, 10], first)
    two_turns.mask[1:4] = True
    cut = int((two_turns.tokens < 0).nonzero()[0][-2])
    return [
        target.sample(SYSTEM, first, [5], second, [1]),
        target.sample(SYSTEM, first, [5], second, [2]),
        target.sample(SYSTEM, first, [5], third),
        target.sample(SYSTEM, third),
        Sample(two_turns.tokens[:cut], two_turns.mask[:cut], two_turns.images),
        target.sample([3, 4]),
    ]


def assert_is_transformers(target, sample, item):
    whole = sample.tokens
    if sample.images and whole[-1] < 0:
        whole = [*whole[: (whole < 0).argmax()], *target.processor().tokens(sample.images[0])]
        whole = [*sample.tokens, *whole[whole.index(sample.tokens[-1]) + 1 :]]
    states = target.states(whole, sample.images)[:, : len(sample.tokens)]
    close = {"atol": 2e-4, "rtol": 2e-4}
    torch.testing.assert_close(item.aux, torch.cat([*states[LAYERS]], 1), **close)
    torch.testing.assert_close(item.final, states[-1, sample.label_positions], **close)
    if sample.images:
        torch.testing.assert_close(item.image_vectors, states[0, sample.tokens < 0], **close)
    else:
        assert item.image_vectors is None


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_states_and_vectors_are_transformers(tmp_path_factory, tmp_path, name, backend):
    target = vision_target(tmp_path_factory, name)
    samples = samples_of(target)
    with closing(BACKENDS[backend](job_of(target, tmp_path)).run(samples, lambda tokens: None)) as captured:
        for sample, item in zip(samples, with_shared_rows(captured), strict=True):
            assert_is_transformers(target, sample, item)


def test_a_shard_holds_a_shared_image_once_and_gives_each_sample_its_vectors(tmp_path_factory, tmp_path):
    target = vision_target(tmp_path_factory, "kimi-k2.5")
    samples = samples_of(target)
    job = job_of(target, tmp_path)
    store = FeatureStore.create(tmp_path / "features", job.settings)
    keys = keys_of(samples)
    shard = store.write(keys, list(ResidentBackend(job).run(samples, lambda tokens: None)))
    stored = StoredFeatures(store, keys)
    for index, sample in enumerate(samples):
        assert_is_transformers(target, sample, stored[index])
    file = ShardFile(store.folder / shard.file, store.stamps)
    own = [file.read_from(int(shared), row, keys) for row, shared in enumerate(file.shared)]
    assert [len(each.tensors.get(IMAGE_VECTORS, ())) for each in own] == [18, 0, 12, 12, 4, 0]

    place = torch.empty(5, 32)
    stored.read_into(2, {IMAGE_VECTORS: [(3, place)]})  # from two holders
    assert place.equal(stored[2].image_vectors[3:8])

    # Pruning keeps a sample whose prefix another held, and one that has no image.
    kept = [file.read_from(0, 1, keys), file.read_from(len(SYSTEM) + 7, 2, keys), own[5]]
    (store.folder / shard.file).unlink()
    write_shard(store.folder, kept, store.stamps[0])
    store.refresh()
    for row in (1, 2, 5):
        assert_is_transformers(target, samples[row], StoredFeatures(store, keys)[row])


def test_recorded_states_come_with_their_vectors(tmp_path_factory, tmp_path):
    target = vision_target(tmp_path_factory, "smolvlm")
    job = job_of(target, tmp_path)
    prompts = [target.sample([5], picture(seed), reply=2) for seed in range(3)] + [target.sample([6])]
    layers = recorded_layers(LAYERS, 8)
    decoder = RecordingDecoder(load_target(job.target), DecoderSettings(3, 128), layers, torch.float32)
    recorder = Recorder(tmp_path / "recording", job.settings, 1000)
    requests = [
        Request(each.tokens.tolist(), 3 + row, images=each.images) for row, each in enumerate(prompts)
    ]
    samples = []
    for reply in generate(decoder, requests):
        tokens = torch.tensor([*reply.request.prompt, *reply.tokens], dtype=torch.int32)
        recorder.add(reply.index, tokens.tolist(), decoder.released, decoder.released_vectors)
        recorder.finish(reply.index)
        mask = torch.arange(len(tokens)) >= len(reply.request.prompt)
        samples.append(Sample(tokens.numpy(), mask.numpy(), reply.request.images))
    recorder.flush()
    recording = Recording(tmp_path / "recording", job.settings, 32)
    for sample in samples:
        item = recording[sample]
        item.aux[-1] = torch.cat([*target.states(sample.tokens, sample.images)[LAYERS, -1]])  # never read
        assert_is_transformers(target, sample, item)
