"""`status` tells the truth about runs that go on, stop, fail, die and finish."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from typer.testing import CliRunner

from eagle3_mla import console
from eagle3_mla.cli import api
from eagle3_mla.cli.main import app
from eagle3_mla.cli.status.launch_record import BEAT_SECONDS, LaunchRecord
from eagle3_mla.data.providers.rolling import RollingProvider
from eagle3_mla.output_lock import output_lock
from eagle3_mla.recipe.schema import RunFolder
from tests.fixtures import faults
from tests.fixtures.small_recipes import files
from tests.fixtures.stored_runs import unpack


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def fail(*_):
    raise ValueError("no good")


def test_a_run_is_running_in_its_windows_and_then_finished(job, monkeypatch, tmp_path):
    seen = []
    faults.before_step(lambda *_: seen.append(api.status(job.folder)), range(1, 7), patch=monkeypatch.setattr)
    captures = []
    acquire = RollingProvider.acquire
    monkeypatch.setattr(RollingProvider, "acquire", lambda *given: (captures.append(1), acquire(*given)))
    job.but(
        "capture.mode=rolling", "capture.disk_gb=0.0002", "capture.shard_tokens=40", "train.batch_labels=50"
    ).run()
    assert {(found.state, found.stage, found.total_steps) for found in seen} == {("running", "train", 6)}
    assert [found.step for found in seen] == [0, 1, 2, 3, 4, 5]
    assert [found.saved_step for found in seen][-1] >= 4
    assert sorted({found.window for found in seen}) == list(range(1, len(captures) + 1))
    assert seen[0].windows == len(captures) > 1
    assert [found.acceptance and found.acceptance.step for found in seen] == [None, None, 2, 2, 4, 4]

    before = files(job.folder)
    result = CliRunner().invoke(app, ["status", str(job.folder), "--json", str(tmp_path / "status.json")])
    written = json.loads((tmp_path / "status.json").read_text())
    assert (result.exit_code, written["state"], written["step"]) == (0, "finished", 6)
    assert written["acceptance_length"] == job.metrics("acceptance_length")[-1]["acceptance_length"]
    assert f"for a chain of {job.recipe.train.ttt_steps} at step 6" in result.stdout
    assert "finished" in result.stdout and files(job.folder) == before


def test_a_failure_stands_until_the_run_goes_on_and_a_refusal_is_none(job, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ValueError, match="no good"):
        faults.before_step(fail, [3], patch=patch.setattr)
        job.run()
    with pytest.raises(api.UserError, match="belong to another run"):
        job.but("train.steps=7").run()
    found = api.status(job.folder)
    assert (found.state, found.stage, found.step, found.error) == (
        "failed",
        "train",
        2,
        "ValueError: no good",
    )
    faults.stop_at(job, 4)
    found = api.status(job.folder)
    assert (found.state, found.saved_step, found.error) == ("stopped", 4, None)


def test_a_first_launch_that_fails_says_why_and_one_that_only_prepares_has_not_finished(job, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"messages": []}\n')
    with pytest.raises(api.UserError) as refused:
        api.run_stage(job.but(f"data.path={tmp_path / 'bad.jsonl'}").recipe, "prepare")
    found = api.status(job.folder)
    assert (found.state, found.stage, found.error) == ("failed", "prepare", str(refused.value))
    api.run_stage(job.recipe, "prepare")
    assert (api.status(job.folder).state, api.status(job.folder).stage) == ("stopped", "prepare")


def test_a_killed_run_is_stopped(job):
    job.start(fault=partial(faults.before_step, die, [4])).wait(-9)
    found = api.status(job.folder)
    assert (found.state, found.stage, found.step, found.saved_step) == ("stopped", "train", 3, 2)
    assert (found.process, found.seconds_left) == (None, None)


@pytest.mark.parametrize(
    ("action", "rank", "statuses", "state", "error"),
    [
        (fail, 1, (1, 1), "failed", "(rank 1) ValueError: no good"),
        pytest.param(die, 0, (-9, 1), "stopped", None, marks=pytest.mark.slow),
    ],
)
def test_among_ranks_the_cause_counts_and_not_the_lost_contact(job, action, rank, statuses, state, error):
    job.start(2, fault=partial(faults.before_step, action, [3], rank)).wait(*statuses)
    assert (api.status(job.folder).state, api.status(job.folder).error) == (state, error)


def test_the_time_left_is_that_of_the_bar_of_the_whole_stage(tmp_path):
    record = LaunchRecord(RunFolder(tmp_path))
    with record.locked():
        for title, expected in (("Training", 600), ("Fitting the first weights", None)):
            with console.progress(title, 10, "steps") as bar:
                bar.seconds_left = lambda: 600
                record.enter("train")
                assert api.status(tmp_path).seconds_left == (expected and pytest.approx(expected, abs=5))


@pytest.mark.slow
def test_the_heartbeat_goes_on_while_the_run_is_busy(tmp_path):
    with LaunchRecord(RunFolder(tmp_path)).locked(), console.progress("Capture", 10, "tokens") as bar:
        bar.advance(3)
        time.sleep(BEAT_SECONDS + 1)
        assert [(task.title, task.share_done) for task in api.status(tmp_path).tasks] == [("Capture", 0.3)]


@pytest.mark.parametrize(("age", "state"), [(5, "running"), (300, "stopped")])
def test_a_node_whose_lock_is_not_seen_here_runs_while_it_is_heard_from(tmp_path, monkeypatch, age, state):
    with monkeypatch.context() as patch:
        patch.setattr("socket.gethostname", lambda: "another-node")
        with LaunchRecord(RunFolder(tmp_path / "there")).locked():
            shutil.copytree(tmp_path / "there", tmp_path / "here")  # the files, without the lock
    later = time.time() + age
    monkeypatch.setattr(time, "time", lambda: later)
    assert api.status(tmp_path / "here").state == state


def test_a_launch_in_the_instant_of_a_question_is_not_kept_out(tmp_path, monkeypatch):
    (tmp_path / "tokens").mkdir()
    (tmp_path / ".lock").touch()
    (tmp_path / ".lock-holder").write_text("process 1 on a node, which was killed")
    asking = threading.Event()
    flock = fcntl.flock

    def slow_flock(file, operation):
        flock(file, operation)
        if operation & fcntl.LOCK_SH and not asking.is_set():
            asking.set()
            time.sleep(0.1)

    monkeypatch.setattr(fcntl, "flock", slow_flock)
    with ThreadPoolExecutor(1) as thread:
        asked = thread.submit(api.status, tmp_path)
        assert asking.wait(30)
        with output_lock(tmp_path):
            assert (asked.result().state, api.status(tmp_path).state) == ("stopped", "running")


@pytest.mark.parametrize("archive", [1, 4])
def test_runs_of_the_releases(tmp_path, archive):
    run = unpack(archive, tmp_path) / "eagle3"
    found = api.status(run)
    assert (found.state, found.step, found.total_steps, found.acceptance.step) == ("finished", 2, 2, 2)
    shutil.rmtree(run / "head")
    shutil.rmtree(run / "checkpoints" / "step-00000002")
    with (run / "metrics.jsonl").open("a") as metrics:
        metrics.write('{"step": 3, "acceptance_length": 1')
    found = api.status(run)
    assert (found.state, found.saved_step, found.acceptance.step) == ("stopped", 1, 2)
    with output_lock(run):  # as 219603e holds it, with no heartbeat
        assert (api.status(run).state, api.status(run).stage) == ("running", "train")


def test_a_folder_without_a_run_is_refused(tmp_path):
    (tmp_path / "file").touch()
    for name in (".", "missing", "file"):
        with pytest.raises(api.UserError, match="holds no run"):
            api.status(tmp_path / name)


@pytest.mark.integration
def test_the_command_does_not_wait_for_torch(tmp_path):
    run = unpack(4, tmp_path) / "eagle3"
    program = "import sys; from eagle3_mla.cli.main import app; app(standalone_mode=False)"
    checked = f"{program}; assert not {{'torch', 'transformers'}} & sys.modules.keys()"
    subprocess.run([sys.executable, "-c", checked, "status", str(run)], check=True)
