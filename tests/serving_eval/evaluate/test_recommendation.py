"""What `--tune` advises, on load curves made by hand."""

import json
import shlex
from dataclasses import replace

import pytest

from eagle3_mla.model.head_files.folder import save_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.serving_eval.evaluate.recommendation import recommend
from eagle3_mla.serving_eval.report.results import HeadResult, LoadPoint, Speed, Trial
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.block_heads import random_block_head
from tests.fixtures.random_heads import random_head
from tests.fixtures.servable_targets import servable_target

TREE, ONE, THREE = TreeShape(3, 2, 6), TreeShape.of(1), TreeShape.of(3)


def point(size, *measured):
    """`measured` holds (shape, speedup), the best first."""
    trials = [Trial(shape, 2, 1, 9, speedup) for shape, speedup in measured]
    return LoadPoint(size, trials[0].shape, Speed(1, 1, 1, 0), Speed(1, measured[0][1], 1, 0), trials)


@pytest.fixture
def advise(tmp_path_factory, tmp_path):
    def run(*curve, target=None, sample_drafts=False, data_parallel=False, head=None):
        target = target or servable_target(tmp_path_factory, "v3")
        save_head(head or random_head(target), tmp_path / "head", ModelWeights(str(target)))
        result = HeadResult(str(tmp_path / "head"), curve[0].shape, load_curve=list(curve))
        recommend(result, ModelWeights(str(target)), sample_drafts, data_parallel)
        commands = {
            name.partition(" ")[0] + " tree" * ("tree" in name): shlex.split(line)
            for name, line in result.commands.items()
        }
        return result, commands

    return run


def test_each_engine_is_told_in_its_own_words_when_to_draft_less_and_when_to_stop(advise):
    curve = (
        point(1, (TREE, 2), (THREE, 1.8)),
        point(4, (THREE, 1.5)),
        point(16, (ONE, 1.1)),
        point(64, (ONE, 0.9)),
    )
    result, commands = advise(*curve, sample_drafts=True)
    assert result.turn_off_above == 16 and "above batch size 16" in result.advice[0]
    vllm = json.loads(commands["vLLM"][-1])
    assert vllm["num_speculative_tokens_per_batch_size"] == [[1, 4, 3], [5, 16, 1], [17, 64, 0]]
    assert (vllm["num_speculative_tokens"], vllm["draft_sample_method"]) == (3, "probabilistic")
    steps = {size: each["candidate_steps"] for size, each in json.loads(commands["SGLang"][2]).items()}
    assert steps == {"1": [3], "5": [1], "17": [0]}
    assert commands["SGLang"][-2:] == ["--speculative-adaptive-config", commands["SGLang"][4]]
    assert "--speculative-use-rejection-sampling" in commands["SGLang"]
    tensorrt = json.loads(commands["TensorRT-LLM"][2])["speculative_config"]
    assert (tensorrt["max_draft_len"], tensorrt["max_concurrency"]) == (1, 16)


def test_a_head_that_measures_slower_is_not_recommended_whatever_was_predicted(advise):
    result, commands = advise(point(1, (THREE, 0.49)))
    assert not commands and result.turn_off_above == 0 and result.advice[0].startswith("Do not speculate")


def test_a_head_pays_only_if_it_was_faster_on_the_tuning_questions_too(advise):
    result, commands = advise(replace(point(1, (THREE, 0.79)), speed=Speed(1, 1.11, 1, 0)))
    assert not commands and result.advice[0].startswith("Do not speculate")
    assert "faster here, but not on the tuning questions" in result.advice[0]


def test_a_tree_that_wins_everywhere_goes_to_sglang_and_a_chain_that_loses_to_no_one(advise):
    _, commands = advise(point(1, (TREE, 1.4), (THREE, 1.2)), point(4, (TREE, 1.3), (THREE, 1.1)))
    assert "--speculative-eagle-topk 2 --speculative-num-draft-tokens 6" in shlex.join(
        commands["SGLang tree"]
    )
    assert json.loads(commands["vLLM"][-1]).keys() == {"method", "model", "num_speculative_tokens"}
    result, commands = advise(point(1, (TREE, 1.4), (THREE, 0.9)), point(16, (ONE, 0.5)))
    assert list(result.commands) == [f"SGLang ({TREE}, for a server that stays at batch size 1)"]
    assert "vLLM gets no command" in result.advice[1]


def test_under_data_parallelism_each_depth_gets_a_command_with_no_schedule(advise):
    result, _ = advise(point(1, (THREE, 2)), point(4, (ONE, 1.2)), point(8, (ONE, 0.5)), data_parallel=True)
    assert [name for name in result.commands if "vLLM" in name] == [
        "vLLM (chain of 3, for a server that stays at batch size 1)",
        "vLLM (chain of 1, for a server that stays at batch size 4)",
    ]
    assert not any("per_batch_size" in line or "adaptive" in line for line in result.commands.values())


def test_a_loss_between_two_gains_turns_the_head_off_there_alone(advise):
    result, commands = advise(point(1, (ONE, 1.2)), point(8, (ONE, 0.9)), point(64, (THREE, 1.3)))
    assert result.turn_off_above is None and "off at batch size 8." in result.advice[0]
    ranges = json.loads(commands["vLLM"][-1])["num_speculative_tokens_per_batch_size"]
    assert ranges == [[1, 1, 1], [2, 8, 0], [9, 64, 3]]
    assert "TensorRT-LLM" not in commands  # it would draft where the head loses
    result, _ = advise(point(1, (ONE, 0.9)), point(8, (ONE, 1.2)), point(64, (ONE, 0.9)))
    assert "off at batch sizes 1, 64." in result.advice[0]


def test_an_engine_that_check_says_refuses_the_head_gets_no_command(advise, tiny_target):
    result, commands = advise(point(1, (THREE, 2)), target=tiny_target("llama"))
    assert "vLLM" not in commands and "vLLM gets no command: it refuses it" in result.advice[1]
    assert all("not known to work" in name for name in result.commands) and commands


@pytest.mark.parametrize(("size", "cap"), [(4, "48"), (128, "128")])
def test_sglang_may_run_as_many_requests_as_were_tuned(advise, size, cap):
    result, commands = advise(point(1, (THREE, 2)), point(size, (THREE, 1.2)))
    assert commands["SGLang"][commands["SGLang"].index("--max-running-requests") + 1] == cap
    assert "Pipeline parallelism is refused" in result.advice[-1]


def test_beside_a_sparse_target_the_best_chain_takes_the_place_of_a_tree(advise, tiny_target):
    _, commands = advise(point(1, (TREE, 2), (ONE, 1.8)), target=tiny_target("v32"))
    assert "SGLang tree" not in commands
    assert "--speculative-num-steps 1 --speculative-eagle-topk 1" in shlex.join(commands["SGLang"])


def test_adaptive_verification_is_marked_for_blackwell_and_comes_beside_a_plain_chain(
    advise, tmp_path_factory
):
    head = random_block_head(servable_target(tmp_path_factory, "v3"), "dspark")
    result, _ = advise(point(8, (TreeShape.of(3, verified=1), 2), (ONE, 1.5)), head=head)
    offers = {name: "enable_adaptive" in line for name, line in result.commands.items() if "vLLM" in name}
    assert offers == {
        "vLLM (chain of 1, for a server that stays at batch size 8)": False,
        "vLLM (chain of 3, verifying 1, on Blackwell only, for a server that stays at batch size 8)": True,
    }
