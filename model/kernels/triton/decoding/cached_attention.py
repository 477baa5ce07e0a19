"""Decoding attention that reads each row's own length of the cache, under a tree mask.

A few queries would occupy only a few of a GPU's processors. So each row's keys are split into parts, which
separate programs attend to, and a second kernel merges the parts by their log-sum-exps (in base 2).
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.decoding.attention import VisibleSlots, per_head_product
from eagle3_mla.model.kernels.decoding.products import token_class
from eagle3_mla.model.kernels.rotary import Angles
from eagle3_mla.model.kernels.triton.attention_tiles import LOG2E
from eagle3_mla.model.kernels.triton.launch import Work, dot, launch
from eagle3_mla.model.kernels.triton.rotary import rotated, tables

_PROGRAMS = 256  # the keys are split until there are about this many
_MAX_PARTS = 64


def grouped_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, visible: VisibleSlots
) -> Tensor:
    assert keys.stride() == values.stride()
    return _merge(*_attend_in_parts(queries, keys, values, scale, visible), queries.dtype)


def latent_attention(
    queries: Tensor,
    angles: Angles,
    latents: Tensor,
    kv_b: Tensor,
    scale: float,
    visible: VisibleSlots,
    selected: Tensor | None,
) -> Tensor:
    nope = queries.shape[-1] - angles[0].shape[-1]
    absorbed = per_head_product(queries[..., :nope], kv_b[:, :nope])
    rotary = (queries[..., nope:], angles)
    parts = _attend_in_parts(absorbed, latents[:, None], None, scale, visible, rotary, selected)
    if token_class(queries.shape[:2].numel()) <= 4:
        return _merge(*parts, queries.dtype, kv_b[:, nope:])
    return per_head_product(_merge(*parts, queries.dtype), kv_b[:, nope:].mT)


def _attend_in_parts(
    queries: Tensor,
    keys: Tensor,
    values: Tensor | None,
    scale: float,
    visible: VisibleSlots,
    rotary: tuple[Tensor, Angles] | None = None,
    selected: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return each part's result [rows, tokens, heads, parts, width], and its log-sum-exp.

    In MLA there are no `values`: they are the keys up to their `rotary` end, which has queries of its own.
    """
    rows, tokens, heads, width = queries.shape
    groups, context, key_width = keys.shape[1:]
    block = max(triton.next_power_of_2(width), 16)
    is_narrow = width * queries.itemsize <= 1024
    tile = 32 if token_class(rows * tokens) > 4 and is_narrow else 16
    step = 32 if is_narrow else 16
    tiles = triton.cdiv(tokens * heads // groups, tile)
    parts = min(triton.cdiv(_PROGRAMS, tiles * rows * groups), triton.cdiv(context, 2 * step), _MAX_PARTS)
    results = queries.new_empty(rows, tokens, heads, parts, width, dtype=torch.float32)
    sums = results.new_empty(results.shape[:-1])

    flat = queries.flatten(0, 1)
    rope = key_width - width
    interleaved = False
    rotary_inputs: list[Tensor | int | None] = [None, None, None, 0, 0]
    if rotary:
        ends = rotary[0].flatten(0, 1)
        cos, sin, interleaved = rotary[1]
        rotary_inputs = [ends, *tables(queries.shape[:2], cos, sin), *ends.stride()[:2]]
    read = keys.nbytes * (1 if values is None else 2) + queries.nbytes + results.nbytes
    launch(
        _attend, (tiles, parts, rows * groups), flat, *flat.stride()[:2], *rotary_inputs, keys, values,
        *keys.stride()[:3], visible.start.contiguous(), visible.mask.view(torch.uint8),
        *visible.mask.stride(), None if selected is None else selected.contiguous().view(torch.uint8),
        results, sums, tokens, visible.mask.shape[2], context, scale,
        work=Work("attention", 2 * rows * tokens * heads * context * (key_width + width), read),
        HEADS=heads, GROUPS=groups, WIDTH=width, ROPE=rope, INTERLEAVED=interleaved, BLOCK=block,
        ROPE_BLOCK=max(triton.next_power_of_2(rope), 16), TILE=tile, STEP=step,
        num_warps=8 if tile * block > 8192 else 4, num_stages=2 if is_narrow else 1,
    )  # fmt: skip
    return results, sums


def _merge(results: Tensor, sums: Tensor, dtype: torch.dtype, to_values: Tensor | None = None) -> Tensor:
    """Merge the parts.

    `to_values` [heads, value, width] multiplies each merged vector: one launch less for few tokens.
    """
    rows, tokens, heads, parts, width = results.shape
    value = width if to_values is None else to_values.shape[1]
    out = results.new_empty(rows, tokens, heads, value, dtype=dtype)
    launch(
        _merge_parts, (rows * tokens * heads, 1 if to_values is None else triton.cdiv(value, 16)), results,
        sums, to_values, out, 0 if to_values is None else to_values.stride(0), parts, HEADS=heads,
        WIDTH=width, VALUE=value, BLOCK=triton.next_power_of_2(width), VALUE_BLOCK=16, MAX_PARTS=_MAX_PARTS,
    )  # fmt: skip
    return out


@triton.jit(do_not_specialize=["sees_row", "sees_token", "sees_slot", "tokens", "recent", "context"])
def _attend(
    Q: tl.tensor, q_token: tl.tensor, q_head: tl.tensor, ROTARY: tl.tensor, COS: tl.tensor, SIN: tl.tensor,
    rotary_token: tl.tensor, rotary_head: tl.tensor, K: tl.tensor, V: tl.tensor, k_row: tl.tensor,
    k_group: tl.tensor, k_slot: tl.tensor, START: tl.tensor, SEES: tl.tensor, sees_row: tl.tensor,
    sees_token: tl.tensor, sees_slot: tl.tensor, SELECTED: tl.tensor, RESULTS: tl.tensor, SUMS: tl.tensor,
    tokens: tl.tensor, recent: tl.tensor, context: tl.tensor, scale: tl.tensor, HEADS: tl.constexpr,
    GROUPS: tl.constexpr, WIDTH: tl.constexpr, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr,
    BLOCK: tl.constexpr, ROPE_BLOCK: tl.constexpr, TILE: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Attend to one part of the keys.

    A program takes a tile of the (token, head) pairs that share their keys, and one part of those keys.
    The arguments that are named after a tensor and an axis, such as `k_row`, are strides.
    """
    part = tl.program_id(1)
    parts = tl.num_programs(1)
    row = tl.program_id(2).to(tl.int64) // GROUPS
    group = tl.program_id(2).to(tl.int64) % GROUPS
    pair = (tl.program_id(0) * TILE + tl.arange(0, TILE))[:, None]
    token = pair // (HEADS // GROUPS)
    head = group * (HEADS // GROUPS) + pair % (HEADS // GROUPS)
    is_query = token < tokens
    query = row * tokens + token
    column = tl.arange(0, BLOCK)[None, :]
    q = tl.load(Q + query * q_token + head * q_head + column, is_query & (column < WIDTH), 0.0)
    if ROTARY is not None:
        ROTARY += query * rotary_token + head * rotary_head
        q_rotary = rotated(ROTARY, COS, SIN, query, is_query, 1.0, ROPE, ROPE_BLOCK, INTERLEAVED).to(q.dtype)

    start = tl.load(START + row).to(tl.int32)
    length = tl.minimum(start + recent, context)
    size = tl.cdiv(tl.cdiv(length, parts), STEP) * STEP
    stop = tl.minimum((part + 1) * size, length)
    # The maximum starts finite, so that a query that sees no key of this part gets no NaN.
    top = tl.full([TILE], -1e30, tl.float32)
    total = tl.zeros([TILE], tl.float32)
    result = tl.zeros([TILE, BLOCK], tl.float32)
    for first in range(part * size, stop, STEP):
        slot = first + tl.arange(0, STEP)
        entry = row * k_row + group * k_group + slot[:, None].to(tl.int64) * k_slot
        is_key = slot < stop
        k = tl.load(K + entry + column, is_key[:, None] & (column < WIDTH), 0.0)
        scores = dot(q, tl.trans(k), tl.zeros([TILE, STEP], tl.float32))
        if ROTARY is not None:
            place = tl.arange(0, ROPE_BLOCK)[None, :]
            k_rotary = tl.load(K + entry + WIDTH + place, is_key[:, None] & (place < ROPE), 0.0)
            scores = dot(q_rotary, tl.trans(k_rotary), scores)
        seen = is_query & is_key[None, :]
        node = (slot - start)[None, :]
        in_tree = tl.load(
            SEES + row * sees_row + token * sees_token + node * sees_slot, seen & (node >= 0), 1
        )
        seen &= in_tree != 0
        if SELECTED is not None:
            seen &= tl.load(SELECTED + query * context + slot[None, :], seen, 0) != 0
        scores = tl.where(seen, scores * (scale * LOG2E), -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        rescale = tl.exp2(top - new_top)
        v = k if V is None else tl.load(V + entry + column, is_key[:, None] & (column < WIDTH), 0.0)
        result = dot(weights.to(q.dtype), v, result * rescale[:, None])
        top = new_top
        total = total * rescale + tl.sum(weights, 1)

    out = (query * HEADS + head) * parts + part
    total = tl.maximum(total, 1e-30)[:, None]
    tl.store(RESULTS + out * WIDTH + column, result / total, is_query & (column < WIDTH))
    tl.store(SUMS + out, top[:, None] + tl.log2(total), is_query)


@triton.jit(do_not_specialize=["parts"])
def _merge_parts(
    RESULTS: tl.tensor, SUMS: tl.tensor, TO_VALUES: tl.tensor, OUT: tl.tensor, head_stride: tl.tensor,
    parts: tl.tensor, HEADS: tl.constexpr, WIDTH: tl.constexpr, VALUE: tl.constexpr, BLOCK: tl.constexpr,
    VALUE_BLOCK: tl.constexpr, MAX_PARTS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge the parts. A program takes one head of one token."""
    vector = tl.program_id(0).to(tl.int64)
    column = tl.arange(0, BLOCK)
    every = tl.arange(0, MAX_PARTS)
    sums = tl.load(SUMS + vector * parts + every, every < parts, -float("inf"))
    top = tl.max(sums)
    merged = tl.zeros([BLOCK], tl.float32)
    for first in range(0, parts, 8):
        part = first + tl.arange(0, 8)[:, None]
        weights = tl.exp2(tl.load(SUMS + vector * parts + part, part < parts, -float("inf")) - top)
        inside = (part < parts) & (column[None, :] < WIDTH)
        merged += tl.sum(
            weights * tl.load(RESULTS + (vector * parts + part) * WIDTH + column, inside, 0.0), 0
        )
    merged /= tl.sum(tl.exp2(sums - top))
    if TO_VALUES is None:
        tl.store(OUT + vector * WIDTH + column, merged.to(OUT.dtype.element_ty), column < WIDTH)
    else:
        value = tl.program_id(1) * VALUE_BLOCK + tl.arange(0, VALUE_BLOCK)
        TO_VALUES += vector % HEADS * head_stride + value[:, None] * WIDTH + column[None, :]
        matrix = tl.load(TO_VALUES, (value[:, None] < VALUE) & (column[None, :] < WIDTH), 0.0)
        values = tl.sum(matrix.to(tl.float32) * merged[None, :], 1)
        tl.store(OUT + vector * VALUE + value, values.to(OUT.dtype.element_ty), value < VALUE)
