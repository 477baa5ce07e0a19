"""Every command opens a run's target as the run computed with it."""

import json
import shlex
import shutil
from types import SimpleNamespace

import pytest
from typer.testing import CliRunner

from benchmarks.tiny_targets import save_tiny_target
from eagle3_mla.cli import api
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.model.target import loading
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.run_record import find_origin, record_run
from eagle3_mla.serving_eval.report.results import LoadPoint
from tests.fixtures.kimi_k3 import save_k3
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.servable_targets import SERVABLE
from tests.fixtures.small_recipes import small_recipe
from tests.stand_ins.hub import Repo, stand_in_hub

pytestmark = pytest.mark.integration

NAME = "acme/target"
QUESTION = "Why is the sky blue, and why is the grass green?"  # longer than the indexer's selection
EPS = 0.5
PATTERN = "FFSSSFSS"  # what a frequency of 4 means for 8 layers


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A run with IndexCache and its own epsilon. The target's chat template has been broken since."""
    root = tmp_path_factory.mktemp("run")
    folder = save_tiny_target(root / "target", "v32", **SERVABLE, index_head_dim=64)
    with pytest.MonkeyPatch.context() as patch, stand_in_hub(patch, root / "home") as hub:
        repo = hub.repos[NAME] = Repo(False, {path.name: path.read_bytes() for path in folder.iterdir()})
        settings = {"data.path": write_conversations(root / "rows.jsonl", 12), "train.steps": 1}
        settings |= {"target.index_topk_freq": 4, "target.latent_norm_eps": EPS}
        recipe = small_recipe(NAME, root / "run", settings)
        api.run_stage(recipe, "train")
        commit = repo.sha
        repo.earlier[commit] = dict(repo.files)
        repo.files["chat_template.jinja"] = b"{{ raise_exception('a later commit') }}"
        (root / "q.jsonl").write_text(json.dumps({"turns": [QUESTION]}) + "\n")
        foreign = shutil.copytree(recipe.head_dir, root / "foreign")
        yield SimpleNamespace(
            folder=recipe.run_dir, commit=commit, prompts=root / "q.jsonl", foreign=foreign, files=folder
        )


@pytest.fixture
def loaded(monkeypatch):
    """The commit, IndexCache pattern and epsilon of every target whose layers were loaded."""
    found = set()
    load_layer = loading.load_layer

    def spy(weights, *arguments):
        found.add((weights.files.revision, weights.config.index.pattern, weights.config.latent_norm_eps))
        return load_layer(weights, *arguments)

    monkeypatch.setattr(loading, "load_layer", spy)
    return found


def command(run, *arguments):
    report = run.folder.parent / "report.json"
    given = ["--draft", run.folder, "--json", report, *arguments]
    CliRunner().invoke(eval_accept.app, list(map(str, given)), catch_exceptions=False)
    return json.loads(report.read_text())


def decoded(run, *arguments):
    return command(run, "--prompts", run.prompts, "--timed", 0, "--max-new-tokens", 6, *arguments)


FRONT_ENDS = {
    "eval-accept": decoded,
    "eval-accept --target": lambda run: decoded(run, "--target", NAME),
    "evaluate": lambda run: api.evaluate(run.folder, prompts=run.prompts, timed=0, max_new_tokens=2),
    "compare": lambda run: api.compare(run.folder, run.foreign, prompts=run.prompts, max_new_tokens=2),
    "check": lambda run: api.check(run.folder, target=NAME, limit=1, measure=True),
    "Speculator": lambda run: api.Speculator(NAME, run.folder).generate(QUESTION, max_new_tokens=2),
}


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_the_target_has_the_runs_commit_index_cache_and_epsilon(run, loaded, front_end):
    FRONT_ENDS[front_end](run)
    assert loaded == {(run.commit, PATTERN, EPS)}


def test_the_settings_change_the_answer_and_the_report_names_them(run):
    report = decoded(run)
    as_trained = api.Speculator(NAME, run.folder).generate(QUESTION, max_new_tokens=6)
    plain = api.Speculator(run.files, run.foreign).generate(QUESTION, max_new_tokens=6)
    assert report["outputs"] == [as_trained.tokens] != [plain.tokens]
    assert "target.index_topk_freq=4, target.latent_norm_eps=0.5" in " ".join(report["notes"])


def test_an_index_cache_option_replaces_only_that_setting(run, loaded):
    notes = " ".join(decoded(run, "--index-topk-pattern", "F" * 8)["notes"])
    assert loaded == {(run.commit, "F" * 8, EPS)}
    assert "was trained with target.index_topk_freq=4" in notes


def test_other_files_of_the_target_keep_the_runs_settings(run):
    assert TargetSpec.of_head(run.folder / "head", run.files) == TargetSpec(
        str(run.files), {"index_topk_freq": 4}, EPS
    )
    assert TargetSpec.of_head(run.folder / "head", f"{NAME}@main").source == f"{NAME}@main"
    assert TargetSpec.of_head(run.foreign, NAME) == TargetSpec(NAME)
    with pytest.raises(api.UserError, match="Pass --target"):
        api.evaluate(run.foreign)


def test_printed_commands_carry_the_commit_and_the_index_cache(run, monkeypatch, capsys):
    monkeypatch.setattr(LoadPoint, "pays", True)  # the head is untrained
    tuned = command(run, "--target", NAME, "--features", run.folder, "--tune", "--batch-size", 1)
    api.check(run.folder, target=NAME, measure=False)
    checked = [line for line in capsys.readouterr().out.splitlines() if "sglang.launch_server" in line]
    commands = [line for name, line in tuned["commands"].items() if name.startswith("SGLang")]
    assert checked and commands
    for words in map(shlex.split, checked + commands):
        assert words[words.index("--revision") + 1] == run.commit
        assert (
            json.loads(words[words.index("--json-model-override-args") + 1])["index_topk_pattern"] == PATTERN
        )


def test_an_export_keeps_the_runs_commit(run, tmp_path):
    exported = api.export(run.folder, tmp_path / "out", target=NAME).folder
    assert find_origin(str(exported)).target == f"{NAME}@{run.commit}"
    assert TargetSpec.of_head(exported) == TargetSpec.of_head(run.folder / "head")


def test_a_runs_definition_of_aux_states_is_kept(tmp_path):
    save_k3(tmp_path / "k3")
    recipe = small_recipe(tmp_path / "k3", tmp_path / "run", {"target.aux_state": "block_sum"})
    record_run(recipe)
    assert TargetSpec.of_head(recipe.head_dir).open().config.aux_state == "block_sum"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"features": ["run"], "timed": 0}, "--timed cannot be used with --features"),
        ({"top_p": 0.5}, "need a --temperature"),
        ({"limit": 0}, "--limit is 0"),
        ({"kernels": "fast"}, "one of auto"),
        ({"server": "http://127.0.0.1:1"}, "--draft cannot be used with --server"),
    ],
)
def test_python_refuses_what_the_command_refuses(options, message):
    with pytest.raises(api.UserError, match=message):
        api.evaluate("head", target="target", **options)
