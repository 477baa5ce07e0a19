"""The choice among kernels, made here on a CPU among versions of a toy operation."""

import inspect
import time
from collections import Counter
from pathlib import Path

import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.choice import comparison, records
from eagle3_mla.model.kernels.choice.chooser import Chooser, choose, choosing_with, use_kernels
from eagle3_mla.model.kernels.choice.difference import describe_difference
from eagle3_mla.model.kernels.choice.operation import NotApplicable, Operation, with_gradients
from tests.fixtures.kernel_faults import every_operation


class AsOnAGpu(Chooser):
    def is_plain_on(self, device):
        return self.setting == "torch"


class WrongGradient(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(lambda ctx, grad: 2.01 * grad)


def throw(error):
    raise error


class Toy:
    """Doubles its input. Each version sleeps for its `milliseconds`, and `calls` counts its calls."""

    def __init__(self, **milliseconds):
        self.milliseconds, self.calls = {"torch": 8, **milliseconds}, Counter()
        self.bodies = {
            "wrong": lambda x: 2.01 * x,
            "wrong_gradient": WrongGradient.apply,
            "nan": lambda x: x * torch.nan,
            "misshapen": lambda x: 2 * x[None],
            "broken": lambda x: throw(RuntimeError("no C compiler")),
            "absent": lambda x: throw(NotApplicable("not installed")),
        }
        candidates = {name: lambda name=name: self.version(name) for name in milliseconds}
        self.operation = Operation("doubling", self.version("torch"), candidates, self.trial)

    def version(self, name):
        def run(x):
            self.calls[name] += 1
            time.sleep(self.milliseconds[name] / 1000)
            return self.bodies.get(name, lambda x: 2 * x)(x)

        run.name = name
        return run

    @staticmethod
    def trial(draw, width):
        x, grad = draw(3, width, grad=True), draw(3, width)
        return lambda version: with_gradients([version(x)], [x], [grad.expand_as(version(x))])

    def chosen(self, record=None, width=5, setting="auto", forced=None):
        """As a new process would choose."""
        with choosing_with(AsOnAGpu(setting, record)):
            return choose(self.operation, torch.empty(0), forced=forced, width=width).name


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("EAGLE3_MLA_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(comparison, "CALLS", 1)
    return tmp_path / "cache"


def test_the_fastest_that_agrees_is_taken_and_the_others_are_named(capsys):
    faulty = ["wrong", "wrong_gradient", "nan", "misshapen", "broken"]
    toy = Toy(**dict.fromkeys([*faulty, "absent"], 0), slow=20, fast=0)
    with torch.no_grad(), torch.autocast("cpu", torch.bfloat16):  # the trial is outside both
        assert toy.chosen() == "fast"
    printed = capsys.readouterr()
    assert "Kernel for doubling (float32, width 5): fast (fast " in printed.out and "slow" in printed.out
    assert [line.split()[2] for line in printed.err.splitlines()] == faulty
    assert "no C compiler" in printed.err and "Not absent: not installed." in printed.out


def test_one_wrong_row_among_thousands_is_a_difference():
    wanted = torch.randn(4093, 8)
    found = wanted.clone()
    found[-1] = wanted[-1] + 1
    assert (found - wanted).norm() / wanted.norm() < 0.03
    assert "has a row" in describe_difference([found], [wanted], 0.03)


def test_a_single_number_on_the_other_side_of_a_threshold_is_no_wrong_tile():
    wanted = torch.randn(300, 4096, generator=torch.Generator().manual_seed(0))
    found = wanted.clone()
    wanted[5, 7], found[5, 7] = 0, 8
    assert describe_difference([found], [wanted], 0.02) is None


def test_a_tensor_is_judged_to_its_last_chunk(monkeypatch):
    monkeypatch.setattr("eagle3_mla.model.kernels.choice.difference.NUMBERS_AT_ONCE", 10_000)
    wanted = torch.ones(31, 4090)
    found = wanted.clone()
    found[-1, -10:] = 0
    assert "neighbouring numbers" in describe_difference([found], [wanted], 0.02)


def test_the_plain_version_stays_if_it_is_the_fastest():
    assert Toy(slow=30).chosen() == "torch"


def test_verdicts_are_cached_by_widths_device_and_software_but_a_failure_is_tried_again(monkeypatch):
    def is_tried(**options):
        toy = Toy(fast=0, absent=0)
        assert toy.chosen(**options) == "fast"
        return bool(toy.calls["torch"] or toy.calls["fast"])

    assert [is_tried(), is_tried(), is_tried(width=6)] == [True, False, True]
    monkeypatch.setattr(records, "describe_device", lambda _: "another GPU")
    assert [is_tried(), is_tried()] == [True, False]
    monkeypatch.setattr(records, "_software", lambda: "another Triton")
    assert [is_tried(), is_tried()] == [True, False]
    toy = Toy(broken=0)
    assert toy.chosen() == "torch"
    del toy.bodies["broken"]
    assert toy.chosen() == "broken"


def test_a_candidate_that_did_not_apply_is_asked_again():
    toy = Toy(absent=0)
    assert toy.chosen() == "torch"
    del toy.bodies["absent"]
    assert toy.chosen() == "absent"


def test_installing_or_upgrading_any_package_ends_the_verdicts(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [str(tmp_path)])
    keys = [records._software.__wrapped__()]
    (info := tmp_path / "fla_core-1.dist-info").mkdir()
    for version in ("0.6.2", "0.7.0", "0.7.0"):
        (info / "METADATA").write_text(f"Name: fla-core\nVersion: {version}\n")
        keys.append(records._software.__wrapped__())
    assert len(set(keys)) == 3


def test_the_source_of_every_operation_is_part_of_a_verdicts_key(monkeypatch):
    read = []
    monkeypatch.setattr(Path, "read_bytes", lambda path: read.append(path.resolve()) or b"")
    monkeypatch.setattr("importlib.metadata.distributions", list)
    records._software.__wrapped__()
    parts = [part for operation in every_operation() for part in (operation.plain, operation.trial)]
    modules = {inspect.getmodule(getattr(part, "func", part)) for part in parts}  # `func` is a partial's
    assert {Path(module.__file__).resolve() for module in modules} <= set(read)


def test_ranks_and_a_resumed_run_keep_the_first_choice_on_the_same_hardware(tmp_path, monkeypatch, capsys):
    def on_another_machine(toy, name):
        monkeypatch.setenv("EAGLE3_MLA_CACHE", str(tmp_path / name))
        return toy.chosen(tmp_path / "run")

    assert on_another_machine(Toy(a=0, b=20), "first") == "a"
    assert on_another_machine(Toy(a=20, b=0), "second") == "a"
    monkeypatch.setattr(records, "describe_device", lambda _: "another GPU")
    assert on_another_machine(Toy(a=20, b=0), "third") == "b"
    no_longer_right = Toy(a=0, b=0)
    no_longer_right.bodies["b"] = no_longer_right.bodies["wrong"]
    assert on_another_machine(no_longer_right, "fourth") == "a"
    assert "This run chose b for doubling" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", ["{", "[]", '{"format": "eagle3-mla kernel verdicts", "version": 1, "devices": 3}']
)
def test_a_damaged_cache_costs_only_another_comparison(cache, content):
    (cache / "kernels").mkdir(parents=True)
    (cache / "kernels" / "manifest.json").write_text(content)
    assert Toy(fast=0).chosen() == "fast"


def test_a_cache_that_cannot_be_written_is_no_error(cache):
    cache.write_text("a file")
    assert Toy(fast=0).chosen() == "fast"


def test_a_kernel_that_crashes_the_device_stops_this_run_and_is_passed_over_by_the_next(monkeypatch, capsys):
    monkeypatch.setattr(comparison, "_still_works", lambda _: False)
    with pytest.raises(UserError, match=r"broken kernel .* crashed"):
        Toy(broken=0, fast=0).chosen()
    again = Toy(broken=0, fast=0)
    assert again.chosen() == "fast" and not again.calls["broken"]
    assert "broken kernel" in capsys.readouterr().err


def test_a_forced_kernel_runs_however_slow_but_never_if_it_differs():
    toy = Toy(slow=20, fast=0, wrong=0)
    assert toy.chosen(forced="slow") == "slow" and toy.chosen(setting="torch") == "torch"
    with pytest.raises(UserError, match=r"wrong kernel .* was asked for, but it differs"):
        toy.chosen(forced="wrong")


def test_on_a_cpu_auto_is_plain_and_tries_nothing():
    toy = Toy(fast=0)
    assert choose(toy.operation, torch.empty(0), width=5).name == "torch" and not toy.calls


def test_triton_on_a_cpu_needs_the_interpreter(monkeypatch):
    pytest.importorskip("triton")
    monkeypatch.setenv("TRITON_INTERPRET", "0")
    with pytest.raises(UserError, match="TRITON_INTERPRET=1"):
        use_kernels("triton")
