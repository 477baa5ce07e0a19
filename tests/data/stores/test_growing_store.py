"""A store that runs share and grow."""

import functools
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from benchmarks.tiny_targets import load_oracle
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.stage import missing_samples
from eagle3_mla.data.stores import locks, shard_index
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.run_samples import open_features
from eagle3_mla.data.stores.sample_keys import ANY_MASK, KeyTable
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.target.checkpoint import ModelWeights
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


@pytest.fixture
def captured(monkeypatch):
    lengths, real = [], ResidentBackend.run
    monkeypatch.setattr(
        ResidentBackend, "run", lambda *call: lengths.extend(len(s.tokens) for s in call[1]) or real(*call)
    )
    return lengths


def test_new_data_captures_only_what_is_new_and_rewrites_no_shard(run, folder, captured, tiny_target, capsys):
    run("first", range(20, 28), [30])
    before = files(folder, "*.safetensors")
    captured.clear()
    store = run("second", [25, 40, 30, 21, 40], [41, 20])
    assert captured == [40, 41]
    assert "found 4 of 7 samples in the store; capturing 2 (81 tokens)" in capsys.readouterr().out
    assert before.items() < files(folder, "*.safetensors").items()
    assert (lengths(store["train"]), lengths(store["held_out"])) == ([25, 40, 30, 21, 40], [41, 20])
    assert_states_are_the_oracles(store, load_oracle(tiny_target()))


def test_the_same_tokens_with_another_mask_are_another_sample(run):
    first, second = run("first", [20]), run("second", [20], prompt=10)
    assert (len(first["train"][0].final), len(second["train"][0].final)) == (15, 9)


def test_keys_are_found_among_others_with_the_same_tokens():
    table = KeyTable(np.array([[5, 1], [9, ANY_MASK], [5, 2], [5, 2], [2, 7]], np.uint64))
    asked = np.array([[5, 2], [5, 3], [9, 4], [2, 7], [1, 7], [11, 1], [5, 1]], np.uint64)
    assert table.find(asked).tolist() == [2, -1, 1, 4, -1, -1, 0]


def test_a_store_says_what_it_lacks_of_any_samples(run, tmp_path, folder, tiny_target):
    other, target = tokens_of(tmp_path / "other", [21, 50, 50], [20]), ModelWeights(tiny_target())

    def lacking(settings):
        recipe = small_recipe(tiny_target(), tmp_path / "other", {"capture.dir": folder, **settings})
        return missing_samples(recipe, target, other.splits, AUX).tokens

    assert lacking({}) == 91
    run("first", [20, 21])
    assert (lacking({}), lacking({"capture.fp8_aux": True})) == (50, 91)
    assert lengths(stored(FeatureStore(folder), other["held_out"])) == [20]
    with pytest.raises(UserError, match=r"lacks 2 of the 3 samples.*eagle3-mla capture"):
        lengths(stored(FeatureStore(folder), other["train"]))


@pytest.mark.parametrize("mode", ["online", "rolling"])
def test_capturing_during_training_leaves_out_what_the_store_holds(
    run, tmp_path, folder, captured, tiny_target, mode
):
    run("first", [20, 22])
    settings = {"capture.mode": mode, "capture.disk_gb": 1, "capture.dir": folder}
    store, tokens = run("second", [23, 20, 21, 22], settings=settings), TokenStore(tmp_path / "second/tokens")
    recipe = small_recipe(tiny_target(), tmp_path / "second", settings | {"train.epochs": 1})
    head = derive_head_config(ModelWeights(tiny_target()).config, aux_layers=AUX)
    (batch,) = batches_of(open_feed(recipe, tokens, head, store=store))
    assert sum(len(pack.final) for pack in batch.packs) == 23 + 20 + 21 + 22 - 4 * 5
    assert captured[:2] == [20, 22] and sorted(captured[2:]) == [21, 23]


def test_two_runs_that_grow_a_store_at_once_capture_each_sample_once(run, captured, monkeypatch, tiny_target):
    both_have_work, started, real = threading.Barrier(2, timeout=60), set(), ResidentBackend.run

    def together(self, *arguments):
        if self not in started:
            started.add(self)
            both_have_work.wait()
        return real(self, *arguments)

    monkeypatch.setattr(ResidentBackend, "run", together)
    with ThreadPoolExecutor(2) as runs:
        stores = list(runs.map(run, ["first", "second"], [range(20, 32), range(35, 23, -1)], [[40], [20]]))
    assert sorted(captured) == [*range(20, 36), 40]
    assert lengths(stores[1]["train"]) == list(range(35, 23, -1))
    assert_states_are_the_oracles(stores[0], load_oracle(tiny_target()))


def test_opening_reads_no_shard_and_a_damaged_index_loses_nothing(run, folder, captured, monkeypatch):
    run("first", range(20, 32))
    index = folder / "shards.jsonl"
    first, second, *rest = index.read_bytes().splitlines(keepends=True)
    wrong = json.loads(second) | {"keys": json.loads(first)["keys"]}
    index.write_bytes(first + json.dumps(wrong).encode() + b"\n" + b"".join(rest)[:-9])
    assert lengths(run("first", range(20, 32))["train"]) == list(range(20, 32)) and len(captured) == 12
    monkeypatch.setattr(shard_index, "ShardFile", None)
    assert len(FeatureStore(folder).index) == 12


@pytest.mark.parametrize("tensor", ["aux", "aux_scales", "final", "tokens", "mask", "lengths", "checksums"])
def test_a_flipped_bit_is_an_error_that_names_the_shard_whose_deletion_repairs_it(
    run, folder, captured, tensor
):
    settings = {"capture.fp8_aux": True}
    store = run("first", [20, 21, 70], settings=settings)
    path = folder / store.shards[0].file
    content = bytearray(path.read_bytes())
    size = int.from_bytes(content[:8], "little")
    content[8 + size + json.loads(content[8 : 8 + size])[tensor]["data_offsets"][0]] ^= 1
    path.write_bytes(content)
    cause = r"\. Run" if tensor == "lengths" else ".*checksum"  # wrong lengths are found as the shard opens
    with pytest.raises(UserError, match=f"{path.name} is damaged{cause}.*verify --repair"):
        store["train"][0]
    path.unlink()
    assert lengths(run("first", [20, 21, 70], settings=settings)["train"]) == [20, 21, 70]
    assert captured == [20, 21, 70, 20, 21]


def test_a_store_that_cannot_be_written_serves_what_it_holds(run, folder, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError(13, "Permission denied")

    run("first", [20, 21])
    before = files(folder)
    monkeypatch.setattr(locks.FileLock, "acquire", refuse)
    assert lengths(run("second", [21], [20])["held_out"]) == [20]
    assert "cannot be written to" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"Cannot write in .*Permission denied"):
        run("third", [22])
    assert files(folder) == before


def test_a_store_with_runs_of_different_splits_names_them(run, folder, tmp_path):
    run("first", [20, 21], [22])
    run("same", [20, 21], [22])
    assert lengths(open_features(folder)["held_out"]) == [22]
    run("second", [22, 21], [20])
    with pytest.raises(UserError, match=r"shared by runs .*first, .*same, .*second\.$"):
        open_features(folder)


def test_a_store_that_is_moved_out_of_its_run_still_has_its_splits(run, folder, tmp_path):
    run("first", [20, 21], [22], {"capture.dir": "null"})
    (tmp_path / "first/features").rename(folder)
    features = open_features(folder)
    assert lengths(features["held_out"]) == [22] and features.selection.run is None


def test_overwrite_deletes_no_file_of_the_users(run, folder):
    run("first", [20, 21])
    for name in ("mine.safetensors", "check/notes.txt", "selections/mine.selection"):
        (folder / name).write_text("mine")
    store = run("first", [22], settings={"capture.fp8_aux": True}, overwrite=True)
    assert sum(content == b"mine" for content, _ in files(folder).values()) == 3
    assert len(list(folder.glob("shard-*"))) == len(store.shards) == 1


def test_a_store_without_shards_is_not_taken_from_the_runs_that_use_it(run, folder, tmp_path):
    run("first", [20, 21], settings={"capture.mode": "online"})  # it holds nothing out, and stores nothing
    before = files(folder)
    with pytest.raises(UserError, match=r"other settings.*features of .*first"):
        run("second", [22], settings={"capture.fp8_aux": True})
    assert files(folder) == before and not FeatureStore(folder).shards
    assert run("first", [22], settings={"capture.fp8_aux": True}).settings.fp8_aux


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")])
def test_a_lost_capture_check_is_measured_again_on_the_stored_features(run, folder, captured, damage):
    run("first", range(20, 32))
    record = folder / "check/manifest.json"
    before = json.loads(record.read_text())["figures"]
    damage(record)
    run("first", range(20, 32))
    assert json.loads(record.read_text())["figures"]["perplexity"] == pytest.approx(before["perplexity"])
    damage(record)
    with pytest.raises(UserError, match=r"LOOKS WRONG.*--overwrite"):
        run("first", range(20, 33), settings={"capture.max_perplexity": 10, "capture.implausible": "stop"})
    assert len(captured) == 12
