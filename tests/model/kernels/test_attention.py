"""Our attention kernels, for TTT steps and for prefill, on packs of ragged samples."""

import pytest
import torch

from eagle3_mla.model.kernels.attention import PACKED_ATTENTION
from eagle3_mla.model.kernels.mergeable_attention import MERGE
from eagle3_mla.model.ttt.kernel_choice import TTT_ATTENTION
from tests.model.kernels.comparing import DTYPES, assert_agrees, kernel_test

pytestmark = kernel_test


@pytest.mark.parametrize(
    ("dtype", "candidate", "rows", "key", "value", "steps", "long_prompts"),
    [
        (torch.float32, "triton", 300, 192, 128, 3, False),
        (torch.bfloat16, "triton", 150, 192, 128, 2, False),
        (torch.float32, "triton_small_tiles", 130, 24, 20, 2, True),
        (torch.float32, "triton", 70, 256, 256, 1, False),
        (torch.bfloat16, "triton_small_tiles", 9, 8, 40, 4, False),
    ],
)
def test_ttt_attention(dtype, candidate, rows, key, value, steps, long_prompts):
    widths = {"heads": 2, "key": key, "value": value, "steps": steps, "long_prompts": long_prompts}
    assert_agrees(TTT_ATTENTION, dtype, rows, candidate, **widths)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "key_heads", "key", "value"), [(2, 2, 192, 128), (6, 2, 64, 64), (3, 1, 24, 16)]
)
def test_prefill_attention(dtype, heads, key_heads, key, value):
    assert_agrees(PACKED_ATTENTION, dtype, 333, heads=heads, key_heads=key_heads, key=key, value=value)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("key", "value", "parts", "own"), [(192, 128, 1, 3), (24, 20, 2, 1), (16, 32, 1, 0)])
def test_merging_with_a_rows_own_keys(dtype, key, value, parts, own):
    assert_agrees(MERGE, dtype, 3, key=key, value=value, parts=parts, own=own)
