"""The fused norm, gate and rotation, on sizes that fill no block."""

import pytest
import torch

from eagle3_mla.model.kernels.norm import NORM
from eagle3_mla.model.kernels.rotary import ROTATE
from eagle3_mla.model.kernels.swiglu import SWIGLU
from tests.fixtures.kernel_comparison import DTYPES, assert_agrees, kernel_test

pytestmark = kernel_test


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize(("rows", "width"), [(1, 24), (301, 40), (3, 7168)])
@pytest.mark.parametrize(
    ("weight", "result"), [(torch.float32,) * 2, (torch.float32, torch.bfloat16), (torch.bfloat16,) * 2]
)
def test_norm(weight, result, rows, width, adds):
    within = 1e-5 if result == torch.float32 else 2e-2
    training = weight == torch.float32
    assert_agrees(
        NORM,
        weight,
        rows,
        within=within,
        width=width,
        input=result,
        result=result,
        adds=adds,
        training=training,
    )


def test_norm_when_each_program_sums_several_blocks_of_rows(monkeypatch):
    monkeypatch.setattr("eagle3_mla.model.kernels.triton.norm.BACKWARD_PROGRAMS", 2)
    assert_agrees(
        NORM,
        torch.float32,
        43,
        width=500,
        input=torch.float32,
        result=torch.float32,
        adds=True,
        training=True,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "width"), [(1, 7), (19, 1100)])
def test_swiglu(dtype, rows, width):
    assert_agrees(SWIGLU, dtype, rows, width=width, training=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "width", "rotary"), [(1, 12, 12), (3, 192, 64), (5, 26, 6)])
def test_rotation(dtype, interleaved, heads, width, rotary):
    assert_agrees(
        ROTATE, dtype, 23, heads=heads, width=width, rotary=rotary, interleaved=interleaved, training=True
    )
