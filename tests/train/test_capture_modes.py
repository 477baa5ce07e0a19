"""Rolling and online training in real processes, against a run on stored features."""

from functools import partial

import pytest

from tests.train import faults
from tests.train.jobs import assert_identical, assert_same_learning

# In bfloat16, a last-digit difference between two batchings of a sample could be rounded either way.
EXACT = "capture.dtype=float32"
ROLLING = ("capture.mode=rolling", "capture.disk_gb=0.0002", "capture.shard_tokens=40")


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("ddp", (*ROLLING, "capture.backend=streamed")),
        pytest.param("ddp", ("capture.mode=online",), marks=pytest.mark.slow),
        pytest.param("fsdp2", (*ROLLING, "capture.backend=transformers"), marks=pytest.mark.slow),
    ],
)
def test_two_ranks_learn_what_one_does_from_stored_features(job, backend, settings):
    job.but(EXACT, *settings).start(2, backend).wait()
    assert_same_learning(job, job.but(EXACT, folder="stored").run())
    assert not list(job.folder.rglob("train-*.safetensors"))


@pytest.mark.slow
def test_b23_a_rolling_run_with_two_passes_resumes_bit_for_bit_without_its_window(job):
    job = job.but(EXACT, *ROLLING, "capture.passes=2", "train.steps=16")
    job.start(fault=partial(faults.before_step, faults.sigterm, [3], None)).wait(143)
    window = list(job.folder.rglob("train-*.safetensors"))
    assert window
    for path in window:
        path.unlink()
    (printed,) = job.start().wait()
    assert printed.count("Captured a window") > 1
    assert_identical(job.weights(), job.but(folder="unbroken").run().weights())
