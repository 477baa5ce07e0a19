"""Every family and weight format, as its publisher ships it."""

import functools
import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from benchmarks.tiny_targets import END
from eagle3_mla.cli.pipeline.stages import run_to_head
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.layers.attention_scope import PackedScope
from eagle3_mla.model.layers.rope import RopeConfig, Yarn
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.quantization import BlockFp8, PackedInt4, StoredWeight
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.target.tokenizer import load_tokenizer
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.release_layouts import INT4, RELEASES, fp8_blocks, int4_groups, save_release
from tests.fixtures.small_recipes import (
    assert_states_are_the_oracles,
    capture_small,
    random_tokens,
    small_recipe,
)

pytestmark = pytest.mark.integration

CPU = [torch.device("cpu")]


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return functools.cache(lambda name: save_release(tmp_path_factory.mktemp("release"), name))


def changed_copy(folder, tmp_path, **changes):
    copy = shutil.copytree(folder, tmp_path / "copy")
    (copy / "config.json").write_text(json.dumps(json.loads((copy / "config.json").read_text()) | changes))
    return copy


@pytest.mark.parametrize("name", RELEASES)
@torch.no_grad()
def test_the_published_layout_gives_the_logits_of_transformers(release, name):
    folder, oracle = release(name)
    target = load_target(ModelWeights(str(folder)), devices=CPU)
    tokens = torch.randint(256, (1, 50), generator=torch.Generator().manual_seed(0))
    logits = target.lm_head(target(tokens, PackedScope.of([50], target.rope)).final)
    torch.testing.assert_close(logits, oracle(tokens).logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", RELEASES)
def test_streaming_the_published_layout_gives_the_states_of_transformers(release, name, tmp_path):
    folder, oracle = release(name)
    tokens = random_tokens(tmp_path, (9, 70, 19), held_out=(14,))
    store = capture_small(folder, tmp_path, {"capture.backend": "streamed"}, tokens)
    assert_states_are_the_oracles(store, oracle)


def test_a_nested_int4_target_trains_a_head(release, tmp_path):
    folder, oracle = release("kimi-k2.5")
    data = write_conversations(tmp_path / "data.jsonl")
    recipe = small_recipe(folder, tmp_path, {"data.path": data, "train.steps": 2, "train.dtype": "float32"})
    run_to_head(recipe)
    shipped = load_file(recipe.head_dir / "model.safetensors")["embed_tokens.weight"]
    assert torch.equal(shipped.float(), oracle.get_input_embeddings().weight)


@pytest.mark.slow
@pytest.mark.parametrize("name", RELEASES)
def test_the_launch_command_trains_a_head(release, name, tmp_path):
    folder, _ = release(name)
    script = Path(__file__).parents[3] / "train" / "train_eagle3_mla.py"
    data = write_conversations(tmp_path / "data.jsonl")
    launch = [sys.executable, "-m", "accelerate.commands.launch", "--num_processes=1", script, "quickstart"]
    settings = [f"target.model={folder}", f"data.path={data}", f"output_dir={tmp_path}", "train.steps=2"]
    subprocess.run([*launch, *settings], check=True, timeout=300)
    head = load_head(tmp_path / "head", ModelWeights(str(folder)))
    assert all(weight.isfinite().all() for weight in head.parameters())
    assert "index_topk" not in (tmp_path / "head" / "config.json").read_text()  # the head stays dense


@pytest.mark.parametrize("name", RELEASES)
def test_the_tokenizer_loads_beside_the_published_config(release, name):
    assert load_tokenizer(str(release(name)[0])).encode("<|end|>") == [END]


def test_rope_is_read_alike_from_every_layout(release, tiny_target):
    folders = (tiny_target("v3"), release("kimi-k2")[0], release("kimi-k2.5")[0])
    expected = RopeConfig(500.0, Yarn(8.0, 64, 4.0, 1.0, 1.0, 0.707))
    assert [ModelWeights(str(folder)).config.rope for folder in folders] == [expected] * 3


def test_int4_nibbles_are_offset_and_start_at_the_low_bits():
    word = torch.tensor([[0x7F08_9A10]], dtype=torch.int32)
    weight = StoredWeight(word, torch.tensor([[0.5, 2.0]]).bfloat16(), PackedInt4((1, 4)))
    assert weight.write_to(torch.empty(1, 8)).tolist() == [[-4, -3.5, 1, 0.5, 0, -16, 14, -2]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_int4_undoes_the_packer_of_compressed_tensors(dtype):
    stored, meant = int4_groups(torch.randn(24, 96, generator=torch.Generator().manual_seed(0)), 32)
    weight = StoredWeight(stored["_packed"], stored["_scale"], PackedInt4((1, 32)))
    assert torch.equal(weight.write_to(torch.empty(24, 96, dtype=dtype)), meant.to(dtype))


@pytest.mark.parametrize("shape", [(576, 300), (64, 100), (256, 128)])
def test_fp8_blocks_may_be_partial_at_the_edges(shape):
    original = torch.randn(shape, generator=torch.Generator().manual_seed(0)) * torch.arange(1, shape[1] + 1)
    stored, meant = fp8_blocks(original, (128, 128))
    weight = StoredWeight(stored[""], stored["_scale_inv"], BlockFp8((128, 128)))
    assert weight.fits(original.shape)
    assert torch.equal(weight.write_to(torch.empty(shape)), meant)


def _int4_with(**weights):
    group = INT4["config_groups"]["group_0"]
    return {**INT4, "config_groups": {"group_0": {**group, "weights": group["weights"] | weights}}}


@pytest.mark.parametrize(
    ("name", "quantization", "message"),
    [
        ("kimi-k2", {"quant_method": "awq"}, r"\(awq\).*capture.backend=transformers"),
        ("kimi-k2", None, "float8_e4m3fn, but has no scales"),
        ("kimi-k2", {"quant_method": "fp8", "weight_block_size": [128, 128]}, "config implies"),
        ("kimi-k2-thinking", _int4_with(symmetric=False), "symmetric groups"),
        ("kimi-k2-thinking", _int4_with(actorder="group"), "symmetric groups"),
        ("kimi-k2-thinking", _int4_with(group_size=16), "config implies"),
    ],
)
def test_weights_that_would_be_misread_are_refused(release, tmp_path, name, quantization, message):
    with pytest.raises(UserError, match=message):
        load_target(
            ModelWeights(str(changed_copy(release(name)[0], tmp_path, quantization_config=quantization)))
        )


def test_fp8_values_without_their_scales_are_refused(release, tmp_path):
    folder = changed_copy(release("kimi-k2")[0], tmp_path)
    tensors = load_file(folder / "model-1.safetensors")
    del tensors["model.layers.5.self_attn.o_proj.weight_scale_inv"]
    save_file(tensors, folder / "model-1.safetensors")
    with pytest.raises(UserError, match=r"model-1\.safetensors .* no tensor .*o_proj\.weight_scale_inv"):
        load_target(ModelWeights(str(folder)))


def test_a_folder_with_a_tensor_that_a_layer_would_skip_is_not_decoded(tiny_target, tmp_path):
    folder = changed_copy(tiny_target(), tmp_path)
    bias = {"model.layers.5.self_attn.o_proj.bias": torch.ones(32)}
    save_file(load_file(folder / "model.safetensors") | bias, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"such as model\.layers\.5\.self_attn\.o_proj\.bias"):
        load_target(ModelWeights(str(folder)))


def test_training_from_stored_features_fetches_only_the_shard_of_three_tensors(
    release, tmp_path, monkeypatch
):
    folder, _ = release("kimi-k2.5")
    tokens = random_tokens(tmp_path)
    capture_small(folder, tmp_path, tokens=tokens)
    fetched = set()

    def download(self, file):
        fetched.add(file)
        return folder / file if (folder / file).exists() else None

    monkeypatch.setattr(ModelFiles, "find", download)
    monkeypatch.setattr(ModelFiles, "on_disk", lambda self, file: folder / file if file in fetched else None)
    store = capture_small("org/target", tmp_path, tokens=tokens)
    ModelWeights("org/target").shared_tensors()
    assert store["train"].present.all()
    assert {file for file in fetched if file.endswith(".safetensors")} == {"model-ends.safetensors"}
