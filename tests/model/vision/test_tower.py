"""The towers and the decoder, against transformers' whole models."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.vision import cpu_products
from eagle3_mla.model.vision import tower as tower_module
from tests.fixtures.vision_targets import NAMES, TOWER_FILE, picture, vision_target
from tests.stand_ins.hub import Repo, stand_in_hub

CPU = torch.device("cpu")


def tower_of(folder):
    return ModelWeights(str(folder)).vision_tower(CPU, torch.float32)


def count_runs(tower):
    runs = []
    tower.load().register_forward_hook(lambda *_: runs.append(1))
    return runs


@pytest.fixture
def kimi_copy(tmp_path_factory, tmp_path):
    return shutil.copytree(vision_target(tmp_path_factory, "kimi-k2.5").folder, tmp_path / "kimi")


@pytest.mark.parametrize("name", NAMES)
def test_the_vectors_are_what_enters_transformers_first_layer(tmp_path_factory, name):
    target = vision_target(tmp_path_factory, name)
    sample = target.sample([5, 6], picture(0, 50, 21), [7], picture(1, 9, 30))
    expected = target.states(sample.tokens, sample.images)[0, sample.tokens < 0]
    torch.testing.assert_close(tower_of(target.folder).vectors(sample.images), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", NAMES)
def test_greedy_output_is_transformers(tmp_path_factory, name):
    """The prompts share a start that ends inside the second image's block, and chunks end inside images."""
    target = vision_target(tmp_path_factory, name)
    start = [*range(30, 70)], picture(0)
    samples = [target.sample(*start, picture(seed, 17, 17), reply=seed) for seed in (1, 2, 3)]
    samples.append(target.sample([9, 8, 7]))
    decoder = PlainDecoder(
        load_target(ModelWeights(str(target.folder))), DecoderSettings(3, 200, prefill_tokens=9)
    )
    replies = generate_all(decoder, [Request(s.tokens.tolist(), 5, images=s.images) for s in samples])
    for sample, reply in zip(samples, replies, strict=True):
        inputs = target.oracle_inputs([*sample.tokens, *reply.tokens[:-1]], sample.images)
        assert target.oracle(**inputs).logits[0, -5:].argmax(-1).tolist() == reply.tokens


def test_an_image_runs_once_and_only_if_its_rows_are_wanted(tmp_path_factory, monkeypatch):
    tower = tower_of(vision_target(tmp_path_factory, "kimi-k2.5").folder)
    runs = count_runs(tower)
    images = [picture(seed) for seed in range(3)]  # 6 vectors each
    middle = tower.vectors(images, 7, 12)
    assert len(runs) == 1
    assert tower.vectors([*images, images[0]])[7:12].equal(middle)
    assert len(runs) == 3
    monkeypatch.setattr(tower_module, "CACHE_BYTES", 2 * tower.vectors(images[:1]).nbytes)
    tower.vectors([images[2], images[0]])
    assert len(runs) == 3
    tower.vectors(images[1:2])
    assert len(runs) == 4


def test_the_tower_is_downloaded_for_the_first_image_and_not_before(kimi_copy, tmp_path, monkeypatch):
    with stand_in_hub(monkeypatch, tmp_path / "home") as hub:
        hub.repos["acme/kimi"] = Repo(False, {path.name: path.read_bytes() for path in kimi_copy.iterdir()})
        weights = ModelWeights("acme/kimi")
        target = load_target(weights)
        digests = weights.digests()
        assert not [line for line in hub.requests if "tower" in line or "preprocessor" in line]
        weights.tower.check()
        assert weights.tower.digests() == {}
        assert len(target.tower.vectors([picture(0)])) == 6
        assert list(weights.tower.digests()) == [TOWER_FILE["kimi-k2.5"]]
        assert weights.digests() == digests


@pytest.mark.parametrize("name", NAMES)
def test_a_tower_in_bfloat16_is_near_the_one_in_float32(tmp_path_factory, monkeypatch, name):
    monkeypatch.setattr(cpu_products, "MKL_IS_SLOW", True)
    weights = ModelWeights(str(vision_target(tmp_path_factory, name).folder))
    images = [picture(0, 50, 21)]
    narrow = weights.vision_tower(CPU, torch.bfloat16).vectors(images)
    monkeypatch.undo()
    wide = weights.vision_tower(CPU, torch.float32).vectors(images)
    assert (narrow - wide).norm() < 0.03 * wide.norm()


def test_text_needs_no_file_of_the_tower(kimi_copy):
    (kimi_copy / TOWER_FILE["kimi-k2.5"]).unlink()
    (kimi_copy / "preprocessor_config.json").unlink()
    decoder = PlainDecoder(load_target(ModelWeights(str(kimi_copy))), DecoderSettings(1, 16))
    assert len(generate_all(decoder, [Request([1, 2], 2)])[0].tokens) == 2
    with pytest.raises(UserError, match="should be in model-tower"):
        decoder.target.tower.load()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {"mm_projector.post_norm.weight": t}, r"post_norm.weight, the files have \[16\].*nothing"),
        (
            lambda t: {"mm_projector.pre_norm.weight": t[:8].clone()},
            r"have \[8\] and the config implies \[16\]",
        ),
        (lambda t: {"mm_projector.pre_norm.weight": t.to(torch.float8_e4m3fn)}, "No quantised tower"),
    ],
)
def test_tensors_that_do_not_fit_are_named(kimi_copy, change, message):
    file = kimi_copy / TOWER_FILE["kimi-k2.5"]
    changed = change(torch.ones(16))
    save_file({name: tensor.clone() for name, tensor in load_file(file).items()} | changed, file)
    index = json.loads((kimi_copy / "model.safetensors.index.json").read_text())
    index["weight_map"] |= dict.fromkeys(changed, file.name)
    (kimi_copy / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=message):
        tower_of(kimi_copy).load()
