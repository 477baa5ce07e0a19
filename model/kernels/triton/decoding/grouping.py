"""Grouping (token, expert) pairs into tiles of one expert each, and summing each token's results again.

Pair p is slot p % active of token p // active.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import launch


def group_pairs(chosen: Tensor, experts: int, size: int) -> Tensor:
    """Return the pairs in each tile [tiles, size], padded with -1. Some tiles are empty.

    The number of tiles is the most that any routing could need, so that a CUDA graph can hold it.
    """
    pairs = chosen.numel()
    tiles = min(pairs, experts + pairs // size)
    members = chosen.new_empty(tiles, size, dtype=torch.int32)
    launch(_group, (experts,), chosen, members, pairs, BY_PAIR=tiles == pairs, SIZE=size, BLOCK=256)
    return members


def weighted_sum(results: Tensor, shares: Tensor, added: Tensor | None) -> Tensor:
    tokens, active = shares.shape
    width = results.shape[1]
    out = results.new_empty(tokens, width)
    grid = tokens, triton.cdiv(width, 512)
    launch(_weighted_sum, grid, results, shares, added, out, ACTIVE=active, WIDTH=width, BLOCK=512)
    return out


@triton.jit(do_not_specialize=["pairs"])
def _group(
    CHOSEN: tl.tensor, MEMBERS: tl.tensor, pairs: tl.tensor, BY_PAIR: tl.constexpr, SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Group the pairs by expert.

    A program takes one expert. Its tiles follow from how many pairs it has, and the experts before it.
    """
    expert = tl.program_id(0)
    offsets = tl.arange(0, BLOCK)
    before = tl.zeros([], tl.int32)
    count = tl.zeros([], tl.int32)
    for start in range(0, pairs, BLOCK):
        chosen = tl.load(CHOSEN + start + offsets, start + offsets < pairs, expert + 1)
        before += tl.sum((chosen < expert).to(tl.int32))
        count += tl.sum((chosen == expert).to(tl.int32))
    if BY_PAIR:
        first = before
        stop = before + count
    else:
        first = expert + before // SIZE
        stop = expert + 1 + (before + count) // SIZE
    filled = first * SIZE
    for start in range(0, pairs, BLOCK):
        is_own = tl.load(CHOSEN + start + offsets, start + offsets < pairs, expert + 1) == expert
        tl.store(MEMBERS + filled + tl.cumsum(is_own.to(tl.int32), 0) - 1, start + offsets, is_own)
        filled += tl.sum(is_own.to(tl.int32))
    for start in range(filled, stop * SIZE, BLOCK):
        tl.store(MEMBERS + start + offsets, -1, start + offsets < stop * SIZE)


@triton.jit
def _weighted_sum(
    RESULTS: tl.tensor, SHARES: tl.tensor, ADDED: tl.tensor, OUT: tl.tensor, ACTIVE: tl.constexpr,
    WIDTH: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0).to(tl.int64)
    column = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros([BLOCK], tl.float32)
    if ADDED is not None:
        total += tl.load(ADDED + token * WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    for slot in tl.static_range(ACTIVE):
        pair = token * ACTIVE + slot
        result = tl.load(RESULTS + pair * WIDTH + column, column < WIDTH, 0.0)
        total += result.to(tl.float32) * tl.load(SHARES + pair)
    tl.store(OUT + token * WIDTH + column, total.to(OUT.dtype.element_ty), column < WIDTH)
