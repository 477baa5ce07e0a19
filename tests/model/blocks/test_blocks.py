"""The kernels of block heads. `tests/train/step/test_block_loss.py` holds the plain ones to a dense head."""

import pytest

from eagle3_mla.model.blocks.attention import BLOCK_ATTENTION
from eagle3_mla.model.layers.convolution import CONVOLUTION
from tests.fixtures.kernel_comparison import DTYPES, assert_agrees, kernel_test

pytestmark = kernel_test


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("candidate", "key", "value"), [("triton", 192, 128), ("triton_small_tiles", 20, 10)]
)
def test_block_attention_and_its_gradients(dtype, candidate, key, value):
    assert_agrees(BLOCK_ATTENTION, dtype, 200, candidate, heads=2, key=key, value=value)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("width", "taps", "groups"), [(576, 2, 36), (30, 3, 5), (8, 9, 1)])
def test_the_convolution_and_its_gradients(dtype, width, taps, groups):
    assert_agrees(CONVOLUTION, dtype, 40, width=width, taps=taps, groups=groups)
