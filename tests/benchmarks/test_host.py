"""`make bench-host`, at a small width."""

import pytest

from benchmarks import host

pytestmark = pytest.mark.integration


def test_the_real_code_and_the_bare_code_move_the_steps_bytes(tmp_path):
    """The benchmark itself asserts that each of them moved all the bytes."""
    result = host.measure(host.Step(hidden_size=64, samples=6, length=40), 1, tmp_path)
    seconds = result["cpu_seconds"]
    assert result["bytes"] == 6 * (3 * 40 + 23) * 64 * 2
    assert result["feed_ratio"] == pytest.approx(seconds["feed"] / seconds["bare_read_and_hash"])
    assert result["write_ratio"] > 1 and min(result["cpu_seconds_per_byte"].values()) > 0
