"""Pilots on a tiny target, and the runs that follow them."""

import itertools
import json
import shutil
from collections import Counter
from unittest import mock

import numpy as np
import pytest
from typer.testing import CliRunner

from eagle3_mla.cli import api
from eagle3_mla.cli.main import app
from eagle3_mla.data.capture.backends import streamed
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.stores.tokens import SPLITS, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.serving_eval.forecast.plot import pilot_figure, pilot_plot
from eagle3_mla.train.step.trainer import Trainer
from tests.fixtures.chats import write_rows
from tests.fixtures.damage import contents
from tests.fixtures.faults import before_step, pilot_in_place_of_training, sigterm
from tests.fixtures.image_rows import asked_about
from tests.fixtures.jobs import Job
from tests.fixtures.kimi_k3 import save_k3
from tests.fixtures.random_heads import write_conversations
from tests.fixtures.vision_targets import picture, vision_target
from tests.stand_ins.chat_server import chat_server, echo

SMALL = ("train.steps=null", "train.epochs=1", "train.batch_labels=100", "train.pack_rows=4096")
SMALL += ("train.save_every=100", "data.held_out=0.2", "train.eval_samples=10")
REGENERATE = ("data.regenerate.backend=local", "data.regenerate.max_new_tokens=6", "train.batch_labels=16")


@pytest.fixture(scope="module", autouse=True)
def no_plot():
    with mock.patch("eagle3_mla.cli.pilot.pilot.pilot_plot", lambda *_: b""):
        yield


@pytest.fixture(scope="module")
def piloted(job_recipe, tmp_path_factory):
    """A job whose pilot has finished, and the result. Tests share it: copy before changing."""
    folder = tmp_path_factory.mktemp("piloted")
    data = write_conversations(folder / "data.jsonl", 80)
    job = Job(job_recipe, folder / "run", (*SMALL, f"data.path={data}"))
    return job, api.pilot(job.recipe, share=0.25)


@pytest.fixture
def job(piloted, tmp_path):
    return Job(piloted[0].recipe_file, tmp_path / "run", piloted[0].overrides)


@pytest.fixture
def captured(monkeypatch):
    """How often the target has run on each sample."""
    counts = Counter()
    run = ResidentBackend.run

    def counting(self, samples, advance):
        counts.update(sample.tokens.tobytes() for sample in samples)
        return run(self, samples, advance)

    monkeypatch.setattr(ResidentBackend, "run", counting)
    return counts


def texts(folder, split):
    return {sample.tokens.tobytes() for sample in TokenStore(folder)[split]}


def parts_of(job):
    folders = sorted((job.folder / "pilot/parts").iterdir(), key=lambda folder: int(folder.name))
    return [texts(folder / "tokens", "train") for folder in folders]


def assert_within_the_runs_split(job):
    pilot = job.folder / "pilot/captured/tokens"
    assert len(texts(pilot, "held_out")) >= 8
    assert texts(pilot, "held_out") <= texts(job.folder / "tokens", "held_out")
    assert texts(pilot, "train") < texts(job.folder / "tokens", "train")


def test_it_measures_nested_parts_and_predicts_more_data(piloted):
    job, result = piloted
    parts = parts_of(job)
    assert len(parts) == 4 and parts[0] < parts[1] < parts[2] < parts[3]
    whole = TokenStore(job.folder / "pilot/tokens")["train"].labels.sum()
    assert result.whole.supervised_tokens == whole
    assert result.parts[-1].supervised_tokens == pytest.approx(whole / 4, rel=0.1)
    assert {1, 2, 10} < {each.times for each in result.predictions}
    assert np.all(np.diff([each.gpu_hours for each in result.predictions]) > 0)
    assert {path.name for path in job.folder.iterdir()} == {"pilot", "features"}
    assert api.status(job.folder).state == "finished"
    assert CliRunner().invoke(app, ["status", str(job.folder)]).output.startswith("The pilot in ")


@pytest.mark.slow
def test_a_parts_length_is_what_eval_accept_measures(piloted, job):
    job = job.but("train.epochs=6")
    result = api.pilot(job.recipe, share=0.25)
    api.run_stage(job.recipe, "capture")
    (head,) = (job.folder / f"pilot/parts/{result.parts[-1].supervised_tokens}/checkpoints").glob("step-*")
    report = api.evaluate(head, features=[job.folder], depth=2, limit=10)
    assert result.parts[-1].acceptance_length.estimate == pytest.approx(
        report.heads[0].overall.acceptance.length
    )
    assert len({part.acceptance_length.estimate for part in result.parts}) > 1


@pytest.mark.parametrize(
    "mode",
    [
        ["capture.mode=stored"],
        pytest.param(["capture.mode=rolling", "capture.disk_gb=0.002"], marks=pytest.mark.slow),
        pytest.param(["capture.mode=online"], marks=pytest.mark.slow),
    ],
)
def test_the_run_captures_only_what_the_pilot_has_not(job, captured, mode):
    job = job.but(*mode)
    api.pilot(job.recipe, share=0.25)
    of_pilot = texts(job.folder / "pilot/captured/tokens", "train") | texts(
        job.folder / "pilot/captured/tokens", "held_out"
    )
    assert [captured[text] for text in of_pilot] == [1] * len(of_pilot)
    assert len(captured) <= len(of_pilot) + 1  # the capture check has a text of its own
    job.run()
    assert_within_the_runs_split(job)
    every = texts(job.folder / "tokens", "train") | texts(job.folder / "tokens", "held_out")
    assert {captured[text] for text in every} == {1}


@pytest.mark.slow
def test_a_run_after_a_pilot_has_the_answers_that_it_would_have_had_alone(job, captured):
    job = job.but(*REGENERATE, "data.regenerate.record_features=true")
    api.pilot(job.recipe, share=0.25)
    api.run_stage(job.recipe, "capture")
    assert_within_the_runs_split(job)
    assert sum(captured[text] for text in texts(job.folder / "tokens", "train")) < 20  # most were recorded
    alone = job.but(folder="alone")
    api.run_stage(alone.recipe, "prepare")
    for split in SPLITS:
        assert texts(alone.folder / "tokens", split) == texts(job.folder / "tokens", split)


@pytest.mark.slow
def test_self_prompts_that_only_the_largest_part_has_correct_the_level(job, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    numbers = itertools.count()
    with chat_server() as server:
        server.respond = lambda body: (
            echo(body)
            if "messages" in body
            else {"choices": [{"text": f" {next(numbers)}", "finish_reason": "stop"}]}
        )
        settings = f"data.regenerate.url={server.url}", "data.regenerate.concurrency=1", "data.path=[]"
        job = job.but(*settings, "data.regenerate.self_prompts=160", "data.held_out=0.3")
        result = api.pilot(job.recipe, share=0.25)
    assert len(server.requests) == 2 * 40
    folder = job.folder / f"pilot/parts/{result.parts[-2].supervised_tokens}"
    counts = [json.loads((folder / f"{split}_counts.json").read_text())["counts"] for split in SPLITS]
    assert 0 < len(counts[0]) <= len(parts_of(job)[-1] - parts_of(job)[-2])
    tokens, rounds = np.concatenate(counts).sum(0)
    assert result.parts[-2].acceptance_length.estimate == pytest.approx(tokens / rounds)


def test_a_finished_run_lends_its_answers_and_features_and_stays_as_it_is(job, captured, monkeypatch):
    job = job.but(*REGENERATE).run()
    before = contents(job.folder)
    captured.clear()
    monkeypatch.setattr("eagle3_mla.data.regenerate.local.answer_locally", None)
    api.pilot(job.recipe, share=0.25)
    assert not captured
    with pytest.raises(UserError, match=f"also the features of {job.folder}"):
        api.pilot(job.but("capture.dtype=float32").recipe, share=0.25, overwrite=True)
    assert before.items() <= contents(job.folder).items()


@pytest.mark.slow
def test_a_pilots_features_do_not_keep_its_run_from_replacing_them(job):
    api.pilot(job.recipe, share=0.25)
    changed = job.but("capture.dtype=float32").recipe
    with pytest.raises(UserError, match="pass --overwrite"):
        api.run_stage(changed, "capture")
    api.run_stage(changed, "capture", overwrite=True)


def test_a_stopped_pilot_resumes_to_the_same_result_and_a_finished_one_trains_nothing(piloted, job, captured):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        before_step(sigterm, [piloted[1].parts[-1].steps - 1], patch=patch.setattr)
        api.pilot(job.recipe, share=0.25)
    assert (api.status(job.folder).state, api.status(job.folder).stage) == ("stopped", "pilot")
    captured.clear()
    assert api.pilot(job.recipe, share=0.25).predictions == piloted[1].predictions
    with (
        mock.patch.object(Trainer, "step", None),
        mock.patch("eagle3_mla.cli.pilot.measuring.evaluate_text", None),
    ):
        priced = api.pilot(job.recipe, share=0.25, hardware="2xH100", price=3)
    assert priced.whole.cost == pytest.approx(3 * 2 * priced.whole.hours)
    assert not captured


@pytest.mark.slow
def test_other_training_settings_are_refused_until_overwrite(job):
    api.pilot(job.recipe, share=0.25)
    before = contents(job.folder / "pilot/parts")
    changed = job.but("train.weight_decay=0.1").recipe
    with pytest.raises(UserError, match=r"train\.weight_decay was 0.* --overwrite"):
        api.pilot(changed, share=0.25)
    assert contents(job.folder / "pilot/parts") == before
    api.pilot(changed, share=0.25, overwrite=True)
    assert contents(job.folder / "pilot/parts") != before


@pytest.mark.slow
def test_a_fixed_number_of_steps_is_shared_out_by_size(job):
    result = api.pilot(job.but("train.steps=24", "train.batch_labels=50").recipe, share=0.25)
    assert result.parts[-1].steps == pytest.approx(6, abs=1)


def test_a_fine_tune_starts_from_the_served_head_on_text_that_it_has_not_seen(job, monkeypatch, capsys):
    figures = []
    monkeypatch.setattr(
        "eagle3_mla.cli.pilot.pilot.pilot_plot", lambda *given: figures.append(pilot_figure(*given)) or b""
    )
    served = job.but("data.held_out=0", "data.max_rows=20", folder="served").run()
    job = job.but(f"draft.init_from={served.folder}", "train.eval_samples=30", "data.held_out=0.3")
    result = api.pilot(job.recipe, share=0.25)
    api.run_stage(job.recipe, "capture")
    unseen = texts(job.folder / "tokens", "held_out") - texts(served.folder / "tokens", "train")
    assert len(unseen) < len(texts(job.folder / "pilot/captured/tokens", "held_out"))
    report = api.evaluate(served.folder, features=[job.folder], depth=2)
    assert result.start.estimate == pytest.approx(report.heads[0].overall.acceptance.length)
    assert result.whole.gain.low >= 0
    printed = " ".join(capsys.readouterr().out.split())
    assert result.start_speedup.as_speedup().split()[0] in printed and "Advice: " in printed
    levels = {line.get_label(): line.get_ydata()[0] for line in figures[0].axes[1].lines}
    assert (levels["No head"], levels["The starting head"]) == (1, result.start_speedup.estimate)
    assert "95% interval of the gain" in [text.get_text() for text in figures[0].legends[0].get_texts()]


def test_a_block_head_of_a_streamed_target_reads_the_weights_once(job):
    block = ("draft.kind=dspark", "draft.layers=1", "draft.block_drafts=3", "capture.backend=streamed")
    with mock.patch.object(streamed, "stream_layers", wraps=streamed.stream_layers) as passes:
        result = api.pilot(job.but(*block, "capture.mode=online").recipe, share=0.25)
    assert (passes.call_count, result.depth) == (1, 3)


@pytest.mark.slow
def test_the_default_share_shrinks_to_the_disk_budget_and_a_given_one_is_refused(job, tmp_path, capsys):
    data = write_conversations(tmp_path / "more.jsonl", 400)
    job = job.but(f"data.path={data}", "capture.mode=rolling", "capture.disk_gb=0.0005")
    with pytest.raises(UserError, match=r"has room for 500.0 kB\. Lower --share"):
        api.pilot(job.recipe, share=0.125)
    api.pilot(job.recipe)
    assert "takes --share 0.0625" in capsys.readouterr().out
    assert sum(path.stat().st_size for path in (job.folder / "features").glob("*.safetensors")) < 5e5


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ([], {"share": 8}, "--share is 8"),
        ([], {"price": float("nan")}, "--price is nan"),
        ([], {"hardware": "8xZ1"}, "Z1"),
        ([], {"serve_on": "Z1"}, "Z1"),
        ([], {"share": 0.001}, "Raise --share"),
        (["train.batch_labels=512"], {"share": 0.25}, "for 1, 1, 1, 1 step.* from 512 to 55 "),
        (["train.batch_labels=200"], {"share": 0.25}, "for 1, 1, 1, 2 step"),
        (["data.held_out=0"], {}, "needs 8 held-out conversations"),
        (["data.held_out=0", *REGENERATE], {}, "needs 8 held-out conversations"),
    ],
)
def test_a_pilot_that_could_say_nothing_is_refused_before_the_target_runs(job, settings, options, message):
    with pytest.raises(UserError, match=message):
        api.pilot(job.but(*settings).recipe, **options)
    assert not list(job.folder.glob("features/*.safetensors")) and not (job.folder / "pilot/answers").exists()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero2"])
def test_two_ranks_find_what_one_does(piloted, job, backend):
    first, second = job.start(2, backend, pilot_in_place_of_training).wait()
    parts = json.loads((job.folder / "pilot/result.json").read_text())["parts"]
    lengths = [part.acceptance_length.estimate for part in piloted[1].parts]
    assert [part["acceptance_length"]["estimate"] for part in parts] == pytest.approx(lengths, abs=0.01)
    assert "Expected" in first and "Expected" not in second


@pytest.mark.slow
@pytest.mark.parametrize("answers", [(), REGENERATE])
def test_rows_with_images_are_part_of_a_pilot(job, tmp_path, tmp_path_factory, captured, answers):
    rows = [asked_about(picture(seed), f"Is it {seed}?", "It is, I think.") for seed in range(48)]
    target = vision_target(tmp_path_factory, "kimi-k2.5")
    data = write_rows(tmp_path / "pictures.jsonl", rows)
    job = job.but(f"target.model={target.folder}", f"data.path={data}", *answers, "train.batch_labels=12")
    api.pilot(job.recipe, share=0.25)
    assert TokenStore(job.folder / "pilot/captured/tokens")["train"].image_counts.all()
    api.run_stage(job.recipe, "capture")
    assert_within_the_runs_split(job)
    assert {captured[text] for text in texts(job.folder / "tokens", "train")} == {1}


@pytest.mark.slow
def test_a_target_whose_decoding_is_not_modelled_gets_no_speedup(job, tmp_path):
    save_k3(tmp_path / "k3")
    result = api.pilot(
        job.but(f"target.model={tmp_path / 'k3'}", "target.trust_remote_code=true").recipe, share=0.25
    )
    assert result.whole.speedup is None and result.whole.gpu_hours > 0
    assert any("no estimate of the speedup" in note for note in result.notes)


def test_the_command_prints_draws_and_writes_its_result(piloted, tmp_path, monkeypatch):
    monkeypatch.setattr("eagle3_mla.cli.pilot.pilot.pilot_plot", pilot_plot)
    job = piloted[0].but(folder="copy")
    shutil.copytree(piloted[0].folder, job.folder)
    options = [
        "--share",
        "0.25",
        "--serve-on",
        "2xB200",
        "--price",
        "2",
        "--json",
        str(tmp_path / "pilot.json"),
    ]
    printed = CliRunner().invoke(app, ["pilot", *job.arguments, *options], catch_exceptions=False).output
    written = json.loads((tmp_path / "pilot.json").read_text())
    assert written == json.loads((job.folder / "pilot/result.json").read_text())
    (whole,) = (each for each in written["predictions"] if each["is_whole"])
    assert "{estimate:.2f} ({low:.2f} to {high:.2f})".format(**whole["acceptance_length"]) in printed
    assert "{low:.2f}x to {high:.2f}x".format(**whole["speedup"]) in printed
    assert "serving on 2 x B200" in printed
    assert (job.folder / "pilot/curve.png").read_bytes().startswith(b"\x89PNG")
