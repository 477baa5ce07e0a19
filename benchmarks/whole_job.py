"""A short job through the real pipeline, from conversations to a head, with stored and with online features.

It is a part of `make gpu-check`. The target has random weights in real files, so the host's threads, the
disk and the capture check all take part.
"""

import json
import statistics
import time
from contextlib import redirect_stdout
from dataclasses import dataclass
from io import StringIO
from pathlib import Path
from string import ascii_lowercase
from typing import Any

import numpy as np

from benchmarks.generated_target import write_target
from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.cli.api import load_recipe, run_stage
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.train.tracking.metrics_file import read_lines

STEPS = 8
_WARM_UP_STEPS = 2  # they choose and compile kernels


@dataclass(frozen=True)
class JobSize:
    target: dict[str, Any]
    sample_tokens: int
    step_samples: int
    settings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Outcome:
    capture_tokens_per_second: float  # of the capture stage, which online mode leaves almost nothing
    step_seconds: float  # the median
    waiting_seconds: float  # for data, in a median step
    seconds: float  # of capture and training, with their start and the head's export
    losses: list[float]


def write_inputs(folder: Path, size: JobSize) -> None:
    write_target(folder / "target", size.target)
    tiny_tokenizer().save_pretrained(folder / "target")  # it has a token for each byte
    rng = np.random.default_rng(0)

    def text(share: float) -> str:
        return "".join(rng.choice(list(ascii_lowercase), round(share * size.sample_tokens)))

    with (folder / "chats.jsonl").open("w") as file:
        for _ in range((STEPS + 1) * size.step_samples):
            turns = [{"role": "user", "content": text(0.4)}, {"role": "assistant", "content": text(0.6)}]
            print(json.dumps({"messages": turns}), file=file)


def run_job(folder: Path, size: JobSize, mode: str) -> Outcome:
    """Run one pass over the inputs in `folder`."""
    given = {
        "output_dir": folder / mode,
        "target.model": folder / "target",
        "data.path": folder / "chats.jsonl",
        "data.max_length": 4 * size.sample_tokens,
        "data.held_out": 0.05,
        "capture.backend": "streamed",
        "capture.mode": mode,
        "capture.max_perplexity": 1e30,  # random weights predict nothing
        "train.batch_labels": round(0.6 * size.sample_tokens * size.step_samples),
        "train.steps": STEPS,
        "train.start": "random",
    }
    (folder / "recipe.yaml").write_text("capture: {batch_tokens: 8192, shard_tokens: 98304}")  # as for Kimi
    overrides = [*(f"{key}={value}" for key, value in given.items()), *size.settings]
    recipe = load_recipe(folder / "recipe.yaml", overrides)
    marks = []
    with redirect_stdout(StringIO()):
        for stage in ("prepare", "capture", "train"):
            run_stage(recipe, stage)
            marks.append(time.perf_counter())
    tokens = sum(int(split.lengths.sum()) for split in TokenStore(recipe.tokens_dir).splits.values())
    steps = [line for line in read_lines(recipe.output_dir / "metrics.jsonl") if "loss" in line]
    timed = steps[_WARM_UP_STEPS:]
    return Outcome(
        tokens / (marks[1] - marks[0]),
        statistics.median(line["tokens"] / line["tokens_per_second"] for line in timed),
        statistics.median(line["data_wait_seconds"] for line in timed),
        marks[2] - marks[0],
        [line["loss"] for line in steps],
    )
