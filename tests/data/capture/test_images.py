"""Capture of samples with images, against transformers' whole models."""

import shutil
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_mla.data.batches.window_budget import DiskBudget
from eagle3_mla.data.capture.backends.by_transformers import TransformersBackend
from eagle3_mla.data.capture.backends.choice import open_backend
from eagle3_mla.data.capture.backends.memory import CaptureMemory, tower_memory
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.features.states import IMAGE_VECTORS
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.recorded_states import Recorder, Recording, recorded_layers
from eagle3_mla.data.stores.sample_keys import keys_of
from eagle3_mla.data.stores.shard_file import ShardFile, UnreadableShard, write_shard
from eagle3_mla.data.stores.tokens import SPLITS, Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import DecoderSettings, Request
from eagle3_mla.model.decoding.recording import RecordingDecoder
from eagle3_mla.model.decoding.scheduler import generate
from eagle3_mla.model.machine import Memory
from eagle3_mla.model.storage.safetensors_file import SafetensorsFile
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.capture import CaptureSettings
from tests.fixtures.image_capture import (
    SYSTEM,
    assert_backend_gives_transformers,
    assert_is_transformers,
    image_tokens,
    job_of,
    samples_of,
    save_k3_with_images,
)
from tests.fixtures.small_recipes import AUX, capture_small, random_tokens
from tests.fixtures.vision_targets import NAMES, TOWER_FILE, picture, vision_target

BACKENDS = {"resident": ResidentBackend, "streamed": lambda job: StreamedBackend(job, 400)}


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", NAMES)
def test_states_and_vectors_are_transformers(tmp_path_factory, tmp_path, name, backend):
    target = vision_target(tmp_path_factory, name)
    assert_backend_gives_transformers(target, BACKENDS[backend](job_of(target.folder, tmp_path)))


@pytest.mark.parametrize("name", ["smolvlm", "kimi-k2.5"])
def test_the_transformers_back_end_takes_images(tmp_path_factory, tmp_path, name):
    target = vision_target(tmp_path_factory, name)
    assert_backend_gives_transformers(target, TransformersBackend(job_of(target.folder, tmp_path)))


def test_a_shard_holds_a_shared_image_once_and_gives_each_sample_its_vectors(tmp_path_factory, tmp_path):
    target = vision_target(tmp_path_factory, "kimi-k2.5")
    samples = samples_of(target)
    job = job_of(target.folder, tmp_path)
    store = FeatureStore.create(tmp_path / "features", job.settings)
    keys = keys_of(samples)
    shard = store.write(keys, list(ResidentBackend(job).run(samples, lambda tokens: None)))
    stored = StoredFeatures(store, keys)
    for index, sample in enumerate(samples):
        assert_is_transformers(target, sample, stored[index])
    file = ShardFile(store.folder / shard.file, store.stamps)
    own = [file.read_from(int(shared), row, keys) for row, shared in enumerate(file.shared)]
    assert [len(each.tensors.get(IMAGE_VECTORS, ())) for each in own] == [18, 0, 15, 15, 4, 0]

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
    job = job_of(target.folder, tmp_path)
    prompts = [target.sample([5], picture(seed), reply=2) for seed in range(3)] + [target.sample([6])]
    layers = recorded_layers(AUX, 8)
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
        item.aux[-1] = torch.cat([*target.states(sample.tokens, sample.images)[list(AUX), -1]])  # never read
        assert_is_transformers(target, sample, item)


@pytest.mark.integration
def test_a_shard_whose_count_of_shared_vectors_is_damaged_is_not_read(tmp_path_factory, tmp_path):
    target = vision_target(tmp_path_factory, "kimi-k2.5")
    store = capture_small(
        target.folder, tmp_path, {"capture.shard_tokens": 999}, image_tokens(target, tmp_path)
    )
    path = store.folder / max(store.shards, key=lambda shard: shard.size).file
    with path.open("r+b") as file:
        file.seek(SafetensorsFile(path).extent("prefix_image_lengths").start + 8)
        file.write(b"\x01")
    with pytest.raises(UnreadableShard):
        ShardFile(path, store.stamps)


@pytest.mark.integration
def test_the_disk_estimate_is_the_size_of_the_shards_tensors(tmp_path_factory, tmp_path):
    target = vision_target(tmp_path_factory, "kimi-k2.5")
    tokens = image_tokens(target, tmp_path)
    store = capture_small(target.folder, tmp_path, {"capture.shard_tokens": 999}, tokens)
    for split in SPLITS:
        for index in range(len(tokens[split])):
            assert_is_transformers(target, tokens[split][index], store[split][index])
    files = [SafetensorsFile(store.folder / shard.file) for shard in store.shards]
    names = ("tokens", "mask", "aux", "final", IMAGE_VECTORS)
    written = sum(file.extent(name).size for file in files for name in names)
    config = TargetSpec(str(target.folder)).open().config
    samples = SampleSet.of(None, tokens.splits).in_sharing_order(config)
    assert samples.shared.any()
    assert samples.stored_bytes(FeatureSize.of(32, len(AUX), "float32", False), 999) == written
    budget = DiskBudget(
        CaptureSettings(mode="rolling", disk_gb=1, dtype="float32"), config, 3, tokens["held_out"]
    )
    held_out = min(shard.size for shard in store.shards)
    assert 1e9 - budget.capacity == pytest.approx(held_out, abs=400)  # its 6 vectors take 768 bytes


@pytest.fixture
def kimi_copy(tmp_path_factory, tmp_path):
    target = vision_target(tmp_path_factory, "kimi-k2.5")
    return replace(target, folder=shutil.copytree(target.folder, tmp_path / "kimi"))


@pytest.mark.integration
def test_a_store_of_text_takes_images_later_but_never_those_of_a_second_tower(kimi_copy, tmp_path):
    tower = kimi_copy.folder / TOWER_FILE["kimi-k2.5"]
    weights = {name: tensor.clone() for name, tensor in load_file(tower).items()}
    tower.unlink()
    run = tmp_path / "run"
    text = random_tokens(tmp_path / "text")
    first = {shard.file for shard in capture_small(kimi_copy.folder, run, tokens=text).shards}
    save_file(weights, tower)
    images = image_tokens(kimi_copy, tmp_path / "images")
    assert first < {shard.file for shard in capture_small(kimi_copy.folder, run, tokens=images).shards}

    save_file({name: tensor * 1.5 for name, tensor in weights.items()}, tower)
    with pytest.raises(UserError, match="weights of the vision tower differ"):
        capture_small(kimi_copy.folder, run, tokens=images)
    with pytest.raises(UserError, match="other weights of the vision tower"):  # as a repair would meet it
        open_backend(job_of(kimi_copy.folder, run), 200)
    before = capture_small(kimi_copy.folder, run, tokens=text)
    vectors = StoredFeatures(before, keys_of(images["held_out"]))[0].image_vectors
    after = capture_small(kimi_copy.folder, run, tokens=images, overwrite=True)
    assert not after["held_out"][0].image_vectors.allclose(vectors)


def test_a_streamed_window_frees_the_tower_and_runs_each_image_once(tmp_path_factory, tmp_path, monkeypatch):
    target = vision_target(tmp_path_factory, "smolvlm")
    backend = StreamedBackend(job_of(target.folder, tmp_path), 200)
    loaded = []
    runs = []
    load = backend.tower.weights.load

    def watched(*arguments):
        encoder = load(*arguments)
        encoder.register_forward_hook(lambda *_: runs.append(1))
        loaded.append(weakref.ref(encoder))
        return encoder

    def advance(tokens):  # it is called before each layer
        assert not any(encoder() for encoder in loaded)

    monkeypatch.setattr(backend.tower.weights, "load", watched)
    list(backend.run(samples_of(target), advance))
    assert len(loaded) > 1
    assert len(runs) == 3


def test_the_towers_memory_is_planned(tmp_path_factory, tmp_path):
    job = job_of(vision_target(tmp_path_factory, "kimi-k2.5").folder, tmp_path)
    assert tower_memory(job.target, torch.float32, has_images=False) is None
    weights = sum(tensor.nbytes for tensor in job.new_tower().load().parameters())
    assert weights < tower_memory(job.target, torch.float32, has_images=True).device < 4 * weights
    text, images = (
        CaptureMemory(job.recipe, job.target.config, 3, torch.float32, 100, tower=tower)
        for tower in (None, Memory(device=1e9))
    )
    assert 1e9 < images.resident().device - text.resident().device < 1.001e9
    assert text.streamed(1000).device < 1e9 < images.streamed(1000).device < 1e9 + text.streamed(1000).device
    assert images.streamed(1000).host - text.streamed(1000).host >= 1000 * 32 * 4


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("k3", {}, r"\(Kimi-K3\) is not in transformers.*capture.backend=vllm"),
        ("k3", {"capture.backend": "sglang", "capture.url": "http://127.0.0.1:1"}, "Kimi-K3"),
        (
            "kimi-k2.5",
            {"capture.backend": "sglang", "capture.url": "http://127.0.0.1:1"},
            "sglang sends none",
        ),
    ],
)
def test_a_back_end_that_takes_no_images_is_refused_before_it_writes(
    tmp_path_factory, tmp_path, name, settings, message
):
    kimi = vision_target(tmp_path_factory, "kimi-k2.5")
    folder = tmp_path / "k3" if name == "k3" else kimi.folder
    if name == "k3":
        save_k3_with_images(folder)
    with pytest.raises(UserError, match=message):
        capture_small(folder, tmp_path, settings, image_tokens(kimi, tmp_path))
    assert not (tmp_path / "features").exists()
