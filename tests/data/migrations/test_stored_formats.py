"""What earlier releases stored still opens whole. `tests/stored/write.py` wrote the archives."""

import json
import shutil
import tarfile
from pathlib import Path

import pytest
import torch

from eagle3_mla.cli.api import run_stage, verify
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.regenerate import local
from tests.fixtures.damage import flip_a_bit, middle_of
from tests.stored.write import RUNS, recipe_of, some_logits

pytestmark = pytest.mark.integration


@pytest.fixture(params=sorted(Path(__file__).parents[2].glob("stored/*.tar.xz")), ids=lambda path: path.name)
def stored(request, tmp_path, monkeypatch):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(ResidentBackend, "run", lambda *_: pytest.fail("the features were captured again"))
    monkeypatch.setattr(local, "answer_locally", lambda *_: pytest.fail("the answers were written again"))
    return json.loads(Path("logits.json").read_text())


def test_every_head_and_checkpoint_gives_the_logits_that_it_gave(stored):
    assert {head.split("/")[0] for head in stored} in (set(RUNS), set(RUNS) - {"dspark", "dflash2"})
    for head, logits in stored.items():
        torch.testing.assert_close(some_logits(head.split("/")[0], head), logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("run", ["eagle3", "mtp", "dspark"])
def test_a_run_resumes_from_its_answers_features_and_checkpoint_to_the_same_weights(stored, capsys, run):
    last = f"{run}/checkpoints/step-00000002"
    if last not in stored:
        pytest.skip("this archive is older than the kind")
    shutil.rmtree(last)
    run_stage(recipe_of(run), "train")
    assert "resuming after step 1 of 2" in capsys.readouterr().out
    torch.testing.assert_close(some_logits(run, last), stored[last], atol=1e-3, rtol=0)


def test_what_has_no_checksums_is_called_unverified_and_can_be_given_them(stored):
    found = verify("eagle3")
    had_none = "checksum" not in json.loads(Path("eagle3/tokens/manifest.json").read_text())
    assert found.sound and ("eagle3/tokens" in found.unverified) == had_none
    assert verify("eagle3", repair=True).given_checksums == found.unverified
    assert (found := verify("eagle3")).sound and not found.unverified
    run_stage(recipe_of("eagle3"), "train")
    shard = next(Path("eagle3/features").glob("*.safetensors"))
    flip_a_bit(shard, middle_of(shard, "aux"))
    assert [Path(damage.file).name for damage in verify("eagle3").damaged] == [shard.name]
