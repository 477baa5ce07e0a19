"""A token's MLA cache entry, normalised, rotated and written in one pass."""

import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.rotary import Angles
from eagle3_mla.model.kernels.triton.launch import Work, as_rows, launch
from eagle3_mla.model.kernels.triton.rotary import rotated, tables


def store_latents(
    raw: Tensor, norm: Tensor, eps: float, angles: Angles, cache: Tensor, slots: Tensor
) -> None:
    cos, sin, interleaved = angles
    rows = as_rows(raw)
    latent = len(norm)
    rope = raw.shape[-1] - latent
    launch(
        _store, (len(rows),), rows, norm, *tables(slots.shape, cos, sin), cache, slots.contiguous(),
        rows.stride(0), *cache.stride()[:2], raw.shape[1], eps, work=Work(bytes=2 * raw.nbytes),
        LATENT=latent, ROPE=rope, INTERLEAVED=interleaved, LATENT_BLOCK=triton.next_power_of_2(latent),
        ROPE_BLOCK=triton.next_power_of_2(rope),
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _store(
    RAW: tl.tensor, NORM: tl.tensor, COS: tl.tensor, SIN: tl.tensor, CACHE: tl.tensor, SLOTS: tl.tensor,
    raw_stride: tl.tensor, row_stride: tl.tensor, slot_stride: tl.tensor, tokens: tl.tensor, eps: tl.tensor,
    LATENT: tl.constexpr, ROPE: tl.constexpr, INTERLEAVED: tl.constexpr, LATENT_BLOCK: tl.constexpr,
    ROPE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    token = tl.program_id(0) + tl.zeros([1, 1], tl.int64)
    RAW += token * raw_stride
    CACHE += token // tokens * row_stride + tl.load(SLOTS + token) * slot_stride
    column = tl.arange(0, LATENT_BLOCK)[None, :]
    x = tl.load(RAW + column, column < LATENT, 0.0).to(tl.float32)
    x *= tl.rsqrt(tl.sum(x * x) / LATENT + eps) * tl.load(NORM + column, column < LATENT, 0.0).to(tl.float32)
    tl.store(CACHE + column, x.to(CACHE.dtype.element_ty), column < LATENT)
    key = rotated(RAW + LATENT, COS, SIN, token, token >= 0, 1.0, ROPE, ROPE_BLOCK, INTERLEAVED)
    place = tl.arange(0, ROPE_BLOCK)[None, :]
    tl.store(CACHE + LATENT + place, key.to(CACHE.dtype.element_ty), place < ROPE)
