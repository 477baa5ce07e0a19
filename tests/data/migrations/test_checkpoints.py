"""The checkpoints of the archived runs."""

import shutil
from pathlib import Path

import pytest
from xxhash import xxh3_64_hexdigest

from eagle3_mla.cli.api import run_stage, verify
from eagle3_mla.manifest import read_json, write_json
from tests.fixtures.damage import flip_a_bit
from tests.fixtures.stored_runs import unpack
from tests.stored.write import recipe_of

pytestmark = pytest.mark.integration

FIRST = Path("eagle3/checkpoints/step-00000001")


@pytest.fixture(autouse=True, params=[1, 4])
def archive(request, tmp_path, monkeypatch):
    monkeypatch.chdir(unpack(request.param, tmp_path))


def test_a_run_that_resumes_rewrites_its_manifests():
    shutil.rmtree("eagle3/checkpoints/step-00000002")
    before = read_json(FIRST / "manifest.json")
    run_stage(recipe_of("eagle3"), "train")
    after = read_json(FIRST / "manifest.json")
    assert before["version"] < after["version"] == 3 and after["meaning"] == before["meaning"]
    assert before["progress"].items() <= after["progress"].items()
    assert after["checksums"] == {
        name: xxh3_64_hexdigest((FIRST / name).read_bytes()) for name in before["checksums"]
    }


@pytest.mark.parametrize("file", ["manifest.json", "optimizer.pt"])
def test_damage_to_an_old_checkpoint_is_found(file):
    if file == "manifest.json":
        manifest = read_json(FIRST / file)
        manifest["progress"]["train_seconds"] += 1
        write_json(FIRST / file, manifest)
    else:
        flip_a_bit(FIRST / file, 999)
    assert [damage.file for damage in verify(FIRST).damaged] == [str(FIRST / file)]
