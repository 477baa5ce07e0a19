"""Muon's update of a matrix: Nesterov momentum, orthogonalised by five Newton-Schulz rounds.

A round takes X to P(X Xᵀ) X, for a quadratic P. The plain version does just that. The candidates compute the
same polynomial on the small Gram matrix X Xᵀ. Its products are all symmetric, so half of each is enough.
"""

import itertools
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton
from eagle3_mla.model.kernels.linear import add_product, linear

_MOMENTUM = 0.9
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Keller Jordan's quintic
# Rounding gives the Gram matrix small negative eigenvalues, which grow twelvefold in each round. So after
# two rounds it is computed afresh.
_ROUNDS_BETWEEN_RESTARTS = (2, 3)
PANEL_ROWS = 896

Update = Callable[[Tensor, Tensor, Tensor, float, torch.dtype], None]


def muon_update(weight: Tensor, grad: Tensor, momentum: Tensor, rate: float, dtype: torch.dtype) -> None:
    """Update `weight` and `momentum` in place. `dtype` is the compute type of the run."""
    outputs, inputs = weight.shape
    choose(MUON, weight, outputs=outputs, inputs=inputs, compute=dtype)(weight, grad, momentum, rate, dtype)


def _plain(weight: Tensor, grad: Tensor, momentum: Tensor, rate: float, dtype: torch.dtype) -> None:
    matrix, norm = _nesterov(grad, momentum, _MOMENTUM, dtype)
    tall = matrix.shape[0] > matrix.shape[1]
    x = ((matrix.T if tall else matrix) / norm.clamp(min=1e-12)).to(dtype).contiguous()
    del matrix
    a, b, c = _NEWTON_SCHULZ
    for _ in range(sum(_ROUNDS_BETWEEN_RESTARTS)):
        gram = linear(x, x)
        x = linear(linear(gram, gram).mul_(c).add_(gram, alpha=b), x.T).add_(x, alpha=a)
    weight.add_(x.T if tall else x, alpha=-rate)


def _nesterov(grad: Tensor, momentum: Tensor, decay: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Return the look-ahead gradient, at least as precise as `dtype`, and its Frobenius norm."""
    ahead = grad.lerp(momentum.lerp_(grad, 1 - decay), decay)
    return ahead, ahead.norm()


def _on_gram_matrix(
    nesterov: Callable[..., tuple[Tensor, Tensor]],
    symmetric: Callable[..., Tensor],
    weight: Tensor,
    grad: Tensor,
    momentum: Tensor,
    rate: float,
    dtype: torch.dtype,
) -> None:
    """Update a weight by iterating on its Gram matrix.

    `symmetric(a, b, added, alpha, beta)` is alpha * a @ b.T + beta * added, known to be symmetric.
    Its result must be symmetric to the last bit: the rounds amplify the antisymmetric part of an error.
    """
    matrix, norm = nesterov(grad, momentum, _MOMENTUM, dtype)
    # All numbers here are bounded, and the Gram matrix needs the three more bits that float16 has.
    x = torch.empty_like(matrix, dtype=torch.float16 if dtype.itemsize == 2 else dtype)
    torch.div(matrix, norm.clamp(min=1e-12), out=x)
    del matrix
    tall = x.shape[0] > x.shape[1]
    first, second = _ROUNDS_BETWEEN_RESTARTS

    def factors(x: Tensor, rounds: int) -> tuple[Tensor, Tensor]:
        """Return two matrices whose product is `x` after these rounds."""
        total = _polynomial(symmetric, symmetric(x.T, x.T) if tall else symmetric(x, x), rounds)
        return (x, total) if tall else (total, x)

    x = torch.mm(*factors(x, first))
    add_product(weight, *factors(x, second), alpha=-rate)


def _polynomial(symmetric: Callable[..., Tensor], gram: Tensor, rounds: int) -> Tensor:
    """Return the product of P(gram) over two or more rounds, in each of which gram becomes P gram P."""
    a, b, c = _NEWTON_SCHULZ
    rest = symmetric(gram, gram, gram, c, b)  # P(gram) is a + rest
    total = rest
    for done in range(1, rounds):
        for _ in range(2):
            gram = symmetric(rest, gram, gram, 1.0, a)
        if done == 1:
            total.diagonal().add_(a)
        rest = symmetric(gram, gram, gram, c, b)
        total = symmetric(rest, total, total, 1.0, a)
    return total


def _symmetric_by_panels(
    a: Tensor, b: Tensor, added: Tensor | None = None, alpha: float = 1.0, beta: float = 0.0
) -> Tensor:
    """Use the library's products for the blocks on and below the diagonal; the upper triangle is a copy."""
    out = a.new_empty(len(a), len(a))
    for start, stop in itertools.pairwise([*range(0, len(a), PANEL_ROWS), len(a)]):
        panel = out[start:stop, :stop]
        start_from = panel if added is None else added[start:stop, :stop]  # not read if beta is 0
        torch.addmm(start_from, a[start:stop], b[:stop].T, beta=beta, alpha=alpha, out=panel)
        out[:start, start:stop] = panel[:, :start].T
        square = panel[:, start:]
        torch.add(square.tril(), square.tril(-1).T, out=square)
    return out


def _in_triton() -> Update:
    return partial(_on_gram_matrix, in_triton("muon", "nesterov")(), in_triton("muon", "symmetric_product")())


def _trial(rand: RandomInputs, outputs: int, inputs: int, compute: torch.dtype) -> Trial:
    # A gradient's singular values span orders of magnitude. The results are returned without that spread,
    # so that an error weighs the same in every place.
    spread = torch.logspace(0, -1.5, min(outputs, inputs), device=rand.device)
    spread = spread if outputs > inputs else spread[:, None]
    grad = rand(outputs, inputs).mul_(spread)
    first_momentum = rand(outputs, inputs).mul_(spread * (1 - _MOMENTUM))

    def run(version: Update) -> list[Tensor]:
        weight = torch.zeros_like(grad)
        momentum = first_momentum.clone()
        version(weight, grad, momentum, 0.5, compute)
        return [weight.to(compute), momentum.div_(spread)]

    return run


MUON: Operation[Update] = Operation(
    "Muon",
    _plain,
    {TRITON: _in_triton, "gram": lambda: partial(_on_gram_matrix, _nesterov, _symmetric_by_panels)},
    _trial,
    {4: 1e-3, 2: 8e-2},  # the plain version in bfloat16 is itself a few percent from the exact result
)
