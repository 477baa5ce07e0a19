"""Our attention kernels, for TTT steps and for prefill, on packs of ragged samples."""

import pytest
import torch

from eagle3_mla.model.kernels.attention import (
    ATTENTION_AFTER_PREFIX,
    PACKED_ATTENTION,
    SPARSE_PACKED_ATTENTION,
    KeyRanges,
    attention_after_prefix,
    packed_attention,
    sparse_packed_attention,
)
from eagle3_mla.model.kernels.choice.operation import Case
from eagle3_mla.model.kernels.mergeable_attention import MERGE
from eagle3_mla.model.ttt.kernel_choice import TTT_ATTENTION
from eagle3_mla.model.ttt.sparse_attention import SPARSE_TTT_ATTENTION
from tests.fixtures.kernel_comparison import DEVICE, DTYPES, assert_agrees, kernel_test

pytestmark = kernel_test


@pytest.mark.parametrize(
    ("dtype", "candidate", "rows", "key", "value", "steps", "pack"),
    [
        pytest.param(torch.float32, "triton", 300, 192, 128, 3, "chats", marks=pytest.mark.slow),
        (torch.bfloat16, "triton", 150, 192, 128, 2, "chats"),
        (torch.float32, "triton_small_tiles", 130, 24, 20, 2, "long prompts"),
        (torch.float32, "triton", 70, 256, 256, 1, "chats"),
        (torch.bfloat16, "triton_small_tiles", 9, 8, 40, 4, "uneven"),
    ],
)
def test_ttt_attention(dtype, candidate, rows, key, value, steps, pack):
    widths = {"heads": 2, "key": key, "value": value, "steps": steps, "pack": pack}
    # The interpreter cuts off an output's last bits, which shows in the gradients of the own keys.
    within = 5e-2 if dtype == torch.bfloat16 and DEVICE.type == "cpu" else None
    assert_agrees(TTT_ATTENTION, dtype, rows, candidate, within, **widths)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "key_heads", "key", "value"), [(2, 2, 192, 128), (6, 2, 64, 64), (3, 1, 24, 16)]
)
def test_prefill_attention(dtype, heads, key_heads, key, value):
    assert_agrees(PACKED_ATTENTION, dtype, 333, heads=heads, key_heads=key_heads, key=key, value=value)


def test_the_trials_of_long_samples():
    sizes = {"heads": 1, "key": 24, "value": 20, "long": 16384}
    assert_agrees(PACKED_ATTENTION, torch.float32, 70, key_heads=1, **sizes)
    assert_agrees(SPARSE_PACKED_ATTENTION, torch.float32, 70, **sizes)
    assert_agrees(ATTENTION_AFTER_PREFIX, torch.float32, 70, key_heads=1, sparse=True, **sizes)


@pytest.mark.parametrize(("longest", "tried"), [(4095, None), (4096, 4093), (16383, 4093), (32768, 16381)])
def test_a_batch_with_a_long_sample_is_judged_on_a_long_one(monkeypatch, longest, tried):
    def longest_in_trial(operation, like, **widths):
        run = Case(operation, like.device, like.dtype, tuple(widths.items())).trial()
        if operation is ATTENTION_AFTER_PREFIX:
            return lambda *_: run(lambda q, k, *_: len(k))[0]
        return lambda *_: run(lambda q, k, v, scale, lengths, *_, **__: max(lengths))[0]

    monkeypatch.setattr("eagle3_mla.model.kernels.attention.choose", longest_in_trial)
    x, lengths = torch.empty(longest + 5, 1, 8), [5, longest]
    found = [
        packed_attention(x, x, x, 1.0, lengths, None),
        sparse_packed_attention(x, x, x, 1.0, lengths, None, [x]),
        attention_after_prefix(x[:5], x[5:], x[5:], 1.0),
    ]
    assert found == [tried] * 3 if tried else max(found) < 4000


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("key", "value", "parts", "own"), [(192, 128, 1, 3), (24, 20, 2, 1), (16, 32, 1, 0)])
def test_merging_with_a_rows_own_keys(dtype, key, value, parts, own):
    assert_agrees(MERGE, dtype, 3, key=key, value=value, parts=parts, own=own)


@pytest.mark.parametrize(("dtype", "scores"), [(torch.float32, 3000), (torch.bfloat16, 1 << 26)])
def test_sparse_prefill_attention(monkeypatch, dtype, scores):
    monkeypatch.setattr("eagle3_mla.model.kernels.attention.SCORES_AT_ONCE", scores)
    assert_agrees(SPARSE_PACKED_ATTENTION, dtype, 333, heads=2, key=24, value=20)


@pytest.mark.parametrize(
    ("dtype", "sparse", "key_heads"), [(torch.float32, True, 2), (torch.bfloat16, False, 1)]
)
def test_attention_after_a_prefix(monkeypatch, dtype, sparse, key_heads):
    monkeypatch.setattr("eagle3_mla.model.kernels.attention.SCORES_AT_ONCE", 3000)
    assert_agrees(
        ATTENTION_AFTER_PREFIX, dtype, 333, heads=2, key_heads=key_heads, key=24, value=20, sparse=sparse
    )


@pytest.mark.parametrize(("dtype", "rows"), [(torch.float32, 400), (torch.bfloat16, 200)])
def test_sparse_ttt_attention(dtype, rows):
    within = 5e-2 if dtype == torch.bfloat16 and DEVICE.type == "cpu" else None  # as in `test_ttt_attention`
    assert_agrees(SPARSE_TTT_ATTENTION, dtype, rows, within=within, heads=2, key=24, value=20)


@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN)")
def test_a_sequence_of_nan_spoils_no_other_in_its_batch():
    lengths, x = [5, 3, 4], torch.randn(12, 1, 16, device=DEVICE)
    x[5:8] = torch.nan
    out = PACKED_ATTENTION.version("triton")(x, x, x, 0.25, lengths, KeyRanges.causal(lengths, DEVICE))
    assert out.isfinite().all(-1)[:, 0].tolist() == [True] * 5 + [False] * 3 + [True] * 4
