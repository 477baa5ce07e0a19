"""The real Hub client pushes to a stand-in Hub; and what a run does about serving and publishing."""

import hashlib
import json
import os
import shutil
import socket
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

import pytest
import yaml
from huggingface_hub import ModelCard, constants, snapshot_download
from typer.testing import CliRunner

from eagle3_mla.cli import api
from eagle3_mla.cli.commands import eval_accept
from eagle3_mla.cli.pipeline.serving_and_push import after_training, before_training
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.checksums.head import head_checksum
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import load_recipe
from eagle3_mla.recipe.run_record import hub_name, record_run
from eagle3_mla.serving_eval.evaluate.workload import BUILT_IN_PROMPTS
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from eagle3_mla.train.first_weights.head import head_config
from tests.fixtures.damage import flip_a_bit
from tests.fixtures.other_trainers_heads import edit_config, saved_head
from tests.fixtures.servable_targets import command, finished_run
from tests.stand_ins.hub import READ_TOKEN, WRITE_TOKEN, Repo, stand_in_hub

pytestmark = pytest.mark.integration

REPO = "acme/tiny-eagle3"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with stand_in_hub(monkeypatch, tmp_path / "hf") as hub:
        yield hub


@pytest.fixture
def run(tmp_path_factory, tmp_path):
    """A copy, with its recipe, that a test may change."""
    shared = finished_run(tmp_path_factory)
    folder, recipe = shutil.copytree(shared.folder, tmp_path / "run"), tmp_path / "recipe.yaml"
    recipe.write_text(
        yaml.safe_dump({**yaml.safe_load(shared.recipe.read_text()), "output_dir": str(folder)})
    )
    return type(shared)(shared.target, shared.prompts, recipe, folder)


def evaluation(run, draft, file, prompts=None):
    arguments = ["--target", run.target, "--draft", draft, "--prompts", prompts or run.prompts, "--limit", 3]
    return list(map(str, [*arguments, "--max-new-tokens", 24, "--timed", 1, "--json", file]))


def write_report(run, draft=None, prompts=None):
    file = run.folder / "report.json"
    CliRunner().invoke(
        eval_accept.app, evaluation(run, draft or run.head, file, prompts), catch_exceptions=False
    )
    return json.loads(file.read_text())


def edit_record(run, **changes):
    path = run.folder / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def card_of(hub):
    return hub.repos[REPO].files["README.md"].decode()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_push_is_one_private_commit_from_which_eval_accept_gets_the_same_head(hub, run, tmp_path):
    here = write_report(run)
    command("push", run.head, REPO)
    repo = hub.repos[REPO]
    assert (repo.private, repo.commits) == (True, 1)
    assert set(repo.files) == {"config.json", "model.safetensors", "README.md", "acceptance.png"}
    assert all(repo.files[path.name] == path.read_bytes() for path in run.head.iterdir())
    assert repo.files["acceptance.png"].startswith(b"\x89PNG")

    program = Path(sys.executable).with_name("eval-accept")  # finds the Hub by HF_ENDPOINT alone
    subprocess.run([program, *evaluation(run, REPO, tmp_path / "back.json")], check=True, capture_output=True)
    back = json.loads((tmp_path / "back.json").read_text())
    assert f"GET /{REPO}/resolve/{hub.repos[REPO].sha}/model.safetensors" in hub.requests
    assert back["acceptance_length"] == here["acceptance_length"] > 1.5
    assert command("check", REPO, "--target", run.target, "--no-measure").exit_code == 0


def test_the_card_has_metadata_target_results_commands_and_recipe(hub, run):
    report = write_report(run, prompts=BUILT_IN_PROMPTS)
    command("push", run.folder, REPO, "--base-model", "acme/tiny", "--license", "mit")
    card = ModelCard(card_of(hub))
    assert (card.data.base_model, card.data.license, "eagle3" in card.data.tags) == ("acme/tiny", "mit", True)
    assert card.data.eval_results[0].metric_value == round(report["acceptance_length"], 3)
    wanted = [
        f"{report['acceptance_length']:.2f}",
        f"{report['speedup']:.2f}x",
        "chain of 3",
        "(acceptance.png)",
    ]
    wanted += [
        "at most 24 new tokens; greedy",
        "vllm serve acme/tiny",
        f"-draft-model-path {REPO}",
        "trtllm-serve",
    ]
    assert [words for words in wanted if words not in card.text] == []
    recipe = yaml.safe_load(card.text.split("```yaml\n")[1].split("```")[0])
    assert (recipe["train"]["steps"], recipe["target"]["model"]) == (70, "acme/tiny")


def test_nothing_pushed_holds_a_local_path_or_a_secret(hub, run, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("SECRET/rows").mkdir(parents=True)  # relative, and shaped like a Hub name
    overrides = [
        "data.path=[SECRET/rows, {path: ~/SECRET.jsonl}, open/data]",
        "data.chat_template=SECRET/template.jinja",
        "data.template_options={thinking: true, key: SECRET}",
        "data.regenerate.url=http://127.0.0.1:9/SECRET/v1",
        "data.regenerate.api_key_env=SECRET",
        "data.regenerate.extra_body={user: SECRET}",
        "capture.dir=SECRET/features",
        "draft.init_from=SECRET/rows",
        "data.split=SECRET",
        "data.config=SECRET",
        "data.columns.prompt=SECRET",
        "data.speakers={SECRET: user}",
        "data.replay=[{path: open/more, name: SECRET, split: SECRET, speakers: {SECRET: user}}]",
        "data.template_options.SECRET_name=true",
        "data.regenerate.model=SECRET/served",
        "target.revision=SECRET",
    ]
    hub.data_sets["open/data"] = Repo(False)
    record_run(load_recipe(run.recipe, overrides))
    edit_record(run, target=str(run.target))  # a folder has no revisions
    rows = [json.dumps({"prompt": "red fish", "category": f"SECRET {number}"}) for number in range(2)]
    Path("SECRET.jsonl").write_text("\n".join(rows))
    write_report(run, prompts=tmp_path / "SECRET.jsonl")
    edit_config(run.head, rope_theta=777)  # a fault whose message names a file
    report = json.loads((run.folder / "report.json").read_text())
    report["heads"][0]["digest"] = head_checksum(run.head)
    (run.folder / "report.json").write_text(json.dumps(report))
    command("push", run.head, REPO, "--any-verdict", "--allow-faults")
    assert "category 2" in card_of(hub) and "config.json is not as it was written" in card_of(hub)
    assert all(words in card_of(hub) for words in ("open/data", "thinking: true", "a local file"))
    for private in ("SECRET", "127.0.0.1", WRITE_TOKEN, str(tmp_path_factory.getbasetemp()), run.target.name):
        assert not [name for name, content in hub.repos[REPO].files.items() if private.encode() in content]


@pytest.mark.parametrize("release", ["this", "219603e"])
def test_figures_go_with_the_files_that_they_were_measured_on_wherever_those_are(hub, run, tmp_path, release):
    write_report(run)
    if release == "219603e":
        content = json.loads((run.folder / "report.json").read_text())
        files = {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in run.head.iterdir()}
        content["heads"][0]["digest"] = hashlib.sha256(
            json.dumps(files, sort_keys=True).encode()
        ).hexdigest()[:16]
        (run.folder / "report.json").write_text(json.dumps(content))
    report, copy = run.folder / "report.json", shutil.copytree(run.head, tmp_path / "copy")
    command("push", copy, REPO, "--target", run.target, "--report", report)
    assert "Acceptance length" in card_of(hub)
    edit_config(run.head, rope_theta=777)
    report.touch()
    with pytest.raises(UserError, match="was measured on other weights"):
        command("push", run.head, REPO, "--report", report, "--allow-faults")


@pytest.mark.parametrize(
    ("start", "untrained", "words"),
    [
        ("them/head", False, "starting from [them/head](https://huggingface.co/them/head)"),
        ("/SECRET/head", False, "starting from a head that is not on the Hub"),
        ("them/head", True, "These are the weights of [them/head]"),
    ],
)
def test_the_card_says_what_the_head_started_from(hub, run, start, untrained, words):
    record_run(load_recipe(run.recipe, [f"draft.init_from={start}"]), untrained)
    command("push", run.head, REPO, "--any-verdict")
    assert words in card_of(hub) and ("ttt_steps" in card_of(hub)) != untrained


def test_a_relative_path_is_not_taken_for_a_hub_name_in_another_folder(hub, run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("SECRET/prompts").mkdir(parents=True)
    shutil.copy(run.prompts, "SECRET/prompts")
    write_report(run, prompts="SECRET/prompts")
    monkeypatch.chdir(run.folder)
    command("push", run.head, REPO)
    assert "a local file" in card_of(hub) and "SECRET" not in card_of(hub)


def test_a_data_set_is_named_only_if_it_is_known_to_be_public(hub, run):
    hub.data_sets = {"acme/SECRET": Repo(True), "open/data": Repo(False)}
    sources = ["data.path=[acme/SECRET, open/data]", "data.replay=[{path: acme/SECRET}]"]
    record_run(load_recipe(run.recipe, [*sources, "data.eval_path=SECRET/deleted"]))
    report = write_report(run) | {"prompts_on_hub": True}

    def card(prompts):
        report["conditions"]["prompts"] = prompts
        (run.folder / "report.json").write_text(json.dumps(report))
        return api.push(run.head, REPO).card

    private = card("acme/SECRET")
    assert "SECRET" not in private and "open/data" in private
    assert "questions from open/data" in card("open/data")
    hub.refuse["data_set_info"] = 500
    assert "open/data" not in card("open/data")


def test_figures_from_training_samples_stay_off_the_card(hub, run):
    report = write_report(run)
    report["conditions"]["source"] = "features"
    report["heads"][0]["acceptance_by_category"] = {"train": {"acceptance_length": 3}}
    (run.folder / "report.json").write_text(json.dumps(report))
    assert "measured on training samples" in command("push", run.head, REPO).output


def test_an_estimate_on_replies_that_are_not_the_targets_stays_off_the_card(hub, run):
    report = write_report(run) | {"foreign_sources": ["logs"]}
    (run.folder / "report.json").write_text(json.dumps(report))
    assert "not the target's own" in command("push", run.head, REPO).output
    card = hub.repos[REPO].files["README.md"].decode()
    assert "None were given" in card and "model-index" not in card


def test_the_card_says_why_a_figure_is_an_estimate(hub, run):
    report = write_report(run)
    assert "It is an estimate" not in api.push(run.head, REPO, dry_run=True).card
    report["conditions"]["source"] = "features"
    (run.folder / "report.json").write_text(json.dumps(report | {"estimate": True}))
    card = api.push(run.head, REPO, dry_run=True).card
    assert "It is an estimate, because the head drafted along stored replies" in card


def test_the_card_marks_the_command_of_an_engine_that_is_not_known_to_work(hub, tiny_target, tmp_path):
    saved_head(tiny_target("llama"), tmp_path / "head")
    card = api.push(tmp_path / "head", REPO, target=tiny_target("llama"), dry_run=True).card
    assert "SGLang (not known to work):" in card and "vllm serve" not in card


def test_the_card_gives_the_acceptance_of_each_mode_and_no_other_name(hub, run):
    report = write_report(run)
    modes = {"not thinking": 2.25, "thinking": 1.5, "SECRET": 3}
    by_mode = {mode: {"share": 1 / 3, "acceptance_length": length} for mode, length in modes.items()}
    report["heads"][0]["acceptance_by_mode"] = by_mode
    (run.folder / "report.json").write_text(json.dumps(report))
    card = api.push(run.head, REPO, dry_run=True).card
    rows = [line for line in card.splitlines() if line.startswith("| Acceptance length, ")]
    assert rows == ["| Acceptance length, thinking | 1.50 |", "| Acceptance length, not thinking | 2.25 |"]

    by_mode["thinking"]["acceptance_length"] = None  # no reply of that mode had a round
    (run.folder / "report.json").write_text(json.dumps(report))
    card = api.push(run.head, REPO, dry_run=True).card
    assert "length, not thinking" in card and "length, thinking" not in card


def test_the_card_gives_the_acceptance_with_images_and_without(hub, run):
    report = write_report(run)
    figures = {"with images": (1.5, [1.25, 1.75]), "without images": (2.25, None), "SECRET": (3, None)}
    report["heads"][0]["image_input"] = "vectors"
    report["heads"][0]["acceptance_by_images"] = {
        name: {"acceptance_length": length, "acceptance_interval": interval, "rounds": 9}
        for name, (length, interval) in figures.items()
    }
    (run.folder / "report.json").write_text(json.dumps(report))
    card = api.push(run.head, REPO, dry_run=True).card
    assert "| Input at an image | vectors |" in card
    assert [line for line in card.splitlines() if line.startswith("| Acceptance length, ")] == [
        "| Acceptance length, with images | 1.50 (95% interval 1.25 to 1.75) |",
        "| Acceptance length, without images | 2.25 |",
    ]


def test_adaptive_verification_is_a_second_command_with_its_condition(hub, run):
    report = write_report(run)
    report["heads"][0]["shape"] = asdict(TreeShape.of(3, verified=1))
    (run.folder / "report.json").write_text(json.dumps(report))
    command("push", run.head, REPO)
    plain, adaptive = card_of(hub).split("on Blackwell only")
    assert "vllm serve" in plain and "enable_adaptive_verification" not in plain
    assert adaptive.count("enable_adaptive_verification") == 1


@pytest.mark.parametrize("shape", [TreeShape.of(5, verified=1), TreeShape.of(5, 2, 8)])
def test_an_engine_that_cannot_draft_the_tuned_shape_gets_the_best_plain_chain(hub, run, shape):
    report = write_report(run)
    tried = [{"shape": asdict(each)} for each in (shape, TreeShape.of(2), TreeShape.of(5))]
    report["heads"][0] |= {"shape": asdict(shape), "tuning": tried}
    (run.folder / "report.json").write_text(json.dumps(report))
    command("push", run.head, REPO)
    plain = card_of(hub).partition("on Blackwell only")[0]
    assert '"num_speculative_tokens": 2}' in plain and '"max_draft_len": 2' in plain
    assert f"--speculative-num-steps {5 if shape.topk > 1 else 2} " in plain


def test_a_snapshot_in_the_hubs_cache_goes_by_its_hub_name():
    assert hub_name("/home/me/hub/models--moonshotai--Kimi-K2.5/snapshots/0a1b") == "moonshotai/Kimi-K2.5"
    assert [hub_name(name) for name in ("org/model", "data/rows.jsonl", "/org/model")] == [
        "org/model",
        None,
        None,
    ]


def test_a_categorys_name_stays_text_in_the_card(hub, run, tmp_path):
    names = ["<script>alert(1)</script>", "a | b [c](d)"]
    rows = [json.dumps({"prompt": "red fish", "category": name}) for name in names]
    (tmp_path / "questions.jsonl").write_text("\n".join(rows))
    write_report(run, prompts=tmp_path / "questions.jsonl")
    report = json.loads((run.folder / "report.json").read_text())
    report["conditions"]["prompts"] = "builtin:questions"  # only those categories are named
    (run.folder / "report.json").write_text(json.dumps(report))
    command("push", run.head, REPO)
    assert "&lt;script>alert(1)&lt;/script>" in card_of(hub)
    assert r"a \| b \[c\](d)" in card_of(hub)


@pytest.mark.slow
def test_results_of_another_head_or_of_older_weights_stay_off_the_card(hub, run, tmp_path):
    write_report(run)
    command("push", run.head, REPO)
    later = (run.folder / "report.json").stat().st_mtime + 1
    os.utime(run.head / "model.safetensors", (later, later))
    assert "The card has no results" not in command("push", run.head, REPO).output  # the digest still fits
    report = json.loads((run.folder / "report.json").read_text())
    del report["heads"][0]["digest"]  # as the first release wrote it
    (run.folder / "report.json").write_text(json.dumps(report))
    os.utime(run.folder / "report.json", (0, 0))
    assert "older than the weights" in command("push", run.head, REPO).output
    assert "acceptance.png" not in hub.repos[REPO].files

    saved_head(run.target, tmp_path / "other")
    write_report(run, tmp_path / "other")
    assert "no results for" in command("push", run.head, REPO).output
    assert "Acceptance length" not in card_of(hub)
    with pytest.raises(UserError, match="no results for"):
        command("push", run.head, REPO, "--report", run.folder / "report.json")


def test_a_dry_run_needs_no_token_and_sends_nothing(hub, run, monkeypatch):
    monkeypatch.delenv("HF_TOKEN")
    write_report(run)
    assert "model.safetensors" in command("push", run.head, REPO, "--dry-run").output
    assert hub.requests == []
    assert {path.name for path in (run.folder / "card").iterdir()} == {"README.md", "acceptance.png"}


def test_a_checkpoint_is_pushed_as_its_export_and_without_its_optimizer(hub, run):
    command("push", next((run.folder / "checkpoints").glob("step-*")), REPO, "--public")
    repo = hub.repos[REPO]
    assert (repo.private, set(repo.files)) == (False, {"config.json", "model.safetensors", "README.md"})
    assert repo.files["model.safetensors"] == (run.head / "model.safetensors").read_bytes()


@pytest.mark.parametrize(
    ("existing", "words"),
    [(Repo(False), "is public"), (Repo(True, {"model-00001-of-00002.safetensors": b""}), "other weights")],
)
def test_a_repository_that_is_public_or_holds_another_model_is_left_alone(hub, run, existing, words):
    hub.repos[REPO] = existing
    with pytest.raises(UserError, match=words):
        command("push", run.head, REPO)
    assert existing.commits == 0


def test_a_faulty_head_is_pushed_only_on_request_and_its_card_says_so(hub, run):
    edit_config(run.head, model_type="deepseek_v3")
    with pytest.raises(UserError, match="MTP"):
        command("push", run.head, REPO)
    assert hub.repos == {}
    command("push", run.head, REPO, "--allow-faults")
    assert "Refused by vLLM" in card_of(hub)
    assert "vllm serve" not in card_of(hub)


@pytest.mark.parametrize("step", ["create", "upload", "commit"])
def test_a_failed_push_loses_nothing_and_its_advice_finishes_it(hub, run, step):
    recipe, before = load_recipe(run.recipe, [f"hub.repo={REPO}", "hub.license=mit"]), contents(run.folder)
    hub.refuse[step] = 403
    with pytest.raises(UserError, match="The head is safe") as failure:
        after_training(recipe)
    assert contents(run.folder) == before
    assert not any(repo.files for repo in hub.repos.values())
    hub.refuse.clear()
    command(*str(failure.value).split("again: eagle3-mla ")[1].split())
    assert (hub.repos[REPO].commits, ModelCard(card_of(hub)).data.license) == (1, "mit")


def test_the_advice_after_a_failed_dry_run_sends_nothing_either(hub, run):
    (run.folder / "report.json").write_text("{}")
    with pytest.raises(UserError, match="not a report") as failure:
        after_training(load_recipe(run.recipe, [f"hub.repo={REPO}", "hub.dry_run=true"]))
    (run.folder / "report.json").unlink()
    command(*str(failure.value).split("again: eagle3-mla ")[1].split())
    assert hub.requests == []


def check_recipe(run, *overrides):
    recipe = load_recipe(run.recipe, overrides)
    target = ModelWeights(recipe.target.model)
    before_training(recipe, head_config(recipe, target), target.config)


@pytest.mark.parametrize(
    ("token", "repo", "words"),
    [
        (None, REPO, "no Hub token"),
        ("hf_wrong", REPO, "does not accept"),
        (READ_TOKEN, REPO, "only read"),
        (WRITE_TOKEN, "strangers/head", "not to strangers"),
        (WRITE_TOKEN, "acme/a--b", "not a repository name"),
        (WRITE_TOKEN, "head", "ORG/NAME"),
    ],
)
def test_credentials_that_cannot_push_are_found_before_training(hub, run, monkeypatch, token, repo, words):
    monkeypatch.setenv("HF_TOKEN", token or "")
    with pytest.raises(UserError, match=words):
        check_recipe(run, f"hub.repo={repo}")
    assert hub.repos == {}


def test_a_hub_out_of_reach_does_not_stop_training(hub, run, monkeypatch, capsys):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{closed.getsockname()[1]}")
        check_recipe(run, f"hub.repo={REPO}")
    assert "Training goes on" in capsys.readouterr().err


def test_a_recipe_with_a_hub_section_pushes_its_results_after_training(hub, run, capsys):
    check_recipe(run, f"hub.repo={REPO}")
    assert (capsys.readouterr().err, hub.repos) == ("", {})
    report = write_report(run)
    after_training(load_recipe(run.recipe))
    assert ("vllm serve" in capsys.readouterr().out, hub.repos) == (True, {})
    after_training(load_recipe(run.recipe, [f"hub.repo={REPO}"]))
    assert f"{report['acceptance_length']:.2f}" in card_of(hub)


def test_a_recipe_whose_head_engines_refuse_is_flagged_in_one_line(run, tiny_target, tmp_path, capsys):
    check_recipe(run, f"target.model={tiny_target('llama')}")
    (line,) = [line for line in capsys.readouterr().err.splitlines() if line.startswith("Warning")]
    assert "stock vLLM serves an MLA head only beside an MLA target" in line

    saved_head(run.target, tmp_path / "odd")
    edit_config(tmp_path / "odd", kv_lora_rank=64)
    check_recipe(run, f"draft.init_from={tmp_path / 'odd'}")
    assert "decode kernels" in capsys.readouterr().err


def test_a_damaged_head_is_not_pushed(hub, run):
    flip_a_bit(run.head / "model.safetensors", -9)
    with pytest.raises(UserError, match="is not as it was written"):
        api.push(run.head, REPO)
    assert not hub.repos


def test_a_push_compares_what_arrived(hub, run):
    class Lossy(dict):
        def __setitem__(self, name, content):
            super().__setitem__(name, content[:-1] + bytes([content[-1] ^ 1]))

    hub.blobs = Lossy()
    with pytest.raises(UserError, match=r"model\.safetensors"):
        api.push(run.head, REPO)


def test_a_download_is_compared_with_the_hubs_hashes_and_fetched_again(hub, run):
    api.push(run.head, REPO)
    weights = Path(snapshot_download(REPO)) / "model.safetensors"
    assert (found := api.verify(REPO)).sound and not found.unverified
    flip_a_bit(weights, -9)
    assert [damage.file for damage in api.verify(REPO).damaged] == [str(weights)]
    assert api.verify(REPO, repair=True).sound
    assert weights.read_bytes() == (run.head / "model.safetensors").read_bytes()
