"""Tiny training jobs, run in this process or as real ranks on 127.0.0.1.

Ranks are forked from a server that has imported everything, so that one costs a fraction of a second.
"""

import json
import multiprocessing
import os
import socket
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

from eagle3_mla.cli.commands import train as train_commands
from eagle3_mla.cli.pipeline.stages import run_to_head
from eagle3_mla.recipe import load_recipe
from eagle3_mla.train.tracking import trackers

ROOT = Path(__file__).parents[2]
_FORKS = multiprocessing.get_context("forkserver")
_PRELOADED = [
    "eagle3_mla.cli.pipeline.stages",
    "tests.train.faults",
    "torch._dynamo",
    "torch.distributed.fsdp",
]
_PRELOADED += ["transformers.models.auto.tokenization_auto", "transformers.tokenization_utils_tokenizers"]

BACKENDS = {
    "ddp": {},
    "fsdp2": {"ACCELERATE_USE_FSDP": "true", "FSDP_VERSION": "2"},
    "zero1": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "1"},
    "zero2": {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"},
}


@dataclass(frozen=True)
class Job:
    recipe_file: Path
    folder: Path
    overrides: tuple[str, ...] = ()

    def but(self, *overrides, folder=None):
        place = self.folder.with_name(folder) if folder else self.folder
        return replace(self, folder=place, overrides=(*self.overrides, *overrides))

    @property
    def arguments(self):
        return [str(self.recipe_file), f"output_dir={self.folder}", *self.overrides]

    @property
    def recipe(self):
        return load_recipe(self.arguments[0], self.arguments[1:])

    def run(self, overwrite=False, curves=False):
        """In this process. Drawing takes longer than such a run, so it is left out unless asked for."""
        with (
            mock.patch.object(trackers, "draw_curves", trackers.draw_curves if curves else lambda *_: None),
            mock.patch("torch.cuda.is_available", lambda: False),  # only a CPU repeats itself bit for bit
        ):
            run_to_head(self.recipe, overwrite)
        return self

    def start(self, ranks=1, backend="ddp", fault=None, gpu=False):
        """`fault` is called in each process before it runs the command."""
        _FORKS.set_forkserver_preload(_PRELOADED)
        port = free_port()
        processes, logs = [], [self.folder.with_name(f"{port}-rank-{rank}.log") for rank in range(ranks)]
        for rank, log in enumerate(logs):
            place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": ranks, "LOCAL_WORLD_SIZE": ranks}
            place |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, **BACKENDS[backend]}
            environment = (
                LOOPBACK | ({} if gpu else NO_GPU) | (place if ranks > 1 or BACKENDS[backend] else {})
            )
            processes.append(_FORKS.Process(target=_rank, args=(self.arguments, environment, log, fault)))
            processes[-1].start()
        return Started(processes, logs)

    def checkpoints(self):
        return [int(path.name[5:]) for path in sorted((self.folder / "checkpoints").glob("step-*"))]

    def checkpoint(self, step):
        return self.folder / "checkpoints" / f"step-{step:08d}"

    def weights(self, step=None):
        (file,) = self.checkpoint(step or self.checkpoints()[-1]).glob("*.safetensors")
        return load_file(file)

    def head_bytes(self):
        return (self.folder / "head" / "model.safetensors").read_bytes()

    def metrics(self, key="learning_rate"):
        lines = map(json.loads, (self.folder / "metrics.jsonl").read_text().splitlines())
        return [line for line in lines if key in line]

    def history(self):
        """Every line of the metrics, without the timings."""
        return [{k: v for k, v in line.items() if "second" not in k} for line in self.metrics("step")]


LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}
NO_GPU = {"CUDA_VISIBLE_DEVICES": "", "DS_ACCELERATOR": "cpu"}


@dataclass(frozen=True)
class Started:
    processes: list
    logs: list[Path]

    def wait(self, *statuses):
        """Checks each rank's exit status, 0 unless given, and returns what each printed."""
        try:
            for process in self.processes:
                process.join(120)
            printed = [log.read_text() for log in self.logs]
            found = [process.exitcode for process in self.processes]
            assert found == list(statuses or [0] * len(found)), "\n".join([str(found), *printed])
            return printed
        finally:
            for process in self.processes:
                process.kill()


def _rank(arguments, environment, log, fault):
    os.environ.update({name: str(value) for name, value in environment.items()})
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    torch.set_num_threads(1)
    trackers.draw_curves = lambda *_: None
    if "ACCELERATE_USE_DEEPSPEED" in environment:
        import deepspeed

        # On a CPU it would compile an inference kernel first, which takes a minute.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    if fault:
        fault()
    sys.argv = ["train", *arguments]
    train_commands.launch()


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def assert_identical(found, expected):
    assert found.keys() == expected.keys()
    assert [name for name in found if not torch.equal(found[name], expected[name])] == []


def assert_same_learning(job, reference):
    """Within rounding. Muon and AdamW hide a gradient's scale, so its norm is compared too."""
    found = job.weights()
    for name, expected in reference.weights().items():
        torch.testing.assert_close(
            found[name], expected, atol=5e-5, rtol=0, msg=lambda text, n=name: n + text
        )
    for key in ("loss", "grad_norm", "loss_by_ttt_step", "acceptance_length"):
        curves = ([line[key] for line in run.metrics(key)] for run in (job, reference))
        torch.testing.assert_close(*map(torch.tensor, curves), rtol=5e-5, atol=1e-6)
