"""Where more data stops paying, on hand-worked cases."""

from types import SimpleNamespace

import numpy as np
import pytest

from eagle3_mla.serving_eval.forecast.output import advise, count, describe_best
from eagle3_mla.serving_eval.forecast.payback import Payback
from eagle3_mla.serving_eval.forecast.result import Interval
from eagle3_mla.serving_eval.report.ranges import Range

SIZES = [1, 2, 4, 8]
LENGTHS = np.array([[2.0, 2.5, 3.0, 3.125]])
GPU_HOURS = [10, 20, 40, 80]


def payback(served=1.0):
    """On 8 GPUs, where a head breaks even at 1.25. The lengths then save 37.5%, 50%, 58.3% and 60%."""
    return Payback(lambda lengths: lengths / 1.25, np.array([[served]]), 8)


@pytest.mark.parametrize(("hours", "best"), [(3, 0), (5, 1), (20, 2), (100, 4), (400, 8)])
def test_longer_serving_repays_more_data(hours, best):
    assert payback().best_sizes(SIZES, LENGTHS, GPU_HOURS, hours).tolist() == [best]


def test_a_fine_tune_saves_only_what_it_adds_to_the_served_head():
    assert payback().hours_to_repay(np.array([[2.5]]), 20) == pytest.approx(5)
    assert payback(served=2).hours_to_repay(np.array([[2.5]]), 20) == pytest.approx(12.5)


def test_a_head_below_the_break_even_length_is_never_repaid():
    assert payback().hours_to_repay(np.array([[1.2]]), 20) is None


@pytest.mark.parametrize(
    ("best", "words"),
    [
        ((0, 0, 0), "no amount of data is expected to repay"),
        ((2e6, 4e6, 64e6), "stops paying at about 4M supervised tokens (2M to 64M or more)"),
        ((8e6, 64e6, 64e6), "still pays at 64M supervised tokens"),
    ],
)
def test_the_verdict_claims_no_end_beyond_what_was_looked_at(best, words):
    result = SimpleNamespace(
        best_supervised_tokens=Interval(*best), furthest_supervised_tokens=64e6, serving_hours=720
    )
    assert words in describe_best(result)


@pytest.mark.parametrize(
    ("best", "lowest_gain", "lowest_speedup", "start", "end"),
    [
        (64e6, 0.1, 1.1, "Train on all of the recipe's 8M", "tokens."),
        (2e6, None, 1.1, "Train on about 2M of the recipe's 8M", "tokens."),
        (64e6, 0.1, 0.91, "Measure a head on a real server", "all of the recipe's 8M supervised tokens."),
        (64e6, 0, 1.1, "Do not fine-tune", "includes 0."),
        (0, None, 1.1, "Do not train", "repay the training."),
    ],
)
def test_the_advice_stays_within_the_recipes_data_and_heeds_the_intervals(
    best, lowest_gain, lowest_speedup, start, end
):
    gain = None if lowest_gain is None else Interval(lowest_gain, 0.2, 0.3)
    whole = SimpleNamespace(supervised_tokens=8e6, gain=gain, speedup=Range(lowest_speedup, 1.2, 1.3))
    advice = advise(
        SimpleNamespace(whole=whole, best_supervised_tokens=Interval(0, best, 64e6), batch_size=16)
    )
    assert advice.startswith(start) and advice.endswith(end)


def test_token_counts_have_three_digits():
    assert list(map(count, [0, 999, 13_712, 999_700, 2.5e9])) == ["0", "999", "13.7k", "1M", "2.5B"]
