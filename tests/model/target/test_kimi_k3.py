"""Kimi-K3: its states under both definitions, its head, and what the engines are told."""

import json
import shutil

import pytest
import torch

from benchmarks.real_configs import offline_recipe
from eagle3_mla.cli import api
from eagle3_mla.cli.pipeline.plan import plan
from eagle3_mla.cli.pipeline.stages import run_to_head
from eagle3_mla.data.capture.backends.server_commands import server_advice
from eagle3_mla.data.capture.stage import check_capture
from eagle3_mla.data.stores.tokens import SPLITS
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.recipe import load_recipe
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.serving_eval.check.diagnosis import check_files
from eagle3_mla.serving_eval.engines.commands import serve_commands
from eagle3_mla.serving_eval.engines.findings import SGLANG, TENSORRT, VLLM, Effect, verdict
from eagle3_mla.serving_eval.engines.target_rules import target_findings
from eagle3_mla.train.first_weights.head import head_config
from tests.fixtures.kimi_k3 import TEXT_CONFIG, save_k3
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.small_recipes import capture_small, random_tokens, small_recipe

pytestmark = pytest.mark.integration

AS_FOR_BLOCKS = {"draft.vocab_size": "auto", "train.ttt_steps": TrainSettings().ttt_steps}
AUX = (2, 3, 4, 7)  # within a block, at its start, after its start, and the last layer
TRAINING = {"target.trust_remote_code": True, "draft.kind": "dspark", "draft.layers": 1, "train.steps": 2}
TRAINING |= AS_FOR_BLOCKS


@pytest.fixture(scope="module")
def k3(tmp_path_factory):
    folder = tmp_path_factory.mktemp("k3") / "target"
    return folder, save_k3(folder)


@pytest.fixture(scope="module")
def runs(k3, tmp_path_factory):
    """A finished run for each definition."""
    folder, recipes = tmp_path_factory.mktemp("runs"), {}
    data = write_conversations(folder / "data.jsonl")
    for state in ("mixture", "block_sum"):
        given = {"data.path": data} | ({"target.aux_state": state} if state != "mixture" else {})
        recipes[state] = small_recipe(k3[0], folder / state, TRAINING | given)
        run_to_head(recipes[state])
    return recipes


@pytest.mark.parametrize("backend", ["resident", "streamed"])
@pytest.mark.parametrize("state", ["mixture", "block_sum"])
def test_captured_states_equal_a_dense_reference(k3, tmp_path, backend, state):
    dense = pytest.importorskip("tests.references.dense_k3")
    settings = {"capture.backend": backend, "target.aux_state": state}
    store = capture_small(k3[0], tmp_path, settings, random_tokens(tmp_path, (9, 70, 19, 33, 6)), AUX)
    assert store.settings.aux_state == state
    for item in (store[split][index] for split in SPLITS for index in range(len(store[split]))):
        states, final = dense.k3_states(k3[1], torch.from_numpy(item.sample.tokens).long())
        expected = torch.cat([states[state][layer] for layer in AUX], 1), final[item.sample.label_positions]
        torch.testing.assert_close((item.aux, item.final), expected, atol=5e-4, rtol=1e-4)


def test_a_store_of_one_definition_is_not_used_for_the_other(k3, tmp_path):
    tokens = random_tokens(tmp_path, (9,))
    capture_small(k3[0], tmp_path, tokens=tokens)
    with pytest.raises(UserError, match='aux_state was "mixture" and is now "block_sum"'):
        capture_small(k3[0], tmp_path, {"target.aux_state": "block_sum"}, tokens)


@pytest.mark.parametrize(("state", "switch"), [("mixture", 1), ("block_sum", 0)])
def test_the_head_records_its_definition_and_the_commands_carry_it(k3, runs, state, switch, tmp_path):
    head = shutil.copytree(runs[state].head_dir, tmp_path / "published")
    diagnosis, commands = check_files(str(head), str(k3[0])), serve_commands(str(k3[0]), str(head))
    assert diagnosis.config.aux_state == state
    assert commands[VLLM].startswith(f"VLLM_KIMI_K3_AUX_ATTN_RES_STREAM={switch} vllm serve")
    assert f"KIMI_K3_AUX_ATTN_RES_STREAM={switch} trtllm-serve" in commands[TENSORRT]
    findings = target_findings(diagnosis.config, ModelWeights(str(k3[0])).config)
    assert verdict(findings, SGLANG) == (Effect.SERVES if switch else Effect.MISREADS)


def test_an_export_keeps_the_definition_and_a_head_without_one_is_doubted(k3, runs, tmp_path):
    api.export(runs["block_sum"].head_dir, out=tmp_path / "out", engine="sglang")
    config = json.loads((tmp_path / "out" / "config.json").read_text())
    assert config.pop("eagle3_mla_aux_state") == "block_sum"
    (tmp_path / "out" / "config.json").write_text(json.dumps(config))
    findings = check_files(str(tmp_path / "out"), str(k3[0])).findings
    assert any("does not say which" in one.problem and one.effect() == Effect.UNCONFIRMED for one in findings)


def test_a_head_is_measured_and_fine_tuned_only_on_its_own_definition(k3, runs, tmp_path):
    head = runs["block_sum"].head_dir
    assert api.evaluate(head, features=[runs["block_sum"].run_dir]).heads[0].by_question
    with pytest.raises(UserError, match="other definition"):
        api.evaluate(head, features=[runs["mixture"].run_dir])
    recipe = small_recipe(k3[0], tmp_path, {"draft.init_from": head} | AS_FOR_BLOCKS)
    with pytest.raises(UserError, match=r"trained with target\.aux_state=block_sum"):
        head_config(recipe, ModelWeights(str(k3[0])))
    moved = recipe.changed({"target.aux_state": "mixture"})
    assert head_config(moved, ModelWeights(str(k3[0]))).aux_state == "mixture"


def test_an_eagle3_head_gets_no_command_for_the_engines_that_refuse_it(k3, tmp_path):
    target = ModelWeights(str(k3[0]))
    findings = list(target_findings(head_config(small_recipe(k3[0], tmp_path), target), target.config))
    verdicts = [verdict(findings, engine) for engine in (VLLM, SGLANG, TENSORRT)]
    assert verdicts == [Effect.SERVES, Effect.REFUSES, Effect.REFUSES]


def test_servers_are_asked_for_the_mixture_and_the_last_state(k3, tmp_path):
    def advice(backend, **more):
        recipe = small_recipe(
            k3[0], tmp_path, {"capture.backend": backend, "capture.url": "http://127.0.0.1:1"} | more
        )
        return server_advice(recipe, check_capture(recipe), (3, 5)).splitlines()[-1]

    assert advice("vllm").startswith("VLLM_KIMI_K3_AUX_ATTN_RES_STREAM=1 ") and "[3, 5, 8]" in advice("vllm")
    assert "DSPARK --return-aux-hidden-state-layer-ids 2 4 7 " in advice("sglang")
    with pytest.raises(UserError, match="logits can be rebuilt"):
        advice("vllm", **{"target.aux_state": "block_sum"})


def test_it_is_not_decoded_and_other_targets_have_no_second_definition(k3, runs, tiny_target, tmp_path):
    with pytest.raises(UserError, match=r"no linear attention.*--features"):
        api.evaluate(runs["mixture"].head_dir)
    with pytest.raises(UserError, match="aux_state is for Kimi-K3"):
        check_capture(small_recipe(tiny_target(), tmp_path, {"target.aux_state": "mixture"}))


@pytest.mark.parametrize("change", [{"mla_use_nope": False}, {"hidden_act": "silu"}, {"index_topk": 8}])
def test_a_variant_that_would_compute_something_else_is_refused(tmp_path, change):
    (tmp_path / "config.json").write_text(
        json.dumps({"model_type": "kimi_k3", "text_config": TEXT_CONFIG | change})
    )
    with pytest.raises(UserError, match="is not supported: it"):
        check_capture(small_recipe(tmp_path, tmp_path / "run"), config_only=True)


def test_the_recipe_fits_one_gpu_and_the_plan_has_the_true_size(tmp_path):
    found = plan(offline_recipe("kimi-k3", tmp_path), tokens=5e8, gpu_memory=80)
    assert found.fits and found.capture_backend == "streamed" and not found.can_decode
    assert "2.78T parameters, 1.6 TB in MXFP4" in found.text


def test_the_published_config_gives_the_size_of_the_published_files(shared, tmp_path):
    folder = shared / "data" / "target_configs" / "moonshotai--Kimi-K3"
    target = check_capture(load_recipe("kimi-k3", [f"target.model={folder}"]), config_only=True)
    assert target.config == check_capture(offline_recipe("kimi-k3", tmp_path), config_only=True).config
    without_vision = 1_560_860_324_864 - 894_717_952
    assert TargetSize.of(target.config).stored_bytes == pytest.approx(without_vision, rel=1e-4)
