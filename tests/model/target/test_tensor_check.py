"""A target that would fail after its download fails before it, and a run keeps to one commit of it."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load, save

from eagle3_mla.cli import api
from eagle3_mla.cli.pipeline.plan import plan
from eagle3_mla.cli.pipeline.stages import run_to_features, run_to_head
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.tensor_check import check_tensors
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.serving_eval.engines.commands import serve_commands
from tests.fixtures.kimi_k3 import save_k3
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.release_layouts import RELEASES, save_release
from tests.fixtures.small_recipes import small_recipe
from tests.stand_ins.hub import Repo, stand_in_hub

pytestmark = pytest.mark.integration

NAME, INDEX, SHARD = "acme/target", "model.safetensors.index.json", "model-1.safetensors"
DOWN = "language_model.model.layers.6.mlp.experts.3.down_proj.weight"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder, _ = save_release(tmp_path_factory.mktemp("release"), "kimi-k2.6-nvfp4")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def hub(published, tmp_path, monkeypatch):
    with stand_in_hub(monkeypatch, tmp_path / "home") as hub:
        hub.repos[NAME] = Repo(False, dict(published))
        yield hub


@pytest.fixture
def recipe(tmp_path):
    data = write_conversations(tmp_path / "data.jsonl")
    return small_recipe(NAME, tmp_path / "run", {"data.path": data, "train.steps": 1})


def change_tensors(files, changes):
    """None removes a tensor."""
    tensors = {name: tensor for name, tensor in (load(files[SHARD]) | changes).items() if tensor is not None}
    places = {name: file for name, file in json.loads(files[INDEX])["weight_map"].items() if file != SHARD}
    files[SHARD] = save(tensors)
    files[INDEX] = json.dumps({"weight_map": places | dict.fromkeys(tensors, SHARD)}).encode()


def change_json(files, name, **changes):
    files[name] = json.dumps(json.loads(files[name]) | changes).encode()


def assert_no_weights_were_downloaded(hub):
    assert not [line for line in hub.requests if line.startswith("GET") and line.endswith(".safetensors")]


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({DOWN: None}, "has no tensor model.layers.6.mlp.experts.3.down_proj.weight,"),
        ({f"{DOWN}_scale_2": None}, "has no tensor .*down_proj.weight_scale_2"),
        ({f"{DOWN}_scale": None}, "in torch.uint8, but has no scales"),
        (
            {DOWN: torch.zeros(32, 32, dtype=torch.uint8)},
            r"as \[32, 32\] in torch.uint8 .* \[32, 32\] in NVFP4",
        ),
        ({f"{DOWN}_scale": torch.zeros(32, 2, dtype=torch.uint8)}, "config implies"),
        ({f"{DOWN}_scale_2": torch.ones(32)}, "config implies"),
        ({DOWN: torch.zeros(32, 16, dtype=torch.int8)}, "has the type I8"),
        ({DOWN.replace("weight", "pre_quant_scale"): torch.ones(32)}, "would be computed without them"),
        ({"language_model.model.layers.6.hc_attn.weight": torch.ones(1)}, "such as model.layers.6.hc_attn"),
        ({"language_model.model.norm.bias": torch.ones(32)}, "such as model.norm.bias"),
        ({"language_model.lm_head.bias": torch.ones(272)}, "logits would be rebuilt without it"),
    ],
)
def test_a_wrong_tensor_is_named_before_anything_is_downloaded_or_written(hub, recipe, changes, words):
    change_tensors(hub.repos[NAME].files, changes)
    for command in (plan, run_to_head):
        with pytest.raises(UserError, match=words):
            command(recipe)
    assert_no_weights_were_downloaded(hub)
    assert not recipe.tokens_dir.exists()


def test_a_release_that_lacks_a_shard_is_refused_also_where_it_would_replace_a_store(
    hub, recipe, tiny_target
):
    run_to_features(recipe.changed({"target.model": str(tiny_target())}))
    del hub.repos[NAME].files[SHARD]
    with pytest.raises(UserError, match=f"^The weight file {SHARD} of {NAME} is missing.$"):
        run_to_features(recipe, overwrite=True)
    assert_no_weights_were_downloaded(hub)


def test_a_config_without_its_quantisation_is_found_out(hub, recipe):
    config = json.loads(hub.repos[NAME].files["config.json"])["text_config"] | {"quantization_config": None}
    change_json(hub.repos[NAME].files, "config.json", text_config=config)
    with pytest.raises(UserError, match=r"(?s)no quantization_config.*\d+ more tensors do not match"):
        run_to_features(recipe)
    assert_no_weights_were_downloaded(hub)


def test_only_tensors_that_might_matter_are_warned_of(hub, capsys):
    scale = torch.ones(())
    change_tensors(hub.repos[NAME].files, {DOWN.replace("weight", "input_scale"): scale})
    check_tensors(ModelWeights(NAME))
    assert not capsys.readouterr().err
    change_tensors(hub.repos[NAME].files, {"audio_tower.weight": scale})
    check_tensors(ModelWeights(NAME))
    assert "audio_tower.weight" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["deepseek-v3.2", "kimi-k2.5", "glm-5", "glm-5-nvfp4", "kimi-k3"])
def test_sound_targets_pass_without_a_word(name, tmp_path, capsys):
    save_release(tmp_path, name) if name in RELEASES else save_k3(tmp_path / "target")
    capsys.readouterr()
    check_tensors(ModelWeights(str(tmp_path / "target")))
    assert not capsys.readouterr().err


def test_a_single_file_is_checked_by_its_header_too(hub, recipe, tiny_target):
    hub.repos[NAME].files = files = {path.name: path.read_bytes() for path in tiny_target().iterdir()}
    change_json(files, "config.json", kv_lora_rank=32)
    with pytest.raises(UserError, match="kv_a_proj_with_mqa"):
        run_to_features(recipe)
    assert_no_weights_were_downloaded(hub)


def test_a_tokenizer_that_does_not_fit_is_refused_before_the_download(hub, recipe):
    hub.repos[NAME].files["chat_template.jinja"] = b"{{ raise_exception('broken') }}"
    with pytest.raises(UserError, match="broken"):
        run_to_features(recipe)
    assert_no_weights_were_downloaded(hub)


def test_a_tokenizer_with_more_tokens_than_its_model_is_refused(tiny_target, tmp_path, recipe):
    folder = shutil.copytree(tiny_target(), tmp_path / "target")
    (folder / "config.json").write_text(
        json.dumps(json.loads((folder / "config.json").read_text()) | {"vocab_size": 200})
    )
    with pytest.raises(UserError, match="ids up to 259, and the model has 200 tokens"):
        api.run_stage(recipe.changed({"target.model": str(folder)}), "prepare")


def test_a_run_keeps_to_its_first_commit_until_it_is_given_a_revision(hub, recipe, capsys):
    repo = hub.repos[NAME]
    run_to_head(recipe)
    first, tokens = repo.sha, TokenStore(recipe.tokens_dir).digests
    repo.earlier[first] = dict(repo.files)
    repo.files["chat_template.jinja"] = b"!" + repo.files["chat_template.jinja"]
    run_to_head(recipe)
    assert (
        "Training has already finished" in capsys.readouterr().out
        and TokenStore(recipe.tokens_dir).digests == tokens
    )
    assert (
        f"--revision {first}"
        in serve_commands(TargetSpec.of_recipe(recipe).source, str(recipe.head_dir))["vLLM"]
    )
    assert find_origin(str(recipe.head_dir)).target == f"{NAME}@{first}"
    with pytest.raises(UserError, match="the tokens differ"):
        run_to_head(recipe.changed({"target.revision": "main"}))
    run_to_head(recipe.changed({"target.revision": first}))
    assert "Training has already finished" in capsys.readouterr().out


def test_a_revision_that_cannot_be_had_is_named(hub, recipe, tiny_target):
    with pytest.raises(UserError, match="@v9 could not be fetched from the Hub, which has no such revision"):
        run_to_features(recipe.changed({"target.revision": "v9"}))
    with pytest.raises(UserError, match="is a folder, which has no revision v9"):
        run_to_features(recipe.changed({"target.revision": "v9", "target.model": str(tiny_target())}))
