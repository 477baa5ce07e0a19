"""The capture check on a real model, which it downloads."""

import pytest

from benchmarks.wrong_capture import checked, hard_data

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("right", "broken", "options"),
    [
        ("right, INT4", "swapped nibbles", {"rows": 4}),
        ("right", "final norm applied twice", {"rows": 4}),
        ("right", "RoPE base 1,000 for 100,000", {"rows": 12, "joined": True}),
        ("right", "RoPE base 10,000 for 100,000", {"rows": 8, "settings": ["capture.min_agreement=0.93"]}),
    ],
)
def test_the_check_passes_a_right_capture_and_catches_a_broken_one(tmp_path, right, broken, options):
    assert [warned for _, _, warned in checked(tmp_path, [right, broken], **options)] == [False, True]


def test_foreign_text_goes_on_unless_the_target_is_read_wrongly(tmp_path):
    names = ["right", "RoPE base 1,000 for 100,000"]
    right, broken = checked(tmp_path, names, 1, settings=hard_data(tmp_path, "Finnish"))
    assert right[1].perplexity > 10
    assert (right[2], broken[2]) == (False, True)
