"""The intervals of an acceptance."""

import numpy as np
import pytest

from eagle3_mla.acceptance import Acceptance, Intervals


def test_the_intervals_are_those_of_the_normal_approximation():
    counts = np.random.default_rng(1).multinomial(30, [0.5, 0.3, 0.2], 400)
    found = Intervals.of([Acceptance(tuple(row)) for row in counts])
    for interval, weights in zip(
        [found.length, *found.by_position], [(1, 2, 3), (0, 1, 1), (0, 0, 1)], strict=True
    ):
        each = counts @ weights / 30
        half = 1.96 * each.std() / 20
        assert interval == pytest.approx((each.mean() - half, each.mean() + half), abs=half / 5)


def test_one_conversation_with_rounds_gives_no_interval():
    assert Intervals.of([Acceptance((3, 4)), Acceptance((0, 0))]) is None
