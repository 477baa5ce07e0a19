"""`make gpu-check`, as a dry run: tiny sizes on the CPU, with our kernels in Triton's interpreter."""

import time

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu_check
from benchmarks.cost import measured
from benchmarks.cost.cases import TINY
from eagle3_mla.model.devices import describe_device
from eagle3_mla.model.kernels.choice.chooser import choosing_with
from eagle3_mla.model.kernels.norm import NORM, rms_norm
from eagle3_mla.train.plan.measured_speeds import measured_speed

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the interpreter is off")


@interpreted
@pytest.mark.parametrize(
    ("part", "labels"),
    [
        ("training", ["Optimizer step on chats, kernels=torch", "Pack 2 x 16", "TTT attention (", "Muon ("]),
        ("capture", ["Streamed layer, 64 tokens, kernels=triton", "widening ("]),
        pytest.param("decoding", ["Speedup at a simulated", "RMS norm ("], marks=pytest.mark.slow),
        ("nemo", ["Forward and backward beside NeMo's"]),
        ("long_sample", ["One sample of 64 tokens"]),
    ],
)
def test_each_part_gives_its_rows_and_keeps_its_speeds(monkeypatch, tmp_path, part, labels):
    monkeypatch.setenv("EAGLE3_MLA_CACHE", str(tmp_path))
    monkeypatch.setattr("eagle3_mla.model.kernels.choice.comparison._seconds", lambda work, device: 1.0)
    rows = dict(measured.PARTS[part](TINY))
    assert all(any(row.startswith(label) for row in rows) for label in labels), list(rows)
    assert not [value for value in rows.values() if value.startswith(gpu_check.FAILED)]
    for stage in ("training", "capture"):
        speeds = [measured_speed(describe_device(TINY.device), stage, fused) for fused in (True, False)]
        assert all(0 < speed < 50 for speed in speeds) if stage == part else speeds == [None, None]


@interpreted
def test_a_kernel_of_ours_that_differs_fails_the_check(monkeypatch):
    monkeypatch.setitem(NORM.candidates, "triton", lambda: lambda x, *others: NORM.plain(-x, *others))
    with choosing_with(chooser := measured.Fastest(TINY)):
        rms_norm(torch.ones(2, 8), torch.ones(8), 1e-5)
    ((_, value),) = chooser.rivals()
    assert value.startswith("FAILED: torch") and "triton* differs" in value


def test_a_part_that_runs_out_of_time_keeps_what_it_printed(tmp_path):
    script = "import time; print('first', flush=True); time.sleep(60)"
    lines, fault = gpu_check.Runner(tmp_path, True).python(["-c", script], time.monotonic() + 3)
    assert lines == ["first"] and fault.startswith("not finished")


def test_every_part_is_known_and_none_starts_after_the_time_is_spent():
    assert set(gpu_check.PARTS) == {*measured.PARTS, "gpu_tests", "kernels_tests"}
    rows = gpu_check.check(list(gpu_check.PARTS), dry_run=True, seconds=0)
    assert [value for _, value in rows] == ["FAILED: not finished in 0 s"] * len(gpu_check.PARTS)


@pytest.mark.slow
def test_the_parts_run_in_processes_of_their_own():
    rows = gpu_check.check(["kernels_tests", "gpu_tests", "long_sample"], dry_run=True)
    assert ["collected" in value for _, value in rows] == [True, True, False]
    assert "GB without the optimizer" in rows[2][1]
