"""Rolling and online training in real processes, against a run on stored features."""

from functools import partial
from itertools import islice
from unittest import mock

import pytest
import torch

from eagle3_mla.data.providers.window_size import WindowSizer
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.train.first_weights import fitting
from tests.fixtures import faults
from tests.fixtures.fits import assert_same_fit
from tests.fixtures.jobs import assert_identical, assert_same_learning

# In bfloat16, a last-digit difference between two batchings of a sample could be rounded either way.
EXACT = "capture.dtype=float32"
ROLLING = ("capture.mode=rolling", "capture.disk_gb=0.0002", "capture.shard_tokens=40")
IN_MEMORY = ("capture.mode=online", "capture.backend=streamed", "capture.window_tokens=250")


@pytest.mark.parametrize(
    ("backend", "settings"),
    [
        ("ddp", (*ROLLING, "capture.backend=streamed")),
        ("ddp", IN_MEMORY),
        pytest.param("fsdp2", IN_MEMORY, marks=pytest.mark.slow),
        pytest.param("zero2", IN_MEMORY, marks=pytest.mark.slow),
        pytest.param("ddp", ("capture.mode=online",), marks=pytest.mark.slow),
        pytest.param("fsdp2", (*ROLLING, "capture.backend=transformers"), marks=pytest.mark.slow),
    ],
)
def test_two_ranks_learn_what_one_does_from_stored_features(job, backend, settings):
    job.but(EXACT, *settings).start(2, backend).wait()
    assert_same_learning(job, job.but(EXACT, folder="stored").run())
    assert not list(job.folder.rglob("window-*/*.safetensors"))


@pytest.mark.slow
def test_two_ranks_fit_the_start_on_windows_that_one_does_on_stored_features(job):
    """Nothing is learnt after the fit, since steps from a toy's fitted start would amplify rounding."""
    job = job.but(EXACT, "train.start=fitted", "train.loss=kl", "train.learning_rate=1e-12")
    expected = job.but(folder="stored").run().weights()
    job.but(*ROLLING).start(2).wait()
    assert_same_fit(job.weights(), expected)
    in_memory = job.but(*IN_MEMORY, folder="in-memory")
    in_memory.start(2).wait()
    assert_same_fit(in_memory.weights(), expected)

    faulty = job.but(folder="faulty")
    faulty.start(2, fault=lose_the_second_ranks_first_pack).wait()
    with pytest.raises(AssertionError, match="differ"):
        assert_same_fit(faulty.weights(), expected)


def lose_the_second_ranks_first_pack():
    real = fitting.fit_start

    def fit_start(head, counts, packs, *others):
        return real(head, counts, islice(packs, torch.distributed.get_rank(), None), *others)

    fitting.fit_start = fit_start


def test_the_comparison_of_two_runs_notices_a_gradient_that_is_off_by_a_thousandth(job, unbroken):
    def fault(gradient):
        return gradient * 1.001

    real = Unroll.__call__

    def unroll(self, pack):
        outputs = real(self, pack)
        if outputs.requires_grad:
            outputs.register_hook(fault)
        return outputs

    with mock.patch.object(Unroll, "__call__", unroll):
        job.run()
    with pytest.raises(AssertionError, match="not close"):
        assert_same_learning(job, unbroken)


@pytest.mark.slow
def test_a_rolling_run_with_two_passes_resumes_bit_for_bit_without_its_window(job):
    job = job.but(EXACT, *ROLLING, "capture.passes=2", "train.steps=16")
    job.start(fault=partial(faults.before_step, faults.sigterm, [3], None)).wait(143)
    window = list(job.folder.rglob("window-*/*.safetensors"))
    assert window
    for path in window:
        path.unlink()
    (printed,) = job.start().wait()
    assert printed.count("Captured a window") > 1
    assert_identical(job.weights(), job.but(folder="unbroken").run().weights())


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_online_run_captures_its_lost_window_again_and_resumes_bit_for_bit(job, ranks):
    job = job.but(*IN_MEMORY, "capture.passes=2", "train.steps=16")
    job.start(ranks, fault=partial(faults.before_step, faults.sigterm, [3], None)).wait(*[143] * ranks)
    assert job.start(ranks).wait()[0].count("into host memory") > 1
    unbroken = job.but(folder="unbroken")
    unbroken.start(ranks).wait()
    assert_identical(job.weights(), unbroken.weights())
    assert len(list(job.folder.glob("features/**/*.safetensors"))) == 1  # the held-out features


@pytest.mark.slow
def test_a_resumed_run_has_the_windows_that_its_first_launch_had_room_for(job, monkeypatch):
    job = job.but(*IN_MEMORY[:2], "capture.passes=2", "train.steps=16")
    with monkeypatch.context() as patch:
        patch.setattr(WindowSizer, "default", lambda *_: 250)
        faults.stop_at(job, 3)
    assert_identical(job.run().weights(), job.but(IN_MEMORY[2], folder="unbroken").run().weights())
