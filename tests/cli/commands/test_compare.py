"""`compare` on real runs, and the other commands' results as a script gets them."""

import json
import shutil
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from eagle3_mla.cli import api
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.errors import UserError
from tests.fixtures.other_trainers_heads import saved_head
from tests.fixtures.servable_targets import command, finished_run, once

pytestmark = pytest.mark.integration


@pytest.fixture
def run(tmp_path_factory):
    return finished_run(tmp_path_factory)


@once
def run_with_much_held_out(tmp_path_factory, *settings):
    """On the data of the finished run, which has trained on most of what this one holds out."""
    folder, shared = tmp_path_factory.mktemp("other") / "run", finished_run(tmp_path_factory)
    for part in ("answers", "defaults"):  # without the second, it would count as an earlier release's run
        shutil.copytree(shared.folder / part, folder / part)
    command("train", shared.recipe, f"output_dir={folder}", "data.held_out=0.6", *settings)
    return folder


@pytest.fixture
def untrained(run, tmp_path):
    saved_head(run.target, tmp_path / "untrained")
    return tmp_path / "untrained"


def test_the_exit_status_and_the_json_give_the_verdict(untrained, tmp_path, tmp_path_factory):
    trained = run_with_much_held_out(tmp_path_factory, "train.steps=20")
    result = command("compare", untrained, trained, "--json", tmp_path / "found.json")
    found = json.loads((tmp_path / "found.json").read_text())
    assert (result.exit_code, found["verdict"], found["best"]) == (0, "better", str(trained / "head"))
    assert f"is better than {untrained}." in result.output  # no estimate: the target wrote the text
    assert "Chain of 3" in result.output
    assert found["trained_on"] == {str(untrained): None, str(trained / "head"): 0}
    (candidate,) = found["candidates"]
    report = api.evaluate(untrained, trained, features=[trained])
    lengths = [head.overall.acceptance.length for head in report.heads]
    assert [candidate["overall"][key] for key in ("baseline", "candidate")] == lengths
    gained = sum(position["difference"] for position in candidate["by_position"])
    assert gained == pytest.approx(candidate["overall"]["difference"])
    assert command("compare", trained, untrained).exit_code == 1
    copy = shutil.copytree(trained / "head", tmp_path / "copy")
    assert command("compare", trained, copy).exit_code == 3


def test_a_comparison_on_answers_that_the_target_did_not_write_says_so(run, untrained, tmp_path):
    data = tmp_path / "foreign.jsonl"
    rows = ({"prompt": f"say {letter}", "answer": f"{letter} is not my answer"} for letter in "abcdef")
    data.write_text("".join(json.dumps(row) + "\n" for row in rows))
    foreign = tmp_path / "foreign"
    settings = [f"output_dir={foreign}", f"data.path={data}", "data.held_out=0.5"]
    command("capture", run.recipe, *settings, "data.regenerate.backend=none")

    def warns(result):
        return any("replies are not the target's own" in note for note in result.notes)

    assert warns(api.compare(untrained, run.folder, features=[foreign]))
    assert not warns(api.compare(untrained, run.folder, features=[run.folder]))
    assert warns(api.evaluate(run.folder, features=[foreign]))


def test_samples_that_a_head_trained_on_are_counted_and_the_recipes_are_set_side_by_side(
    run, tmp_path_factory
):
    other = run_with_much_held_out(tmp_path_factory, "train.steps=20")
    found = api.compare(run.folder, other)
    assert f"{run.head} has trained on" in found.warnings[0] and found.trained_on[str(other / "head")] == 0
    assert found.candidates[0].settings == {"data.held_out": (0.1, 0.6), "train.steps": (70, 20)}


@pytest.mark.slow
def test_decoded_prompts_that_a_head_or_its_ancestor_trained_on_are_counted(run, untrained, tmp_path):
    child, data = tmp_path / "child", tmp_path / "other.jsonl"
    data.write_text("".join(json.dumps({"prompt": f"say {letter}"}) + "\n" for letter in "abc"))
    settings = [f"output_dir={child}", f"data.path={data}", "data.held_out=0", "train.steps=1"]
    command("train", run.recipe, *settings, f"draft.init_from={run.folder}")
    with pytest.raises(UserError, match="holds nothing out"):
        api.compare(run.folder, child)
    found = api.compare(untrained, run.folder, child, prompts=run.prompts, limit=8, max_new_tokens=12)
    counts = list(found.trained_on.values())
    assert counts[0] is None and counts[1] == counts[2] >= 5 and found.verdict == "unclear"
    assert found.candidates[0].overall.verdict == "better"
    assert sum(f"has trained on {counts[1]} of the 8" in warning for warning in found.warnings) == 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{run}", "two heads"),
        ("{run} {run}/head", "named twice"),
        ("{head} org/other", "Pass --target"),
        ("{head} {copy} --target {target}", "Give --features RUN or --prompts"),
        ("{run} {head} --features {run} --prompts x", "not both"),
        ("{run} {head} --batch-size 2", "need --prompts"),
    ],
)
def test_a_mistake_is_named(run, untrained, tmp_path, arguments, message):
    copy = shutil.copytree(untrained, tmp_path / "copy")
    with pytest.raises(UserError, match=message):
        command(
            "compare", *arguments.format(run=run.folder, head=untrained, copy=copy, target=run.target).split()
        )


def test_a_run_stands_for_its_head_everywhere(run, tmp_path):
    arguments = [
        "--target",
        run.target,
        "--draft",
        run.folder,
        "--features",
        run.folder,
        "--json",
        tmp_path / "r",
    ]
    CliRunner().invoke(eval_accept.app, list(map(str, arguments)), catch_exceptions=False)
    assert json.loads((tmp_path / "r").read_text())["draft"] == str(run.head)
    assert (
        api.Speculator(run.target, run.folder).generate("red fish", max_new_tokens=12).acceptance_length > 1
    )
    (tmp_path / "unfinished" / "tokens").mkdir(parents=True)
    with pytest.raises(UserError, match="has no head/ yet"):
        api.check(tmp_path / "unfinished")


def test_export_check_and_push_return_what_they_did(run, tmp_path):
    folder = shutil.copytree(run.folder, tmp_path / "run")
    exported = api.export(folder, tmp_path / "small", vocab_size=30)
    assert exported.check.sound and exported.check == api.check(exported.folder, measure=False)
    pushed = api.push(exported.folder, "acme/head", dry_run=True)
    assert pushed.commit_url is None and "30 of" in pushed.card and "as a new head" in pushed.card
    assert pushed.files["model.safetensors"] == (exported.folder / "model.safetensors").stat().st_size
    with pytest.raises(UserError, match="dtype is int8, but must be one of bfloat16"):
        api.export(folder, dtype="int8")


def test_both_commands_print_their_version():
    printed = {command("--version").output, CliRunner().invoke(eval_accept.app, ["--version"]).output}
    assert printed == {f"eagle3-mla {version('eagle3-mla')}\n"}
