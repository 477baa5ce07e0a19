"""Whether a head may ship: `push`, `hub.repo`, `check`, the report and the card give one answer."""

import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from eagle3_mla.cli import api
from eagle3_mla.cli.pipeline import report
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.hub import HubSettings
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.serving_eval.publish import gate
from eagle3_mla.train import loop
from tests.fixtures import faults
from tests.fixtures.other_trainers_heads import edit_config, saved_head
from tests.fixtures.servable_targets import command, finished_run
from tests.stand_ins.hub import stand_in_hub

pytestmark = pytest.mark.integration

REPO = "acme/head"


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    with stand_in_hub(monkeypatch, tmp_path / "hf") as hub:
        yield hub


@pytest.fixture
def run(tmp_path_factory):
    return finished_run(tmp_path_factory)


def train(run, *overrides):
    """A run in run/ that has the finished run's answers."""
    if not Path("run").exists():
        for part in ("answers", "defaults"):  # without the second, it would count as an earlier release's run
            shutil.copytree(run.folder / part, Path("run", part))
    return command("train", run.recipe, "output_dir=run", *overrides)


def card_of(hub):
    return hub.repos[REPO].files["README.md"].decode()


def test_a_fine_tune_that_beats_its_start_is_pushed_also_once_the_evidence_is_deleted(hub, run, monkeypatch):
    saved_head(run.target, Path("start"))
    train(run, "draft.init_from=start", "train.steps=30", "data.held_out=0.5", f"hub.repo={REPO}")
    assert "its verdict against that head is `better`" in card_of(hub)
    for folder in ("start", "run/features"):
        shutil.rmtree(folder)
    api.push(api.export("run", dtype="float16").folder, REPO)
    assert hub.repos[REPO].commits == 2

    # The verdict is about those weights alone, and without the record nothing says that there was one.
    with pytest.raises(UserError, match="`unclear`"):
        api.push(api.export("run", "pruned", vocab_size=90).folder, REPO)
    Path("run/manifest.json").unlink()
    for head in ("run/head", api.export("run/head", "unrecorded", target=run.target).folder):
        with pytest.raises(UserError, match="record is gone"):
            api.push(head, REPO, target=run.target)


def test_a_fine_tune_that_does_not_beat_its_start_leaves_the_served_head_alone(hub, run):
    api.push(run.head, REPO)
    served = dict(hub.repos[REPO].files)
    worse = [f"draft.init_from={run.head}", "train.steps=2", "train.learning_rate=1", f"hub.repo={REPO}"]
    with pytest.raises(UserError, match="nothing can show that"):
        train(run, *worse, "data.held_out=0")
    with pytest.raises(UserError, match="is not pushed"):
        train(run, *worse)
    with pytest.raises(UserError, match="--any-verdict"):
        api.push("run/checkpoints/step-00000002", REPO, allow_faults=True)
    assert hub.repos[REPO].files == served
    train(run, *worse, "hub.any_verdict=true")
    assert "has not been shown to beat" in card_of(hub)


@pytest.mark.parametrize("verdict", ["mixed", "worse", "unclear"])
def test_only_better_ships_so_a_gain_with_a_fall_on_one_source_does_not(run, verdict):
    decision = gate.decide(run.head, str(run.target))
    assert not replace(decision, verdict="better").objections(HubSettings())
    assert f"`{verdict}`" in replace(decision, verdict=verdict).objections(HubSettings())[0]


def test_a_capture_that_failed_its_check_shows_everywhere(hub, run, monkeypatch):
    wrong = ["train.steps=1", "capture.max_perplexity=1", "capture.implausible=warn", "train.start=random"]
    assert "not fit to ship" in train(run, *wrong).output
    monkeypatch.setattr(report, "decoding_obstacle_here", lambda *_: "a quick report is wanted")
    api.run_stage(api.load_recipe(run.recipe, ["output_dir=run", *wrong]), "report")
    assert not json.loads(Path("run/report.json").read_text())["gate"]["may_ship"]
    assert "failed its check" in Path("run/report.html").read_text()
    assert "failed its check" in api.evaluate("run", features=["run"], limit=2).notes[0]

    shutil.rmtree("run/features")
    assert "only the head is written" in train(run, *wrong, "train.export_dtype=float32").output
    assert find_origin("run").review.capture_problem
    for head in ("run", api.export("run").folder):
        assert not api.check(head, measure=False).sound
        with pytest.raises(UserError, match="failed its check"):
            api.push(head, REPO)
    api.push("run", REPO, allow_faults=True)
    assert "**Warning:** The head was trained on a capture that failed its check" in card_of(hub)


def test_an_edited_config_gets_no_fresh_checksums_but_through_a_repair(hub, run):
    head = shutil.copytree(run.head, Path("head"))
    edit_config(head, rope_theta=777)
    with pytest.raises(UserError, match="was edited"):
        api.export(head, "out", target=run.target)
    with pytest.raises(UserError, match="was edited"):
        api.push(head, REPO, target=run.target)
    assert not Path("out").exists()
    api.export(head, "out", target=run.target, rope_theta=10000)
    assert find_origin("out").repairs == ("--rope-theta", "10000")


def test_no_push_follows_a_signal_in_the_last_evaluation(hub, run, monkeypatch):
    measure = loop.measure_held_out
    monkeypatch.setattr(loop, "measure_held_out", lambda *given: faults.sigterm() or measure(*given))
    try:
        status = train(run, "train.steps=1", "train.start=random", f"hub.repo={REPO}").exit_code
    except SystemExit as stopped:
        status = stopped.code
    assert status == 143 and REPO not in hub.repos


def test_a_run_that_could_not_push_its_head_does_not_begin(hub, run):
    saved_head(run.target, Path("odd"))
    edit_config(Path("odd"), kv_lora_rank=64)
    with pytest.raises(UserError, match="would refuse this head"):
        train(run, "draft.init_from=odd", f"hub.repo={REPO}")
    assert not Path("run/tokens").exists()


def test_a_wrong_repair_is_found_by_measurement(hub, run, monkeypatch):
    api.export(run.head, "out", aux_layers=[2, 3, 4])
    with pytest.raises(UserError, match="fit other settings"):
        api.push("out", REPO)
    monkeypatch.setattr(gate, "check_acceptance", lambda *_: pytest.fail("a run's own head was measured"))
    api.push(run.head, REPO)


def another_target(run):
    """With the embedding of the run's."""
    other = shutil.copytree(run.target, Path("other"))
    for path in other.glob("*.safetensors"):
        tensors = {name: -tensor if "o_proj" in name else tensor for name, tensor in load_file(path).items()}
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path, {"format": "pt"})
    return other


def test_another_target_with_the_same_embedding_is_named_and_an_export_does_not_hide_it(hub, run):
    other = another_target(run)
    checkpoint = next(run.folder.glob("checkpoints/step-*"))
    exported = api.export(checkpoint, "out", target=other)
    assert not exported.check.sound and not api.check(run.head, target=other, measure=False).sound
    with pytest.raises(UserError, match="not the target that the head was trained for"):
        api.push("out", REPO)
    assert api.check("out", target=run.target, measure=False).sound


def test_another_programs_paths_and_metadata_are_not_published(hub, run):
    head = shutil.copytree(run.head, Path("head"))
    edit_config(head, _name_or_path="/home/SECRET/target")
    tensors = {name: tensor.clone() for name, tensor in load_file(head / "model.safetensors").items()}
    save_file(tensors, head / "model.safetensors", {"format": "pt", "data": "SECRET.jsonl"})
    with pytest.raises(UserError, match=r"_name_or_path in config\.json, the metadata of the weights"):
        api.push(head, REPO, target=run.target)
    api.export(head, "out", target=run.target)
    assert not any(
        b"SECRET" in Path("out", name).read_bytes() for name in ("config.json", "model.safetensors")
    )


def test_a_path_in_the_index_of_a_sharded_head_is_not_published(hub, run, monkeypatch):
    monkeypatch.setattr(gate, "check_acceptance", lambda *_: pytest.fail("no fault was found"))
    head = shutil.copytree(run.head, Path("head"))
    shard = (head / "model.safetensors").rename(head / "model-00001-of-00001.safetensors")
    weight_map = dict.fromkeys(load_file(shard), shard.name)
    index = {"metadata": {"data": "/home/SECRET/rows"}, "weight_map": weight_map}
    (head / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match=r"data in model\.safetensors\.index\.json"):
        api.push(head, REPO, target=run.target)


def test_a_head_that_could_not_be_measured_is_pushed_with_a_warning_on_its_card(hub, run):
    head = shutil.copytree(run.head, Path("head"))
    api.push(head, REPO, target=run.target)
    assert "not measured" not in card_of(hub)
    Path("bare").mkdir()
    shutil.copy(run.target / "config.json", "bare")
    assert "Acceptance was not measured" in command("push", head, REPO, "--target", "bare").output
    assert "**Warning:** Whether these weights fit their config was not measured" in card_of(hub)


def test_a_valid_head_that_drafts_nothing_is_called_that(hub, run):
    saved_head(run.target, Path("untrained"))
    assert api.check("untrained", target=run.target, limit=4).sound
    assert "Hardly any draft" in command("push", "untrained", REPO, "--target", run.target).output


def test_the_card_takes_no_figures_that_were_measured_beside_another_target(hub, run):
    other = another_target(run)
    settings = {"limit": 2, "max_new_tokens": 8, "timed": 0}
    api.evaluate(run.head, target=other, json_file="report.json", **settings)
    with pytest.raises(UserError, match="beside another target"):
        api.push(run.head, REPO, report="report.json")

    earlier = json.loads(Path("report.json").read_text())
    del earlier["target_fingerprint"]  # as the releases wrote it
    Path("report.json").write_text(json.dumps(earlier))
    with pytest.raises(UserError, match="beside another target"):
        api.push(run.head, REPO, report="report.json")
    earlier["conditions"]["target"] = str(run.target)
    Path("report.json").write_text(json.dumps(earlier))
    assert "Acceptance length" in api.push(run.head, REPO, report="report.json").card

    api.evaluate(run.head, target=shutil.copytree(run.target, "same"), json_file="report.json", **settings)
    assert "Acceptance length" in api.push(run.head, REPO, report="report.json").card


def test_the_card_says_whether_the_head_trained_on_the_questions(hub, run):
    def card(head, **settings):
        settings |= {"target": run.target, "max_new_tokens": 8, "timed": 0}
        api.evaluate(head, json_file="report.json", **settings)
        return api.push(run.head, REPO, report="report.json").card

    seen = card(run.head, prompts=run.prompts)
    count = len(TokenStore(run.folder / "tokens")["train"])
    assert f"**Warning:** The head was trained on {count} of these 24" in seen and "model-index" not in seen
    unseen = card(run.head, limit=2)
    assert not re.search("trained on (this text|[0-9]+ of these)", unseen) and "model-index" in unseen
    assert "trained on this text is not known" in card(shutil.copytree(run.head, "copy"), limit=2)
