"""Newton-Schulz on the Gram matrix is the plain iteration, and is no less precise in 16 bits."""

import pytest
import torch

from eagle3_mla.model.kernels.choice.operation import Case
from eagle3_mla.model.kernels.muon import MUON
from tests.fixtures.kernel_comparison import DEVICE, DTYPES, assert_close, kernel_test, nan_in_new_tensors

pytestmark = kernel_test


def direction(version, grad, dtype):
    weight = torch.ones_like(grad)
    MUON.version(version)(weight, grad, torch.zeros_like(grad), 1.0, dtype)
    return 1 - weight


@pytest.mark.parametrize("compute", DTYPES)
@pytest.mark.parametrize("candidate", list(MUON.candidates))
@pytest.mark.parametrize(("rows", "columns"), [(70, 201), (150, 33)])
def test_each_candidate_gives_the_plain_direction_and_momentum(
    monkeypatch, candidate, compute, rows, columns
):
    monkeypatch.setattr("eagle3_mla.model.kernels.muon.PANEL_ROWS", 32)
    with nan_in_new_tensors():
        exact, found = (
            Case(
                MUON, DEVICE, torch.float32, (("outputs", rows), ("inputs", columns), ("compute", dtype))
            ).trial()(MUON.version(name))
            for name, dtype in (("torch", torch.float32), (candidate, compute))
        )
    # The plain version in bfloat16 is 4% off. So is a Gram iteration whose products are not quite symmetric.
    assert_close(found, exact, 1e-4 if compute == torch.float32 else 0.025)


@pytest.mark.parametrize("transposed", [False, True])
def test_a_symmetric_product_of_several_tiles(transposed):
    from eagle3_mla.model.kernels.triton.muon import symmetric_product

    x = torch.randn(300, 70, device=DEVICE).half()
    x = x.T.contiguous().T if transposed else x
    exact = x.float() @ x.float().T
    found = symmetric_product(x, x, exact.half(), 0.5, 2.0)
    assert torch.equal(found, found.T)
    torch.testing.assert_close(found.float(), 2.5 * exact, atol=0.02, rtol=2e-3)


@pytest.mark.parametrize(
    "spectrum",
    [
        torch.ones(128),
        torch.logspace(0, -4, 128),
        1 / torch.arange(1.0, 129),
        (torch.arange(128) < 3).float(),
    ],
    ids=["flat", "exponential", "power law", "rank 3"],
)
def test_in_16_bits_it_is_as_near_to_the_exact_direction_as_the_plain_iteration(spectrum):
    generator = torch.Generator().manual_seed(0)
    left, right = (torch.linalg.qr(torch.randn(size, 128, generator=generator)).Q for size in (128, 320))
    grad = (left * spectrum @ right.T).to(DEVICE)
    exact, plain, gram = (
        direction(name, grad, dtype)
        for name, dtype in (("torch", torch.float32), ("torch", torch.bfloat16), ("gram", torch.bfloat16))
    )
    assert (gram - exact).norm() <= (plain - exact).norm()
    assert torch.linalg.matrix_norm(gram, 2) < 1.25


@pytest.mark.parametrize("candidate", list(MUON.candidates))
def test_a_gradient_of_zeros_gives_no_direction(candidate):
    zeros = torch.zeros(20, 30, device=DEVICE)
    assert not direction(candidate, zeros, torch.bfloat16).any()
