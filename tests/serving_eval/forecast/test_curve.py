"""The learning curve against published figures, and against heads whose curves have another form."""

import numpy as np
import pytest

from eagle3_mla.serving_eval.forecast.curve import Curves
from eagle3_mla.serving_eval.forecast.lengths import DRAWS, Lengths, SourceCounts

PARTS = [1 / 8, 1 / 4, 1 / 2, 1]


def exact(lengths):
    return Lengths(np.array(lengths, float), np.tile(np.array(lengths, float), (DRAWS, 1)))


def predicted(curves, tokens):
    """The interval's lower end, the median and the upper end."""
    return np.quantile(curves.at([tokens]), [0.025, 0.5, 0.975])


def counts_of(lengths):
    """Conversations of 120 tokens with these acceptance lengths."""
    lengths = np.array(lengths, float)
    return np.stack([np.full_like(lengths, 120), 120 / lengths], -1)


def test_the_beginning_of_a_published_curve_predicts_its_end():
    """Lumen-RL's DSpark head for Kimi-K3, by steps."""
    curves = Curves.fit([500, 1000, 3000], exact([1.26, 1.66, 2.37]), depth=7)
    assert predicted(curves, 8269)[1] == pytest.approx(3.00, rel=0.02)
    low, _, high = predicted(curves, 39100)
    assert low < 3.77 < high


def test_intervals_hold_the_truth_for_heads_whose_miss_rate_is_a_power_law():
    generator = np.random.default_rng(0)

    def chains(chances, conversations):
        ease = generator.normal(0, 0.4, conversations)
        chance = 1 / (1 + (1 / chances[:, None] - 1) * np.exp(-ease))
        return 1 + chance + chance**2 + chance**3

    errors = []
    inside = []
    for _ in range(20):
        floor, miss, exponent = generator.uniform([0.05, 0.15, 0.1], [0.25, 0.3, 0.35])
        chances = 1 - floor - miss * np.array([*PARTS, 8]) ** -exponent
        truth = 1 / (1 / chains(chances[-1:], 20000)).mean()
        seen = chains(chances[:-1], 60) * generator.normal(1, 0.006, (4, 1))
        low, middle, high = predicted(Curves.fit(PARTS, Lengths.of([SourceCounts(counts_of(seen))]), 3), 8)
        errors.append(abs(middle / truth - 1))
        inside.append(low < truth < high < 1.25 * low)
    assert sum(inside) >= 18
    assert np.median(errors) < 0.03


def test_the_interval_widens_with_distance_and_with_scatter():
    smooth = Curves.fit(PARTS, exact([1.7, 1.8, 1.9, 2.0]), 3)
    scattered = Curves.fit(PARTS, exact([1.7, 1.9, 1.8, 2.0]), 3)
    widths = [np.ptp(predicted(smooth, tokens)) for tokens in (1, 2, 4, 10)]
    assert widths == sorted(widths)
    assert widths[0] > 0.03  # another seed alone moves a head
    assert np.ptp(predicted(scattered, 2)) > 2 * widths[1]


def test_a_curve_that_has_flattened_promises_little():
    rising = Curves.fit(PARTS, exact([1.7, 1.8, 1.9, 2.0]), 3)
    flattening = Curves.fit(PARTS, exact([1.7, 1.89, 1.97, 2.0]), 3)
    assert predicted(rising, 8)[1] == pytest.approx(2.27, abs=0.04)
    assert predicted(flattening, 8)[1] < 2.17


def test_no_length_passes_what_the_chain_can_give():
    assert Curves.fit(PARTS, exact([2.0, 2.5, 3.0, 3.5]), 3).at([1000]).max() == 4


def test_a_fine_tunes_curve_begins_at_its_starting_head():
    tokens = np.array([0, *PARTS])
    curves = Curves.fit(tokens, exact(2.5 + 0.1 * np.log2(1 + 4 * tokens)), 3)
    assert predicted(curves, 1e-9)[1] == pytest.approx(2.5, abs=0.015)
    low, middle, high = predicted(curves, 8)
    assert low < 2.5 + 0.1 * np.log2(33) < high
    assert middle == pytest.approx(3.0, abs=0.1)


def test_a_fine_tune_that_first_does_harm_is_never_below_its_start_and_may_pass_it():
    curves = Curves.fit([0, *PARTS], exact([2.5, 2.2, 2.28, 2.36, 2.44]), 3)
    assert predicted(curves, 1)[:2].tolist() == [2.5, 2.5]
    assert predicted(curves, 10)[0] > 2.5


def test_sources_count_by_their_weights():
    easy = SourceCounts(counts_of([[3] * 10]), weight=3)
    hard = SourceCounts(counts_of([[1.5] * 10]))
    assert Lengths.of([easy, hard]).measured == pytest.approx([4 / (3 / 3 + 1 / 1.5)])


def test_resampling_gives_students_interval():
    values = np.random.default_rng(0).normal(2, 0.3, 10)
    counts = np.stack([values, np.ones(10)], -1)[None]
    low, high = np.quantile(Lengths.of([SourceCounts(counts)]).resampled, [0.025, 0.975])
    assert (high - low) / 2 == pytest.approx(2.262 * values.std(ddof=1) / 10**0.5, rel=0.06)


def test_further_conversations_correct_a_held_out_set_that_is_too_easy():
    generator = np.random.default_rng(0)
    easy = generator.normal(2.4, 0.3, 12)
    held_out = counts_of([easy, 1.1 * easy])
    further = counts_of(generator.normal(2, 0.3, 250))
    alone = Lengths.of([SourceCounts(held_out)])
    corrected = Lengths.of([SourceCounts(held_out, further=further)])
    tokens, rounds = np.concatenate([held_out[0], further]).sum(0)
    assert corrected.measured == pytest.approx([tokens / rounds, 1.1 * tokens / rounds])
    assert corrected.resampled[:, 1].std() < alone.resampled[:, 1].std() / 2
