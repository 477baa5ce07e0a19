"""Merging another library's attention over the step-0 keys with a row's own keys, in one launch each way."""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.attention_tiles import (
    LOG2E,
    add_own_keys,
    add_term,
    as_tuple,
    load,
    load_halves,
    own_key_gradients,
    row_dot,
    store,
    store_halves,
    tile_widths,
)  # fmt: skip
from eagle3_mla.model.kernels.triton.launch import launch

_VECTORS = 16  # a vector is one head of one row


class Merge:
    @staticmethod
    def forward(
        q: Tensor, outs: Tensor, lses: Tensor, own: Sequence[Tensor], scale: float
    ) -> tuple[Tensor, Tensor]:
        q, outs, lses, *own = (tensor.contiguous() for tensor in (q, outs, lses, *own))
        merged = q.new_empty(outs.shape[1:])
        lse = torch.empty_like(lses[0])
        launch(
            _merge, (triton.cdiv(lse.numel(), _VECTORS),),
            q, outs, lses, as_tuple(own[::2], lse), as_tuple(own[1::2], lse), merged, lse, lse.numel(), scale,
            PARTS=len(outs), **_options(q, merged, own),
        )  # fmt: skip
        return merged, lse

    @staticmethod
    def backward(
        grad: Tensor,
        q: Tensor,
        merged: Tensor,
        lse: Tensor,
        own: Sequence[Tensor],
        grad_q: Tensor,
        scale: float,
    ) -> list[Tensor]:
        grad, q, grad_q, *own = (tensor.contiguous() for tensor in (grad, q, grad_q, *own))
        total, *grad_own = (torch.empty_like(tensor) for tensor in (q, *own))
        launch(
            _merge_gradients, (triton.cdiv(lse.numel(), _VECTORS),),
            grad, q, merged, lse, as_tuple(own[::2], lse), as_tuple(own[1::2], lse), grad_q,
            total, as_tuple(grad_own[::2], lse), as_tuple(grad_own[1::2], lse), lse.numel(), scale,
            **_options(q, merged, own),
        )  # fmt: skip
        return [total, *grad_own]


def _options(q: Tensor, merged: Tensor, own: Sequence[Tensor]) -> dict[str, Any]:
    widths = {name: size for name, size in tile_widths(q, merged.shape[2]).items() if name != "HEADS"}
    return widths | {"OWN": len(own) // 2, "VECTORS": _VECTORS}


@triton.jit(do_not_specialize=["count"])
def _merge(
    Q: tl.tensor, OUTS: tl.tensor, LSES: tl.tensor, OWN_K: tl.tensor, OWN_V: tl.tensor, MERGED: tl.tensor,
    LSE: tl.tensor, count: tl.tensor, scale: tl.tensor, PARTS: tl.constexpr, WIDTH: tl.constexpr,
    VALUE: tl.constexpr, A: tl.constexpr, B: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr,
    VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    valid = vectors < count
    top = tl.full([VECTORS], -1e30, tl.float32)
    total = tl.zeros([VECTORS], tl.float32)
    out = tl.zeros([VECTORS, D], tl.float32)
    for part in tl.static_range(PARTS):  # a part acts as one key whose score is its log-sum-exp
        place = part * count + vectors
        score = tl.load(LSES + place, valid, 0.0) * LOG2E
        out, top, total = add_term(out, top, total, score, load(OUTS, place, valid, VALUE, 0, D))
    qa, qb = load_halves(Q, vectors, valid, WIDTH, A, B)
    out, top, total = add_own_keys(
        out,
        top,
        total,
        qa,
        qb,
        OWN_K,
        OWN_V,
        vectors,
        valid,
        scale,
        None,
        vectors,
        OWN,
        WIDTH,
        VALUE,
        A,
        B,
        D,
    )
    store(MERGED, out / total[:, None], vectors, valid, VALUE, 0, D)
    tl.store(LSE + vectors, (top + tl.log2(total)) / LOG2E, valid)


@triton.jit(do_not_specialize=["count"])
def _merge_gradients(
    GRAD: tl.tensor, Q: tl.tensor, MERGED: tl.tensor, LSE: tl.tensor, OWN_K: tl.tensor, OWN_V: tl.tensor,
    FIRST_GRAD_Q: tl.tensor, GRAD_Q: tl.tensor, GRAD_OWN_K: tl.tensor, GRAD_OWN_V: tl.tensor,
    count: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr, VALUE: tl.constexpr, A: tl.constexpr,
    B: tl.constexpr, D: tl.constexpr, OWN: tl.constexpr, VECTORS: tl.constexpr,
) -> None:  # fmt: skip
    vectors = tl.program_id(0).to(tl.int64) * VECTORS + tl.arange(0, VECTORS)
    valid = vectors < count
    qa, qb = load_halves(Q, vectors, valid, WIDTH, A, B)
    grad_a, grad_b = load_halves(FIRST_GRAD_Q, vectors, valid, WIDTH, A, B)
    grad = load(GRAD, vectors, valid, VALUE, 0, D)
    lse = tl.load(LSE + vectors, valid, 0.0) * LOG2E
    delta = row_dot(grad, load(MERGED, vectors, valid, VALUE, 0, D))
    grad_a, grad_b = own_key_gradients(
        grad_a.to(tl.float32), grad_b.to(tl.float32), qa, qb, grad, lse, delta, OWN_K, OWN_V,
        GRAD_OWN_K, GRAD_OWN_V, vectors, valid, scale, None, vectors, OWN, WIDTH, VALUE, A, B, D,
    )  # fmt: skip
    store_halves(GRAD_Q, grad_a, grad_b, vectors, valid, WIDTH, A, B)
