import json
import random
import shutil
import signal
from functools import partial

import pytest
import torch

from benchmarks.tiny_targets import save_tiny_target
from eagle3_mla.cli.pipeline import stages as pipeline
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.checkpoints.resuming import FREE_SETTINGS
from eagle3_mla.train.step.pack_loss import PackLoss
from tests.fixtures import faults
from tests.fixtures.faults import stop_at
from tests.fixtures.jobs import assert_identical
from tests.fixtures.random_heads import write_conversations


def assert_same_run(job, reference):
    assert_identical(job.weights(), reference.weights())
    assert job.head_bytes() == reference.head_bytes()
    assert job.history() == reference.history()


@pytest.mark.parametrize(
    ("step", "fault", "status"), [(3, faults.sigterm, 143), (4, faults.sigint, 130), (6, faults.sigterm, 143)]
)
def test_a_signal_saves_and_the_same_command_ends_as_an_unbroken_run(job, unbroken, step, fault, status):
    handler = signal.getsignal(signal.SIGTERM)
    assert stop_at(job, step, fault) == status
    assert job.checkpoints()[-1] == step and not (job.folder / "head").exists()
    assert signal.getsignal(signal.SIGTERM) == handler
    assert_same_run(job.run(), unbroken)


def test_resuming_is_exact_with_adamw_bfloat16_a_trained_output_head_and_random_draws(job, monkeypatch):
    real = PackLoss.forward

    def forward(self, pack, scales, alpha):
        return real(self, pack, scales * torch.rand(len(scales)), alpha)

    monkeypatch.setattr(PackLoss, "forward", forward)
    job = job.but("train.optimizer=adamw", "train.dtype=bfloat16", "draft.output_head=trained")
    job = job.but("train.loss=lk_hybrid")  # whose mix comes from the step before
    stop_at(job, 3)
    assert_same_run(job.run(), job.but(folder="unbroken").run())


def test_a_repeated_sigterm_still_saves_but_a_second_ctrl_c_does_not_wait(job, monkeypatch):
    stop_at(job, 1, lambda *_: faults.together(faults.sigint, faults.sigterm, faults.sigterm))
    faults.before_step(
        lambda *_: faults.together(faults.sigint, faults.sigint), [2], patch=monkeypatch.setattr
    )
    with pytest.raises(KeyboardInterrupt):
        job.run()
    assert job.checkpoints() == [1]


@pytest.mark.parametrize("kills", [4, pytest.param(20, marks=pytest.mark.slow)])
def test_a_run_killed_at_random_moments_ends_bit_for_bit_as_an_unbroken_one(job, kills):
    job = job.but(f"train.steps={6 * kills}")
    draw, torn_saves = random.Random(kills), 0
    places = ["save", "step", "save", "pruning", "evaluation", "save", "logging"] * 3
    for place in places[: kills - 1]:
        job.start(fault=partial(faults.killed_in, place, draw.random())).wait(-signal.SIGKILL)
        torn_saves += place == "save" and any((job.folder / "checkpoints").glob(".step-*"))
    job.start(fault=faults.killed_in_export).wait(-signal.SIGKILL)
    assert torn_saves and not (job.folder / "head").exists()
    job.start().wait()
    reference = job.but(folder="unbroken")
    reference.start().wait()
    assert_same_run(job, reference)
    assert job.checkpoints() == reference.checkpoints() and not any((job.folder / "checkpoints").glob(".*"))


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


DAMAGE = {
    "cut weights": lambda folder: (folder / "model.safetensors").write_bytes(b"\0" * 100),
    "one bit of the optimizer": lambda folder: flip_a_bit(folder / "optimizer.pt"),
    "no config": lambda folder: (folder / "config.json").unlink(),
    "empty manifest": lambda folder: (folder / "manifest.json").write_text(""),
    "wrong step": lambda folder: (folder / "manifest.json").write_text(
        (folder / "manifest.json").read_text().replace('"step": 6', '"step": 5')
    ),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_newest_checkpoint_falls_back_to_the_one_before(job, unbroken, damage, capsys):
    shutil.copytree(unbroken.folder, job.folder)
    DAMAGE[damage](job.checkpoint(6))
    job.run()
    printed = capsys.readouterr()
    assert "step-00000006 is damaged" in printed.err and "resuming after step 4 of 6" in printed.out
    assert (job.folder / "checkpoints" / "damaged-step-00000006").is_dir()
    assert_same_run(job, unbroken)


def test_with_every_checkpoint_damaged_nothing_is_lost_until_overwrite(job, unbroken):
    shutil.copytree(unbroken.folder, job.folder)
    for step in job.checkpoints():
        flip_a_bit(job.checkpoint(step) / "model.safetensors")
    with pytest.raises(UserError, match=r"Every checkpoint .* is damaged"):
        job.run()
    assert job.checkpoints() == unbroken.checkpoints()
    assert_same_run(job.run(overwrite=True), unbroken)


def test_a_checkpoint_of_a_later_release_is_refused_and_not_called_damaged(job, unbroken):
    shutil.copytree(unbroken.folder, job.folder)
    (job.checkpoint(6) / "manifest.json").write_text(
        json.dumps({"format": "eagle3-mla checkpoint", "version": 99})
    )
    with pytest.raises(UserError, match="Upgrade"):
        job.run()
    assert job.checkpoints() == unbroken.checkpoints()


def test_another_run_is_refused_by_name_before_capture(job, unbroken, tmp_path, monkeypatch):
    shutil.copytree(unbroken.folder, job.folder)
    shutil.rmtree(job.folder / "features")
    monkeypatch.setattr(pipeline, "capture", lambda *_: pytest.fail("capture started"))
    changes = {
        "train.learning_rate=0.5": "train.learning_rate was .* and is now 0.5",
        "train.steps=9": "train.steps was 6 and is now 9.*draft.init_from=.*step-00000006",
        "draft.aux_layers=[2,3,4]": "draft.aux_layers",
        "capture.dtype=float32": "capture.dtype",
        "capture.fp8_aux=true": "capture.fp8_aux",
        f"target.model={save_tiny_target(tmp_path / 'other', 'v3', seed=1)}": "weights of the target",
        f"data.path={write_conversations(tmp_path / 'other.jsonl', 8, seed=5)}": "the tokens differ",
    }
    for change, named in changes.items():
        with pytest.raises(UserError, match=f"belong to another run: .*{named}"):
            job.but(change).run()
    assert job.checkpoints() == unbroken.checkpoints()


def test_a_run_and_its_target_can_be_moved_and_watched_otherwise(job, unbroken, tmp_path):
    assert TrainSettings.model_fields.keys() >= FREE_SETTINGS
    stop_at(job, 3)
    target = shutil.copytree(job.recipe.target.model, tmp_path / "target")
    moved = job.but(f"target.model={target}", "train.save_every=5", "train.eval_every=1", folder="moved")
    job.folder.rename(moved.folder)
    assert_identical(moved.run().weights(), unbroken.weights())


def test_overwrite_starts_afresh_but_never_deletes_the_head_it_starts_from(job, unbroken):
    shutil.copytree(unbroken.folder, job.folder)
    with pytest.raises(UserError, match="would delete"):
        job.but(f"draft.init_from={job.checkpoint(6)}").run(overwrite=True)
    job.but("train.steps=1").run(overwrite=True)
    assert job.checkpoints() == [1] and [line["step"] for line in job.metrics("step")] == [1, 1]


def test_the_advice_to_go_on_from_a_checkpoints_weights_works(job, unbroken):
    job.but(f"draft.init_from={unbroken.checkpoint(6)}", "train.steps=1", "train.learning_rate=1e-9").run()
    torch.testing.assert_close(job.weights(), unbroken.weights(), atol=1e-7, rtol=0)
