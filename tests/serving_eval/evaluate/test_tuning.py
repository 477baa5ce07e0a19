"""A round's time and the choice of a shape, under a clock that the test sets."""

from dataclasses import astuple
from types import SimpleNamespace

import pytest
import torch

from eagle3_mla.console import Bar
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.serving_eval.evaluate import round_time, tuning
from eagle3_mla.serving_eval.evaluate.side_by_side import HeadUnderTest, Runtime, Timing, first_that_fits
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from eagle3_mla.serving_eval.report.results import Speed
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


@pytest.fixture
def tuned(pair, monkeypatch):
    """Tunes among chains of 1 to 3. A plain step takes 2 s, and `measured` maps depths to true speedups."""

    def run(round_seconds, measured, batch_size=1):
        def time_rounds(decoders, *_):
            timed.append(decoders[1].shape.depth)
            return [SimpleNamespace(total=seconds) for seconds in (2, round_seconds[timed[-1]])]

        def time(_, drafts, batches, bar):
            rates = [1, *(measured(draft.shape.depth, len(batches[0])) for draft in drafts)]
            return [SimpleNamespace(speed=Speed(1, rate, 1, 0)) for rate in rates]

        timed = []
        monkeypatch.setattr(tuning, "time_rounds", time_rounds)
        monkeypatch.setattr(Runtime, "time", time)
        monkeypatch.setattr(tuning, "SHAPES", tuning.CHAINS[2::-1])
        settings = WorkloadSettings(limit=1, max_new_tokens=8, batch_size=batch_size)
        workload = Workload.load(str(pair.folder), 512, settings)
        draft = HeadUnderTest("head", pair.head, TreeShape.of(1))
        return tuning.tune(Runtime(pair.target, workload), workload, [draft])[0], timed

    return run


def test_a_slower_round_loses_to_a_shape_that_gains_less_and_larger_shapes_are_not_timed(tuned):
    [point], timed = tuned({1: 2, 2: 30}, lambda depth, size: 1.5)
    best, other = point.trials
    assert (best.shape.depth, other.shape.depth, timed) == (1, 2, [1, 2])
    assert other.speedup == pytest.approx(other.acceptance_length * 2 / 30)
    assert (best.measured_speedup, other.measured_speedup) == (1.5, None)


def test_the_measurement_decides_at_each_batch_size_and_may_find_no_shape_worth_it(tuned, monkeypatch):
    monkeypatch.setattr(tuning, "MIN_SHARE_OF_BEST", 0)
    measured = {1: {1: 1.1, 2: 0.9, 3: 1.3}, 4: {1: 0.4, 2: 0.49, 3: 0.3}}
    (light, heavy), _ = tuned({1: 0.1, 2: 1, 3: 1.5}, lambda depth, size: measured[size][depth], (1, 4))
    assert max(light.trials, key=lambda trial: trial.speedup).shape.depth == 1
    assert (light.shape.depth, light.speedup, light.pays) == (3, 1.3, True)
    assert (heavy.shape.depth, heavy.speedup, heavy.pays) == (2, 0.49, False)


def test_tuning_shows_its_progress_within_a_batch_size(tuned, monkeypatch):
    shown = []
    advance = Bar.advance
    monkeypatch.setattr(Bar, "advance", lambda bar: (advance(bar), shown.append((bar.title, bar.share_done))))
    tuned({1: 2, 2: 30}, lambda depth, size: 1.5)
    assert shown == [
        ("Tuning, decoding without the head", 1),
        *(("Tuning, trying shapes at batch size 1", done / 3) for done in (1, 2, 3)),
        ("Tuning", 1),
    ]


def test_a_batch_size_that_runs_out_of_memory_ends_the_curve_and_keeps_the_rest(tuned, capsys):
    def measured(depth, size):
        if size > 2:
            raise torch.OutOfMemoryError
        return 2

    curve, _ = tuned({1: 2, 2: 30}, measured, (1, 2, 4, 8))
    assert [point.batch_size for point in curve] == [1, 2] and "Batch size 4" in capsys.readouterr().err


def test_the_load_stays_steady_until_the_last_timed_reply(pair):
    rounds, busy = CudaGraphRounds.best(pair.plain(2)), []
    side = Timing(rounds)
    with pair.target.register_forward_hook(lambda _, inputs, __: busy.append(inputs[0].shape)):
        side.run([Request([1, 2], 3), Request([3, 4, 5], 12)])
    assert [len(reply.tokens) for reply in side.replies] == [3, 12]
    assert [rows for rows, tokens in busy if tokens == 1] == [2] * 11
    assert side.speed.tokens == 22
    assert side.speed.seconds_per_token == pytest.approx(2 / side.speed.tokens_per_second)


def test_timing_a_round_does_not_advance_the_rows_that_a_steady_load_left_busy(pair):
    decoder = pair.speculative(TreeShape.of(2), 2)
    Timing(CudaGraphRounds.best(decoder)).run([Request([1, 2], 20), Request([3, 4, 5], 24)])
    decoder.remaining.fill_(50)
    assert round_time.time_round(decoder, decoder.settings.max_length - 1).verify == 5


def test_a_smaller_option_is_tried_after_one_that_runs_out_of_memory():
    def work(size):
        if size > 4:
            raise torch.OutOfMemoryError
        return size

    assert first_that_fits(work, [16, 4, 1]) == 4
    with pytest.raises(torch.OutOfMemoryError):
        first_that_fits(work, [16, 8])
