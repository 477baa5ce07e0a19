"""The float32 algebra against the textbook formulas in float64, on states as awkward as a real target's."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch
from torch.testing import assert_close

from eagle3_mla.train.first_weights.algebra import Moments, leading_subspace, ridge_regression, whitening

CPU = torch.device("cpu")


def randn(*size, seed=0):
    return torch.randn(*size, generator=torch.Generator().manual_seed(seed))


def states(count=600, width=24):
    """Correlated and drifting, with means of up to 1,000 times the spread, and one massive dimension."""
    rows = randn(count, width) @ (torch.eye(width) + randn(width, width, seed=1) / 10)
    rows += torch.linspace(0, 2, count)[:, None] + torch.logspace(0, 3, width).flip(0)
    rows[:, 3] *= 1000
    return rows, randn(count, seed=2).abs()


def moments_of(rows, weights, outputs=0):
    moments = Moments(CPU, rows.shape[1] - outputs, outputs)
    for part in zip(rows.split(70), weights.split(70), strict=True):
        moments.add(*part)
    return moments


def on_ranks(count, work):
    """Each thread's result of `work(rank, all_reduce)`."""
    barrier, given = Barrier(count, timeout=30), {}

    def run(rank):
        def all_reduce(tensor):
            given[rank] = tensor
            barrier.wait()
            total = sum(given.values())
            barrier.wait()
            return total

        return work(rank, all_reduce)

    with ThreadPoolExecutor(count) as pool:
        return list(pool.map(run, range(count)))


@pytest.mark.parametrize("cuts", [[], [100, 100, 450]], ids=["one rank", "four ranks, one with no rows"])
def test_a_large_mean_does_not_cost_the_covariance_its_digits(cuts):
    rows, weights = states()
    shares = list(zip(rows.tensor_split(cuts), weights.tensor_split(cuts), strict=True))
    exact = torch.cov(rows.double().T, correction=0, aweights=weights.double())
    scale = exact.diagonal().sqrt().outer(exact.diagonal().sqrt())
    for moments in on_ranks(
        len(shares), lambda rank, all_reduce: moments_of(*shares[rank]).finish(all_reduce)
    ):
        assert moments.weight == pytest.approx(weights.sum().item())
        assert_close(moments.mean, weights @ rows / weights.sum())
        assert_close(moments.mean_squares(), weights @ rows**2 / weights.sum())
        assert_close(
            moments.covariance / scale, exact / scale, atol=2e-4, rtol=0
        )  # plain sums are off by 0.1


@pytest.mark.parametrize("value", [torch.nan, torch.inf, 1e30])
def test_a_row_that_would_spoil_the_sums_is_left_out(value):
    rows, weights = states()
    rows[0, 5] = value
    found, expected = moments_of(rows, weights).finish(), moments_of(rows[1:], weights[1:]).finish()
    assert found.weight == pytest.approx(expected.weight)
    assert_close(found.covariance.diagonal(), expected.covariance.diagonal(), atol=0, rtol=1e-3)


@pytest.mark.parametrize("large_mean", [True, False])
def test_the_regression_is_that_of_the_normal_equations_in_float64(large_mean):
    x, weights = states()
    x = x if large_mean else x - x.mean(0) + 0.3
    y = (x - x.mean(0)) / x.std(0) @ randn(24, 5, seed=3) + 3 + 2 * randn(600, 5, seed=4)
    ridge = 0.1 * x.var(0)
    coefficients, explained = ridge_regression(moments_of(torch.cat([x, y], 1), weights, 5).finish(), ridge)

    x, y, shares = x.double(), y.double(), (weights / weights.sum()).double()
    expected = x @ torch.linalg.solve(x.T * shares @ x + ridge.diag(), x.T * shares @ y)
    assert_close(x @ coefficients.double().T, expected, atol=5e-3, rtol=0)
    along = (shares @ (expected * y)).mean() / (shares @ expected**2).mean().sqrt()
    assert explained == pytest.approx(along.item(), rel=1e-3)


def test_whitening_holds_beside_a_mean_that_float32_could_not_add_to_the_covariance():
    covariance, mean = torch.cov(randn(24, 15)), 100 * randn(24, seed=1)  # of rank 14
    matrix = whitening(covariance, mean, 1e-3).double()
    whole = covariance.double() + mean.double().outer(mean.double()) + 1e-3 * torch.eye(24)
    assert_close(matrix @ whole @ matrix.T, torch.eye(24).double(), atol=1e-2, rtol=0)


def test_massive_activations_in_fewer_rows_than_dimensions_can_be_factorised():
    moments = moments_of(1e4 * randn(10, 200), torch.ones(10)).finish()
    assert whitening(moments.covariance, moments.mean, 1e-3).isfinite().all()


def test_the_leading_subspace_does_not_turn_when_rounding_turns_its_eigenvectors():
    vectors = torch.linalg.qr(randn(30, 30)).Q
    matrix = vectors * torch.tensor([9.0] * 3 + [4.0] * 3 + [1.0] * 24) @ vectors.T
    basis, whitened = leading_subspace(matrix, 6)
    assert_close(basis @ basis.T, vectors[:, :6] @ vectors[:, :6].T)
    assert_close(whitened.T @ matrix @ whitened, torch.eye(6))
    noise = 1e-6 * randn(30, 30, seed=1)
    assert_close(leading_subspace(matrix + noise + noise.T, 6), (basis, whitened), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("rank", "size"), [(0, 1), (2, 1), (2, 1e4)])
def test_directions_that_are_only_rounding_are_left_out(rank, size):
    rows = randn(30, rank)
    for basis in leading_subspace(size * (rows @ rows.T + 1e-7 * torch.eye(30)), 6):
        assert basis.any(0).tolist() == [True] * rank + [False] * (6 - rank)
