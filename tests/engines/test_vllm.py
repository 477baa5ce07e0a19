"""Heads in the real vLLM engine, against `eval-accept`."""

import json

import pytest
import torch
from typer.testing import CliRunner

from benchmarks.tiny_targets import VOCAB
from eagle3_mla.cli import main
from eagle3_mla.serving_eval.check.diagnosis import check_files
from eagle3_mla.serving_eval.engines.findings import VLLM, Effect, verdict
from tests.engines.ours import in_eval_accept, run_eval_accept
from tests.engines.trained import CASES, CUSTOM_LAYERS, DEFAULT, copied, nemo_exported, train
from tests.engines.vllm_drafting import (
    assert_same_counts,
    assert_same_drafting,
    printed_command,
)
from tests.engines.vllm_server import MLA_BACKEND, free_url, vllm_server
from tests.fixtures.other_trainers_heads import IDS, edit_config, edit_tensors

pytestmark = pytest.mark.engines


@pytest.mark.parametrize("name", CASES)
def test_vllm_drafts_and_accepts_what_eval_accept_does(vllm, tmp_path_factory, tmp_path, name):
    case = train(tmp_path_factory, name)
    assert_same_drafting(in_eval_accept(case, tmp_path), vllm(case))
    assert verdict(check_files(str(case.head), str(case.target)).findings, VLLM) == Effect.SERVES


MISREAD = {
    "one-layer-id-changed": lambda head: edit_config(head, **{IDS: [3, 4, 6]}),
    "a-tensor-missing": lambda head: edit_tensors(head, drop=["layers.0.hidden_norm.weight"]),
    "another-embedding": lambda head: edit_tensors(head, {"embed_tokens.weight": torch.randn(VOCAB, 64)}),
}


@pytest.mark.parametrize("fault", MISREAD)
def test_the_comparison_fails_and_check_says_so_where_vllm_misreads_in_silence(
    vllm, tmp_path_factory, tmp_path, fault
):
    sound = train(tmp_path_factory, CUSTOM_LAYERS)
    faulty = copied(sound, tmp_path)
    MISREAD[fault](faulty.head)
    with pytest.raises(AssertionError, match=r"the drafted ids differ|not close"):
        assert_same_drafting(in_eval_accept(sound, tmp_path), vllm(faulty))
    result = CliRunner().invoke(main.app, ["check", str(faulty.head), "--target", str(sound.target)])
    assert result.exit_code == 1, result.output


def test_the_comparison_notices_another_rope_base(vllm, tmp_path_factory, tmp_path):
    sound = train(tmp_path_factory, DEFAULT)
    faulty = copied(sound, tmp_path)
    edit_config(faulty.head, rope_theta=10000)
    with pytest.raises(AssertionError, match=r"the drafted ids differ|not close"):
        assert_same_drafting(in_eval_accept(sound, tmp_path), vllm(faulty))


REFUSED = {
    "model-type": lambda head: edit_config(head, model_type="deepseek_v3"),
    "d2t-with-a-full-vocabulary": lambda head: edit_tensors(head, {"d2t": torch.zeros(VOCAB).long()}),
    "unknown-tensor": lambda head: edit_tensors(head, {"fc_gate.weight": torch.zeros(64)}),
}
REASONS = {
    "model-type": "Model architectures ['Eagle3DeepSeekMTPModel']",
    "d2t-with-a-full-vocabulary": "no module or parameter named 'draft_id_to_target_id'",
    "unknown-tensor": "no module or parameter named 'fc_gate'",
}


@pytest.mark.parametrize("fault", REFUSED)
def test_vllm_refuses_what_check_says_it_refuses(vllm, tmp_path_factory, tmp_path, fault):
    case = copied(train(tmp_path_factory, CUSTOM_LAYERS), tmp_path)
    REFUSED[fault](case.head)
    assert verdict(check_files(str(case.head), str(case.target)).findings, VLLM) == Effect.REFUSES
    assert REASONS[fault] in vllm(case)["error"]


def test_a_nemo_head_is_served_after_an_export_that_prunes_it(vllm, tmp_path_factory, tmp_path):
    exported = nemo_exported(train(tmp_path_factory, DEFAULT), tmp_path)
    assert_same_drafting(in_eval_accept(exported, tmp_path), vllm(exported))


def test_the_printed_command_starts_a_server_that_eval_accept_measures(tmp_path_factory, tmp_path):
    case = train(tmp_path_factory, DEFAULT)
    ours, url = in_eval_accept(case, tmp_path), free_url()
    *command, speculation = printed_command(case)
    command += [json.dumps(json.loads(speculation) | {"attention_backend": MLA_BACKEND})]
    command += ["--no-enable-prefix-caching", "--max-model-len", 256]
    with vllm_server(command, url, tmp_path):
        served = run_eval_accept(case, tmp_path / "served.json", "--server", url)
    assert served["outputs"] == ours.report["outputs"]
    counts = [round(share * served["rounds"]) for share in served["acceptance_by_position"]]
    assert_same_counts(ours, served["rounds"], counts)
