"""Values that Python or numpy printed are read back."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import parse_structure


def test_a_printed_array_is_read_unless_it_is_abridged():
    assert parse_structure(str(np.arange(3))) == [0, 1, 2]
    with pytest.raises(BadRow):  # numpy leaves out the middle
        parse_structure(str(np.arange(2000)))


@settings(max_examples=100, derandomize=True, database=None, deadline=None)
@given(
    st.recursive(
        st.none()
        | st.booleans()
        | st.integers()
        | st.floats(allow_nan=False, allow_infinity=False)
        | st.text(),
        lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
        max_leaves=6,
    )
)
def test_whatever_python_prints_is_read_back(value):
    assert parse_structure(repr([None, value])) == [None, value]
