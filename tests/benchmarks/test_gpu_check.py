"""`make gpu-check`, as a dry run: tiny sizes on the CPU, with our kernels in Triton's interpreter."""

import time

import pytest
import torch

pytest.importorskip("triton")

from benchmarks import gpu_check
from benchmarks.cost import cases, measured
from benchmarks.cost.cases import TINY
from eagle3_mla.data.providers.host_features import HostFeatures
from eagle3_mla.model.devices import describe_device
from eagle3_mla.model.kernels.choice.chooser import choosing_with
from eagle3_mla.model.kernels.norm import NORM, rms_norm
from eagle3_mla.train.plan.measured_speeds import measured_speed

pytestmark = pytest.mark.integration

interpreted = pytest.mark.skipif(torch.cuda.is_available(), reason="with a GPU the interpreter is off")


@pytest.fixture(autouse=True)
def own_speeds(monkeypatch, tmp_path):
    monkeypatch.setenv("EAGLE3_MLA_CACHE", str(tmp_path))


def failures(rows):
    return [label for label, value in rows if value.startswith(gpu_check.FAILED)]


@interpreted
@pytest.mark.slow
@pytest.mark.parametrize("part", measured.PARTS)
def test_each_part_passes_and_keeps_only_its_own_speeds(part):
    rows = list(measured.PARTS[part](TINY))
    assert rows and not failures(rows)
    for stage in ("training", "capture"):
        speeds = [measured_speed(describe_device(TINY.device), stage, fused) for fused in (True, False)]
        assert all(0 < speed < 50 for speed in speeds) if stage == part else speeds == [None, None]


@interpreted
@pytest.mark.slow
def test_a_window_whose_end_is_computed_wrongly_fails_the_check(monkeypatch):
    streamed_layers = cases.streamed_layers

    def with_a_wrong_end(*arguments):
        for stream in streamed_layers(*arguments):
            stream[-4:] = 0
            yield stream

    monkeypatch.setattr(cases, "streamed_layers", with_a_wrong_end)
    assert [label.split(",")[0] for label in failures(measured.capture(TINY))] == [
        "Its last batch against its first"
    ] * 2


@pytest.mark.slow
def test_a_job_whose_windows_hold_other_states_than_the_store_fails_the_check(monkeypatch):
    read_into = HostFeatures.read_into

    def negated(self, index, destinations):
        read_into(self, index, destinations)
        for _, states in destinations["final"]:
            states.mul_(-3)

    monkeypatch.setattr(HostFeatures, "read_into", negated)
    assert failures(measured.job(TINY)) == ["Its losses, online against stored"]


@interpreted
def test_a_kernel_of_ours_that_differs_fails_the_check(monkeypatch):
    monkeypatch.setitem(NORM.candidates, "triton", lambda: lambda x, *others: NORM.plain(-x, *others))
    with choosing_with(chooser := measured.Fastest(TINY)):
        rms_norm(torch.ones(2, 8), torch.ones(8), 1e-5)
    ((_, value),) = chooser.rivals()
    assert value.startswith("FAILED: torch") and "triton* differs" in value


def test_a_part_that_runs_out_of_time_keeps_what_it_printed(tmp_path):
    script = "import time; print('first', flush=True); time.sleep(60)"
    lines, fault = gpu_check.Runner(tmp_path, True).python(["-c", script], time.monotonic() + 1)
    assert lines == ["first"] and fault.startswith("not finished")


def test_the_kernels_come_first_and_a_part_that_gets_no_time_is_named_and_does_not_fail():
    assert set(gpu_check.PARTS) == {*measured.PARTS, "gpu_tests", "kernels_tests"}
    rows = gpu_check.check(list(gpu_check.PARTS), dry_run=True, seconds=0.5)
    assert rows == [(part, gpu_check.NO_TIME) for part in gpu_check.PARTS]
    assert [part for part, _ in rows[:2]] == ["kernels", "job"]


def test_a_part_that_outlasts_its_own_time_fails(monkeypatch):
    monkeypatch.setattr(gpu_check, "PARTS", {"kernels": 0.1, "job": 0.1})
    assert failures(gpu_check.check(["kernels", "job"], dry_run=True)) == ["kernels", "job"]


@pytest.mark.slow
def test_the_parts_run_in_processes_of_their_own():
    rows = gpu_check.check(["kernels_tests", "gpu_tests", "long_sample"], dry_run=True)
    assert ["collected" in value for _, value in rows] == [True, True, False]
    assert "GB without the optimizer" in rows[2][1]
