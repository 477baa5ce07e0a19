"""The capture stage and the feature store."""

import errno
import itertools
import json
import math
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from benchmarks.tiny_targets import VOCAB, load_oracle, save_tiny_target
from eagle3_mla.data.capture import shards as filling
from eagle3_mla.data.capture.backends import choice as backends
from eagle3_mla.data.capture.backends import memory
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.capture.perplexity import OutputHead, measure
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.features.state_file import StateWriter
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.checkpoint import ModelWeights
from tests.fixtures.node_ranks import count_reads, times_read
from tests.fixtures.small_recipes import (
    AUX,
    assert_same_features,
    assert_states_are_the_oracles,
    capture_small,
    only_features,
    random_tokens,
    small_recipe,
)

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def reference(tiny_target, tmp_path_factory):
    return capture_small(tiny_target(), tmp_path_factory.mktemp("reference"))


@pytest.fixture
def written(monkeypatch):
    """The name of every shard that is written."""
    names, write = [], FeatureStore.write

    def spy(*arguments):
        names.append(write(*arguments).file)

    monkeypatch.setattr(FeatureStore, "write", spy)
    return names


def poison(monkeypatch, lengths):
    run = ResidentBackend.run

    def poisoned(self, *arguments):
        for item in run(self, *arguments):
            if len(item.aux) in lengths:
                item.aux[3, 5] = torch.nan
            yield item

    monkeypatch.setattr(ResidentBackend, "run", poisoned)


@pytest.mark.parametrize("family", ["glm-5", "llama"])
@pytest.mark.parametrize("backend", ["resident", "streamed", "transformers"])
def test_stored_states_rebuild_the_logits_of_each_sample_alone(tiny_target, tmp_path, backend, family):
    store = capture_small(tiny_target(family), tmp_path, {"capture.backend": backend})
    assert_states_are_the_oracles(store, load_oracle(tiny_target(family)))


@pytest.mark.parametrize("window", [75, 1000])
def test_streamed_and_resident_capture_agree(tiny_target, tmp_path, reference, window):
    settings = {"capture.backend": "streamed", "capture.stream_tokens": window}
    assert_same_features(capture_small(tiny_target(), tmp_path, settings), reference, 1e-4)


def test_a_window_reads_each_weight_once(tiny_target, tmp_path, monkeypatch):
    reads = count_reads(monkeypatch.setattr)
    store = capture_small(tiny_target(), tmp_path, {"capture.backend": "streamed"})
    assert len(store.shards) > 3
    assert times_read(reads, ModelWeights(tiny_target())) == {1}


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["v3", "glm-5"])
def test_streaming_on_a_gpu_gives_the_states_of_transformers(tiny_target, tmp_path, family):
    store = capture_small(tiny_target(family), tmp_path, {"capture.backend": "streamed"})
    assert_states_are_the_oracles(store, load_oracle(tiny_target(family)), tolerance=2e-3)


@pytest.mark.parametrize(("free", "expected"), [(1e9, ResidentBackend), (7e5, StreamedBackend)])
def test_the_default_back_end_is_the_first_that_fits(tiny_target, tmp_path, monkeypatch, free, expected):
    monkeypatch.setattr(memory.Machine, "here", lambda device: memory.Machine(free, 1e9))
    used, run = [], expected.run
    monkeypatch.setattr(expected, "run", lambda *call: used.append(1) or run(*call))
    capture_small(tiny_target(), tmp_path)
    assert used


def other_architecture(folder, model_type, **settings):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 8, "vocab_size": VOCAB}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **sizes, **heads, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def test_another_architecture_is_refused_by_name_or_goes_through_transformers(tmp_path):
    folder = other_architecture(tmp_path / "target", "qwen3", head_dim=8)
    with pytest.raises(UserError, match=r"model_type is qwen3.*capture\.backend=transformers"):
        capture_small(folder, tmp_path)
    store = capture_small(folder, tmp_path, {"capture.backend": "transformers"})
    assert_states_are_the_oracles(store, load_oracle(folder))


def test_an_architecture_that_rescales_its_logits_is_refused(tmp_path, monkeypatch):
    folder = other_architecture(tmp_path / "target", "granite", logits_scaling=8.0)
    with pytest.raises(UserError, match=r"with any capture\.backend.*\(logits_scaling\)"):
        capture_small(folder, tmp_path, {"capture.backend": "transformers"})
    # Under a key that is not known, the transformers back end still finds it out.
    monkeypatch.setattr("eagle3_mla.model.storage.config_json.LOGIT_SETTINGS", {})
    with pytest.raises(UserError, match="logits are scaled"):
        capture_small(folder, tmp_path, {"capture.backend": "transformers"})


def test_fp8_aux_states_take_half_the_room_and_keep_three_bits(tiny_target, tmp_path, reference):
    store = capture_small(tiny_target(), tmp_path, {"capture.dtype": "bfloat16", "capture.fp8_aux": True})
    tensors = load_file(store.folder / store.shards[0].file)
    assert (tensors["aux"].dtype, tensors["final"].dtype) == (torch.float8_e4m3fn, torch.bfloat16)
    assert tensors["aux_scales"].shape == (store.shards[0].tokens, len(AUX))
    assert len(tensors["final"]) == store.shards[0].tokens - 5 * len(store.shards[0].keys)  # labels only
    torch.testing.assert_close(store["train"][1].aux.float(), reference["train"][1].aux, rtol=0.07, atol=1e-4)


def test_a_finished_store_is_reused_wherever_it_is_moved(tiny_target, tmp_path, reference, written):
    moved = shutil.copytree(reference.folder, tmp_path / "elsewhere")
    target = shutil.copytree(tiny_target(), tmp_path / "renamed")
    store = capture_small(target, tmp_path, {"capture.dir": moved, "train.ttt_steps": 7})
    assert not written
    assert_same_features(store, reference)
    assert (moved / store.shards[0].file).stat().st_mode == (moved / "manifest.json").stat().st_mode


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda tmp: {"aux": (2, 4, 6)},
            r"draft.aux_layers \(or draft.kind\) was \[2, 4, 5\] and is now \[2, 4, 6\]",
        ),
        (lambda tmp: {"settings": {"capture.dtype": "bfloat16"}}, "capture.dtype was"),
        (lambda tmp: {"settings": {"capture.fp8_aux": True}}, "capture.fp8_aux was false"),
        (lambda tmp: {"settings": {"target.dtype": "bfloat16"}}, "target.dtype was"),
        (lambda tmp: {"target": save_tiny_target(tmp / "t", "v3", seed=1)}, "weights of the target differ"),
        (lambda tmp: {"target": save_tiny_target(tmp / "t", "v3", rms_norm_eps=0.1)}, "config of the target"),
    ],
)
def test_features_made_with_other_settings_are_never_reused(
    tiny_target, tmp_path, reference, written, change, message
):
    shutil.copytree(reference.folder, tmp_path / "features")
    call = {"target": tiny_target(), "folder": tmp_path, **change(tmp_path)}
    with pytest.raises(UserError, match=f"{message}.*--overwrite"):
        capture_small(**call)
    assert_same_features(only_features(tmp_path / "features"), reference)
    assert len(capture_small(**call, overwrite=True).shards) == len(written)


def test_index_cache_is_part_of_the_fingerprint(tiny_target, tmp_path):
    capture_small(tiny_target("v32"), tmp_path, {"target.index_topk_freq": 2})
    capture_small(tiny_target("v32"), tmp_path, {"target.index_topk_pattern": "FFSFSFSF"})  # the same
    with pytest.raises(UserError, match='index_topk_pattern was "FFSFSFSF" and is now "FFFFFFFF"'):
        capture_small(tiny_target("v32"), tmp_path)


def test_a_store_knows_its_target(tiny_target, tmp_path, reference):
    reference.check_target(ModelWeights(tiny_target()))
    with pytest.raises(UserError, match="weights of the target differ"):
        reference.check_target(ModelWeights(save_tiny_target(tmp_path, "v3", seed=1)))


def test_only_absent_cut_and_foreign_shards_are_captured_again(tiny_target, tmp_path, reference, written):
    folder = shutil.copytree(reference.folder, tmp_path / "features")
    absent, cut, foreign = (folder / shard.file for shard in reference.shards[:3])
    opened = FeatureStore(folder)
    readers = [StoredFeatures(opened, shard.keys) for shard in reference.shards[:3]]
    absent.unlink()
    os.truncate(cut, cut.stat().st_size - 1)
    save_file(load_file(foreign), foreign, {"settings": "those of another store"})
    for shard, reader in zip(reference.shards, readers, strict=False):
        with pytest.raises(UserError, match=f"{shard.file}.*eagle3-mla capture"):
            reader[0]
    assert_same_features(capture_small(tiny_target(), tmp_path), reference)
    assert written == [absent.name, cut.name, foreign.name]


KILLED_IN_THE_THIRD_WRITE = """
import os, signal, sys
from eagle3_mla.data.features.state_file import StateWriter
from eagle3_mla.data.capture.stage import capture, check_capture
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.recipe import Recipe

def begin(self, file, *others, real=StateWriter.__init__, calls=[]):
    real(self, file, *others)
    calls.append(file.flush())
    if len(calls) == 3:
        os.kill(os.getpid(), signal.SIGKILL)

StateWriter.__init__ = begin
recipe = Recipe.model_validate_json(sys.argv[1])
capture(recipe, TokenStore(recipe.tokens_dir), (2, 4, 5), False, check_capture(recipe))
"""


def test_a_killed_capture_resumes_and_leaves_nothing_behind(tiny_target, tmp_path, reference, written):
    tokens, recipe = random_tokens(tmp_path), small_recipe(tiny_target(), tmp_path)
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_THE_THIRD_WRITE, recipe.model_dump_json()])
    assert killed.returncode == -signal.SIGKILL
    store = capture_small(tiny_target(), tmp_path, tokens=tokens)
    assert written == [shard.file for shard in store.shards[2:]]
    assert_same_features(store, reference)
    assert [path.name for path in store.folder.glob(".*") if path.suffix != ".json"] == [".locks"]
    assert not [*store.folder.glob(".locks/claim-*"), *store.folder.glob(".locks/capture-*")]


def test_a_disk_that_fills_up_is_named_and_finished_shards_stay(
    tiny_target, tmp_path, reference, written, monkeypatch
):
    real = StateWriter.append

    def append(*arguments):
        if len(written) == 2:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(*arguments)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="disk is full"):
        patch.setattr(StateWriter, "append", append)
        capture_small(tiny_target(), tmp_path)
    assert_same_features(capture_small(tiny_target(), tmp_path), reference)
    assert written == [shard.file for shard in reference.shards]


def test_free_disk_is_checked_before_the_target_is_loaded(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(filling, "free_disk", lambda folder: 50_000)
    monkeypatch.setattr(backends, "ResidentBackend", None)
    with pytest.raises(UserError, match=r"need 14\d\.\d kB more.* has 50\.0 kB free.*rolling"):
        capture_small(tiny_target(), tmp_path)


@pytest.mark.parametrize(
    ("damage", "message"), [(os.remove, "is missing"), (lambda f: os.truncate(f, 999), "cut")]
)
def test_a_missing_or_cut_weight_file_is_named(tiny_target, tmp_path, damage, message):
    load_oracle(tiny_target()).save_pretrained(tmp_path / "target", max_shard_size=200_000)
    file = json.loads((tmp_path / "target" / "model.safetensors.index.json").read_text())["weight_map"][
        "model.layers.4.self_attn.o_proj.weight"
    ]
    damage(tmp_path / "target" / file)
    with pytest.raises(UserError, match=f"{file}.*{message}"):
        capture_small(tmp_path / "target", tmp_path, {"capture.backend": "streamed"})


def test_a_sample_with_a_nan_is_named_counted_and_has_no_label(tiny_target, tmp_path, monkeypatch, capsys):
    poison(monkeypatch, {33})
    store = capture_small(tiny_target(), tmp_path)
    assert (
        "1 sample(s) of the train split had non-finite states and are skipped: 3." in capsys.readouterr().err
    )
    items = [store["train"][index] for index in range(10)]
    assert [len(item.sample.label_positions) > 0 for item in items] == [index != 3 for index in range(10)]
    assert all(item.aux.isfinite().all() for item in items)


def test_capture_stops_when_nans_are_common(tiny_target, tmp_path, monkeypatch):
    poison(monkeypatch, {19, 41})
    with pytest.raises(UserError, match=r"NaN or infinite states for 2 of \d+ samples, last for sample 5"):
        capture_small(tiny_target(), tmp_path)


def test_nans_are_counted_across_launches(tiny_target, tmp_path, monkeypatch):
    poison(monkeypatch, {19, 41})
    capture_small(tiny_target(), tmp_path, tokens=random_tokens(tmp_path, (19, 30)))
    with pytest.raises(UserError, match="NaN or infinite states for 2 of 5 samples"):
        capture_small(tiny_target(), tmp_path, tokens=random_tokens(tmp_path, (41,), seed=1, held_out=()))


def test_a_target_that_goes_wrong_late_is_stopped(tiny_target, tmp_path, monkeypatch):
    real, seen = ResidentBackend.run, itertools.count()

    def run(*arguments):
        for item in real(*arguments):
            yield Features(item.sample, item.aux, item.final * (1e3 if next(seen) >= 5 else 0))

    monkeypatch.setattr(ResidentBackend, "run", run)
    with pytest.raises(UserError, match=r"LOOKS WRONG.*not kept"):
        capture_small(
            tiny_target(), tmp_path, {"capture.max_perplexity": 1000, "capture.implausible": "stop"}
        )
    assert len(FeatureStore(tmp_path / "features").index) == 5


@pytest.mark.parametrize("backend", [ResidentBackend, StreamedBackend])
def test_ranks_share_the_shards_and_each_returns_a_whole_store(
    tiny_target, tmp_path, reference, written, monkeypatch, backend
):
    monkeypatch.setenv("WORLD_SIZE", "2")
    both_have_work, started, run = threading.Barrier(2, timeout=60), set(), backend.run

    def together(self, *arguments):
        if self not in started:
            started.add(self)
            both_have_work.wait()
        return run(self, *arguments)

    monkeypatch.setattr(backend, "run", together)
    tokens, target, settings = (
        random_tokens(tmp_path),
        tiny_target(),
        {"capture.backend": backend.__name__.removesuffix("Backend").lower()},
    )
    with ThreadPoolExecutor(2) as ranks:
        held = ranks.map(lambda rank: len(capture_small(target, tmp_path, settings, tokens).index), range(2))
        assert list(held) == [12, 12]
    assert sorted(written) == sorted(shard.file for shard in reference.shards)
    assert_same_features(only_features(tmp_path / "features"), reference, 1e-4)


@torch.no_grad()
def test_the_check_prints_the_perplexity_that_transformers_gives(tiny_target, tmp_path, capsys):
    tokens, oracle = random_tokens(tmp_path, (70,)), load_oracle(tiny_target())
    capture_small(tiny_target(), tmp_path, tokens=tokens)
    text = torch.from_numpy(tokens["train"][0].tokens).long()[None]
    expected = math.exp(oracle(text, labels=text.masked_fill(torch.arange(70) < 5, -100)).loss)
    assert f"perplexity on 65 supervised tokens is {expected:,.2f}" in capsys.readouterr().out


def test_an_implausible_capture_warns_or_stops_and_stays_implausible(tiny_target, tmp_path, written, capsys):
    stop = {"capture.max_perplexity": 10, "capture.implausible": "stop"}
    with pytest.raises(UserError, match=r"LOOKS WRONG.*not kept"):
        capture_small(tiny_target(), tmp_path, stop)
    assert not written
    for _ in ("captured", "reused"):
        capture_small(tiny_target(), tmp_path, stop | {"capture.implausible": "warn"})
        assert capsys.readouterr().err.count("Warning: THE CAPTURE LOOKS WRONG") == 1
    with pytest.raises(UserError, match=r"LOOKS WRONG.*--overwrite"):
        capture_small(tiny_target(), tmp_path, stop)


def test_states_that_go_wrong_only_deep_in_a_sample_are_implausible():
    tokens = np.arange(1200, dtype=np.int32) % 8
    sample = Sample(tokens, np.ones(1200, dtype=bool))
    final = 10 * torch.eye(8)[tokens[sample.label_positions + 1]]
    final[sample.label_positions >= 1024] = 0
    result = measure([Features(sample, final, final)], OutputHead(torch.eye(8), torch.device("cpu")))
    assert result.perplexity < 1.4
    assert result.worst == pytest.approx(8)  # a uniform guess among eight tokens


def test_low_agreement_alone_can_stop_a_capture(tiny_target, tmp_path):
    with pytest.raises(UserError, match=r"beyond capture\.min_agreement=0\.9"):
        capture_small(tiny_target(), tmp_path, {"capture.min_agreement": 0.9, "capture.implausible": "stop"})


@pytest.mark.parametrize("backend", ["resident", "streamed", "transformers"])
def test_the_id_past_the_last_layer_is_the_normed_final_state_of_every_token(tiny_target, tmp_path, backend):
    store = capture_small(tiny_target(), tmp_path, {"capture.backend": backend}, aux=(8,))
    assert_states_are_the_oracles(store, load_oracle(tiny_target()), aux=(8,))


def test_auto_takes_the_stores_target_dtype_and_a_store_without_shards_is_replaced(tiny_target, tmp_path):
    store = capture_small(tiny_target(), tmp_path, {"target.dtype": "bfloat16"})
    assert capture_small(tiny_target(), tmp_path, {"target.dtype": "auto"}).stamps == store.stamps
    for shard in store.shards:
        (store.folder / shard.file).unlink()
    assert capture_small(tiny_target(), tmp_path).settings.target_dtype == "float32"


def test_a_resident_target_that_is_too_large_is_refused_before_it_loads(tiny_target, tmp_path, monkeypatch):
    monkeypatch.setattr(memory.Machine, "here", lambda device: memory.Machine(1e4, 1e9))
    with pytest.raises(UserError, match=r"weights take .*capture\.backend=streamed"):
        capture_small(tiny_target(), tmp_path, {"capture.backend": "resident"})
