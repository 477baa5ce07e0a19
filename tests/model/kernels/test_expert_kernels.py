"""Dequantizing, and the kernels around an expert, on sizes that fill no block."""

import pytest
import torch

from eagle3_mla.model.kernels.choice.operation import TRITON, Case
from eagle3_mla.model.kernels.dequantization import DEQUANTIZATION, QuantizedFormat
from eagle3_mla.model.kernels.experts import (
    ADD_SCALED,
    GATHER_NORM,
    TRAINED_EXPERTS,
    has_grouped_kernel,
)
from eagle3_mla.model.kernels.routing import ROUTER_LOGITS
from tests.fixtures.kernel_comparison import DEVICE, DTYPES, assert_agrees, kernel_test, nan_in_new_tensors

pytestmark = kernel_test
WHOLE_ROW = (1, 1 << 30)


def both_widenings(values, scales, block, out):
    given = values.to(DEVICE), scales.to(DEVICE), block
    return [DEQUANTIZATION.version(name)(*given, out.to(DEVICE).clone()) for name in (TRITON, "torch")]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float16])
@pytest.mark.parametrize(
    ("stored", "rows", "columns", "block", "scales"),
    [
        ("INT4", 5, 1088, (1, 32), torch.bfloat16),
        ("INT4", 3, 43, (1, 4), torch.float16),  # the last word and the last group are partial
        ("FP4", 5, 1104, (1, 16), torch.float8_e4m3fn),
        ("FP4", 7, 96, (1, 32), torch.uint8),
        ("FP8", 13, 1100, (8, 128), torch.float32),
        ("FP8", 23, 29, (10, 12), torch.float8_e8m0fnu),
        ("FP8", 6, 21, WHOLE_ROW, torch.bfloat16),
    ],
)
def test_widening_gives_the_same_bits(dtype, stored, rows, columns, block, scales):
    widths = {"stored": QuantizedFormat(stored, block, scales), "columns": columns}
    run = Case(DEQUANTIZATION, DEVICE, dtype, tuple(widths.items())).trial(rows)
    # The interpreter cuts a bfloat16's last bits off, where a GPU rounds them.
    within = 2**-7 if dtype == torch.bfloat16 and DEVICE.type == "cpu" else 0
    version = DEQUANTIZATION.version(TRITON)
    with nan_in_new_tensors():
        found = run(version)
    torch.testing.assert_close(found, run(DEQUANTIZATION.plain), rtol=within, atol=0)


def test_every_e4m3_code_is_decoded_under_one_scale_for_the_tensor():
    values = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).view(8, 32)
    for found in both_widenings(values, torch.tensor(3.0).expand(8, 1), WHOLE_ROW, torch.empty(8, 32)):
        torch.testing.assert_close(found.cpu(), 3 * values.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.filterwarnings("ignore:overflow")
def test_every_fp4_code_and_every_power_of_two_is_decoded():
    pairs, numbers = torch.arange(0x10, 0x100, 0x22, dtype=torch.uint8), [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    expected = torch.tensor([*numbers, *(-number for number in numbers)] * 2).double()
    expected = (expected * 2 ** torch.arange(-127.0, 129).double()[:, None]).float()
    expected[-1] = torch.nan
    exponents = torch.arange(256, dtype=torch.uint8)[:, None]
    for found in both_widenings(pairs.repeat(256, 2), exponents, (1, 32), torch.empty(256, 32)):
        torch.testing.assert_close(found.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def test_widening_into_a_piece_of_a_tensor_leaves_the_rest_alone():
    values = torch.randn(5, 11, device=DEVICE).to(torch.float8_e4m3fn)
    whole = torch.zeros(14, 9, device=DEVICE)
    DEQUANTIZATION.version(TRITON)(values, torch.ones(5, 1, device=DEVICE), WHOLE_ROW, whole.T[2:7, 1:12])
    assert torch.equal(whole.T, torch.nn.functional.pad(values.float(), (1, 2, 2, 2)))


@pytest.mark.parametrize("operation", [GATHER_NORM, ADD_SCALED], ids=lambda operation: operation.name)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 24), (150, 40), (7, 7168)])
def test_gathering_and_adding(operation, dtype, rows, width):
    assert_agrees(operation, dtype, rows, width=width)


@pytest.mark.gpu
def test_router_logits_on_tensor_cores_are_the_float32_ones():
    assert_agrees(ROUTER_LOGITS, torch.bfloat16, 301, "cuBLAS", within=1e-4, width=7168, experts=384)


@pytest.mark.gpu
def test_rows_past_two_billion_numbers_are_reached():
    if torch.cuda.mem_get_info()[0] < 6e9:
        pytest.skip("needs 6 GB on the GPU")
    x = torch.zeros(300_000, 7168, dtype=torch.bfloat16, device=DEVICE)
    last, ones = torch.tensor([len(x) - 1], device=DEVICE), torch.ones_like(x[:1])
    ADD_SCALED.version(TRITON)(x, last, ones, torch.full((1, 1), 2.0, device=DEVICE))
    assert torch.equal(x[-1:], 2 * ones)
    assert torch.equal(GATHER_NORM.version(TRITON)(x, last, ones[0], 0.0), ones)


def test_the_grouped_product_gives_trained_experts_their_gradients_also_one_with_no_token(monkeypatch):
    if DEVICE.type == "cpu":  # PyTorch's fallback stands in for the kernel
        monkeypatch.setattr("eagle3_mla.model.kernels.experts.has_grouped_kernel", lambda _: True)
    elif not has_grouped_kernel(torch.empty(1, 8, 8, dtype=torch.bfloat16, device=DEVICE)):
        pytest.skip("this GPU has no grouped product")
    assert_agrees(TRAINED_EXPERTS, torch.bfloat16, 500, "grouped", width=32, inner=16)
