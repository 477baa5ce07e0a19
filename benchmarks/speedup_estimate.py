"""The estimate of `eval-accept --features --hardware`, beside speedups that were measured.

    python -m benchmarks.speedup_estimate [--report REPORT.json]

Each case gives the model a measured acceptance length, and compares the speedup. `--report` adds a load
curve that `eval-accept --batch-size ... --json` measured on this CPU, with rates that are timed now.
"""

import argparse
import json
import statistics
import timeit
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import yaml
from rich.table import Table

from benchmarks.decode import V2_LITE
from benchmarks.generated_target import FP8, INT4
from benchmarks.real_configs import REAL
from eagle3_mla.console import say, show
from eagle3_mla.model.cost.decoding import Stack
from eagle3_mla.model.cost.gpus import GPUS
from eagle3_mla.model.cost.rates import Rates
from eagle3_mla.model.head_files.folder import read_head_config
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.serving_eval.estimate import load_curve
from eagle3_mla.serving_eval.estimate.round_cost import RoundCost
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_UNSTATED_CONTEXT = 1000


@dataclass(frozen=True)
class Case:
    source: str
    cost: RoundCost
    target: Stack
    head: Stack
    shape: TreeShape
    batch_size: int
    length: float
    speedup: float
    step_seconds: float  # of plain decoding, as measured

    def estimates(self) -> tuple[float, float]:
        """Return the estimates of a plain step's time, and of the speedup."""
        step = self.cost.step_seconds(self.target, self.batch_size)
        return step, self.length * step / self.cost.round_seconds(
            self.target, self.head, self.shape, self.batch_size
        )


def _target(config: dict[str, Any], quantization: dict[str, Any] | None = None) -> TargetConfig:
    return parse_target_config(config | {"quantization_config": quantization}, "published")


def _with_eagle3(config: TargetConfig) -> tuple[Stack, Stack]:
    target = Stack.of_target(config)
    return target, Stack.of_head(derive_head_config(config, 32000), target)


def _with_mtp(config: TargetConfig, quantized: bool = True) -> tuple[Stack, Stack]:
    """Return the target and its MTP layer, which has the sizes of one of its layers with experts."""
    assert config.experts
    layer = replace(config, layers=1, experts=replace(config.experts, first_layer=0))
    layer = replace(layer, index=config.index and replace(config.index, pattern="F"))
    return Stack.of_target(config), Stack.of_target(layer if quantized else replace(layer, quantization=None))


def _cost(gpu: str, count: int, context: int = _UNSTATED_CONTEXT) -> RoundCost:
    return RoundCost(Rates.of(GPUS[gpu]), count, "tp", context)


def published() -> Iterator[Case]:
    # TensorRT-LLM's first tech blog: 8 B200, one request, 1K in and 2K out. NVFP4 takes INT4's bytes.
    pair = _with_mtp(_target(REAL["deepseek-v3"][0], INT4), quantized=False)
    cost = _cost("B200", 8, 2000)
    for depth, length, rate in (
        (1, 1.92, 198),
        (2, 2.58, 250),
        (3, 2.82, 253),
        (4, 2.99, 245),
        (5, 3.01, 239),
    ):
        yield Case("DeepSeek-R1, MTP", cost, *pair, TreeShape.of(depth), 1, length, rate / 111, 1 / 111)

    # LMSYS's blog of 2025-07-17: 16 H200 with 2 requests each, 64K in and 4K out. FP8, data-parallel
    # attention, and that its windows of 3 and 4 tokens count the root, are assumed.
    pair = _with_mtp(_target(REAL["deepseek-v3"][0], FP8))
    cost = replace(_cost("H200", 16, 67584), parallelism="dp")
    for depth, length, rate in ((2, 2.18, 81.5), (3, 2.44, 82.0)):
        yield Case("DeepSeek-V3, MTP", cost, *pair, TreeShape.of(depth), 32, length, rate / 51, 2 / 51)

    # The card of incoai/GLM-5.3-DFlash2: SGLang on 4 GB300. GLM-5's sizes and FP8 are assumed.
    pair = _with_mtp(_target(REAL["glm-5"][0], FP8))
    cost = _cost("GB300", 4)
    for task, length, points in (
        ("GSM8K", 5.12, ((1, 2.58, 113.4), (8, 2.04, 535.3), (32, 2.00, 1142.7))),
        ("MT-Bench", 3.81, ((1, 1.83, 113.2), (8, 1.48, 544.5), (32, 1.68, 1262.7))),
    ):
        for size, speedup, rate in points:
            yield Case(
                f"GLM-5.3, MTP, {task}", cost, *pair, TreeShape.of(7), size, length, speedup, size / rate
            )

    # SpecForge's SpecBundle results: 8 requests. FP8 and 8 H200 are assumed, and our head for its own.
    pair = _with_eagle3(_target(REAL["kimi-k2"][0], FP8))
    cost = _cost("H200", 8)
    for task, plain, chains in (
        ("MT-Bench", 430.9, ((3, 2.39, 533.8), (5, 2.74, 526.1), (7, 2.78, 488.5))),
        ("MATH500", 492.1, ((3, 3.47, 877.2), (5, 4.61, 995.9), (7, 5.38, 1022.7))),
        ("HumanEval", 466.1, ((3, 3.36, 779.8), (5, 4.42, 868.6), (7, 5.16, 897.9))),
    ):
        for depth, length, rate in chains:
            shape = TreeShape.of(depth)
            yield Case(f"Kimi-K2, EAGLE-3, {task}", cost, *pair, shape, 8, length, rate / plain, 8 / plain)


def our_h200() -> Iterator[Case]:
    """Yield the measurements of release 05b99b2, with random weights and a simulated acceptance.

    Its step has 1,400 operations.
    """
    cost = _cost("H200", 1, 176)
    cost = replace(cost, rates=replace(cost.rates, layer_operations=51))
    yield Case("V2-Lite", cost, *_with_eagle3(_target(V2_LITE)), TreeShape.of(3), 1, 3.0, 2.07, 6.25e-3)


def this_cpu(report: dict[str, Any]) -> Iterator[Case]:
    """Measure this CPU.

    The cost of an operation is fitted to the first plain step, so that row tests only the round.
    """
    weights = TargetSpec(report["conditions"]["target"]).open(config_only=True)
    target = Stack.of_target(weights.config, 4)
    head = Stack.of_head(read_head_config(report["draft"], weights), target, 4)
    matrix = torch.randn(1 << 16, 1024)
    rows = torch.randn(256, 1024)
    read, multiply = (min(timeit.repeat(lambda x=x: linear(x, matrix), number=1)) for x in (rows[:1], rows))
    rates = Rates(matrix.nbytes / read, 2 * 256 * matrix.numel() / multiply, number_bytes=4)
    context = statistics.mean(map(len, report["outputs"]))  # half a reply, and about as long a prompt

    def cost(operation_seconds: float) -> RoundCost:
        return RoundCost(replace(rates, operation_seconds=operation_seconds), 1, "tp", context)

    first = report["by_batch_size"][0]
    free, dear = (cost(seconds).step_seconds(target, first["batch_size"]) for seconds in (0, 1))
    fitted = cost(max(first["baseline"]["seconds_per_token"] - free, 0) / (dear - free))
    for point in report["by_batch_size"]:
        figures = point["batch_size"], report["acceptance_length"], point["speedup"]
        shape = TreeShape(**point["shape"])
        step = point["baseline"]["seconds_per_token"]
        yield Case(weights.files.name.rpartition("/")[2], fitted, target, head, shape, *figures, step)


def errors(cases: Iterable[Case]) -> list[float]:
    return [case.estimates()[1] / case.speedup - 1 for case in cases]


def published_errors() -> dict[str, Any]:
    """Return the figures that every estimate quotes."""
    cases = list(published())
    found: dict[str, Any] = {}
    for name, is_heavy in (("light load", False), ("heavy load", True)):
        side = [case for case in cases if (case.batch_size > 8) == is_heavy]
        found[name] = {
            "batch_size": max(case.batch_size for case in side),
            "least": round(min(errors(side)), 2),
            "most": round(max(errors(side)), 2),
        }
    found["plain step"] = round(max(abs(case.estimates()[0] / case.step_seconds - 1) for case in cases), 2)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--report", type=Path, help="a load curve in float32 on this CPU, as JSON")
    args = parser.parse_args()
    text = f"# Written by `python -m benchmarks.speedup_estimate`.\n{yaml.safe_dump(published_errors())}"
    Path(load_curve.__file__).with_name(load_curve.PUBLISHED_ERRORS).write_text(text)
    groups = {"Published": list(published()), "Ours, on an H200": list(our_h200())}
    if args.report:
        groups["Ours, on this CPU"] = list(this_cpu(json.loads(args.report.read_bytes())))
    for name, cases in groups.items():
        table = Table(
            name, "Drafts", "Batch", "Length", "Step's error", "Speedup", "Estimate", "Error", box=None
        )
        found = errors(cases)
        for case, error in zip(cases, found, strict=True):
            step, speedup = case.estimates()
            cells = (
                case.shape.depth,
                case.batch_size,
                f"{case.length:.2f}",
                f"{step / case.step_seconds - 1:+.0%}",
            )
            table.add_row(
                case.source, *map(str, cells), f"{case.speedup:.2f}x", f"{speedup:.2f}x", f"{error:+.0%}"
            )
        show(table)
        mean = statistics.mean(map(abs, found))
        say(f"Mean absolute error {mean:.0%}, from {min(found):+.0%} to {max(found):+.0%}.\n")


if __name__ == "__main__":
    main()
