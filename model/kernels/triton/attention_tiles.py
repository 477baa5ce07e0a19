"""What the attention kernels share: loading tiles, and the terms for a row's own keys.

Tensors are contiguous [tokens, heads, width]. Triton's tiles have a power of two as their width, so a query
or key is held as two tiles, `a` and `b` (192 = 128 + 64), and nothing is padded in memory. Scores and
log-sum-exps are in base 2.
"""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

LOG2E = tl.constexpr(1.4426950408889634)


def tile_widths(queries: Tensor, value_width: int) -> dict[str, Any]:
    heads, width = queries.shape[1:]
    a = max(triton.next_power_of_2(width) // 2, 16)
    b, d = (max(triton.next_power_of_2(max(count, 1)), 16) for count in (width - a, value_width))
    return {"HEADS": heads, "WIDTH": width, "VALUE": value_width, "A": a, "B": b, "D": d}


def as_tuple(tensors: list[Tensor], stand_in: Tensor) -> tuple[Tensor, ...]:
    """Return the tensors as a tuple.

    Triton takes no empty one, so `stand_in`, which is never read, fills it.
    """
    return tuple(tensors) or (stand_in,)


@triton.jit
def load(
    BASE: tl.tensor, vectors: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, START: tl.constexpr,
    COUNT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Load the columns from `START` on. `vectors` is token * heads + head for each row of the tile."""
    column = START + tl.arange(0, COUNT)[None, :]
    inside = valid[:, None] if START + COUNT <= WIDTH else valid[:, None] & (column < WIDTH)
    return tl.load(BASE + vectors[:, None] * WIDTH + column, inside, 0.0)


@triton.jit
def store(
    BASE: tl.tensor, tile: tl.tensor, vectors: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr,
    START: tl.constexpr, COUNT: tl.constexpr,
) -> None:  # fmt: skip
    column = START + tl.arange(0, COUNT)[None, :]
    inside = valid[:, None] if START + COUNT <= WIDTH else valid[:, None] & (column < WIDTH)
    tl.store(BASE + vectors[:, None] * WIDTH + column, tile.to(BASE.dtype.element_ty), inside)


@triton.jit
def load_halves(
    BASE: tl.tensor, vectors: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr, A: tl.constexpr,
    B: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    return load(BASE, vectors, valid, WIDTH, 0, A), load(BASE, vectors, valid, WIDTH, A, B)


@triton.jit
def store_halves(
    BASE: tl.tensor, a: tl.tensor, b: tl.tensor, vectors: tl.tensor, valid: tl.tensor, WIDTH: tl.constexpr,
    A: tl.constexpr, B: tl.constexpr,
) -> None:  # fmt: skip
    store(BASE, a, vectors, valid, WIDTH, 0, A)
    store(BASE, b, vectors, valid, WIDTH, A, B)


@triton.jit
def row_dot(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.sum(x.to(tl.float32) * y.to(tl.float32), 1)


@triton.jit
def add_term(
    out: tl.tensor, top: tl.tensor, total: tl.tensor, score: tl.tensor, value: tl.tensor,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Add a term to a running softmax: `out` and `total` are sums relative to the largest score, `top`."""
    new_top = tl.maximum(top, score)
    share = tl.exp2(score - new_top)
    rescale = tl.exp2(top - new_top)
    return out * rescale[:, None] + share[:, None] * value.to(tl.float32), new_top, total * rescale + share


@triton.jit
def _own_score(
    qa: tl.tensor, qb: tl.tensor, ka: tl.tensor, kb: tl.tensor, valid: tl.tensor, scale: tl.tensor,
    SELECTED: tl.tensor, places: tl.tensor,
) -> tl.tensor:  # fmt: skip
    """Return each row's score on its own key.

    Under sparse attention, the mask `SELECTED` says at `places` whether a row may see this key.
    """
    score = (row_dot(qa, ka) + row_dot(qb, kb)) * (scale * LOG2E)
    if SELECTED is not None:
        score = tl.where(tl.load(SELECTED + places, valid, 0) != 0, score, -float("inf"))
    return score


@triton.jit
def add_own_keys(
    out: tl.tensor, top: tl.tensor, total: tl.tensor, qa: tl.tensor, qb: tl.tensor, KEYS: tl.tensor,
    VALUES: tl.tensor, vectors: tl.tensor, valid: tl.tensor, scale: tl.tensor, SELECTED: tl.tensor,
    places: tl.tensor, OWN: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr, A: tl.constexpr,
    B: tl.constexpr, D: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    for step in tl.static_range(OWN):
        ka, kb = load_halves(KEYS[step], vectors, valid, WIDTH, A, B)
        score = _own_score(qa, qb, ka, kb, valid, scale, SELECTED, places + step)
        out, top, total = add_term(out, top, total, score, load(VALUES[step], vectors, valid, VALUE, 0, D))
    return out, top, total


@triton.jit
def own_key_gradients(
    grad_a: tl.tensor, grad_b: tl.tensor, qa: tl.tensor, qb: tl.tensor, grad: tl.tensor, lse: tl.tensor,
    delta: tl.tensor, KEYS: tl.tensor, VALUES: tl.tensor, GRAD_KEYS: tl.tensor, GRAD_VALUES: tl.tensor,
    vectors: tl.tensor, valid: tl.tensor, scale: tl.tensor, SELECTED: tl.tensor, places: tl.tensor,
    OWN: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr, A: tl.constexpr, B: tl.constexpr,
    D: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    """Write the own keys' and values' gradients, and return the query's with their part added.

    `delta` is the dot product of each row's output with its gradient `grad`.
    """
    for step in tl.static_range(OWN):
        ka, kb = load_halves(KEYS[step], vectors, valid, WIDTH, A, B)
        share = tl.exp2(_own_score(qa, qb, ka, kb, valid, scale, SELECTED, places + step) - lse)
        value = load(VALUES[step], vectors, valid, VALUE, 0, D)
        grad_score = (share * (row_dot(grad, value) - delta) * scale)[:, None]
        grad_a = grad_a + grad_score * ka.to(tl.float32)
        grad_b = grad_b + grad_score * kb.to(tl.float32)
        of_key_a = grad_score * qa.to(tl.float32)
        of_key_b = grad_score * qb.to(tl.float32)
        store_halves(GRAD_KEYS[step], of_key_a, of_key_b, vectors, valid, WIDTH, A, B)
        store(GRAD_VALUES[step], share[:, None] * grad.to(tl.float32), vectors, valid, VALUE, 0, D)
    return grad_a, grad_b
