"""The capture check on a real model, which it downloads."""

import pytest

from benchmarks.wrong_capture import checked

CAUGHT = ["swapped nibbles", "RoPE base 10,000 for 100,000", "final norm applied twice"]


@pytest.mark.slow
def test_b3_b7_the_check_passes_a_right_capture_and_catches_broken_ones(tmp_path):
    warned = {
        name: warned for name, _, warned in checked(tmp_path, ["right, INT4", *CAUGHT], 16, joined=True)
    }
    assert warned == {"right, INT4": False, **dict.fromkeys(CAUGHT, True)}
