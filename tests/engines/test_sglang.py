"""Heads in SGLang's own wheel, from the printed command to the first drafts, against `eval-accept`."""

import shlex

import pytest
import torch

from eagle3_mla.serving_eval.check.diagnosis import check_files
from eagle3_mla.serving_eval.engines.commands import serve_commands
from eagle3_mla.serving_eval.engines.findings import SGLANG, Effect, verdict
from tests.engines.ours import DEPTH, in_eval_accept, prompt_ids
from tests.engines.processes import case_runner
from tests.engines.trained import CASES, CUSTOM_LAYERS, DEFAULT, copied, nemo_exported, train
from tests.fixtures import other_trainers_heads as published
from tests.fixtures.other_trainers_heads import IDS, edit_config, edit_tensors, read_config

pytestmark = pytest.mark.engines


@pytest.fixture(scope="module")
def sglang(tmp_path_factory):
    with case_runner("run_sglang.py", tmp_path_factory.mktemp("sglang")) as run:

        def first_round(case):
            command = shlex.split(serve_commands(str(case.target), str(case.head), DEPTH)[SGLANG])
            return run(arguments=command[3:], prompts=prompt_ids(case))

        yield first_round


def verdict_on(case):
    return verdict(check_files(str(case.head), str(case.target)).findings, SGLANG)


def assert_same_first_round(ours, served):
    assert "error" not in served, served["error"]
    assert served["unfilled"] == []
    worst = 0
    for reply, drafts, logits in zip(served["replies"], ours.drafts, ours.logits, strict=True):
        assert reply["drafts"] == drafts[0].tolist(), "the drafted ids differ"
        in_draft_vocabulary = logits[0][:, logits[0, 0].isfinite()]
        torch.testing.assert_close(reply["logits"], in_draft_vocabulary, atol=5e-4, rtol=0)
        worst = max(worst, float((reply["logits"] - in_draft_vocabulary).abs().max()))
    print(f"Equal drafts; logits within {worst:.1e}")


@pytest.mark.parametrize("name", CASES)
def test_sglang_fills_every_parameter_and_drafts_what_eval_accept_does(
    sglang, tmp_path_factory, tmp_path, name
):
    case = train(tmp_path_factory, name)
    served = sglang(case)
    assert_same_first_round(in_eval_accept(case, tmp_path), served)
    assert served["layers"] == read_config(case.head)[IDS]
    assert verdict_on(case) == Effect.SERVES


def test_a_nemo_head_drafts_the_same_after_an_export_that_prunes_it(sglang, tmp_path_factory, tmp_path):
    exported = nemo_exported(train(tmp_path_factory, DEFAULT), tmp_path)
    assert_same_first_round(in_eval_accept(exported, tmp_path), sglang(exported))


def test_torchspecs_layer_ids_mean_to_sglang_what_they_mean_to_us(sglang, tmp_path_factory, tmp_path):
    case = copied(train(tmp_path_factory, DEFAULT), tmp_path)
    published.as_torchspec(case.head, case.target)
    assert_same_first_round(in_eval_accept(case, tmp_path), sglang(case))


MISREAD = {
    "one-layer-id-changed": lambda head: edit_config(head, eagle_config={IDS: [3, 4, 6]}),
    "top-level-ids-only": lambda head: edit_config(head, ["eagle_config"]),
    "a-tensor-missing": lambda head: edit_tensors(head, drop=["layers.0.hidden_norm.weight"]),
    "tied-embeddings": lambda head: edit_config(head, tie_word_embeddings=True),
}


@pytest.mark.parametrize("fault", MISREAD)
def test_the_comparison_fails_where_check_says_that_sglang_misreads(
    sglang, tmp_path_factory, tmp_path, fault
):
    sound = train(tmp_path_factory, CUSTOM_LAYERS)
    faulty = copied(sound, tmp_path)
    MISREAD[fault](faulty.head)
    ours, served = in_eval_accept(sound, tmp_path), sglang(faulty)
    assert "error" not in served, served["error"]
    with pytest.raises(AssertionError):
        assert_same_first_round(ours, served)
    assert verdict_on(faulty) == Effect.MISREADS


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"architectures": ["Eagle3DeepseekV3ForCausalLM"]}, "Eagle3DeepseekV3ForCausalLM"),
        ({"max_position_embeddings": 256}, "context_length"),
    ],
)
def test_sglang_refuses_what_check_says_it_refuses(sglang, tmp_path_factory, tmp_path, changes, words):
    case = copied(train(tmp_path_factory, CUSTOM_LAYERS), tmp_path)
    edit_config(case.head, **changes)
    assert words in sglang(case)["error"]
    assert verdict_on(case) == Effect.REFUSES
