"""Streamed capture: windows in parts, copies and writes beside the work, fused kernels, and memory."""

import os
import subprocess
import sys
import threading
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
import torch

from benchmarks.generated_target import FORMATS, KIMI, RandomWeights, write_target
from benchmarks.tiny_targets import save_tiny_target
from eagle3_mla.data.capture.backends import streamed
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.sharing import Pass
from eagle3_mla.data.capture.backends.streamed import StreamedBackend, even_windows
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.choice.chooser import use_kernels
from eagle3_mla.model.machine import Machine, Memory
from eagle3_mla.model.storage.safetensors_file import FileExtent
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.target.streaming import layer_pass as streaming
from eagle3_mla.model.target.streaming.layer_pass import WindowLayout
from eagle3_mla.recipe import load_recipe
from tests.fixtures.kernel_comparison import DEVICE, kernel_test
from tests.fixtures.node_ranks import TINY, count_reads, layer_extents
from tests.fixtures.release_layouts import save_release
from tests.fixtures.small_recipes import (
    AUX,
    LENGTHS,
    assert_states_are_the_oracles,
    capture_small,
    random_tokens,
    small_recipe,
)

pytestmark = pytest.mark.integration

KIMI_CONFIG = parse_target_config(KIMI | FORMATS["INT4"], "Kimi")


def samples_of(lengths):
    rng = np.random.default_rng(0)
    return [Sample(rng.integers(255, size=size, dtype=np.int32), np.arange(size) >= 4) for size in lengths]


def job_for(weights, aux=AUX, dtype="float32", recipe=None, device=DEVICE):
    weights = weights if isinstance(weights, ModelWeights) else ModelWeights(str(weights))
    settings = FeatureSettings("", {}, dtype, aux, dtype)
    return Job(recipe or small_recipe("unused", "unused"), weights, settings, device)


def captured(backend, samples):
    return list(backend.run(samples, lambda tokens: None))


def assert_same_states(found, wanted):
    assert [len(item.aux) for item in found] == [len(item.aux) for item in wanted]
    for one, other in zip(found, wanted, strict=True):
        torch.testing.assert_close((one.aux, one.final), (other.aux, other.final), atol=1e-4, rtol=1e-4)


@pytest.fixture
def in_parts(monkeypatch):
    """Tiny windows are laid out as large ones. Gives the size of each part in each layer with experts."""
    monkeypatch.setattr(streaming, "MIN_TOKENS_IN_PARTS", 0)
    monkeypatch.setattr(streaming, "EXPERT_ROWS", (25, 25))
    sizes, sort = [], streaming.tokens_by_expert
    monkeypatch.setattr(
        streaming, "tokens_by_expert", lambda *call: sizes.append(len(call[0])) or sort(*call)
    )
    return sizes


@pytest.mark.parametrize("family", ["v3", "glm-5"])
def test_a_window_in_parts_gives_the_resident_states_and_reads_each_weight_once(
    tiny_target, in_parts, monkeypatch, family
):
    job, samples = job_for(tiny_target(family), aux=(0, 3, 8)), samples_of(LENGTHS * 2)
    wanted = captured(ResidentBackend(job), samples)
    rows, run_expert = [], streaming.run_expert
    reads = count_reads(monkeypatch.setattr)
    monkeypatch.setattr(streaming, "run_expert", lambda *call: rows.append(len(call[0])) or run_expert(*call))
    assert_same_states(captured(StreamedBackend(job, 1000), samples), wanted)
    assert in_parts == [184, 211, 133] * 7
    assert max(rows) == 25
    assert sorted(reads) == sorted(layer_extents(job.target))


def test_resident_capture_reports_its_progress_layer_by_layer(tiny_target):
    job = job_for(tiny_target("v3"))
    advances = []
    list(ResidentBackend(job).run(samples_of([43]), advances.append))
    assert len(advances) == job.target.config.layers == 8 and sum(advances) == 43 and set(advances) == {5, 6}


def test_the_next_layer_is_read_while_a_layers_experts_wait_for_the_last_part(
    tmp_path, in_parts, monkeypatch
):
    sort, read = streaming.tokens_by_expert, threading.Event()
    write_target(tmp_path / "target", TINY)
    next_layer = tmp_path / "target" / "layer-2.safetensors"
    read_into = FileExtent.read_into
    monkeypatch.setattr(
        FileExtent,
        "read_into",
        lambda *call: (call[0].file.path == next_layer and read.set()) or read_into(*call),
    )

    def sort_later(*call):
        assert len(in_parts) != 1 or read.wait(10)  # in the second part of layer 1
        return sort(*call)

    monkeypatch.setattr(streaming, "tokens_by_expert", sort_later)
    captured(StreamedBackend(job_for(tmp_path / "target", aux=(1,)), 1000), samples_of(LENGTHS * 2))
    assert len(in_parts) == 3 * 2


def test_the_stream_is_not_overwritten_while_a_slow_copy_reads_it(tiny_target, monkeypatch):
    job, samples = job_for(tiny_target(), aux=(0, 4)), samples_of(LENGTHS[:3])
    monkeypatch.setattr(streamed, "readable_on_host", lambda stream: time.sleep(0.15) or stream.cpu())
    assert_same_states(captured(StreamedBackend(job, 1000), samples), captured(ResidentBackend(job), samples))


def test_the_next_window_starts_during_a_write_and_waits_for_room_on_the_host(tiny_target):
    job, samples = job_for(tiny_target()), samples_of([50] * 6)
    done, reached = [], threading.Event()

    def advance(tokens):
        done.append(tokens)
        if sum(done) == 100 + 100 * AUX[1] // 8:
            reached.set()

    with closing(StreamedBackend(job, 100).run(samples, advance)) as features:
        first = next(features)
        assert reached.wait(60)
        time.sleep(0.5)
        assert sum(done) == 100 + 100 * AUX[1] // 8  # there is room for one aux layer, and not for two
        assert_same_states([first, *features], captured(ResidentBackend(job), samples))
    assert sum(done) == 300


@pytest.mark.parametrize("aux", [AUX, (8,)], ids=["waiting for room", "computing"])
def test_a_caller_that_stops_leaves_no_thread_and_no_further_work(tiny_target, aux):
    before, done, stopped = threading.active_count(), [], threading.Event()

    def advance(tokens):
        done.append(tokens)
        if sum(done) == 100 + 100 * AUX[1] // 8:
            stopped.set()
            time.sleep(0.5)

    with closing(
        StreamedBackend(job_for(tiny_target(), aux), 100).run(samples_of([50] * 6), advance)
    ) as features:
        next(features)
        assert stopped.wait(60)
    assert sum(done) == 100 + 100 * AUX[1] // 8
    assert threading.active_count() <= before


def test_a_failure_in_the_next_window_comes_after_the_features_of_this_one(tiny_target, monkeypatch):
    features = StreamedBackend(job_for(tiny_target()), 100).run(samples_of([50] * 4), lambda tokens: None)
    stream_layers, calls = streamed.stream_layers, []

    def failing(*call):
        calls.append(call)
        if len(calls) == 2:
            raise UserError("the disk is gone")
        return stream_layers(*call)

    monkeypatch.setattr(streamed, "stream_layers", failing)
    assert [len(next(features).aux) for _ in range(2)] == [50, 50]
    with pytest.raises(UserError, match="the disk is gone"):
        next(features)


def test_windows_are_as_few_as_possible_and_even():
    assert [len(window.samples) for window in even_windows(samples_of([10] * 21), 100)] == [8, 8, 5]
    assert [len(window.samples) for window in even_windows(samples_of([10] * 20), 100)] == [10, 10]


def test_summing_experts_in_bfloat16_is_as_close_to_float32_as_the_resident_path(tmp_path):
    folder = save_tiny_target(tmp_path, "v3-plain", n_routed_experts=16, num_experts_per_tok=8)
    samples = samples_of(LENGTHS)

    def final(backend):
        return torch.cat([item.final for item in captured(backend, samples)]).float()

    exact, narrow = final(ResidentBackend(job_for(folder))), job_for(folder, dtype="bfloat16")
    # The median, since in either a few tokens go to other experts than in float32.
    ours, resident = (
        (final(b) - exact).norm(dim=1).median()
        for b in (StreamedBackend(narrow, 1000), ResidentBackend(narrow))
    )
    assert ours < 1.2 * resident


class TestWithTriton:
    pytestmark = kernel_test

    @pytest.mark.parametrize(
        "name", ["kimi-k2.5", pytest.param("deepseek-v3.2", marks=pytest.mark.slow)], ids=["INT4", "FP8"]
    )
    def test_streaming_gives_the_states_of_transformers_and_they_stay_fresh(
        self, tmp_path, monkeypatch, name
    ):
        from eagle3_mla.model.kernels.triton.launch import intercepted

        for constant, size in (
            ("_ROWS", 128),
            ("_OCTETS", 8),
        ):  # the interpreter takes its time for each block
            monkeypatch.setattr(f"eagle3_mla.model.kernels.triton.dequantization.{constant}", size)
        folder, oracle = save_release(tmp_path, name)
        tokens, launched = random_tokens(tmp_path, (15,), held_out=(7,)), set()
        settings = {"capture.backend": "streamed", "kernels": "triton"}
        with (
            use_kernels("triton"),
            intercepted(lambda call: launched.add(call.kernel.__name__) or call.run()),
        ):
            store = capture_small(folder, tmp_path, settings, tokens)
        assert launched >= {"_dequantize", "_gather_norm", "_swiglu", "_add_scaled"}
        assert_states_are_the_oracles(store, oracle, tolerance=1e-4 if DEVICE.type == "cpu" else 2e-3)
        written = {path: path.stat().st_mtime_ns for path in store.folder.glob("*.safetensors")}
        capture_small(folder, tmp_path, settings | {"kernels": "torch"}, tokens)
        assert written == {path: path.stat().st_mtime_ns for path in store.folder.glob("*.safetensors")}

    @pytest.mark.slow
    def test_on_a_modelled_gpu_the_memory_figure_covers_the_peak_and_no_slow_path_is_taken(self):
        from benchmarks.cost.fake_gpu import CUDA
        from benchmarks.cost.modelled import Untried, modelled_gpu

        # Kimi's widths and window, with a quarter of its experts.
        shape = {"num_hidden_layers": 3, "n_routed_experts": 96, "vocab_size": 4096}
        recipe, tokens = load_recipe("kimi-k2.5", ["capture.batch_tokens=32768"]), 81 * 32768
        samples = [Sample(np.zeros(32768, np.int32), np.arange(32768) > 32760)] * 81
        with modelled_gpu(Untried("auto")) as gpu:
            job = job_for(RandomWeights(KIMI | FORMATS["INT4"] | shape), (), "bfloat16", recipe, CUDA)
            backend = StreamedBackend(job, tokens)
            batches = [backend._states_of(Pass([sample], [0])) for sample in samples]
            room = streamed._HostBudget(sum(batch.size for batch in batches))
            trace = gpu.trace(lambda: backend._run_target(batches, room, lambda done: None))
        figure = CaptureMemory(recipe, job.target.config, 0, torch.bfloat16, 32768).streamed(tokens).device
        assert 0.92 < trace.peak_bytes / figure < 1
        leaving = [launch for launch in trace.launches if launch.name == "to the host" and launch.bytes > 1e6]
        assert [(launch.kind, launch.stream) for launch in leaving] == [("pinned copy", "background")] * 81
        assert not any(launch.kind == "product" and launch.float32 for launch in trace.launches)


PEAK_OF_THREE_WINDOWS = """
import re, sys, time
from pathlib import Path
import numpy as np, torch
from benchmarks.generated_target import SMALL, RandomWeights
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.recipe import load_recipe

def status(key):
    return int(re.search(key + r":\\s*(\\d+)", Path("/proc/self/status").read_text())[1]) * 1024

narrow = dict.fromkeys(["intermediate_size", "moe_intermediate_size", "q_lora_rank", "kv_lora_rank"], 16)
few = {"num_hidden_layers": 3, "num_attention_heads": 1, "num_key_value_heads": 1, "n_routed_experts": 4}
weights = RandomWeights(SMALL | narrow | few | {"num_experts_per_tok": 1, "vocab_size": 64})
settings = ["capture.batch_tokens=128", "capture.shard_tokens=128", "capture.dtype=float32"]
recipe = load_recipe("quickstart", settings)
job = Job(recipe, weights, FeatureSettings("", {}, "float32", (1, 2), "float32"), torch.device("cpu"))
samples = [Sample(np.arange(128, dtype=np.int32) % 64, np.ones(128, bool))] * 192
list(StreamedBackend(job, 128).run(samples[:2], lambda done: None))  # so that the libraries are loaded
Path("/proc/self/clear_refs").write_text("5")
before = status("VmRSS")
for number, item in enumerate(StreamedBackend(job, 8192).run(samples, lambda done: None)):
    time.sleep(3 * (number == 0))  # a slow disk
need = CaptureMemory(recipe, weights.config, 2, torch.float32, 128).streamed(8192)
print((status("VmHWM") - before) / (need.device + need.host))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
@pytest.mark.slow
def test_the_memory_figure_covers_the_peak_of_a_process_on_a_cpu():
    environment = os.environ | {"MALLOC_MMAP_THRESHOLD_": "4096"}  # so that freed tensors leave the process
    command = [sys.executable, "-c", PEAK_OF_THREE_WINDOWS]
    share = float(subprocess.check_output(command, env=environment, cwd=Path(__file__).parents[3]))
    assert 0.75 < share < 1


def kimi_memory():
    return CaptureMemory(load_recipe("kimi-k2.5", []), KIMI_CONFIG, 3, torch.bfloat16, 4096)


def test_kimi_gets_windows_of_two_and_a_half_million_tokens_and_one_call_for_its_disk_budget(tiny_target):
    memory, machine = (
        kimi_memory(),
        Machine(80e9, 256e9).without(Memory(1e9, 14e9)),
    )  # the process and the head
    window = memory.streaming(machine).window_tokens
    assert machine.holds(memory.streamed(window)) and not machine.holds(memory.streamed(window + 1))
    on_disk = (memory.settings.disk_gb * 1e9 - 27e9) / (7168 * 2 * (3 + 0.7))  # less the held-out features
    assert on_disk / np.ceil(on_disk / window) > 2.5e6
    backend = StreamedBackend(job_for(tiny_target(), recipe=load_recipe("kimi-k2.5", [])), window)
    assert on_disk < backend.tokens_per_call


@pytest.mark.parametrize("experts", [16, 384])
def test_a_smaller_window_never_needs_more_memory(experts):
    """The window that fits is cut into even ones, which may be laid out differently."""
    config = parse_target_config(KIMI | FORMATS["INT4"] | {"n_routed_experts": experts}, "Kimi")
    layouts = [WindowLayout.of(config, tokens, torch.bfloat16) for tokens in range(1, 3_000_000, 50_000)]
    assert (layouts[10].parts, layouts[-1].parts) == (1, 3)  # half a million tokens, and three million
    assert [layout.total_bytes for layout in layouts] == sorted(layout.total_bytes for layout in layouts)


def address_range(features):
    tensors = [tensor for item in features for tensor in (item.aux, item.final)]
    return min(each.data_ptr() for each in tensors), max(each.data_ptr() + each.nbytes for each in tensors)


@pytest.mark.parametrize("windows", [1, 3])
def test_features_are_views_of_memory_that_is_used_again_only_after_they_are_dropped(tiny_target, windows):
    job, samples = job_for(tiny_target()), samples_of([20] * 4 * windows)
    wanted, backend = (
        captured(ResidentBackend(job), samples),
        StreamedBackend(job, 80, held_tokens=80 * windows),
    )
    first = captured(backend, samples)
    assert all(item.aux.is_contiguous() for item in first)
    assert first[1].aux.data_ptr() == first[0].aux.data_ptr() + first[0].aux.nbytes
    start, stop = address_range(first)
    assert stop - start < 1.01 * sum(item.aux.nbytes + item.final.nbytes for item in first)
    held = first[1].aux[3:]
    del first
    captured(backend, samples[::-1])
    torch.testing.assert_close(held, wanted[1].aux[3:], atol=1e-4, rtol=1e-4)
    del held
    again = captured(backend, samples)
    assert address_range(again) == (start, stop)
    assert_same_states(again, wanted)


@pytest.mark.parametrize("value", [float("nan"), float("inf"), -3.4e38], ids=["NaN", "infinite", "overflow"])
def test_only_batches_that_the_device_found_finite_are_known_to_be(tiny_target, monkeypatch, value):
    identity, embed = FeatureSettings("", {}, "float32", (0,), "bfloat16"), streaming.embed
    job = Job(small_recipe("unused", "unused"), ModelWeights(str(tiny_target())), identity, DEVICE)

    def spoiled(*call):
        stream = embed(*call)
        stream[70, 5] = value
        return stream

    monkeypatch.setattr(streaming, "embed", spoiled)
    found = captured(StreamedBackend(job, 1000), samples_of([50] * 3))
    assert [item.known_finite for item in found] == [True, False, True]
    assert [bool(item.aux.isfinite().all()) for item in found] == [True, False, True]
