"""What the engines cannot do beside a target, and a head that takes the target's output head."""

import json
import shlex

import pytest
import torch

from benchmarks.tiny_targets import VOCAB
from eagle3_mla.cli import api
from eagle3_mla.data.capture.backends.server_commands import server_advice
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.serving_eval.check.diagnosis import check_files
from eagle3_mla.serving_eval.engines.commands import serve_commands
from eagle3_mla.serving_eval.engines.findings import ENGINES, SGLANG, TENSORRT, VLLM, Effect, verdict
from tests.fixtures.other_trainers_heads import edit_tensors, read_tensors, saved_head
from tests.fixtures.small_recipes import small_recipe


def findings_about(words, head, target):
    return [one for one in check_files(str(head), str(target)).findings if words in one.problem]


def replaced_classes(command):
    words = shlex.split(command)
    return json.loads(words[words.index("--model-class-overrides") + 1])


@pytest.mark.parametrize(("family", "name"), [("v32", "DeepseekV32"), ("glm-5", "GlmMoeDsa")])
def test_vllms_own_class_for_sparse_attention_is_named_and_avoided(tiny_target, tmp_path, family, name):
    target, head = tiny_target(family), tmp_path / "head"
    saved_head(target, head)
    (limit,) = findings_about("summed over the GPUs", head, target)
    assert limit.is_target_limit and limit.effects == {VLLM: Effect.MISREADS} and "SGLang" in limit.fix
    recipe = small_recipe(target, tmp_path, {"capture.backend": "vllm", "capture.url": "http://127.0.0.1:1"})
    capturing = server_advice(recipe, ModelWeights(str(target)), (2, 4)).splitlines()[-1]
    for command in (capturing, serve_commands(str(target), str(head))[VLLM]):
        assert ".models.deepseek_v2:" in replaced_classes(command)[f"{name}ForCausalLM"]


@pytest.mark.parametrize(("family", "is_known"), [("v2", False), ("glm-flash", False), ("v3", True)])
def test_tensorrt_llm_gets_a_command_only_for_targets_that_it_has(tiny_target, tmp_path, family, is_known):
    target, head = tiny_target(family), tmp_path / "head"
    saved_head(target, head)
    assert (TENSORRT in serve_commands(str(target), str(head))) == is_known
    assert bool(findings_about("no class for", head, target)) != is_known


def test_a_full_vocabulary_head_without_an_output_head_takes_the_targets(tiny_target, tmp_path):
    target, head, out = tiny_target(), tmp_path / "head", tmp_path / "out"
    saved_head(target, head, draft_vocab_size=VOCAB)
    edit_tensors(head, drop=["lm_head.weight"])
    weights, found = ModelWeights(str(target)), findings_about("lm_head", head, target)
    assert [verdict(found, engine) for engine in ENGINES] == [
        Effect.MISREADS * (e == SGLANG) for e in ENGINES
    ]
    assert torch.equal(load_head(head, weights).lm_head.weight, weights.shared_tensors().lm_head)
    api.export(head, target=target, out=out, dtype="float32")
    assert torch.equal(read_tensors(out)["lm_head.weight"], weights.shared_tensors().lm_head)
    assert not findings_about("lm_head", out, target)
