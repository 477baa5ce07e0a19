"""A run that is refused leaves every byte of every stage as it was."""

import hashlib
import shutil

import pytest

from eagle3_mla.cli.api import run_stage
from eagle3_mla.data.chat import loading
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.checksums.checkpoint import CHECKPOINT
from eagle3_mla.model.target import checkpoint
from tests.fixtures import faults
from tests.fixtures.jobs import Job
from tests.fixtures.random_heads import write_conversations

pytestmark = pytest.mark.integration

LOCAL = ("data.regenerate.backend=local", "data.regenerate.max_new_tokens=6", "data.max_dropped=1")


def contents(folder):
    """Every name, hidden ones too, and a digest of every file. The lock records who holds it."""
    return {
        str(path.relative_to(folder)): path.is_file() and hashlib.sha256(path.read_bytes()).hexdigest()
        for path in folder.rglob("*")
        if path.name not in (".lock", ".lock-holder")
    }


def assert_refused(job, words, stage="train", overwrite=False):
    before = contents(job.folder)
    with pytest.raises(UserError, match=words):
        run_stage(job.recipe, stage, overwrite)
    assert contents(job.folder) == before


@pytest.fixture
def other_data(tmp_path):
    return f"data.path={write_conversations(tmp_path / 'other.jsonl', 8, seed=5)}"


@pytest.fixture
def finished(job, unbroken):
    shutil.copytree(unbroken.folder, job.folder)
    return job


@pytest.fixture(scope="module")
def regenerated_once(job_recipe, tmp_path_factory):
    return Job(job_recipe, tmp_path_factory.mktemp("regenerated") / "run", (*LOCAL, "train.steps=1")).run()


@pytest.fixture
def regenerated(regenerated_once, tmp_path):
    shutil.copytree(regenerated_once.folder, tmp_path / "run")
    return Job(regenerated_once.recipe_file, tmp_path / "run", regenerated_once.overrides)


def test_other_data_is_refused_with_all_that_overwrite_would_replace(finished, other_data, capsys):
    assert_refused(finished.but(other_data), "^The checkpoints in .* tokens differ")
    other_type = finished.but(other_data, "capture.dtype=float32")
    assert_refused(other_type, "(?s)checkpoints in .*capture.dtype.*features in .*capture.dtype")
    assert_refused(other_type, "^The features in .*capture.dtype", "capture")
    capsys.readouterr()
    finished.run()
    assert "up to date" in capsys.readouterr().out


def test_overwrite_replaces_tokens_and_checkpoints(finished, other_data):
    fresh = finished.but(other_data, folder="fresh").run()
    assert finished.but(other_data).run(overwrite=True).head_bytes() == fresh.head_bytes()
    assert contents(finished.folder / "tokens") == contents(fresh.folder / "tokens")


def test_overwrite_that_would_delete_the_starting_head_writes_nothing_first(finished, other_data):
    job = finished.but(other_data, f"draft.init_from={finished.checkpoint(6)}")
    assert_refused(job, "would delete", overwrite=True)


@pytest.mark.parametrize("mode", [["capture.mode=rolling", "capture.disk_gb=1"], ["capture.mode=online"]])
def test_a_stopped_run_that_captures_as_it_trains_is_refused_alike(job, other_data, mode):
    faults.stop_at(job.but(*mode), 3)
    assert_refused(job.but(*mode, other_data), "tokens differ")


def test_a_damaged_checkpoint_is_not_set_aside_by_a_run_that_its_features_refuse(finished):
    run_stage(finished.but("capture.dtype=float32").recipe, "capture", overwrite=True)
    finished.run()  # a finished run reads no features
    (finished.checkpoint(6) / "config.json").unlink()
    assert_refused(finished, "^The features in .*capture.dtype")


def test_a_shared_store_refuses_other_settings_before_the_new_run_has_tokens(finished):
    second, before = (
        finished.but(f"capture.dir={finished.folder}/features", folder="second"),
        contents(finished.folder),
    )
    with pytest.raises(UserError, match=r"^The features in .*capture.dtype"):
        run_stage(second.but("capture.dtype=float32").recipe, "train")
    assert set(contents(second.folder)) == {".failures", ".failures/rank-0.json"}  # for `status`
    assert contents(finished.folder) == before


def test_two_ranks_are_refused_together(finished, other_data):
    before = contents(finished.folder)
    printed = finished.but(other_data).start(2, fault=faults.quick_turns).wait(2, 2)
    assert all("the tokens differ" in text for text in printed)
    assert contents(finished.folder) == before


def test_prepare_alone_replaces_the_tokens_warns_and_touches_nothing_later(finished, other_data, capsys):
    before = contents(finished.folder)
    run_stage(finished.recipe, "prepare")
    assert capsys.readouterr().err == ""
    run_stage(finished.but(other_data).recipe, "prepare", overwrite=True)
    assert "The tokens have changed" in capsys.readouterr().err
    assert {name.partition("/")[0] for name, _ in before.items() ^ contents(finished.folder).items()} == {
        "tokens"
    }


def test_turning_regeneration_on_is_refused_before_any_answer_is_written(finished):
    assert_refused(finished.but(*LOCAL), "answers still to write")


def test_stale_or_growing_answers_are_refused_before_they_are_touched(regenerated):
    assert_refused(regenerated.but("data.regenerate.self_prompts=2"), "answers still to write")
    with regenerated.recipe.answers_file.open("a") as answers:
        answers.write('{"cut sho')
    assert_refused(
        regenerated.but("data.regenerate.max_new_tokens=7"), "^The answers in .*max_new_tokens was 6"
    )


def test_overwrite_keeps_the_checkpoints_if_deleted_answers_come_out_as_before(regenerated):
    before = contents(regenerated.folder)
    shutil.rmtree(regenerated.folder / "answers")
    assert contents(regenerated.run(overwrite=True).folder) == before


def test_a_new_run_may_write_the_answers_that_lead_to_a_shared_store(regenerated):
    second = regenerated.but(f"capture.dir={regenerated.folder}/features", folder="second")
    assert second.run().head_bytes() == regenerated.head_bytes()


def test_a_run_opens_its_target_and_its_tokenizer_once(job, monkeypatch):
    opened = []
    for module, name in ((checkpoint, "parse_target_config"), (loading, "load_tokenizer")):
        real = getattr(module, name)
        monkeypatch.setattr(
            module, name, lambda *given, real=real: opened.append(real.__name__) or real(*given)
        )
    job.but(*LOCAL, "train.steps=1").run()
    assert sorted(opened) == ["load_tokenizer", "parse_target_config"]


def test_tokens_that_prepare_replaced_are_refused_by_training(finished, other_data):
    run_stage(finished.but(other_data).recipe, "prepare")
    assert_refused(finished.but(other_data), "^The checkpoints in .* tokens differ")


def test_a_checkpoint_that_is_older_than_a_setting_counts_as_having_its_default(finished):
    manifest = CHECKPOINT.read(finished.checkpoint(6))
    del manifest["meaning"]["settings"]["train.warmup"]
    CHECKPOINT.write(finished.checkpoint(6), manifest)
    assert finished.run().checkpoints()[-1] == 6
    assert_refused(finished.but("train.warmup=0.5"), "train.warmup was 0.02")
