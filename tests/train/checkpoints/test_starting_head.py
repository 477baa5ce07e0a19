"""A fine-tune knows its starting head by its checksum, so no head is reported with another's figure."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint, read_json, write_json
from eagle3_mla.model.storage.checksums.checkpoint import STARTING_HEAD
from eagle3_mla.train import stage
from eagle3_mla.train.step.held_out import HeldOutResult
from tests.fixtures import faults
from tests.fixtures.eagle_and_mtp import drafter
from tests.fixtures.small_recipes import files


@pytest.fixture
def start(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder / "head", tmp_path / "served")


@pytest.fixture
def tuning(job, start):
    return job.but(f"draft.init_from={start}", "train.steps=2")


def replace_weights(head):
    tensors = load_file(head / "model.safetensors")
    save_file(tensors | {"fc.weight": torch.zeros_like(tensors["fc.weight"])}, head / "new")
    (head / "new").rename(head / "model.safetensors")


def script_start(monkeypatch, length):
    monkeypatch.setattr(
        stage, "measure_head", lambda _, samples, *__: HeldOutResult(len(samples), length, [1, 1], 1)
    )


def test_a_replaced_start_is_refused_and_a_moved_one_is_not(tuning, start, capsys):
    faults.stop_at(tuning, 1)
    moved = shutil.copytree(start, start.with_name("moved"))
    replace_weights(start)
    before = files(tuning.folder / "checkpoints")
    with pytest.raises(UserError, match="the checksum of the starting head was"):
        tuning.run()
    assert files(tuning.folder / "checkpoints") == before
    tuning.but(f"draft.init_from={moved}").run()
    assert "resuming after step 1" in capsys.readouterr().out


def test_a_start_that_is_replaced_during_training_is_not_exported(tuning, start, monkeypatch):
    script_start(monkeypatch, 3.0)
    faults.before_step(lambda *_: replace_weights(start), [2], patch=monkeypatch.setattr)
    with pytest.raises(UserError, match="has been replaced since it was measured"):
        tuning.run()
    assert not (tuning.folder / "head").exists()


def as_without_the_checksum(checkpoint):
    path = checkpoint / "manifest.json"
    manifest = read_json(path)
    del manifest["meaning"]["settings"][STARTING_HEAD]
    sections = {key: manifest[key] for key in ("progress", "meaning", "checksums")}
    write_json(
        path, {"format": manifest["format"], "version": 2, **sections, "fingerprint": fingerprint(sections)}
    )


def test_a_finished_run_without_the_checksum_keeps_its_head_but_exports_no_other(tuning, start, monkeypatch):
    script_start(monkeypatch, 3.0)
    as_without_the_checksum(tuning.run().checkpoint(2))
    replace_weights(start)
    head = tuning.head_bytes()
    tuning.run()
    with pytest.raises(UserError, match="did not record which head"):
        tuning.but("train.export_dtype=bfloat16").run()
    assert tuning.head_bytes() == head


def test_a_replaced_mtp_layer_in_a_file_of_its_own_is_refused(job, tmp_path, tmp_path_factory):
    target = shutil.copytree(drafter(tmp_path_factory, "mtp-glm-5").target, tmp_path / "target")
    tensors = {
        name: tensor for path in target.glob("*.safetensors") for name, tensor in load_file(path).items()
    }
    (fc,) = (name for name in tensors if name.endswith("eh_proj.weight"))
    prefix = fc.removesuffix("eh_proj.weight")
    places = {name: "mtp.safetensors" if name.startswith(prefix) else "rest.safetensors" for name in tensors}
    write_json(target / "model.safetensors.index.json", {"weight_map": places})

    def save(file):
        save_file({name: tensors[name].clone() for name in tensors if places[name] == file}, target / "new")
        (target / "new").rename(target / file)

    save("rest.safetensors")
    save("mtp.safetensors")
    tuning = job.but(f"target.model={target}", "draft.kind=mtp", "draft.vocab_size=auto", "capture.dir=null")
    faults.stop_at(tuning, 1)
    tensors[fc] = torch.zeros_like(tensors[fc])
    save("mtp.safetensors")
    with pytest.raises(UserError, match="the checksum of the starting head was"):
        tuning.run()


def test_a_checkpoint_without_the_checksum_measures_its_start_again(tuning, monkeypatch):
    script_start(monkeypatch, 3.0)
    faults.stop_at(tuning, 1)
    as_without_the_checksum(tuning.checkpoint(1))
    script_start(monkeypatch, 2.0)
    latest = read_json(tuning.run().checkpoint(2) / "manifest.json")
    assert latest["progress"]["start"]["acceptance_length"] == 2.0
    assert STARTING_HEAD in latest["meaning"]["settings"]
