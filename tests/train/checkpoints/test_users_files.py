"""Deleting a checkpoint leaves what the user put in its folder."""

import shutil
from pathlib import Path

import pytest

from eagle3_mla.train.checkpoints.store import Checkpoints


@pytest.fixture
def checkpoints(job, unbroken):
    shutil.copytree(unbroken.folder, job.folder)
    store = Checkpoints(job.recipe.checkpoints_dir)
    for path in store.all():
        (path / "notes").mkdir()
        (path / "notes/mine.txt").write_text(path.name)
    return store


def notes(store):
    return {path.relative_to(store.folder): path.read_text() for path in store.folder.rglob("mine.txt")}


def test_overwrite_trains_afresh_around_them(job, checkpoints, capsys):
    before = notes(checkpoints)
    old = job.head_bytes()
    job.but("train.learning_rate=0.002").run(overwrite=True)
    assert notes(checkpoints) == before
    assert job.head_bytes() != old
    job.but("train.learning_rate=0.002").run()
    printed = capsys.readouterr()
    assert "Training has already finished" in printed.out
    assert "damaged" not in printed.err


def test_a_kill_while_deleting_leaves_no_half_checkpoint_and_loses_none_of_them(checkpoints, monkeypatch):
    rename = Path.rename

    def kill(*arguments):
        rename(*arguments)
        raise KeyboardInterrupt

    before = notes(checkpoints)
    _, *later = checkpoints.all()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", kill)
        checkpoints.delete_all()
    assert checkpoints.all() == later
    checkpoints.prune()
    assert notes(checkpoints) == before
    assert {*checkpoints.all()} == {checkpoints.best(), later[-1]}


def test_setting_a_step_aside_twice_keeps_those_of_both(checkpoints, tmp_path):
    path = checkpoints.latest()
    count = len(notes(checkpoints))
    shutil.copytree(path, tmp_path / "copy")
    checkpoints.quarantine(path, "a fault")
    shutil.copytree(tmp_path / "copy", path)
    checkpoints.quarantine(path, "a fault")
    assert len(notes(checkpoints)) == count + 1
