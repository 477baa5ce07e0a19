"""Reading weight files, and downloading them from a stand-in Hub."""

import json
import time

import pytest
import torch
from huggingface_hub import constants, hf_hub_download, snapshot_download
from safetensors.torch import save_file

from benchmarks.tiny_targets import END, load_oracle, tiny_tokenizer
from eagle3_mla.data.capture.backends import choice
from eagle3_mla.data.capture.backends.choice import bytes_to_download, fetch_weights
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.tensor_files import TensorFiles
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from tests.stand_ins.hub import Repo, stand_in_hub

NAME, INDEX, VISION = "acme/target", "model.safetensors.index.json", "vision.safetensors"


@pytest.fixture
def hub(tiny_target, tmp_path, monkeypatch):
    """It holds a target in shards, and one more shard that only a vision tower needs."""
    load_oracle(tiny_target()).save_pretrained(tmp_path / "target", max_shard_size=200_000)
    files = {path.name: path.read_bytes() for path in (tmp_path / "target").iterdir()}
    index = json.loads(files[INDEX])
    index["weight_map"]["vision_tower.weight"] = VISION
    with stand_in_hub(monkeypatch, tmp_path / "home") as hub:
        hub.repos[NAME] = Repo(False, files | {INDEX: json.dumps(index).encode(), VISION: b"not read"})
        hub.shards = {name: len(content) for name, content in files.items() if name.endswith(".safetensors")}
        yield hub


def downloads(hub):
    return sorted(
        line.rpartition("/")[2]
        for line in hub.requests
        if line.startswith("GET") and line.endswith(".safetensors")
    )


def test_the_download_is_sized_without_a_download_and_takes_only_the_language_models_shards(hub):
    target = ModelWeights(NAME)
    assert len(hub.shards) > 2 and bytes_to_download(target) == sum(hub.shards.values())
    assert downloads(hub) == []
    target.tensor("model.norm.weight")
    (first,) = downloads(hub)
    assert bytes_to_download(target) == sum(hub.shards.values()) - hub.shards[first]
    fetch_weights(target)
    assert downloads(hub) == sorted(hub.shards) == list(target.digests())
    assert bytes_to_download(target) == 0


def test_a_new_commit_to_the_repository_does_not_make_cached_shards_count_again(hub):
    ModelWeights(NAME).fetch_all()
    hub.repos[NAME].files["README.md"] = b"new"
    target = ModelWeights(NAME)
    assert (target.share_to_download(), bytes_to_download(target)) == (1, 0)


def test_offline_the_size_is_estimated_and_only_a_missing_shard_is_an_error(hub, monkeypatch):
    target = ModelWeights(NAME)
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        assert bytes_to_download(ModelWeights(NAME)) == TargetSize.of(target.config).stored_bytes
        with pytest.raises(UserError, match=NAME):
            target.fetch_all()
    target.fetch_all()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fetch_weights(ModelWeights(NAME))


@pytest.mark.parametrize("listed", [False, True])
def test_offline_a_file_that_is_not_cached_is_not_taken_for_absent(hub, monkeypatch, listed):
    hub.repos[NAME].files["generation_config.json"] = b'{"eos_token_id": [256, 257]}'
    if listed:
        snapshot_download(NAME, allow_patterns=["config.json"])
    else:
        hf_hub_download(NAME, "config.json")
    with monkeypatch.context() as offline:
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        with pytest.raises(UserError, match=r"generation_config\.json of acme/target is neither cached nor"):
            stop_tokens(NAME, tiny_tokenizer())
    assert stop_tokens(NAME, tiny_tokenizer()) == (256, 257)


@pytest.mark.parametrize(
    "online",
    [lambda: snapshot_download(NAME), lambda: stop_tokens(NAME, tiny_tokenizer())],
    ids=["list", "404"],
)
def test_offline_a_file_is_absent_if_the_cache_knows_that(hub, monkeypatch, capsys, online):
    del hub.repos[NAME].files["generation_config.json"]
    online()
    capsys.readouterr()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert stop_tokens(NAME, tiny_tokenizer()) == (END,)
    assert not capsys.readouterr().err


def test_offline_a_tokenizer_is_not_loaded_without_its_template(hub, tiny_target, monkeypatch):
    names = ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    hub.repos[NAME].files |= {name: (tiny_target() / name).read_bytes() for name in names}
    snapshot_download(NAME, ignore_patterns=["*.jinja", "*.safetensors"])
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UserError, match=r"chat_template\.jinja of acme/target is neither cached nor"):
        load_tokenizer(NAME)


def test_a_download_that_would_fill_the_disk_is_not_begun(hub, monkeypatch):
    monkeypatch.setattr(choice, "free_disk", lambda _: sum(hub.shards.values()) - 1)
    with pytest.raises(UserError, match="must be downloaded"):
        fetch_weights(ModelWeights(NAME))
    assert downloads(hub) == []


@pytest.mark.parametrize(
    ("listed", "words"),
    [
        ({"a": "../x"}, "outside its folder"),
        ({"a": "/x"}, "outside its folder"),
        ({"a": 1}, "does not map"),
        ({}, "has neither"),
    ],
)
def test_a_wrong_index_is_named(tmp_path, listed, words):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": listed}))
    with pytest.raises(UserError, match=words):
        _ = TensorFiles.of(ModelFiles(tmp_path)).names


def test_a_heads_single_file_counts_and_not_an_index_left_beside_it(tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"old": "old.safetensors"}}))
    save_file({"new": torch.ones(1)}, tmp_path / "model.safetensors")
    assert TensorFiles.of(ModelFiles(tmp_path)).file_of == {"new": "model.safetensors"}


@pytest.fixture
def no_pauses(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_a_mirrors_bare_404_means_that_the_file_is_absent(hub):
    hub.refuse["resolve"] = 404
    assert ModelFiles(NAME).find("tekken.json") is None


@pytest.mark.parametrize("status", [403, 429, 503])
def test_a_failing_hub_does_not_make_a_file_absent(hub, no_pauses, status):
    ModelFiles(NAME).require("config.json")
    hub.refuse["resolve"] = status
    with pytest.raises(UserError, match=rf"generation_config\.json of {NAME} .* 3 tries \(HTTP {status}\)"):
        ModelFiles(NAME).optional_json("generation_config.json")


def test_a_lasting_403_is_blamed_on_access(hub, no_pauses):
    hub.refuse["resolve"] = 403
    with pytest.raises(UserError, match="your token may read") as raised:
        ModelFiles(NAME).require("config.json")
    assert "command again" not in str(raised.value)


@pytest.mark.parametrize("status", [401, 403])
def test_a_name_that_the_hub_refuses_may_be_a_mistyped_folder(hub, no_pauses, status):
    hub.refuse["resolve"] = status
    with pytest.raises(UserError, match=r"^runs/week3 is not a folder here\. "):
        ModelFiles("runs/week3").require("config.json")


def test_a_passing_failure_is_retried(hub, monkeypatch):
    hub.refuse["resolve"] = 403
    monkeypatch.setattr(time, "sleep", lambda seconds: hub.refuse.clear())
    assert ModelFiles(NAME).json("generation_config.json")["eos_token_id"] == END


def test_a_download_that_breaks_off_is_named(hub, no_pauses):
    target, hub.dropped = ModelWeights(NAME), {max(hub.shards)}
    with pytest.raises(UserError, match=f"The weights of {NAME} could not be fetched .* same command again"):
        target.fetch_all()
