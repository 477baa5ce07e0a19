"""A run with images: its report, and evaluations on its held-out features."""

import shutil

import pytest

from eagle3_mla.cli import api
from eagle3_mla.cli.pipeline import report
from eagle3_mla.cli.pipeline.held_out_prompts import Budget, HeldOutWorkload, StoredQuestion
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.serving_eval.evaluate import from_features, tuning
from eagle3_mla.serving_eval.evaluate.workload import WorkloadSettings
from tests.fixtures.chats import assistant, user, write_rows
from tests.fixtures.image_rows import said, shown
from tests.fixtures.image_runs import image_run
from tests.fixtures.vision_targets import picture

pytestmark = pytest.mark.integration


@pytest.fixture
def recipe(tmp_path_factory, tmp_path):
    run = image_run(tmp_path_factory)
    return api.load_recipe(
        run.with_name("recipe.yaml"), [f"output_dir={shutil.copytree(run, tmp_path / 'run')}"]
    )


def test_a_run_reports_on_its_held_out_images_and_the_card_follows(recipe, monkeypatch):
    monkeypatch.setattr(report, "CPU_BUDGET", Budget(24, 4, 10_000))
    monkeypatch.setattr(tuning, "SHAPES", tuning.CHAINS[:2])
    found = api.run_stage(recipe, "report").report
    assert found.conditions.source == "decoder" and found.conditions.with_images
    card = api.push(recipe.run_dir, "acme/head", dry_run=True, allow_faults=True).card
    assert "| Input at an image | placeholder |" in card and "| Acceptance length, with images | 1." in card


@pytest.mark.parametrize(("asked", "given"), [(None, "placeholder"), ("vectors", "vectors")])
def test_stored_features_are_drafted_with_the_input_and_reported_apart(recipe, monkeypatch, asked, given):
    choices = set()
    real = from_features.stored_drafts

    def stored_drafts(*arguments, images, **options):
        choices.add(images.choices)
        return real(*arguments, images=images, **options)

    monkeypatch.setattr(from_features, "stored_drafts", stored_drafts)
    held_out = TokenStore(recipe.tokens_dir)["held_out"]
    found = api.evaluate(recipe.run_dir, features=[recipe.run_dir], image_input=asked)
    (head,) = found.heads
    assert found.conditions.with_images == sum(bool(sample.images) for sample in held_out)
    assert {name: each.acceptance.tokens for name, each in head.by_images.items()} == {
        name: sum(len(sample.label_positions) for sample in held_out if bool(sample.images) == has)
        for name, has in (("with images", True), ("without images", False))
    }
    other = shutil.copytree(recipe.head_dir, recipe.run_dir.with_name("other"))
    compared = api.compare(other, recipe.run_dir, image_input=asked)
    assert [each.difference for each in compared.candidates[0].by_images.values()] == [0, 0]
    assert choices == {(given,)} and {head.image_input, *compared.image_inputs.values()} == {given}


def test_a_reply_before_a_conversations_first_image_counts_as_without_images(recipe, tmp_path):
    messages = [user("Hello"), assistant("Hi there"), user([shown(picture(0)), said("?")]), assistant("Fish")]
    rows = write_rows(tmp_path / "late.jsonl", [{"messages": messages}])
    late = recipe.changed({"output_dir": str(tmp_path / "late"), "data.eval_path": str(rows)})
    api.run_stage(late, "capture")
    (head,) = api.evaluate(recipe.run_dir, features=[late.run_dir]).heads
    tokens = {name: each.acceptance.tokens for name, each in head.by_images.items()}
    assert tokens == {"with images": len("Fish"), "without images": len("Hi there")}

    (sample,) = TokenStore(late.tokens_dir)["held_out"]
    starts = int(sample.mask.argmax()), len(sample.tokens) - len("Fish") - 1
    questions = [StoredQuestion("0", "a", ((),), sample=sample, length=n, mode=None) for n in starts]
    workload = HeldOutWorkload.of(ResolvedRun(late), questions, WorkloadSettings())
    assert [list(workload.request(index, []).images) for index in (0, 1)] == [[], [picture(0)]]
