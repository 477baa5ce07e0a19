"""Streamed capture: its memory, its speed and rounding against the other back ends, a Kimi layer, and a node.

python -m benchmarks.capture [memory] [speed] [sums] [layer] [node]

The generated checkpoints, the largest of them over 8 GB, go to the temporary folder and are deleted.

`sums` is the reason why streaming may add up a token's experts in bfloat16. The median error of a final state
was 2.43%, against 2.30% with float32 sums, which would shrink the streaming window by a fifth.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.generated_target import FORMATS, KIMI, SMALL, DistinctWeights, RandomWeights, write_target
from eagle3_mla.console import human_bytes
from eagle3_mla.data.capture.backends.choice import open_backend
from eagle3_mla.data.capture.backends.interface import Backend, Job
from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.tokens import Sample, write_tokens
from eagle3_mla.model.devices import default_device, describe_device, dtype_name, inference_dtype, synchronize
from eagle3_mla.model.machine import Machine
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.streaming.layer_pass import stream_layers
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe, load_recipe

Figures = Iterator[tuple[str, str]]
AUX_LAYERS = (0, 1)
SAMPLE_TOKENS = 512
# The peak is the operating system's high-water mark, which misses no short spike.
STAGE = f"""
import re, sys, torch
from eagle3_mla.data.capture.stage import capture, check_capture
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.recipe import Recipe
recipe = Recipe.model_validate_json(sys.argv[1])
capture(recipe, TokenStore(recipe.tokens_dir), {AUX_LAYERS}, False, check_capture(recipe))
host = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
print(host + (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else 0))
"""
# A rank prints the bytes that its system calls read in each window.
WINDOWS = f"""
import sys, psutil, torch
from benchmarks.capture import SAMPLE_TOKENS, random_samples, recipe_for
from eagle3_mla.data.capture.backends.choice import open_backend
from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.together import node_capture
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.model.machine import rank_device
from eagle3_mla.model.target.streaming.layer_pass import stream_layers
from eagle3_mla.model.target_spec import TargetSpec
settings = FeatureSettings("", {{}}, "float32", {AUX_LAYERS}, "float32")
job = Job(recipe_for(sys.argv[1], "streamed"), TargetSpec(sys.argv[1]).open(), settings, rank_device())
list(stream_layers(job.target, torch.zeros(4), [[4]], job.device, job.dtype))  # so that libraries are loaded
with node_capture(job):
    backend, marks = open_backend(job, SAMPLE_TOKENS), []
    for _ in range(2):
        before = psutil.Process().io_counters().read_chars
        list(backend.run(random_samples(SAMPLE_TOKENS), lambda done: None))
        marks.append(psutil.Process().io_counters().read_chars - before)
print("read", *marks, flush=True)
"""


def random_samples(tokens: int) -> list[Sample]:
    rows = np.random.default_rng(0).integers(
        16384, size=(tokens // SAMPLE_TOKENS, SAMPLE_TOKENS), dtype=np.int32
    )
    return [Sample(row, np.arange(SAMPLE_TOKENS) >= SAMPLE_TOKENS // 4) for row in rows]


def recipe_for(target: Path, backend: str, *settings: str) -> Recipe:
    given = [f"target.model={target}", f"capture.backend={backend}", "capture.max_perplexity=1e30"]
    return load_recipe("quickstart", [*given, *settings])


def memory(folder: Path, tokens: int = 2048, shape: dict[str, Any] = SMALL) -> Figures:
    """Measure the stage's peak memory, in a process of its own, for a target's first 5, 10 and 21 layers."""
    target = folder / "large"
    config = shape | {"num_hidden_layers": 21}
    yield "Generated checkpoint, 21 layers", human_bytes(size := write_target(target, config))
    for layers in (5, 10, 21):
        (target / "config.json").write_text(json.dumps(config | {"num_hidden_layers": layers}))
        recipe = recipe_for(target, "streamed", f"output_dir={folder / str(layers)}")
        with write_tokens(recipe.tokens_dir) as writer:
            for sample in random_samples(tokens):
                writer.add("train", sample)
        printed = subprocess.check_output([sys.executable, "-c", STAGE, recipe.model_dump_json()], text=True)
        peak = int(printed.split()[-1])
        share = f", {peak / size:.0%} of the checkpoint" if layers == 21 else ""
        yield f"Peak memory, streaming {layers} layers over {tokens:,} tokens", f"{peak / 1e9:.2f} GB{share}"


def speed(folder: Path, tokens: int = 16384, rounds: int = 2) -> Figures:
    """Time both back ends.

    Streaming is timed with its weights dropped from the page cache; loading a resident target is not.
    Processor time includes the thread that reads, and other jobs on the machine disturb it less.
    """
    samples = random_samples(tokens)
    config = SMALL | {"num_hidden_layers": 2, "first_k_dense_replace": 0}
    for name, quantization in FORMATS.items():
        write_target(target := folder / name, config | quantization)
        names = ["resident", "streamed", *(["transformers"] if name == "BF16" else [])]
        runs = {backend: _runner(recipe_for(target, backend), samples) for backend in names}
        seconds = {backend: np.full(2, np.inf) for backend in names}
        states = {}
        for backend in names * rounds:
            _drop_from_page_cache(target)
            start = _clocks()
            states[backend] = runs[backend]()
            seconds[backend] = np.minimum(seconds[backend], _clocks() - start)
        yield (
            f"{name}: resident, {tokens:,} tokens, 2 layers",
            f"{tokens / seconds['resident'][0]:,.0f} tokens/s",
        )
        for backend in names[1:]:
            error = (states[backend] - states["resident"]).norm() / states["resident"].norm()
            wall, processor = seconds["resident"] / seconds[backend]
            shares = f"{wall:.0%} of that speed ({processor:.0%} by processor time)"
            yield f"{name}: {backend}", f"{shares}; states differ by {error:.1e}"


def sums(folder: Path | None = None, tokens: int = 2048) -> Figures:
    """Compare how the two back ends round.

    In bfloat16, streaming sums a token's experts in bfloat16, and a resident target sums them in float32.
    The error is the median over tokens, since in both a few tokens go to other experts than in float32.
    """
    shape = {"num_hidden_layers": 4, "first_k_dense_replace": 0, "n_routed_experts": 16}
    weights = DistinctWeights(SMALL | shape | {"num_experts_per_tok": 8, "moe_intermediate_size": 256})
    recipe = recipe_for(Path("generated"), "auto")
    samples = random_samples(tokens)

    def job(dtype: str) -> Job:
        return Job(recipe, weights, FeatureSettings("", {}, dtype, AUX_LAYERS, "float32"), default_device())

    exact = _final_states(ResidentBackend(job("float32")), samples)
    for name, backend in (
        ("resident", ResidentBackend(job("bfloat16"))),
        ("streamed", StreamedBackend(job("bfloat16"), tokens)),
    ):
        errors = (_final_states(backend, samples) - exact).norm(dim=1) / exact.norm(dim=1)
        yield f"Final states in bfloat16 against float32: {name}", f"differ by {errors.median():.2e}"


def layer(folder: Path | None = None) -> Figures:
    """Time one streamed layer.

    INT4 weights come from host memory, so no disk takes part. The first layer is a warm-up.
    """
    device = default_device()
    on_gpu = device.type == "cuda"
    shape = (KIMI if on_gpu else SMALL) | {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 0,
        "vocab_size": 8192,
    }
    weights = RandomWeights(shape | FORMATS["INT4"])
    dtype = inference_dtype("auto", device)
    size = TargetSize.of(weights.config)
    length = 2048
    recipe = load_recipe("kimi-k2.5", [])
    batch = [length] * (recipe.capture.batch_tokens // length if on_gpu else 2)
    count = 1
    if on_gpu:  # the largest window that the GPU holds; no features are kept, so the host is no limit
        machine = Machine(Machine.here(device).gpu, host=1e15)
        if streaming := CaptureMemory(recipe, weights.config, 0, dtype, length).streaming(machine):
            count = max(streaming.window_tokens // sum(batch), 1)
    tokens = torch.randint(8192, (count * sum(batch),))
    marks = []
    for _ in stream_layers(weights, tokens, [batch] * count, device, dtype):
        synchronize(device)
        marks.append(time.perf_counter())
    seconds = marks[2] - marks[1]
    name = "Kimi-K2.5" if on_gpu else "a small model (no GPU)"
    flops = size.flops_per_token(length) / 2 * len(tokens) / seconds
    yield f"Streamed layer of {name}, {len(tokens):,} tokens", f"{seconds:.2f} s, {flops / 1e12:.3g} TFLOP/s"
    if on_gpu:
        yield "61 such layers, a billion tokens", f"{61 * seconds * 1e9 / len(tokens) / 3600:.0f} GPU-hours"


def node(folder: Path, shape: dict[str, Any] = SMALL) -> Figures:
    """Measure what a launch's ranks read from files in two windows, as the operating system counts it."""
    target = folder / "target"
    write_target(target, shape | FORMATS["INT4"] | {"num_hidden_layers": 2, "vocab_size": 16384})
    layers = sum(path.stat().st_size for path in target.glob("layer-*"))
    yield "Generated checkpoint, its 2 layers", human_bytes(layers)
    for ranks in (1, 2):
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        command = [f"--nproc-per-node={ranks}", "--no-python", sys.executable, "-c", WINDOWS, str(target)]
        printed = subprocess.check_output([*launcher, *command], text=True)
        first, second = np.array(re.findall(r"read (\d+) (\d+)", printed), float).sum(0) / layers
        yield (
            f"Read by {ranks} rank(s): first window, second",
            f"{first:.2f} and {second:.2f} times the layers",
        )


def gpu_figures() -> list[tuple[str, str]]:
    return list(layer())


def _runner(recipe: Recipe, samples: list[Sample]) -> Callable[[], torch.Tensor]:
    device = default_device()
    settings = FeatureSettings("", {}, dtype_name(inference_dtype("auto", device)), AUX_LAYERS, "float32")
    backend = open_backend(Job(recipe, TargetSpec.of_recipe(recipe).open(), settings, device), SAMPLE_TOKENS)
    return lambda: _final_states(backend, samples)


def _final_states(backend: Backend, samples: list[Sample]) -> torch.Tensor:
    return torch.cat([item.final for item in backend.run(samples, lambda done: None)])


def _clocks() -> np.ndarray:
    return np.array([time.perf_counter(), time.process_time()])


def _drop_from_page_cache(folder: Path) -> None:
    for path in folder.glob("layer-*"):
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def main() -> None:
    parts: dict[str, Callable[[Path], Figures]] = {
        "memory": memory,
        "speed": speed,
        "sums": sums,
        "layer": layer,
        "node": node,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help="memory, speed, sums, layer or node; default: all"
    )
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"there is no part {unknown.pop()}")
    print(describe_device(default_device()))
    for part in chosen:
        with tempfile.TemporaryDirectory() as folder:
            for label, value in parts[part](Path(folder)):
                print(f"{label:<60} {value}", flush=True)


if __name__ == "__main__":
    main()
