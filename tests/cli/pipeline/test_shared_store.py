"""Whole runs on one store, which starts as a store of format 1 that an earlier release wrote."""

import shutil
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from eagle3_mla.cli.api import load_recipe, run_stage
from eagle3_mla.cli.pipeline.stages import run_to_features
from eagle3_mla.data.maintenance.pruning import prune
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.run_samples import open_features
from eagle3_mla.data.stores.shard_index import IndexFile
from eagle3_mla.data.stores.tokens import TokenStore, write_tokens
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.run_record import record_run
from eagle3_mla.serving_eval.check.sample_states import Probe, probe_states
from eagle3_mla.serving_eval.evaluate.from_features import evaluate_features
from tests.fixtures.chats import write_rows
from tests.fixtures.damage import contents
from tests.fixtures.small_recipes import files, only_features
from tests.stored.write import RUNS, recipe_of

pytestmark = pytest.mark.integration

STORE = Path("eagle3/features")
SHORTER = "data.regenerate.max_new_tokens=5"


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).parents[2] / "stored/1.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)


def next_run(*overrides):
    write_rows(Path("more.jsonl"), [{"prompt": word} for word in "fedcba"])
    given = ["output_dir=next", "data.path=more.jsonl", f"capture.dir={STORE}", *RUNS["eagle3"], *overrides]
    return load_recipe("recipe.yaml", given)


def evaluate(heads, features):
    return evaluate_features(
        ModelWeights("target"), heads, [Path(features)], 2, None, torch.device("cpu"), torch.float32
    )


def test_a_store_of_format_1_grows_without_a_shard_being_rewritten(capsys):
    before, old = files(STORE, "*.safetensors"), only_features(STORE)["train"][0]
    run_to_features(next_run())
    assert "found 4 of 6 samples in the store; capturing 2" in capsys.readouterr().out
    assert before.items() < files(STORE, "*.safetensors").items()
    assert read_json(STORE / "manifest.json")["version"] == 2
    assert open_features(Path("eagle3"))["train"][0].aux.equal(old.aux)


def test_a_half_captured_store_of_format_1_goes_on(capsys):
    (STORE / "held_out-000000000.safetensors").unlink()
    (STORE / ".held_out-000000000.safetensors.writing").mkdir()
    with pytest.raises(UserError, match="eagle3-mla capture"):
        evaluate(["eagle3/head"], STORE)
    run_to_features(recipe_of("eagle3"))
    assert "found 3 of 4 samples in the store; capturing 1" in capsys.readouterr().out
    assert len(only_features(STORE)["held_out"][0].final) and not list(STORE.glob(".held_out*"))


def test_a_sample_that_format_1_skipped_stays_skipped(capsys):
    path = STORE / "held_out-000000000.safetensors"
    tensors, notes = load_file(path), safe_open(path, "pt").metadata() | {"skipped": "[0]"}
    tensors |= {
        "mask": tensors["mask"] & False,
        "labels": tensors["labels"] * 0,
        "final": tensors["final"][:0],
    }
    save_file(tensors, path, notes)
    assert not run_to_features(recipe_of("eagle3"))["held_out"][0].sample.mask.any()
    printed = capsys.readouterr()
    assert "found 4 of 4" in printed.out and "held_out split had non-finite states" in printed.err


def test_rows_added_to_a_released_run_are_all_that_is_answered_and_captured(capsys):
    write_rows(Path("prompts.jsonl"), [{"prompt": word} for word in "eabcd"])
    run_stage(recipe_of("eagle3"), "capture")
    printed = capsys.readouterr()
    assert "Answering 1 rows; 4 were answered before" in printed.out and "found 4 of 5" in printed.out
    assert "The tokens have changed" in printed.err


def test_evaluation_finds_the_run_and_leaves_out_what_a_head_trained_on(tmp_path):
    old, store = TokenStore(Path("eagle3/tokens")), FeatureStore(STORE)
    before = files(STORE)
    assert evaluate(["eagle3/head"], STORE).conditions.questions == 1 and files(STORE) == before
    swapped = {"train": old["held_out"], "held_out": old["train"]}
    mixed = {"train": old["train"], "held_out": [old["train"][0], old["held_out"][0]]}
    for name, splits in (("swapped", swapped), ("mixed", mixed)):
        with write_tokens(Path(name, "tokens")) as writer:
            for split, samples in splits.items():
                for sample in samples:
                    writer.add(split, sample)
        store.register_run(Path(name), TokenStore(Path(name, "tokens")))
        record_run(next_run(f"output_dir={name}"))

    report = evaluate(["eagle3/head"], STORE)
    assert report.conditions.questions == 1 and f"held-out samples of {tmp_path}/eagle3" in report.notes[1]
    report = evaluate(["eagle3/head"], "mixed")
    assert report.conditions.questions == 1 and "1 of 2 samples are left out" in report.notes[1]
    with pytest.raises(UserError, match="trained on all 3 samples"):
        evaluate(["eagle3/head"], "swapped")
    _, text = probe_states(ModelWeights("target"), Probe(Path("mixed"), limit=2, head="eagle3/head"), [1])
    assert text.startswith("2 samples of mixed (1 of them from training")


def test_a_head_on_a_shared_store_is_measured_on_its_own_runs_samples(tmp_path):
    run_stage(next_run("data.held_out=0.5"), "train")
    held_out = len(TokenStore(Path("next/tokens"))["held_out"])
    for features in (STORE, "next"):
        report = evaluate(["next/head"], features)
        assert report.conditions.questions == held_out and f"{tmp_path}/next" in report.notes[1]


def test_prune_moves_what_is_kept_of_format_1_into_shards_with_checksums():
    kept, expected = TokenStore(Path("eagle3/tokens"))["train"][1], only_features(STORE)["train"][1]
    with write_tokens(Path("next/tokens")) as writer:
        writer.add("train", kept)
    assert prune(STORE, [Path("next")]).samples == 3
    (shard,) = STORE.glob("*.safetensors")
    found = only_features(STORE)["train"][0]
    assert found.aux.equal(expected.aux) and found.final.equal(expected.final)
    assert len(load_file(shard)["checksums"]) == 1


def test_a_prune_that_was_killed_after_writing_its_shard_loses_nothing_when_run_again(monkeypatch):
    old = TokenStore(Path("eagle3/tokens"))["train"]
    with write_tokens(Path("next/tokens")) as writer:
        writer.add("train", old[0])
        writer.add("train", old[1])

    def killed(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(IndexFile, "append", killed)
        prune(STORE, [Path("next")])
    prune(STORE, [Path("next")])
    assert only_features(STORE)["train"].present.tolist() == [True, True]


@pytest.mark.parametrize("change", ["capture.fp8_aux=false", "draft.aux_layers=[3, 6]"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_overwrite_never_replaces_features_that_another_run_uses(change, overwrite):
    before = contents(Path("eagle3"))
    with pytest.raises(UserError, match=r"also the features of \S*eagle3, .* Set capture.dir to") as refusal:
        run_to_features(next_run(change), overwrite)
    assert "pass --overwrite" not in str(refusal.value).lower()
    assert ("capture.aux_layers=" in str(refusal.value)) == ("aux_layers" in change)
    assert contents(Path("eagle3")) == before


def test_the_run_that_owns_a_store_may_replace_it_only_once_it_is_alone():
    run_to_features(next_run())
    changed = recipe_of("eagle3").changed({"capture.fp8_aux": False})
    for _ in ("while the other run's folder is there", "and after it has moved"):
        with pytest.raises(UserError, match=r"also the features of \S*next"):
            run_to_features(changed, overwrite=True)
        with suppress(FileNotFoundError):
            Path("next").rename("elsewhere")
    prune(STORE, [Path("eagle3")])
    assert not run_to_features(changed, overwrite=True).settings.fp8_aux


def test_features_that_failed_their_check_are_not_replaced_under_another_run():
    run_to_features(next_run())
    before = files(STORE)
    with pytest.raises(UserError, match=r"LOOKS WRONG.* also the features of \S*eagle3"):
        run_to_features(next_run("capture.max_perplexity=1.5", "capture.implausible=stop"), overwrite=True)
    assert files(STORE) == before


@pytest.mark.parametrize("transfer", [shutil.copytree, shutil.move])
def test_the_own_store_of_a_copied_or_moved_run_is_not_shared(transfer):
    run_to_features(next_run())
    transfer("eagle3", "second")
    changed = recipe_of("eagle3").changed({"output_dir": "second", "capture.fp8_aux": False})
    assert not run_to_features(changed, overwrite=True).settings.fp8_aux


def test_replacing_a_runs_answers_leaves_the_shared_ones_and_other_runs_recorded_states():
    run_to_features(next_run())
    run_stage(next_run("output_dir=other", "data.regenerate.record_features=true", SHORTER), "prepare")
    before = contents(STORE / "shared-answers") | contents(Path("other"))
    assert any(path.parent.name == "states" and path.suffix == ".safetensors" for path in before)
    run_to_features(next_run("data.regenerate.max_new_tokens=4"), overwrite=True)
    after = contents(STORE / "shared-answers") | contents(Path("other"))
    assert before.items() < after.items()
