"""The report of `run`: on the user's held-out conversations, as the head will be served, and private."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.cli import api
from eagle3_mla.cli.pipeline import report
from eagle3_mla.cli.pipeline.held_out_prompts import Budget, held_out_questions, within_budget
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.cli.pipeline.serving_and_push import after_training
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.serving_eval.evaluate import from_decoder
from eagle3_mla.serving_eval.evaluate.workload import HELD_OUT_PROMPTS
from eagle3_mla.serving_eval.report.ranges import Range
from eagle3_mla.serving_eval.report.results import (
    Conditions,
    HeadResult,
    LoadPoint,
    Report,
    Speed,
    question_rounds,
)
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from eagle3_mla.train.step.held_out import HeldOutResult
from tests.fixtures.chats import assistant, recipe_for, user, write_rows
from tests.fixtures.servable_targets import command, finished_run

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    monkeypatch.setattr(report, "CPU_BUDGET", Budget(24, 8, 10_000))


@pytest.fixture
def recipe(tmp_path_factory, tmp_path):
    shared = finished_run(tmp_path_factory)
    return api.load_recipe(shared.recipe, [f"output_dir={shutil.copytree(shared.folder, tmp_path / 'run')}"])


@pytest.fixture
def finished(job, unbroken):
    shutil.copytree(unbroken.folder, job.folder)
    return job.recipe


def test_it_is_tuned_on_some_held_out_conversations_and_reports_on_the_others(finished, monkeypatch):
    recipe = finished
    asked = {}

    def tune(runtime, choose_on, drafts):
        for name, workload in (("reported", runtime.workload), ("chosen on", choose_on)):
            asked[name] = {tuple(request.prompt) for request in workload.first_turns.values()}
        return real(runtime, choose_on, drafts)

    real = from_decoder.tune
    monkeypatch.setattr(from_decoder, "tune", tune)
    found = api.run_stage(recipe.changed({"serving.temperature": 0.5}), "report").report
    held_out = {tuple(s.tokens[: s.mask.argmax()]) for s in TokenStore(recipe.tokens_dir)["held_out"]}
    assert asked["reported"] | asked["chosen on"] == held_out and not asked["reported"] & asked["chosen on"]
    (head,) = found.heads
    assert (found.conditions.questions, found.conditions.temperature) == (len(asked["reported"]), 0.5)
    assert head.shape == head.trials[0].shape and head.trials[0].measured_speedup
    assert found.trained_on[head.name] == 0

    card = api.push(recipe.run_dir, "acme/head", dry_run=True, allow_faults=True).card
    assert "held-out conversations" in card and "temperature 0.5" in card
    assert not head.commands and len(head.advice) == 1  # no engine takes these sizes
    assert json.loads(recipe.report_json.read_text())["outputs"] == []
    written = recipe.report_page.read_text() + recipe.report_json.read_text() + card
    assert not any(f" {word} " in written for word in ("fish", "bird", "sings", "swims"))


def test_with_two_conversations_both_are_reported_and_built_in_questions_choose(recipe, capsys):
    found = api.run_stage(recipe, "report").report
    printed = capsys.readouterr().out
    assert "tuning the draft shape on 4 prompts, then decoding 2 others" in printed
    assert f"`eval-accept --draft {recipe.run_dir} --features {recipe.run_dir}`" in printed
    assert found.conditions.questions == len(TokenStore(recipe.tokens_dir)["held_out"]) == 2
    assert "Shapes were chosen on 4 other questions from builtin:prompts." in found.notes
    assert not any("far below" in note for note in found.notes)  # the target wrote the stored replies

    (head,) = found.heads
    printed = command("status", recipe.run_dir).output
    assert f"Decoded:    {head.overall} for a {head.shape}" in printed and head.advice[0] in printed
    os.utime(recipe.report_json, (0, 0))  # as if the head had been trained again
    assert api.status(recipe.run_dir).reported is None


@pytest.mark.parametrize(
    ("greedy_share", "questions", "expected"), [(0.4, 8, True), (1.0, 8, False), (0.4, 2, False)]
)
def test_a_decoded_length_far_below_the_estimate_is_pointed_out(
    recipe, monkeypatch, greedy_share, questions, expected
):
    """Not if training's figure is exact, or if so few conversations give too narrow an interval."""

    def nothing_accepted(*arguments):
        parts = [part for n in range(questions) for part in question_rounds(n, "a", [1] * 9, [1] * 9, 3)]
        conditions = Conditions("target", "decoder", HELD_OUT_PROMPTS, questions, "cpu", "float32")
        return Report(conditions, [HeadResult(str(recipe.head_dir), TreeShape.of(3), parts)])

    estimated = HeldOutResult(questions, 2.8, [0.8, 0.6, 0.4], greedy_share)
    monkeypatch.setattr(report, "exported_result", lambda checkpoints: (70, estimated))
    monkeypatch.setattr(report, "evaluate", nothing_accepted)
    notes = api.run_stage(recipe, "report").report.notes
    assert any("of 1.00, far below the 2.80 that" in note for note in notes) == expected


def test_prompts_that_are_too_long_are_judged_on_their_features(finished, monkeypatch, capsys):
    recipe = finished
    monkeypatch.setattr(report, "CPU_BUDGET", Budget(24, 8, 100))
    found = api.run_stage(recipe, "report").report
    assert found.conditions.source == "features" and "too long" in found.notes[-1]
    assert "Report: measuring the head on the captured hidden states" in capsys.readouterr().out
    assert found.heads[0].trials and found.conditions.questions < len(
        TokenStore(recipe.tokens_dir)["held_out"]
    )


@pytest.mark.parametrize(
    ("lengths", "count"),
    [([10] * 30, 24), ([100] * 30, 13), ([10] * 7 + [9000, 10], 7), ([9000] * 9, 0), ([10], 1)],
)
def test_the_budget_keeps_the_first_prompts_or_none(lengths, count):
    questions = [SimpleNamespace(length=length) for length in lengths]
    assert within_budget(questions, Budget(24, 96, 5000)) == questions[:count]


def test_each_conversation_gives_one_prompt_which_ends_where_a_reply_begins(tmp_path, tiny_target):
    rows = [[user(f"Q{n}"), assistant("first"), user("more"), assistant("second")] for n in range(40)]
    recipe = recipe_for(tmp_path, tiny_target(), path=write_rows(tmp_path / "rows.jsonl", rows), held_out=0.5)
    held_out = api.run_stage(recipe, "prepare").rows.held_out_samples
    questions = held_out_questions(ResolvedRun(recipe.changed({"train.eval_samples": 3})), 99)
    texts = [tiny_tokenizer().decode(each.sample.tokens[: each.length]) for each in questions]
    assert len({text.partition("<|end|>")[0] for text in texts}) == len(texts) == held_out
    assert {text.count("<|assistant|>") for text in texts} == {1, 2}
    assert all(text.endswith("<|assistant|>") for text in texts)
    assert sorted(each.id for each in questions[-3:]) == ["0", "1", "2"]  # they chose the checkpoint


@pytest.mark.parametrize(("tokens", "pays"), [(90, False), (150, True)])
def test_a_head_that_does_not_pay_gets_no_serve_commands(recipe, capsys, tokens, pays):
    point = LoadPoint(1, TreeShape.of(), Speed(1, 100, 1, 0), Speed(1, tokens, 1, 0))
    after_training(recipe, HeadResult("head", point.shape, load_curve=[point], advice=["the report's own"]))
    printed = capsys.readouterr().out
    assert "vllm serve" not in printed and ("does not pay on this machine" in printed) != pays
    assert ("0.90x" in printed) != pays


def test_an_estimate_that_shows_no_gain_is_given_as_a_range(recipe, capsys):
    speeds = Speed(1, 100, 1, 0), Speed(1, 105, 1, 0)
    point = LoadPoint(1, TreeShape.of(), *speeds, speedup_range=Range(0.89, 1.05, 1.19))
    after_training(recipe, HeadResult("head", point.shape, load_curve=[point], advice=["the report's own"]))
    printed = capsys.readouterr().out
    assert "0.89x to 1.19x" in printed and "1.05x" not in printed


@pytest.mark.slow
def test_the_command_prints_serve_commands_only_for_a_measured_gain(tmp_path_factory, recipe):
    printed = command("run", finished_run(tmp_path_factory).recipe, f"output_dir={recipe.run_dir}").output
    pays = json.loads(recipe.report_json.read_text())["speedup"] > 1
    assert ("sglang.launch_server" in printed, "does not pay" in printed) == (pays, not pays)
