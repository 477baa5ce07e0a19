"""A refusal leaves every byte, and nothing deletes what it did not write."""

import resource
import shutil

import psutil
import pytest

from eagle3_mla.cli import api
from eagle3_mla.errors import UserError
from tests.fixtures.damage import contents
from tests.fixtures.jobs import Job
from tests.fixtures.random_heads import write_conversations


@pytest.fixture
def finished(unbroken, tmp_path):
    return Job(unbroken.recipe_file, shutil.copytree(unbroken.folder, tmp_path / "run"))


@pytest.mark.parametrize(
    "change", ["data.path={}", "data.max_length=40", "train.learning_rate=0.5", "seed=7"]
)
def test_a_refused_run_leaves_every_byte(finished, tmp_path, change):
    before = contents(finished.folder)
    with pytest.raises(UserError, match="--overwrite"):
        finished.but(change.format(write_conversations(tmp_path / "other.jsonl", 9))).run()
    assert contents(finished.folder) == before


def test_overwriting_deletes_only_what_we_wrote(finished, tmp_path):
    folders = ("", "tokens", "features", "checkpoints", "head")
    notes = [finished.folder / folder / "notes.txt" for folder in folders]
    for note in notes:
        note.write_text("mine")
    other = write_conversations(tmp_path / "other.jsonl", 9)
    finished.but(f"data.path={other}", "capture.fp8_aux=true", "train.steps=1").run(overwrite=True)
    assert [note.read_text() for note in notes] == ["mine"] * len(notes)


def test_a_users_own_manifest_is_not_replaced(job):
    job.folder.mkdir()
    (job.folder / "manifest.json").write_text('{"mine": 1}')
    with pytest.raises(UserError, match="Set another output_dir"):
        job.run()
    assert contents(job.folder) == {job.folder / "manifest.json": b'{"mine": 1}'}


def test_of_two_runs_that_start_on_one_new_store_one_is_refused_before_it_captures(job, tmp_path):
    shared = job.but(f"capture.dir={tmp_path / 'store'}", "train.steps=1")
    started = [shared.but(f"capture.fp8_aux={flag}", folder=flag).start() for flag in ("true", "false")]
    for each in started:
        each.processes[0].join(120)
    winner, loser = sorted(started, key=lambda each: each.processes[0].exitcode)
    winner.wait(0)
    printed = " ".join(loser.wait(2)[0].split())
    assert "capture.dir" in printed and "capturing" not in printed
    assert api.verify(tmp_path / "store").sound


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (8, 8))


def little_memory():
    """Leave room to print a message, and none for a thread's stack."""
    limit = psutil.Process().memory_info().vms + (4 << 20)
    resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


@pytest.mark.parametrize(("limit", "advice"), [(few_files, "ulimit -n"), (little_memory, "ulimit -v")])
def test_a_low_limit_gives_a_message_and_is_not_taken_for_damage(finished, limit, advice):
    shutil.rmtree(finished.checkpoint(6))
    before = contents(finished.folder)
    (printed,) = finished.start(fault=limit).wait(2)
    assert advice in " ".join(printed.split()) and "Traceback" not in printed
    assert contents(finished.folder) == before
