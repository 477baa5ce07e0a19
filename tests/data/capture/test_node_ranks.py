"""Streamed capture by the real ranks of a node, which read the weights once."""

import os
import signal
from functools import partial

import numpy as np
import pytest
import torch

from eagle3_mla.data.capture.backends.choice import open_backend
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.capture.checks import CHECK, CHECK_FOLDER
from eagle3_mla.data.capture.together import node_capture
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.tokens import Sample, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import Machine
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.streaming import layer_pass
from eagle3_mla.model.target.streaming.weight_cache import WEIGHT_CACHE
from tests.fixtures.kimi_k3 import save_k3
from tests.fixtures.node_ranks import count_reads, run_ranks, times_read
from tests.fixtures.release_layouts import save_release
from tests.fixtures.small_recipes import (
    assert_same_features,
    capture_small,
    files,
    random_tokens,
    small_recipe,
)

pytestmark = pytest.mark.slow
STREAMED = {"capture.backend": "streamed", "capture.stream_tokens": 100}


def job_for(target, settings=None, device="cpu"):
    identity = FeatureSettings("", {}, "float32", (1, 3), "float32")
    recipe = small_recipe(target, "unused", settings)
    return Job(recipe, ModelWeights(str(target)), identity, torch.device(device))


def states(backend, windows, seed):
    rows = np.random.default_rng(seed).integers(255, size=(2 * windows, 20), dtype=np.int32)
    found = backend.run([Sample(row, np.arange(20) >= 4) for row in rows], lambda done: None)
    return [(item.aux.numpy().tobytes(), item.final.numpy().tobytes()) for item in found]


def uneven_windows(targets, windows, rank):
    """Return the states and the reads, for each target. A rank without windows opens no back end."""
    results, reads = [], count_reads()
    for target in targets:
        with node_capture(job := job_for(target)):
            found = states(StreamedBackend(job, 40), windows[rank], rank) if windows[rank] else []
        results.append((found, reads.copy()))
        reads.clear()
    return results


@pytest.mark.parametrize("windows", [(1, 2), (3, 0, 1)], ids=["two ranks", "three, one of them idle"])
def test_the_states_are_one_ranks_bit_for_bit_and_each_byte_is_read_once_in_a_pass(tmp_path, windows):
    names = {2: ["moonlight", "deepseek-v3.2", "kimi-k2.6-mxfp4"], 3: ["kimi-k2.5", "kimi-k2.6-nvfp4"]}
    targets = [save_release(tmp_path / name, name)[0] for name in names[len(windows)]]
    save_k3(tmp_path / "k3")
    targets.append(tmp_path / "k3")
    ranks = run_ranks(partial(uneven_windows, targets, windows), tmp_path, len(windows))
    for target, results in zip(targets, zip(*ranks, strict=True), strict=True):
        job = job_for(target)
        alone = [states(StreamedBackend(job, 40), count, rank) for rank, count in enumerate(windows)]
        assert [found for found, _ in results] == alone
        assert times_read([read for _, reads in results for read in reads], job.target) == {max(windows)}
        sizes = [sum(size for _, _, size in reads) for _, reads in results]
        assert min(sizes) > 0.6 * max(sizes)


def twice_on_a_gpu(target, rank):
    torch.cuda.set_device(rank % torch.cuda.device_count())
    job = job_for(target, device="cuda")
    alone = states(StreamedBackend(job, 40), 2, rank)
    reads = count_reads()
    with node_capture(job):
        return alone, states(StreamedBackend(job, 40, kept_bytes=1e9), 2, rank), reads


@pytest.mark.gpu
def test_ranks_exchange_and_keep_weights_on_gpus(tiny_target, tmp_path):
    """Through NCCL if each rank has a GPU of its own, and else through gloo."""
    ranks = run_ranks(partial(twice_on_a_gpu, tiny_target()), tmp_path, 2)
    assert all(alone == shared for alone, shared, _ in ranks)
    assert times_read(ranks[0][2] + ranks[1][2], ModelWeights(str(tiny_target()))) == {1}


def test_each_node_of_a_job_reads_the_weights_once(tiny_target, tmp_path):
    ranks = run_ranks(partial(uneven_windows, [tiny_target()], (1, 1, 0, 2)), tmp_path, 2, nodes=2)
    reads = [results[0][1] for results in ranks]
    weights = ModelWeights(str(tiny_target()))
    assert [times_read(reads[first] + reads[first + 1], weights) for first in (0, 2)] == [{1}, {2}]


def with_a_new_back_end_for_each_window(target, rank):
    job, reads = job_for(target, STREAMED | {"capture.mode": "rolling", "capture.disk_gb": 1}), count_reads()
    found = []
    for window in range(3):
        with node_capture(job):
            if window or not rank:  # the second rank keeps its part though it has no samples yet
                found.append(states(open_backend(job, 20), 1, window))
    return found, reads


@pytest.mark.parametrize("size", [1, 2])
def test_kept_weights_outlive_a_back_end_and_are_not_read_again(tiny_target, tmp_path, size):
    ranks = run_ranks(partial(with_a_new_back_end_for_each_window, tiny_target()), tmp_path, size)
    job = job_for(tiny_target())
    alone = [states(StreamedBackend(job, 100), 1, window) for window in range(3)]
    assert [found for found, _ in ranks] == [alone, alone[1:]][:size]
    assert times_read([read for _, reads in ranks for read in reads], job.target) == {1}


def with_unequal_memory(target, rank):
    Machine.here = lambda device: Machine([1e9, 7e5][rank], 1e9)
    with node_capture(job := job_for(target)):
        return open_backend(job, 20).window_tokens


def test_ranks_with_unequal_memory_choose_one_back_end_and_one_window(tiny_target, tmp_path):
    first, second = run_ranks(partial(with_unequal_memory, tiny_target()), tmp_path, 2)
    assert first == second > 20


def the_stage(target, folder, settings, rank):
    reads = count_reads()
    capture_small(target, folder, settings, TokenStore(folder / "tokens"))
    return reads, WEIGHT_CACHE.size


@pytest.mark.parametrize("lengths", [(9,), (30,) * 24], ids=["waiting on a claim", "several windows"])
def test_the_stage_reads_the_weights_once_and_then_frees_them(tiny_target, tmp_path, lengths):
    tokens = random_tokens(tmp_path, lengths)
    ranks = run_ranks(partial(the_stage, tiny_target(), tmp_path, STREAMED), tmp_path, 3)
    assert all(reads and not kept for reads, kept in ranks)
    counts = times_read([read for reads, _ in ranks for read in reads], ModelWeights(str(tiny_target())))
    assert counts == {1} or (lengths == (9,) and counts == {2})  # a pass for each split, and nothing is kept
    alone = capture_small(tiny_target(), tmp_path / "alone", STREAMED, tokens)
    assert_same_features(capture_small(tiny_target(), tmp_path, STREAMED, tokens), alone, 1e-5)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def press_ctrl_c():
    os.kill(os.getpid(), signal.SIGINT)


def fail():
    raise UserError("the disk is gone")


def the_stage_with_a_fault(target, folder, victim, fault, rank):
    """The fault comes within a pass, once a shard is finished. The victim notes the finished shards."""
    build, note = layer_pass.streamed_trunk, folder / "finished"

    def faulty(config, index, *rest):
        if index == 3 and not note.exists() and (finished := files(folder / "features", "[!.]*.safetensors")):
            note.write_text("\n".join(f"{path} {time}" for path, (_, time) in finished.items()))
            fault()
        return build(config, index, *rest)

    if rank == victim:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        layer_pass.streamed_trunk = faulty
    the_stage(target, folder, STREAMED, rank)


@pytest.mark.parametrize(
    ("victim", "fault", "outcome"),
    [(0, die, "-9"), (2, die, "-9"), (1, press_ctrl_c, "KeyboardInterrupt()"), (1, fail, "the disk is gone")],
)
def test_a_rank_that_stops_hangs_nobody_and_nothing_finished_is_lost(
    tiny_target, tmp_path, victim, fault, outcome
):
    tokens = random_tokens(tmp_path, (30,) * 36)
    ranks = run_ranks(partial(the_stage_with_a_fault, tiny_target(), tmp_path, victim, fault), tmp_path, 3)
    assert outcome in repr(ranks.pop(victim))
    assert ranks == [None, None]
    written = files(tmp_path / "features", "*.safetensors")
    kept = {f"{path} {time}" for path, (_, time) in written.items()}
    assert {*(tmp_path / "finished").read_text().splitlines()} < kept
    store = capture_small(tiny_target(), tmp_path, STREAMED, tokens)
    assert files(tmp_path / "features", "*.safetensors") == written
    assert_same_features(store, capture_small(tiny_target(), tmp_path / "alone", STREAMED, tokens), 1e-5)


def judged_capture(target, folder, rank):
    settings = STREAMED | {"capture.max_perplexity": 10, "capture.implausible": "warn"}
    capture_small(target, folder, settings, TokenStore(folder / "tokens"))


def test_ranks_that_also_read_the_built_in_text_give_the_same_features(tiny_target, tmp_path):
    random_tokens(tmp_path)
    run_ranks(partial(judged_capture, tiny_target(), tmp_path), tmp_path, 2)
    assert CHECK.read(tmp_path / "features" / CHECK_FOLDER)["own_reference"] > 10
    alone = capture_small(tiny_target(), tmp_path / "alone")
    assert_same_features(capture_small(tiny_target(), tmp_path), alone, 1e-4)
