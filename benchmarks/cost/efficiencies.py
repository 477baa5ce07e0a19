"""Find each stage's efficiency in a trace of the real code, and write it where `plan` reads it.

python -m benchmarks.cost.efficiencies
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path

import numpy as np
import yaml

from benchmarks.cost import cases, planned
from benchmarks.cost.cases import FULL, Sizes
from benchmarks.cost.fake_gpu import FakeGpu
from benchmarks.cost.modelled import Untried, modelled_gpu, warm_trace
from benchmarks.cost.pricing import price
from benchmarks.decode import random_target
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.cost import stages
from eagle3_mla.model.cost.rates import H100_RATES
from eagle3_mla.model.cost.stages import Efficiency, Stage, StageWork
from eagle3_mla.model.target.config_parser import parse_target_config

Traced = tuple[StageWork, float, float]  # some work, its modelled seconds, and its launches


def _optimizer_step(sizes: Sizes, gpu: FakeGpu, fused: bool) -> Traced:
    gradients, update = map(price, warm_trace(gpu, *cases.optimizer_step(sizes)))
    return (
        planned.step_work(sizes, fused),
        gradients.seconds + update.seconds,
        gradients.launches + update.launches,
    )


def _streamed_batch(gpu: FakeGpu, fused: bool) -> Traced:
    """Trace one layer of Kimi-K2.5, in the window that its recipe gets on one H100."""
    batches = planned.billion_tokens("auto").stream_tokens // FULL.batch_tokens
    cost = price(gpu.trace_layer(cases.streamed_layers(FULL, 1, batches * FULL.batch_tokens)))
    return planned.layer_work(FULL), cost.seconds / batches, cost.launches / batches


def _resident_batch(gpu: FakeGpu, fused: bool) -> Traced:
    """Trace DeepSeek-V2-Lite, with the copy of its states to the host."""
    config = parse_target_config(FULL.decoded, "resident")
    length = FULL.sample_tokens
    samples = [Sample(np.zeros(length, np.int32), np.ones(length, bool))] * FULL.batch_samples
    target = random_target(config, FULL.device, FULL.dtype)
    captured = capture_resident(target, samples, (1, 2, 3), FULL.batch_tokens)
    cost = price(gpu.trace(lambda: [(item.aux.cpu(), item.final.cpu()) for item in captured]))
    return (
        StageWork.of_capture(config, FULL.batch_tokens, length, streamed=False),
        cost.seconds,
        cost.launches,
    )


CASES: dict[Stage, Callable[[FakeGpu, bool], Traced]] = {
    "streamed capture": _streamed_batch,
    "resident capture": _resident_batch,
    "autoregressive training": partial(_optimizer_step, FULL),
    "block training": partial(_optimizer_step, next(cases.block_steps(FULL))),
}


def traced_efficiency(stage: Stage, fused: bool) -> Efficiency:
    with modelled_gpu(Untried("triton" if fused else "torch")) as gpu:
        work, seconds, launches = CASES[stage](gpu, fused)
    return work.efficiency(seconds, launches, H100_RATES, fused)


if __name__ == "__main__":
    found = {
        stage: {
            "plain": asdict(traced_efficiency(stage, False)),
            "fused": asdict(traced_efficiency(stage, True)),
        }
        for stage in CASES
    }
    text = yaml.safe_dump(found, sort_keys=False, default_flow_style=None)
    path = Path(stages.__file__).with_name(stages.EFFICIENCIES)
    path.write_text(f"# Written by `make bench-model`.\n{text}")
    print(text, end="")
