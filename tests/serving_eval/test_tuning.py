"""A round's time and the choice of a shape, under a clock that the test sets."""

from dataclasses import astuple
from types import SimpleNamespace

import pytest

from eagle3_mla.serving_eval.evaluate import round_time, tuning
from eagle3_mla.serving_eval.evaluate.side_by_side import HeadUnderTest, Runtime
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.trained_pair import trained_pair


@pytest.fixture
def pair(tiny_target, monkeypatch):
    """A pass of its target takes 5 s, and nothing else takes any time."""
    pair, clock = trained_pair(tiny_target("llama")), SimpleNamespace(now=0)
    clock.perf_counter = lambda: clock.now
    monkeypatch.setattr(round_time, "time", clock)

    def take(seconds):
        clock.now += seconds

    with pair.target.register_forward_hook(lambda *_: take(5)):
        yield pair


def test_the_targets_pass_is_counted_as_verification(pair):
    assert astuple(round_time.time_round(pair.speculative(TreeShape.of(2)), 20)) == (0, 5, 0)


def test_a_slower_round_loses_to_a_shape_that_gains_less(pair, monkeypatch):
    def time_rounds(decoders, *_):
        return [SimpleNamespace(total=seconds) for seconds in (2, 3 ** decoders[1].shape.depth)]

    monkeypatch.setattr(tuning, "time_rounds", time_rounds)
    monkeypatch.setattr(tuning, "SHAPES", [TreeShape.of(3), TreeShape.of(1)])
    workload = Workload.load(str(pair.folder), 512, WorkloadSettings(limit=1, max_new_tokens=8))
    draft = HeadUnderTest("head", pair.head, TreeShape.of(1))
    [(best, other)] = tuning.tune(Runtime(pair.target, workload), workload, [draft])
    assert (best.shape.depth, other.shape.depth) == (1, 3)
    assert best.speedup == pytest.approx(best.acceptance_length * 2 / 3)
