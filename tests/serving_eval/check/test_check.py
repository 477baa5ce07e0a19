"""`check` finds each planted fault, passes our own heads, and its repair works."""

import json
import shlex
import shutil
from dataclasses import replace

import pytest
import torch

from benchmarks.tiny_targets import FAMILIES, VOCAB, save_tiny_target
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import load_head, save_head
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.machine import Machine
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.serving_eval.check.misreadings import Fit, likely_readings
from tests.fixtures import other_trainers_heads as published
from tests.fixtures.other_trainers_heads import (
    IDS,
    edit_config,
    edit_tensors,
    read_config,
    read_tensors,
    saved_head,
)
from tests.fixtures.random_heads import random_head
from tests.fixtures.servable_targets import command, finished_run, servable_target
from tests.references.dense_head import dense_logits

pytestmark = pytest.mark.integration

ENGINES = ("vLLM", "SGLang", "TensorRT-LLM")
HIDDEN_NORM = "layers.0.hidden_norm.weight"


@pytest.fixture
def target(tmp_path_factory):
    return servable_target(tmp_path_factory, "v3")


@pytest.fixture
def head(target, tmp_path):
    saved_head(target, tmp_path / "head", torch.bfloat16, aux_layers=(3, 5, 6))
    return tmp_path / "head"


@pytest.fixture
def check(tmp_path):
    def run(head, target, *options):
        result = command("check", head, "--target", target, "--json", tmp_path / "check.json", *options)
        found = json.loads((tmp_path / "check.json").read_text())
        assert result.exit_code == (0 if found["sound"] else 1)
        return {**found, "output": result.output, "verdicts": " ".join(found["verdicts"].values())}

    return run


def repaired(found, tmp_path):
    command(*shlex.split(found["repair"])[1:], "--out", tmp_path / "repaired")
    return tmp_path / "repaired"


def test_our_head_is_served_by_every_engine_and_gets_each_command(check, head, target):
    found = check(head, target, "--no-measure")
    assert (found["sound"], found["verdicts"], found["findings"]) == (True, "serves serves serves", [])
    assert all(words in found["output"] for words in ("vllm serve", "sglang.launch_server", "trtllm-serve"))
    assert "The head is valid." in found["output"]


@pytest.mark.parametrize("family", FAMILIES)
def test_our_head_for_a_target_that_engines_refuse_is_sound(check, tiny_target, tmp_path, family):
    saved_head(tiny_target(family), tmp_path / "head", torch.bfloat16)
    found = check(tmp_path / "head", tiny_target(family), "--no-measure")
    tensorrt = "refuses" if family in ("v2", "v2-lite", "glm-flash") else "unconfirmed"
    assert (found["sound"], found["verdicts"]) == (True, f"refuses unconfirmed {tensorrt}")
    assert {finding["kind"] for finding in found["findings"]} == {"limit"}
    assert "vllm serve" not in found["output"] and "The head is valid" not in found["output"]
    stopped = "vLLM or TensorRT-LLM" if tensorrt == "refuses" else "vLLM"
    assert f"It does not work in {stopped} because of the limits of the target," in found["output"]


@pytest.mark.parametrize("layers", [2, 3, 4, 6])
def test_our_head_for_a_target_too_shallow_for_the_default_layers_is_sound(check, tmp_path, layers):
    target = save_tiny_target(tmp_path / "target", "v3", num_hidden_layers=layers)
    saved_head(target, tmp_path / "head")
    assert check(tmp_path / "head", target, "--no-measure")["sound"]


def config(drop=(), **changes):
    return lambda head: edit_config(head, drop, **changes)


def tensors(changes=None, drop=()):
    return lambda head: edit_tensors(head, changes, drop)


def saved_by_notepad(head):
    (head / "config.json").write_text((head / "config.json").read_text(), encoding="utf-8-sig")


def ids_as_d2t(head):
    edit_tensors(head, {"d2t": read_tensors(head)["t2d"].nonzero()[:, 0]}, ["t2d"])


# The fault, words of the finding, the three verdicts, and whether an export puts it right.
FAULTS = {
    "missing": (
        tensors(drop=[HIDDEN_NORM]),
        "hidden_norm.weight is missing",
        "misreads misreads refuses",
        False,
    ),
    "misshapen": (
        tensors({"fc.weight": torch.ones(64, 128)}),
        "[64, 128], not [64, 192]",
        "refuses " * 3,
        False,
    ),
    "unknown": (tensors({"gate.weight": torch.ones(64)}), "gate.weight", "refuses misreads misreads", False),
    "bias": (tensors({"fc.bias": torch.ones(64)}), "fc.bias", "misreads misreads misreads", False),
    "nan": (tensors({HIDDEN_NORM: torch.full([64], torch.nan)}), "NaN", "misreads " * 3, False),
    "no-d2t": (tensors(drop=["d2t"]), "d2t is missing", "misreads " * 3, False),
    "d2t-of-ids": (ids_as_d2t, "holds target ids", "misreads " * 3, True),
    "d2t-out-of-range": (tensors({"d2t": torch.full([100], 200)}), "below 272", "misreads " * 3, False),
    "embedding": (
        tensors({"embed_tokens.weight": torch.ones(VOCAB, 64)}),
        "not the target's",
        "misreads unconfirmed unconfirmed",
        True,
    ),
    "nested-only": (
        config([IDS]),
        "vLLM reads the aux layers as [2, 4, 5]",
        "misreads serves serves",
        True,
    ),
    "top-only": (config(["eagle_config"]), "SGLang reads the aux layers", "serves misreads serves", True),
    "differ": (
        config(eagle_config={IDS: [2, 4, 5]}),
        "[2, 4, 5], not [3, 5, 6]",
        "serves misreads serves",
        True,
    ),
    "beyond": (config(**{IDS: [3, 5, 8]}), "not distinct layers", "refuses " * 3, False),
    "pairing": (config(rope_interleave=False), "rope_interleave", "misreads serves misreads", True),
    "llama3": (
        config(rope_scaling={"type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4}),
        "for YaRN",
        "misreads " * 3,
        False,
    ),
    "linear": (config(rope_scaling={"type": "linear", "factor": 8}), "for YaRN", "misreads " * 3, False),
    "cut-short": (
        lambda head: (head / "model.safetensors").write_bytes(b"x"),
        "damaged",
        "refuses " * 3,
        False,
    ),
    "byte-order-mark": (saved_by_notepad, "UTF-8", "refuses " * 3, True),
    "model-type": (config(model_type="deepseek_v3"), "MTP", "refuses serves serves", True),
    "alias": (
        config(architectures=["Eagle3DeepseekV3ForCausalLM"]),
        "architecture",
        "serves refuses serves",
        True,
    ),
    "no-vocabulary-size": (config(["draft_vocab_size"]), "draft_vocab_size is absent", "refuses " * 3, True),
    "no-layer-count": (config(["num_hidden_layers"]), "num_hidden_layers as 61", "refuses " * 3, True),
    "key-value-heads": (config(["num_key_value_heads"]), "128", "serves serves refuses", True),
    "short-context": (config(max_position_embeddings=64), "max_position", "serves refuses serves", True),
    "sparse": (config(index_topk=2048), "index_topk", "refuses serves serves", True),
    "quantisation": (config(quantization_config={"quant_method": "fp8"}), "quantised", "refuses " * 3, True),
    "tied": (config(tie_word_embeddings=True), "tie_word", "serves misreads serves", True),
    "residual": (config(norm_before_residual=True), "Only vLLM", "serves misreads misreads", False),
    "old-norm-name": (config(["norm_output"]), "return_hidden_post_norm", "misreads misreads serves", True),
    "null-rank": (config(q_lora_rank=None), "q_lora_rank is null", "refuses " * 3, False),
    "other-target": (config(vocab_size=300), "vocabulary size of 300", "refuses " * 3, False),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_planted_fault_is_found_with_its_verdicts_and_fix(check, head, target, tmp_path, name):
    plant, words, verdicts, repairable = FAULTS[name]
    plant(head)
    found = check(head, target, "--no-measure")
    assert not found["sound"]
    assert any(words in finding["problem"] and finding["kind"] == "fault" for finding in found["findings"])
    assert found["verdicts"] == verdicts.strip()
    assert (found["repair"] is not None) == repairable
    if repairable:
        assert check(repaired(found, tmp_path), target, "--no-measure")["verdicts"] == "serves serves serves"


def test_a_fault_in_another_engine_does_not_count_for_the_chosen_one(check, head, target):
    edit_config(head, model_type="deepseek_v3")
    assert check(head, target, "--no-measure", "--engine", "sglang")["sound"]
    assert not check(head, target, "--no-measure", "--engine", "vllm")["sound"]


@pytest.mark.parametrize("shape", [MLAShape(2, 32, 64, 64, 64, 128), MLAShape(2, 32, 512, 32, 64, 32)])
def test_sizes_without_kernels_are_a_fault_when_the_targets_have_them(check, target, tmp_path, shape):
    checkpoint = ModelWeights(str(target))
    sizes = derive_head_config(checkpoint.config)
    head = build_head(replace(sizes, attention=shape), checkpoint.shared_tensors().embedding)
    head.initialize(torch.Generator())
    save_head(head, tmp_path / "head", checkpoint)
    found = check(tmp_path / "head", target, "--no-measure")
    assert [finding["kind"] for finding in found["findings"]] == ["fault"]
    assert "kernels" in found["findings"][0]["problem"]


@pytest.mark.parametrize("spelling", ["torchspec", "modelopt", "nemo", "alias"])
def test_a_published_head_is_served_by_every_engine_after_its_repair(check, target, tmp_path, spelling):
    saved_head(target, tmp_path / "head", torch.bfloat16)
    getattr(published, f"as_{spelling}")(tmp_path / "head", target)
    found = check(tmp_path / "head", target, "--no-measure")
    folder = repaired(found, tmp_path) if found["repair"] else tmp_path / "head"
    assert check(folder, target, "--no-measure")["verdicts"] == "serves serves serves"


def test_a_head_of_two_layers_is_judged_although_it_cannot_run_here(check, head, target):
    second = {n.replace("layers.0", "layers.1"): t for n, t in read_tensors(head).items() if "layers.0" in n}
    edit_tensors(head, {n: t[:, :64] if "_a_proj" in n else t for n, t in second.items()})
    edit_config(head, num_hidden_layers=2)
    found = check(head, target, "--engine", "vllm")
    assert (found["sound"], found["verdicts"]) == (True, "serves")
    assert "not measured" in found["skipped"][0]


def test_a_target_without_weights_is_enough_for_the_files(check, head, target, tmp_path):
    (tmp_path / "bare").mkdir()
    shutil.copy(target / "config.json", tmp_path / "bare")
    found = check(head, tmp_path / "bare")
    assert found["sound"]
    assert ["embedding" in found["skipped"][0], "not measured" in found["skipped"][1]] == [True, True]
    with pytest.raises(UserError, match="not measured"):
        check(head, tmp_path / "bare", "--measure")


@pytest.fixture
def run(tmp_path_factory):
    return finished_run(tmp_path_factory)


def test_a_trained_head_passes_with_no_argument_but_its_run(run):
    result = command("check", run.folder, "--limit", 12)
    assert result.exit_code == 0
    assert "as the config says" in result.output
    assert "fits better" not in result.output and "No change is clearly better." in result.output


def shifted(head, shift):
    ids = [layer + shift for layer in read_config(head)[IDS]]
    edit_config(head, eagle_config={IDS: ids, "return_hidden_post_norm": True}, **{IDS: ids})


def assert_repair_restores(found, original, target, tmp_path):
    checkpoint = ModelWeights(str(target))
    fixed, original = load_head(repaired(found, tmp_path), checkpoint), load_head(original, checkpoint)
    assert fixed.config == original.config
    torch.testing.assert_close(fixed.state_dict(), original.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize("text", ["--features", pytest.param("--prompts", marks=pytest.mark.slow)])
def test_layer_ids_off_by_one_are_found_by_measurement_and_repaired(check, run, tmp_path, text):
    head = shutil.copytree(run.head, tmp_path / "head")
    shifted(head, 1)
    assert check(head, run.target, "--no-measure")["sound"]  # nothing in the files shows it
    source = run.prompts if text == "--prompts" else run.folder / "features"
    found = check(head, run.target, text, source)
    assert (found["repair"] or "").endswith("--aux-layers 2,4,5"), found["output"]
    assert "A change fits better" in found["output"]
    assert_repair_restores(found, run.head, run.target, tmp_path)


@pytest.fixture(scope="module")
def attentive(tmp_path_factory):
    """A head that depends on positions, and features whose labels are the dense reference's first drafts.

    A head trained on a toy target hardly uses its attention, so no RoPE setting would show in it.
    """
    run, folder = finished_run(tmp_path_factory), tmp_path_factory.mktemp("attentive")
    head = random_head(run.target, VOCAB, norm_output=False).requires_grad_(False)
    head.lm_head.weight.copy_(ModelWeights(str(run.target)).shared_tensors().lm_head)
    head.layer().self_attn.q_b_proj.weight.mul_(4)
    save_head(head, folder / "head", ModelWeights(str(run.target)))
    head = load_head(folder / "head", ModelWeights(str(run.target))).requires_grad_(False)
    store = FeatureStore(shutil.copytree(run.folder / "features", folder / "features"))
    to_state = torch.linalg.pinv(head.lm_head.weight).T

    def relabelled(item):
        logits = dense_logits(head, item.sample.tokens, item.aux.float(), 1)[0]
        return replace(item, aux=item.aux.clone(), final=logits[item.sample.label_positions - 1] @ to_state)

    for shard in store.shards:
        store.write(shard.keys, [relabelled(item) for item in StoredFeatures(store, shard.keys)])
    return folder


MISREADINGS = {
    "none": (config(), None),
    "base": (config(rope_theta=1e6), "--rope-theta 500"),
    "no-yarn": (config(rope_scaling=None), "--yarn target"),
    "pairing": (published.pair_halves, "--rope-halves"),
    "pairing-declared-wrongly": (config(rope_interleave=False), "--no-rope-halves"),
}


@pytest.mark.parametrize("name", MISREADINGS)
def test_another_rope_is_found_on_features_alone_and_repaired(
    check, run, attentive, tmp_path, monkeypatch, name
):
    monkeypatch.setattr(Machine, "here", lambda device: Machine(None, 1000))
    plant, option = MISREADINGS[name]
    head = shutil.copytree(attentive / "head", tmp_path / "head")
    plant(head)
    assert "cannot run here" in check(head, run.target)["skipped"][0]
    found = check(head, run.target, "--features", attentive / "features", "--limit", 10)
    assert not any("aux layers" in reading for reading in found["acceptance_by_reading"])
    assert found["sound"] == (option is None), found["output"]
    if option:
        assert found["repair"].endswith(option)
        assert_repair_restores(found, attentive / "head", run.target, tmp_path)


@pytest.mark.parametrize(
    ("rounds", "beats"),
    [([40] * 8, True), ([49] * 8, False), ([10, 50, 50, 50, 50, 50, 50, 50], False), ([25] * 3, False)],
)
def test_a_reading_wins_only_by_a_gain_that_is_large_and_steady(rounds, beats):
    tokens = (100,) * len(rounds)
    assert Fit(None, tokens, tuple(rounds)).beats(Fit(None, tokens, (50,) * len(rounds))) == beats


def test_aux_layers_are_tried_one_lower_and_one_higher(tiny_target):
    head = replace(random_head(tiny_target()).config, aux_layers=(2, 3, 4))
    readings = likely_readings(head, ModelWeights(str(tiny_target())).config, [], halves=False)
    assert {(1, 2, 3), (3, 4, 5)} <= {reading.correction.aux_layers for reading in readings}
