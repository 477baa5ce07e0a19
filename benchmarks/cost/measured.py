"""The parts of `make gpu-check`. Each prints its rows, a JSON line for each, as soon as it has them.

    python -m benchmarks.cost.measured PART [--dry-run]

A dry run takes tiny sizes on the CPU, with our kernels in Triton's interpreter. Its figures mean nothing.
"""

import argparse
import importlib.util
import json
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from benchmarks import decode, long_context, train_step
from benchmarks.cost import cases, planned
from benchmarks.cost.cases import FULL, TINY, Sizes, Work
from benchmarks.gpu_check import FAILED
from benchmarks.training_case import matmul_rate, our_step, seconds
from eagle3_mla.model.devices import describe_device, synchronize
from eagle3_mla.model.kernels.choice.chooser import Chooser, choosing_with
from eagle3_mla.model.kernels.choice.comparison import compare
from eagle3_mla.model.kernels.choice.operation import TRIAL_ROWS, Case
from eagle3_mla.model.machine import Machine
from eagle3_mla.train.plan.measured_speeds import store_speed

Rows = Iterator[tuple[str, str]]


class Fastest(Chooser):
    """`kernels=auto`, which also lists the cases that it has met. On a CPU it takes the Triton kernels."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__("auto" if sizes.device.type == "cuda" else "triton")
        self.chosen: dict[Case, str] = {}

    def decide(self, case: Case, forced: str | None) -> str:
        self.chosen[case] = super().decide(case, forced)
        return self.chosen[case]

    def rivals(self) -> Rows:
        """Compared afresh, since the choice may have come from the cache. One of ours that is wrong fails."""
        for case, chosen in self.chosen.items():
            if case.operation.ranked:  # its candidates are not timed
                continue
            rows = TRIAL_ROWS if case.device.type == "cuda" else 8
            verdicts = compare(case, list(case.operation.candidates), rows)
            words = [
                f"{name}{'*' * (name == chosen)} "
                + (f"{1e3 * one.seconds:.3g} ms" if one.kind == "agrees" else f"{one.kind} ({one.detail})")
                for name, one in verdicts.items()
            ]
            ours = (one.kind for name, one in verdicts.items() if name.startswith("triton"))
            is_sound = all(kind in ("agrees", "does not apply") for kind in ours)
            yield str(case), f"{FAILED}: " * (not is_sound) + "; ".join(words)


def least_seconds(sizes: Sizes, *works: Work) -> list[float]:
    """The works run in turns. Their first run chooses and compiles kernels, and does not count."""
    rounds = [[seconds(work, sizes.device.type) for work in works] for _ in range(4 if sizes is FULL else 2)]
    return [min(times[1:]) for times in zip(*rounds, strict=True)]


def training(sizes: Sizes) -> Rows:
    step, device = sizes.chat_step, describe_device(sizes.device)
    rate, fastest = matmul_rate(step.device, step.dtype), Fastest(sizes)
    yield "A large matrix product", f"{rate / 1e12:.3g} TFLOP/s"
    for chooser in (fastest, Chooser("torch")):
        setting, fused = f"kernels={chooser.setting}", chooser is fastest
        with choosing_with(chooser):
            gradients, muon = least_seconds(sizes, *cases.optimizer_step(sizes))
            speed = planned.step_seconds(sizes, fused) / (gradients + muon)
            store_speed(device, "training", fused, speed)
            share = step.our_operations / (gradients + muon) / rate
            figures = f"{share:.0%} of the matmul rate, {speed:.2f}x the model's speed"
            yield f"Optimizer step on chats, {setting}", f"{1e3 * (gradients + muon):,.0f} ms, {figures}"
            yield f"Muon, {setting}", f"{1e3 * muon:,.0f} ms"
            for case in sizes.packs:
                (time,) = least_seconds(sizes, cases.pack(case, sizes))
                figures = f"{1e3 * time:,.0f} ms, {case.our_operations / time / rate:.0%} of the matmul rate"
                yield f"Pack {cases.pack_name(case)}, {setting}", figures
    yield from fastest.rivals()


def blocks(sizes: Sizes) -> Rows:
    fastest = Fastest(sizes)
    for each in cases.block_steps(sizes):
        with choosing_with(fastest):
            gradients, muon = least_seconds(sizes, *cases.optimizer_step(each))
        figures = f"{1e3 * (gradients + muon):,.0f} ms, of which Muon {1e3 * muon:,.0f}"
        yield f"Optimizer step on chats, {each.chat_step.config.kind}", figures
    yield from fastest.rivals()


def capture(sizes: Sizes) -> Rows:
    """The second layer of two, in the largest window that this GPU holds."""
    window = planned.stream_tokens(sizes, Machine.here(sizes.device).gpu) if sizes is FULL else 64
    window, fastest = window - window % sizes.batch_tokens, Fastest(sizes)
    for chooser in (fastest, Chooser("torch")):
        marks, fused = [], chooser is fastest
        with choosing_with(chooser):
            list(cases.streamed_layers(sizes, 1, sizes.batch_tokens))  # trials need room beside the window
            torch.cuda.empty_cache()
            for _ in cases.streamed_layers(sizes, 2, window):
                synchronize(sizes.device)
                marks.append(time.perf_counter())
            del _
        torch.cuda.empty_cache()
        layer = marks[2] - marks[1]
        speed = planned.layer_seconds(sizes, window, fused) / layer
        store_speed(describe_device(sizes.device), "capture", fused, speed)
        hours = sizes.streamed.layers * layer * 1e9 / window / 3600
        yield (
            f"Streamed layer, {window:,} tokens, kernels={chooser.setting}",
            f"{layer:.2f} s, {speed:.2f}x the model's speed; a billion tokens in {hours:,.0f} hours",
        )
    yield from fastest.rivals()


def decoding(sizes: Sizes) -> Rows:
    fastest = Fastest(sizes)
    for chooser in (fastest, Chooser("torch")):
        with choosing_with(chooser):
            lengths = (128, 97) if sizes is FULL else (2, 4)
            for label, value in decode.simulated_figures(sizes.decoded, sizes.device, sizes.dtype, *lengths):
                yield f"{label}, kernels={chooser.setting}", value
    yield from fastest.rivals()


def nemo(sizes: Sizes) -> Rows:
    """As `make bench-train`, in one process."""
    label = "Forward and backward beside NeMo's, 60% supervised"
    if importlib.util.find_spec("nemo_automodel") is None:
        yield label, "not measured: nemo-automodel is not installed (make bench-train installs it)"
        return
    case = train_step.GPU_CASE if sizes is FULL else replace(sizes.chat_step, frozen_output_head=False)
    with choosing_with(Fastest(sizes)):
        steps = [train_step.nemo_step(case)[0], our_step(case, outside_vocabulary="drop")[0]]
        theirs, ours = least_seconds(sizes, *steps)
    yield label, f"{1e3 * ours:,.0f} against {1e3 * theirs:,.0f} ms: {theirs / ours:.2f}x"


def long_sample(sizes: Sizes) -> Rows:
    case = replace(sizes.chat_step, sequences=1, length=131072 if sizes is FULL else 64, supervised=0.25)
    with choosing_with(Fastest(sizes)):
        time, idle, peak = long_context.measure(case, sizes.pack_rows, recompute=True)
    yield (
        f"One sample of {case.length:,} tokens, 25% supervised",
        f"{(idle + peak) / 1e9:.1f} GB without the optimizer, {time:.0f} s",
    )


PARTS: dict[str, Callable[[Sizes], Rows]] = {
    part.__name__: part for part in (training, capture, decoding, blocks, nemo, long_sample)
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=list(PARTS))
    parser.add_argument("--dry-run", action="store_true")
    args = parser.parse_args()
    for row in PARTS[args.part](TINY if args.dry_run else FULL):
        print(json.dumps({"row": row}), flush=True)
