"""A fine-tune's verdict on real runs, and what becomes of it when records go missing."""

import json
import shutil

import pytest
from typer.testing import CliRunner

from eagle3_mla.cli import api
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.data.lineage import Lineage, tokens_of
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.model.head_files.folder import save_head
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.hub import HubSettings
from eagle3_mla.recipe.run_record import record_run
from eagle3_mla.serving_eval.compare.against_start import verdict_against_start
from eagle3_mla.serving_eval.publish.gate import decide, record_review
from tests.fixtures.chats import assistant, user, write_rows
from tests.fixtures.eagle_and_mtp import drafter
from tests.fixtures.random_heads import random_head, write_conversations
from tests.fixtures.servable_targets import command, servable_target
from tests.fixtures.small_recipes import small_recipe

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A random head that was fine-tuned on the target's answers to two sources, and measured three times."""
    root = tmp_path_factory.mktemp("tuning")
    target = servable_target(tmp_path_factory, "v3")
    save_head(random_head(target, 272), root / "start", TargetSpec(str(target)).open())
    settings = {
        "data.path": write_conversations(root / "new.jsonl", 30),
        "data.replay": write_conversations(root / "old.jsonl", 30, seed=1),
        "data.held_out": 0.45,
        "data.regenerate": "{backend: local, temperature: 0.2, max_new_tokens: 24}",
        "draft.init_from": root / "start",
        "train.steps": 24,
        "train.eval_every": 8,
        "train.ttt_steps": 1,
        "train.batch_labels": 256,
        "train.learning_rate": 0.01,
        "train.dtype": "float32",
    }
    recipe = small_recipe(target, root / "run", settings)
    api.run_stage(recipe, "train")
    return recipe


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained.run_dir, tmp_path / "run")


def test_the_verdict_is_that_of_compare_and_allows_for_the_checkpoints_tried(trained):
    found = verdict_against_start(str(trained.run_dir))
    (candidate,) = found.comparison.candidates
    assert (found.verdict, candidate.tries, list(candidate.by_source)) == ("better", 3, ["new", "old"])
    assert 0 < candidate.lowest_gain < candidate.overall.interval[0]
    assert api.compare(trained.draft.init_from, trained.run_dir).candidates == [candidate]
    assert verdict_against_start(trained.draft.init_from) is None


def test_a_verdict_on_sampled_answers_says_that_it_is_an_estimate(trained):
    reason = verdict_against_start(str(trained.run_dir)).reason
    assert f"is better than {trained.draft.init_from}, by an estimate on the stored text." in reason
    assert "If another model wrote this text" in reason


@pytest.mark.slow
def test_replies_that_are_not_the_targets_give_no_verdict_and_no_figure_for_the_card(trained, tmp_path):
    recipe = trained.changed({"output_dir": tmp_path / "run", "data.regenerate.backend": "none"})
    api.run_stage(recipe, "train")
    found = api.compare(recipe.draft.init_from, recipe.run_dir)
    (candidate,) = found.candidates
    assert candidate.overall.interval[0] > 0 and found.foreign_sources == ["new", "old"]
    assert (found.verdict, found.exit_status) == ("unclear", 3)
    with pytest.raises(api.UserError, match=r"not the target's own.*--prompts.*regenerate.*--any-verdict"):
        api.push(recipe.run_dir, "acme/head", dry_run=True)

    options = "--features", recipe.run_dir, "--hardware", "1xH200", "--json", recipe.report_json
    printed = (
        CliRunner().invoke(eval_accept.app, list(map(str, ["--draft", recipe.run_dir, *options]))).output
    )
    assert "The stored replies are not the target's own" in printed and "speedup rests on replies" in printed
    assert "not the target's own" in command("status", recipe.run_dir).output
    card = api.push(recipe.run_dir, "acme/head", dry_run=True, any_verdict=True).card
    assert "None were given" in card and "model-index" not in card


def test_the_gate_and_compare_follow_the_serving_temperature(trained, run):
    start = trained.draft.init_from
    greedy = api.compare(start, run)
    api.run_stage(trained.changed({"output_dir": run, "serving.temperature": 1.5}), "train")
    decision = decide(run / "head", trained.target.model)
    assert decision.temperature == 1.5 and "at temperature 1.5" in decision.reason
    hot = api.compare(start, run)
    assert (greedy.conditions.temperature, hot.conditions.temperature) == (0, 1.5)
    assert hot.candidates == verdict_against_start(str(run)).comparison.candidates != greedy.candidates
    asked = api.compare(start, run, temperature=0)
    assert asked.candidates == greedy.candidates and "serves at temperature 1.5" in asked.notes[-1]


def test_an_evaluation_on_features_follows_their_runs_serving_temperature(trained, tmp_path):
    sample = trained.changed({"output_dir": tmp_path / "sample", "data.max_rows": 8})
    api.run_stage(sample, "capture")
    api.run_stage(sample.changed({"serving.temperature": 0.7}), "capture")  # set as an afterthought

    def evaluate(features=sample.run_dir, **options):
        return api.evaluate(
            trained.draft.init_from, target=trained.target.model, features=features, **options
        )

    found = evaluate()
    assert found.heads == evaluate(temperature=0.7).heads and found.conditions.temperature == 0.7
    assert "Measured at the run's serving temperature, 0.7. --temperature sets another." in found.notes
    assert evaluate(sample.features_dir, top_p=0.9).conditions.temperature == 0.7
    assert evaluate(temperature=0).conditions.temperature == 0
    with pytest.raises(api.UserError, match="above 0"):
        evaluate(trained.run_dir, top_p=0.9)


def test_requests_of_one_conversation_count_once_although_each_has_its_own_system_prompt(trained, tmp_path):
    rows = []
    for chat in range(16):
        turns = [
            user(f"Tell me about the bird number {chat}, and where it sings."),
            assistant(f"Bird {chat} sings in the morning, beside the red fish."),
            user(f"And the fish number {chat}?"),
            assistant(f"Fish {chat} swims in the evening, below the blue bird."),
        ]
        for end in (2, 4):
            *history, answer = turns[:end]
            messages = [{"role": "system", "content": f"It is 10:{chat:02}:{end:02}."}, *history]
            response = {"choices": [{"message": answer, "finish_reason": "stop"}]}
            rows.append({"request": {"messages": messages}, "response": response})
    logs = write_rows(tmp_path / "logs.jsonl", rows)
    changes = {
        "output_dir": tmp_path / "logs",
        "data.path": str(logs),
        "data.replay": None,
        "data.max_length": 512,
        "data.regenerate.backend": "none",
    }
    recipe = trained.changed(changes)
    api.run_stage(recipe, "capture")
    held_out = TokenStore(recipe.tokens_dir)["held_out"]
    (candidate,) = api.compare(trained.draft.init_from, trained.run_dir, features=recipe.run_dir).candidates
    assert 2 * candidate.overall.conversations == 2 * len(set(held_out.conversations)) == len(held_out)


def test_a_comparison_shows_the_store_of_a_run_and_says_what_is_not_recorded(trained, run, capsys):
    changes = {
        "output_dir": run,
        "capture.dir": run / "features",
        "data.regenerate.url": "http://127.0.0.1:1",
    }
    record_run(trained.changed(changes))
    (candidate,) = api.compare(trained.run_dir, run, limit=2).candidates
    assert candidate.settings["capture.dir"] == (None, str(run / "features"))
    printed = capsys.readouterr().out
    assert "(not set)" in printed and "(not recorded)" in printed and "withheld" not in printed


def test_without_its_tokens_a_run_of_several_sources_is_refused(trained, run):
    shutil.rmtree(run / "tokens")
    with pytest.raises(api.UserError, match=r"data source.*eagle3-mla prepare"):
        api.compare(trained.draft.init_from, run)
    found = verdict_against_start(str(run))
    assert found.verdict == "unclear" and "tokens" in found.reason


def test_without_its_tokens_a_run_of_one_source_keeps_its_verdict(trained, run):
    record_run(trained.changed({"output_dir": run, "data.replay": None}))
    shutil.rmtree(run / "tokens")
    assert verdict_against_start(str(run)).verdict == "better"


@pytest.mark.parametrize(
    ("lost", "reason"),
    [("metrics.jsonl", "how many checkpoints"), ("features", "compared"), ("checkpoints", "which head")],
)
def test_missing_evidence_is_unclear(run, lost, reason):
    (run / lost).rename(run.parent / lost)
    found = verdict_against_start(str(run))
    assert found.verdict == "unclear" and reason in found.reason


def test_a_start_that_has_been_replaced_gives_no_verdict(trained, run, tmp_path):
    target = trained.target.model
    save_head(random_head(target, 272, 1), tmp_path / "other", TargetSpec(target).open())
    record_run(trained.changed({"output_dir": run, "draft.init_from": str(tmp_path / "other")}))
    found = verdict_against_start(str(run))
    assert found.verdict == "unclear" and "has been replaced" in found.reason


def test_tokens_that_prepare_has_replaced_do_not_say_what_a_head_trained_on(trained, run, tmp_path):
    assert tokens_of(run)
    rows = str(write_conversations(tmp_path / "later.jsonl", 4, seed=2))
    api.run_stage(trained.changed({"output_dir": run, "data.path": rows, "data.replay": None}), "prepare")
    assert tokens_of(run) is None and Lineage(str(run)).trained_on_prompts([b""]) is None


@pytest.mark.slow
def test_an_export_is_not_judged_by_a_later_run_in_the_same_folder(trained, run, tmp_path):
    exported = api.export(run, tmp_path / "exported").folder
    assert verdict_against_start(str(exported)).verdict == "better"
    later = trained.changed({"output_dir": run, "data.held_out": 0.8, "train.steps": 1})
    api.run_stage(later, "train", overwrite=True)  # it holds out samples that the export trained on
    found = verdict_against_start(str(api.export(exported, tmp_path / "again").folder))
    assert found.verdict == "unclear" and "on other tokens" in found.reason


def test_a_head_that_is_still_the_start_is_not_better(trained, run):
    record_run(trained.changed({"output_dir": run}), untrained=True)
    assert verdict_against_start(str(run)).verdict == "unclear"


def test_a_fine_tune_of_the_targets_mtp_layer_is_judged_against_that_layer(tmp_path_factory, tmp_path):
    settings = {"data.path": write_conversations(tmp_path / "rows.jsonl", 8), "data.held_out": 0.4}
    settings |= {"draft.kind": "mtp", "draft.vocab_size": "full", "train.steps": 1}
    recipe = small_recipe(drafter(tmp_path_factory, "mtp-glm-5").target, tmp_path / "run", settings)
    api.run_stage(recipe, "train")
    (checkpoint,) = recipe.checkpoints_dir.glob("step-*")
    assert verdict_against_start(str(checkpoint)).comparison.baseline == "mtp"


def test_a_head_from_a_capture_that_failed_its_check_is_not_better(trained, run):
    record_run(trained.changed({"output_dir": run, "capture.max_perplexity": 2}))
    (candidate,) = api.compare(trained.draft.init_from, run).candidates
    assert (candidate.overall.verdict, candidate.verdict) == ("better", "unclear")
    assert "failed its check" in candidate.doubts[0]


def test_a_limit_cannot_hide_a_source(trained):
    found = api.compare(trained.draft.init_from, trained.run_dir, limit=1)
    assert found.verdict == "unclear" and "(0)" in found.warnings[0]


@pytest.mark.slow
def test_other_prompts_need_no_allowance_but_do_need_the_runs_tokens(trained, run, tmp_path):
    prompts = tmp_path / "prompts.jsonl"
    words = ["red", "fish", "blue", "bird", "one", "two", "sings", "swims"]
    prompts.write_text("".join(json.dumps({"prompt": word + end}) + "\n" for word in words for end in "?!."))

    def candidate():
        return api.compare(trained.draft.init_from, run, prompts=prompts, max_new_tokens=12).candidates[0]

    before = candidate()
    shutil.rmtree(run / "tokens")
    after = candidate()
    assert (before.verdict, before.tries, after.verdict) == ("better", 1, "unclear")
    assert "may have trained on this text" in after.doubts[-1]

    exported = api.export(run, tmp_path / "exported").folder
    shutil.rmtree(run)
    found = api.compare(trained.draft.init_from, exported, prompts=prompts, max_new_tokens=12)
    assert found.verdict == "unclear" and "may have trained on this text" in found.warnings[-1]


def test_an_export_without_its_run_is_judged_only_where_a_store_has_its_samples(trained, run, tmp_path):
    exported = api.export(run, tmp_path / "exported").folder
    moved = run.rename(tmp_path / "moved")
    (candidate,) = api.compare(trained.draft.init_from, exported, features=[moved]).candidates
    assert (candidate.verdict, candidate.tries) == ("better", 3)

    other = trained.changed({"output_dir": tmp_path / "other", "data.held_out": 0.8})
    api.run_stage(other, "capture")  # it holds out samples that the export trained on
    (candidate,) = api.compare(trained.draft.init_from, exported, features=[other.run_dir]).candidates
    assert (candidate.overall.verdict, candidate.verdict) == ("better", "unclear")


def test_a_damaged_capture_check_is_missing_evidence_until_it_is_measured_again(trained, run):
    recipe = trained.changed({"output_dir": run})
    record_run(recipe)
    (run / "features/check/manifest.json").write_text("{")
    record_review(run / "head")
    decision = decide(run / "head", trained.target.model)
    assert decision.verdict == "unclear" and "eagle3-mla capture" in decision.objections(HubSettings())[0]
    api.run_stage(recipe, "capture")
    assert not decide(run / "head", trained.target.model).objections(HubSettings())
