"""Listing and pruning a store that runs share."""

import functools
import json
import os
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from benchmarks.tiny_targets import load_oracle
from eagle3_mla.cli.api import verify
from eagle3_mla.cli.main import app
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.window_folder import window_folder
from eagle3_mla.data.maintenance import pruning
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.output_lock import output_lock
from tests.fixtures.feeds import batches_of, open_feed
from tests.fixtures.growing_stores import capture_run, lengths, stored, tokens_of
from tests.fixtures.small_recipes import (
    AUX,
    assert_states_are_the_oracles,
    files,
    small_recipe,
)


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "store"


@pytest.fixture
def run(tiny_target, tmp_path, folder):
    return functools.partial(capture_run, tiny_target(), tmp_path, folder)


def store_command(*arguments):
    return CliRunner().invoke(app, ["store", *map(str, arguments)], catch_exceptions=False).output


def test_a_running_capture_is_neither_pruned_nor_replaced(run, folder, tmp_path, monkeypatch):
    real, refusals = ResidentBackend.run, []

    def meanwhile(*arguments):
        for message, intruder in (
            ("A capture is running", lambda: pruning.prune(folder, [tmp_path / "first"])),
            (
                "also the features of .*first, so --overwrite does not replace them",
                lambda: run("other", [20], settings={"capture.fp8_aux": True}, overwrite=True),
            ),
        ):
            with pytest.raises(UserError, match=message) as refusal:
                intruder()
            refusals.append(refusal)
        return real(*arguments)

    monkeypatch.setattr(ResidentBackend, "run", meanwhile)
    assert lengths(run("first", [20, 21])["train"]) == [20, 21] and len(refusals) == 2


def test_prune_takes_no_sample_for_unused_while_a_kept_runs_cannot_be_read(run, folder, tmp_path):
    run("first", [20, 21])
    (selection,) = folder.glob("selections/*")
    run("second", [22])
    selection.write_bytes(selection.read_bytes()[:20])
    (tmp_path / "first/tokens/train.lengths").unlink()
    before = files(folder, "*.safetensors")
    with pytest.raises(UserError, match="It may list the samples of a run to keep"):
        pruning.prune(folder, [tmp_path / "first"])
    selection.unlink()
    with pytest.raises(UserError, match="first are missing or damaged"):
        pruning.prune(folder, [tmp_path / "first"])
    assert files(folder, "*.safetensors") == before


def test_overwrite_keeps_features_while_a_selection_that_may_be_another_runs_is_damaged(run, folder):
    run("first", [20, 21])
    (selection,) = folder.glob("selections/*")
    run("second", [22])
    selection.write_bytes(selection.read_bytes()[:20])
    before = files(folder)
    with pytest.raises(UserError, match=rf"{selection.name} is damaged.* may name another run"):
        run("second", [22], settings={"capture.fp8_aux": True}, overwrite=True)
    assert files(folder) == before


def test_repair_leaves_a_selection_that_cannot_be_opened(run, folder):
    run("first", [20, 21])
    (selection,) = folder.glob("selections/*")
    selection.unlink()
    selection.symlink_to(selection)  # it fails to open as another user's private file does, but for root too
    (damage,) = verify(folder, repair=True, target=False).damaged
    assert "Cannot read" in damage.problem and not damage.repaired and selection.is_symlink()


@pytest.fixture
def three_runs(run, folder):
    """The second and the third use some of the first's shards in part, and some not at all."""
    run("first", range(20, 32), [33])
    (folder / "mine.safetensors").write_text("mine")
    return run("second", [20, 24, 40], [27]), run("third", [21, 41])


def test_list_counts_what_each_run_uses(three_runs, run, folder, tmp_path):
    run("first", [20], [33])
    printed = store_command("list", folder, "--json", tmp_path / "list.json")
    features = json.loads((tmp_path / "list.json").read_text())["features"]
    assert (features["samples"], features["tokens"]) == (15, sum(range(20, 32)) + 33 + 40 + 41)
    assert features["bytes"] == sum(path.stat().st_size for path in folder.glob("shard-*"))
    uses = {Path(use["run"]).name: use["stored_samples"] for use in features["runs"]}
    assert uses == {"first": 2, "second": 4, "third": 2} and features["unused_samples"] == 8
    assert "second: 3 training and 1 held-out samples, 4 of them stored" in printed
    with pytest.raises(UserError, match="holds no store"):
        store_command("list", tmp_path)


def test_prune_keeps_exactly_what_the_runs_use_while_they_read(three_runs, folder, tmp_path, tiny_target):
    keep, before = ("--keep", tmp_path / "second", tmp_path / "third"), files(folder)
    size = sum(path.stat().st_size for path in folder.glob("shard-*"))
    assert lengths(three_runs[0]["train"]) == [20, 24, 40]  # it has found its shards before they go
    assert "Would free 9 samples" in store_command("prune", folder, *keep, "--dry-run")
    estimate = pruning.prune(folder, keep[1:], dry_run=True).bytes
    assert files(folder) == before
    assert "Freed 9 samples" in store_command("prune", folder, *keep)
    store = FeatureStore(folder)
    assert sum(shard.tokens for shard in store.shards) == 20 + 24 + 40 + 27 + 21 + 41
    assert size - sum(path.stat().st_size for path in folder.glob("shard-*")) == pytest.approx(
        estimate, rel=0.02
    )
    assert [run.name for run in store.selections.latest()] == ["second", "third"]
    assert (folder / "mine.safetensors").exists()
    for reader in three_runs:
        assert_states_are_the_oracles(reader, load_oracle(tiny_target()))
    before = files(folder, "*.safetensors")
    assert pruning.prune(folder, keep[1:]).samples == 0 and files(folder, "*.safetensors") == before


def test_prune_that_stops_at_any_step_loses_nothing_and_finishes_later(
    three_runs, folder, tmp_path, monkeypatch
):
    keep, left = [tmp_path / "second", tmp_path / "third"], []

    def copying_first(real):
        def step(path, *rest, **options):
            if Path(path).is_relative_to(folder) and ".locks" not in Path(path).parts:
                left.append(shutil.copytree(folder, tmp_path / f"killed-{len(left)}"))
            return real(path, *rest, **options)

        return step

    with monkeypatch.context() as patch:  # each copy is what a kill before that step would leave
        patch.setattr(os, "unlink", copying_first(os.unlink))
        patch.setattr(os, "replace", copying_first(os.replace))
        pruning.prune(folder, keep)
    assert len(left) > 8
    for copy in left:
        for _ in ("as it was left", "pruned again"):
            store = FeatureStore(copy)
            found = [lengths(stored(store, TokenStore(run / "tokens")["train"])) for run in keep]
            assert found == [[20, 24, 40], [21, 41]]
            pruning.prune(copy, keep)
        assert len(store.index) == 6 and not list(copy.glob(".shard-*"))


def test_prune_refuses_a_stranger_and_a_running_run_and_changes_nothing(three_runs, folder, tmp_path, capsys):
    before = files(folder)
    tokens_of(tmp_path / "stranger", [60], [])
    for name, words in (
        ("mistyped", "There is no folder .*mistyped"),
        ("stranger", "stranger uses nothing in"),
    ):
        with pytest.raises(UserError, match=words):
            pruning.prune(folder, [tmp_path / "second", tmp_path / name])
    with output_lock(tmp_path / "first"), pytest.raises(UserError, match="first is running"):
        pruning.prune(folder, [tmp_path / "second"])
    with output_lock(tmp_path / "first"):
        pruning.prune(folder, [tmp_path / "second"], dry_run=True)
    assert "first is running" in capsys.readouterr().err
    assert files(folder) == before


def test_prune_deletes_the_rolling_windows_of_other_runs_only(run, folder, tmp_path, tiny_target):
    settings, feeds = {"capture.mode": "rolling", "capture.disk_gb": 1, "capture.dir": folder}, []
    for name in ("first", "second"):
        store, recipe = (
            run(name, [20], [21], settings),
            small_recipe(tiny_target(), tmp_path / name, settings),
        )
        head = derive_head_config(ModelWeights(tiny_target()).config, aux_layers=AUX)
        feeds.append(open_feed(recipe, TokenStore(recipe.tokens_dir), head, store=store))
        next(batches_of(feeds[-1]))
    (folder / "window-of-mine").mkdir()
    pruning.prune(folder, [tmp_path / "second"])
    assert set(folder.glob("window-*")) == {window_folder(recipe), folder / "window-of-mine"}
    assert len(feeds[1](0).packs[0].final) == 15
