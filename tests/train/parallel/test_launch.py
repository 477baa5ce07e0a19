"""The shipped configs, under the real `accelerate launch`."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.fixtures.jobs import LOOPBACK, NO_GPU, ROOT, assert_same_learning, free_port

pytestmark = pytest.mark.slow
PATH = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@contextmanager
def running(command, **variables):
    environment = os.environ | LOOPBACK | NO_GPU | {"PATH": PATH} | variables
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.terminate()


def finish(command, status=0, **variables):
    with running(command, **variables) as process:
        printed = process.communicate(timeout=400)[0]
    assert process.returncode == status, printed
    return printed


def launch(config, job):
    place = ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port()]
    options = ["--quiet", "--config_file", f"recipes/accelerate/{config}.yaml", *place]
    return ["accelerate", "launch", *options, "train/train_eagle3_mla.py", *job.arguments]


@pytest.mark.parametrize(
    ("config", "named"), [("ddp", "DDP"), ("fsdp2", "FSDP2"), ("zero1", "ZeRO-1"), ("zero2", "ZeRO-2")]
)
def test_each_shipped_config_trains_one_ranks_weights_into_a_head_that_eval_accept_loads(
    job, unbroken, config, named
):
    if "zero" in config and not importlib.util.find_spec("deepspeed"):
        pytest.skip("needs DeepSpeed")
    printed = finish(launch(config, job))
    assert named in printed and "has no effect" not in printed
    assert_same_learning(job, unbroken)
    report = job.folder / "report.json"
    models = ["--target", job.recipe.target.model, "--draft", job.folder / "head"]
    finish(["eval-accept", *models, "--limit", 1, "--max-new-tokens", 8, "--timed", 0, "--json", report])
    assert json.loads(report.read_text())["acceptance_length"] >= 1


@pytest.mark.parametrize("mistake", ["train.stepz=3", "data.path=absent.jsonl"])
def test_a_mistake_is_one_message_from_all_ranks_and_status_2(job, mistake):
    printed = finish(launch("ddp", job.but(mistake)), status=1)  # the launcher's own status
    assert printed.count("Error: ") == 1 and "exitcode: 2" in printed and "Traceback" not in printed


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_launcher_saves_the_step_reached(job, number):
    job = job.but("train.steps=100000", "train.save_every=100000")
    metrics = job.folder / "metrics.jsonl"
    with running(launch("ddp", job)) as process:
        while not (metrics.exists() and metrics.stat().st_size):
            assert process.poll() is None, process.stdout.read()
            time.sleep(0.1)
        process.send_signal(number)
        printed = process.communicate(timeout=60)[0]
    assert job.checkpoints() == [job.metrics()[-1]["step"]]
    assert f"Stopped by {number.name}" in printed and "Traceback" not in printed


def test_the_slurm_example_starts_two_nodes_that_train_as_one(job, unbroken, tmp_path):
    stand_ins = {
        "scontrol": "echo 127.0.0.1; echo 127.0.0.1",
        "srun": 'shift; SLURM_NODEID=1 "$@" & SLURM_NODEID=0 "$@" && wait $!',
    }
    for name, script in stand_ins.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "two", "SLURM_NNODES": "2", "SLURM_GPUS_ON_NODE": "1"}
    command = ["bash", "recipes/accelerate/slurm.sh", *job.arguments]
    printed = finish(command, **slurm, PORT=str(free_port()), PATH=f"{tmp_path}{os.pathsep}{PATH}")
    assert "2 ranks under DDP" in printed
    assert_same_learning(job, unbroken)


EXIT_AHEAD_OF_GLOO = """
import os, sys, time
from pathlib import Path
from eagle3_mla.launch import Launch
from eagle3_mla.train.parallel.ranks import join_ranks

class SlowExit:
    def __del__(self, sleep=time.sleep):
        sleep(0.2)

# On one core, gloo's threads run only while the ranks wait, and get the GIL only when it is given up.
os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
sys.setswitchinterval(100)
with join_ranks(Launch.from_environment()) as ranks:
    for thread in Path("/proc/self/task").iterdir():
        if "gloo" in (thread / "comm").read_text():
            os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
    ranks.gather(1)
slow = SlowExit()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of threads")
def test_ranks_exit_cleanly_when_gloos_threads_lag_behind(tmp_path):
    (tmp_path / "exit.py").write_text(EXIT_AHEAD_OF_GLOO)
    place = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port()]
    finish(["torchrun", *place, tmp_path / "exit.py"], ACCELERATE_USE_CPU="true")
