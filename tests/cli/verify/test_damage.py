"""Damage is named by its file, what can be made again is, and nothing damaged trains or ships."""

import json
import re
import shutil
import threading
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_mla.cli import api
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.shard_file import ShardFile
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.model.target.checkpoint import ModelWeights
from tests.fixtures.damage import contents, flip_a_bit, middle_of, zero
from tests.fixtures.faults import before_step, stop_at
from tests.fixtures.jobs import Job, assert_identical
from tests.fixtures.other_trainers_heads import edit_config
from tests.fixtures.servable_targets import command

SMALL_SHARDS = "capture.shard_tokens=150"


@pytest.fixture
def finished(unbroken, tmp_path):
    return Job(unbroken.recipe_file, shutil.copytree(unbroken.folder, tmp_path / "run"))


def shard_of(job, split, sample):
    store = FeatureStore(job.folder / "features")
    return store.folder / store.index.at(store.index.find(store.only_selection().keys(split))[sample])[0].file


def damage_every_sample(shard):
    zero(shard, middle_of(shard, "aux") - load_file(shard)["aux"].nbytes // 2, load_file(shard)["aux"].nbytes)


def said(capsys):
    printed = capsys.readouterr()
    return " ".join((printed.out + printed.err).split())


@pytest.mark.parametrize("split", ["train", "held_out"])
def test_a_damaged_shard_is_captured_again_alone(job, capsys, split):
    job = job.but(SMALL_SHARDS, "train.steps=12")
    api.run_stage(job.recipe, "capture")
    before, shard = contents(job.folder / "features"), shard_of(job, split, 0)
    times = {path: path.stat().st_mtime_ns for path in shard.parent.glob("*.safetensors") if path != shard}
    zero(shard, middle_of(shard, "aux"))
    job.run()
    assert f"{shard} is damaged" in said(capsys)
    assert times and times == {path: path.stat().st_mtime_ns for path in times}
    assert shard.read_bytes() == before[shard]
    assert job.head_bytes() == job.but(folder="clean").run().head_bytes()


def test_a_shard_that_is_cut_short_while_it_is_read_is_captured_again(job, unbroken, monkeypatch, capsys):
    api.run_stage(job.recipe, "capture")
    whole, read, cut = shard_of(job, "train", 0), ShardFile.read_into, []

    def cut_and_read(shard, *arguments):
        if shard.path == whole and not cut and threading.current_thread() != threading.main_thread():
            cut.append(whole.write_bytes(b""))
        return read(shard, *arguments)

    monkeypatch.setattr(ShardFile, "read_into", cut_and_read)
    assert job.run().head_bytes() == unbroken.head_bytes()
    assert f"{whole} is cut short" in said(capsys)


@pytest.mark.parametrize("backend", ["resident", "streamed"])
def test_ranks_mend_a_shard_together(job, unbroken, backend):
    api.run_stage(job.recipe, "capture")
    damage_every_sample(shard := shard_of(job, "train", 0))
    assert "captured again" in " ".join(job.but(f"capture.backend={backend}").start(2).wait()[0].split())
    assert api.verify(job.folder).sound and shard.exists()
    torch.testing.assert_close(job.weights(), unbroken.weights(), atol=5e-5, rtol=0)


def test_a_rolling_window_is_mended_too(job, unbroken, monkeypatch, capsys):
    job = job.but("capture.mode=rolling", "capture.disk_gb=1")
    window = job.folder / "features/window-current"
    before_step(lambda *_: damage_every_sample(*window.glob("*.safetensors")), [2], patch=monkeypatch.setattr)
    job.run()
    assert "captured again" in said(capsys)
    torch.testing.assert_close(job.weights(), unbroken.weights(), atol=5e-5, rtol=0)


def test_without_the_targets_weights_the_run_stops_saved(job, unbroken, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(Damaged) as stopped:
        before_step(lambda *_: damage_every_sample(shard_of(job, "train", 0)), [1], patch=patch.setattr)
        patch.setattr(ModelWeights, "is_on_disk", lambda _: False)
        job.run()
    assert stopped.value.path == shard_of(job, "train", 0) and job.checkpoints()
    assert job.run().head_bytes() == unbroken.head_bytes()


@pytest.mark.parametrize("column", ["tokens", "mask", "lengths", "labels", "checksums"])
def test_damaged_tokens_are_prepared_again(job, unbroken, capsys, column):
    stop_at(job, 2)
    flip_a_bit(file := job.folder / f"tokens/train.{column}", 8)
    assert job.run().head_bytes() == unbroken.head_bytes()
    assert f"{file} is not as it was written" in said(capsys)


def test_tokens_that_are_damaged_during_a_run_stop_it(job, monkeypatch):
    file = job.folder / "tokens/train.tokens"

    def overwrite(*_):
        with file.open("rb+") as tokens:
            tokens.write(bytes(file.stat().st_size))

    before_step(overwrite, [1], patch=monkeypatch.setattr)
    with pytest.raises(Damaged, match=re.escape(str(file))):
        job.run()


def test_a_damaged_answer_is_written_again_alone(job, capsys):
    job = job.but(
        "data.regenerate.backend=local", "data.regenerate.temperature=0", "data.regenerate.max_new_tokens=6"
    )
    api.run_stage(job.recipe, "prepare")
    before = (answers := job.recipe.answers_file).read_bytes()
    flip_a_bit(answers, before.index(b"assistant", len(before) // 2) + 3)
    assert [damage.file for damage in api.verify(job.folder).damaged] == [str(answers)]
    api.run_stage(job.recipe, "prepare")
    assert "has 1 line(s) that are not as they were written" in said(capsys)
    assert answers.read_bytes() == before
    assert len(answers.with_name("damaged.jsonl").read_bytes().splitlines()) == 1


@pytest.mark.parametrize("place", ["head", "checkpoints/step-00000006", "copy"])
def test_a_damaged_head_is_neither_exported_nor_evaluated_nor_passed(finished, tmp_path, place):
    head = (
        shutil.copytree(finished.folder / "head", tmp_path / "copy")
        if place == "copy"
        else finished.folder / place
    )
    file, target = head / "model.safetensors", finished.recipe.target.model
    zero(file, file.stat().st_size // 2)
    for use in (
        lambda: api.export(head, tmp_path / "out", target=target),
        lambda: api.Speculator(target, head),
    ):
        with pytest.raises(UserError, match=re.escape(f"{file} is not as it was written")):
            use()
    assert not (tmp_path / "out").exists()
    assert not api.verify(head).sound


def test_a_copys_config_may_be_edited_on_purpose(finished, tmp_path, capsys):
    head = shutil.copytree(finished.folder / "head", tmp_path / "copy")
    edit_config(head, rms_norm_eps=1e-4)
    assert [damage.file for damage in api.verify(head).damaged] == [str(head / "config.json")]
    api.Speculator(finished.recipe.target.model, head)
    assert "Unless you edited it" in said(capsys)


def test_a_lost_best_checkpoint_stops_the_run_once(job):
    stop_at(job, 5)
    first = job.checkpoint(job.checkpoints()[0])
    (first / "manifest.json").write_text("")
    with pytest.raises(Damaged, match="may have been the run's best"):
        job.run()
    assert job.run().checkpoints()[-1] == 6


def test_one_bit_deep_inside_a_target_makes_it_another(job, tiny_target, tmp_path):
    target = shutil.copytree(tiny_target(), tmp_path / "target")
    job = job.but(f"target.model={target}")
    api.run_stage(job.recipe, "capture")
    file = next(target.glob("*.safetensors"))
    largest = max(load_file(file).items(), key=lambda item: item[1].numel())[0]
    flip_a_bit(file, middle_of(file, largest))
    with pytest.raises(UserError, match="weights"):
        job.run()


def spoiling(monkeypatch, spoil):
    real = ResidentBackend.run
    monkeypatch.setattr(ResidentBackend, "run", lambda *arguments: (spoil(item) for item in real(*arguments)))


def test_a_non_finite_sample_in_a_store_is_named_and_left_out_alone(job, capsys, monkeypatch):
    seen = []

    def spoil(item):
        seen.append(item)
        return replace(item, aux=item.aux * torch.nan) if len(seen) == 3 else item

    with monkeypatch.context() as patch:  # as a release that did not look would have stored it
        spoiling(patch, spoil)
        patch.setattr("eagle3_mla.data.capture.checks.Inspector.inspect", lambda *_: [])
        api.run_stage(job.recipe, "capture")
    api.run_stage(job.recipe, "capture")  # it makes up for the check, and so reads the sample too
    said(capsys)
    job = job.but("train.batch_labels=10000", "train.steps=2").run()
    assert (
        said(capsys).count(f"Sample 2, row 2 of {shard_of(job, 'train', 2)}, has a state that is not finite")
        == 1
    )
    assert [line["step"] for line in job.metrics("loss") if line["loss"] is not None] == [1, 2]
    assert all(weight.isfinite().all() for weight in job.weights().values())


def test_verify_names_each_damaged_file_and_repairs_what_it_can(finished, unbroken, tmp_path, capsys):
    assert (result := api.verify(finished.folder)).sound and not result.unverified
    files = [shard_of(finished, "train", 0), finished.folder / "head/model.safetensors"]
    files += [finished.folder / "tokens/train.mask", finished.folder / "features/manifest.json"]
    for file in files:
        flip_a_bit(file, middle_of(file, "aux") if file == files[0] else file.stat().st_size // 2)
    before, report = contents(finished.folder), tmp_path / "found.json"
    assert command("verify", finished.folder, "--json", report).exit_code == 1
    assert contents(finished.folder) == before
    found = json.loads(
        report.read_text()
    )  # a store is read through its manifest, so the shard waits for that
    assert {damage["file"] for damage in found["damaged"]} == set(map(str, files[1:])) and not found["sound"]
    repaired = api.verify(finished.folder, repair=True)
    assert {damage.file for damage in repaired.damaged if damage.repaired} == set(map(str, files))
    assert finished.head_bytes() == unbroken.head_bytes()
    assert command("verify", finished.folder).exit_code == 0
    api.run_stage(finished.recipe, "capture")
    assert_identical(load_file(files[0]), load_file(unbroken.folder / "features" / files[0].name))


def test_another_programs_head_is_unverified_and_left_as_it_is(finished, tmp_path):
    head = shutil.copytree(finished.folder / "head", tmp_path / "copy")
    save_file(load_file(head / "model.safetensors"), head / "model.safetensors")
    config = json.loads((head / "config.json").read_text())
    (head / "config.json").write_text(json.dumps({k: v for k, v in config.items() if "eagle3_mla" not in k}))
    before = contents(head)
    assert api.verify(head, repair=True).unverified == [str(head)] and contents(head) == before


def test_verify_refuses_a_folder_of_something_else(tmp_path):
    with pytest.raises(UserError, match="holds no run, no store and no head"):
        api.verify(tmp_path)


def test_shards_that_vanish_together_during_a_run_are_all_captured_again(job, monkeypatch):
    job = job.but(SMALL_SHARDS, "train.steps=12")
    expected = job.but(folder="clean").run().head_bytes()

    def delete_four(*_):
        for path in sorted(job.folder.glob("features/*.safetensors"))[:4]:
            path.unlink()

    before_step(delete_four, [1], patch=monkeypatch.setattr)
    assert job.run().head_bytes() == expected


def test_online_training_mends_with_the_target_that_it_has(job, monkeypatch, capsys):
    job, opened, real = job.but("capture.mode=online"), [], ResidentBackend.__init__
    api.run_stage(job.recipe, "capture")
    damage_every_sample(shard_of(job, "held_out", 0))
    monkeypatch.setattr(ResidentBackend, "__init__", lambda *given: opened.append(real(*given)))
    job.run()
    assert "captured again" in said(capsys) and len(opened) == 1


def test_a_repair_deletes_no_shard_for_a_manifest_of_other_settings(finished):
    folder = finished.folder / "features"
    settings = FeatureStore(folder).settings
    FeatureStore.create(folder, replace(settings, fp8_aux=True))
    shards = {path: path.read_bytes() for path in folder.glob("*.safetensors")}
    (damage,) = api.verify(folder, repair=True).damaged
    assert damage.file == str(folder / "manifest.json") and not damage.repaired
    assert shards and all(path.read_bytes() == content for path, content in shards.items())


def test_a_repair_leaves_the_last_checkpoint_so_that_no_launch_starts_afresh_unasked(job):
    stop_at(job, 1)
    (step,) = job.checkpoints()
    zero(file := job.checkpoint(step) / "model.safetensors", file.stat().st_size // 2)
    assert not api.verify(job.folder, repair=True).sound
    with pytest.raises(UserError, match="Every checkpoint"):
        job.run()
