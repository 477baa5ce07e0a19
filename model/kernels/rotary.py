"""Applying rotary position embeddings."""

import torch
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import (
    TRITON,
    Operation,
    RandomInputs,
    Trial,
    in_triton,
    with_gradients,
)

Angles = tuple[Tensor, Tensor, bool]  # the last three arguments of `rotate`


def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    """Rotate the last numbers of each head of `x` [..., tokens, heads, width], as many as `cos` has.

    `cos` and `sin` are [..., tokens, 1, rotary width], and `sin` is negated on the first member of each pair.
    """
    heads, width = x.shape[-2:]
    rotary = cos.shape[-1]
    version = choose(
        ROTATE, x, heads=heads, width=width, rotary=rotary, interleaved=interleaved, training=x.requires_grad
    )
    return version(x, cos, sin, interleaved)


def _plain(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor:
    if unrotated := x.shape[-1] - cos.shape[-1]:
        kept, rotary = x.split([unrotated, cos.shape[-1]], -1)
        return torch.cat([kept, _plain(rotary, cos, sin, interleaved)], -1)
    pairs, member = ((-1, 2), -1) if interleaved else ((2, -1), -2)
    partners = x.unflatten(-1, pairs).flip(member).flatten(-2)
    return torch.addcmul(x * cos, partners, sin).to(x.dtype)


def random_angles(rand: RandomInputs, rows: int, tokens: int, rotary: int, interleaved: bool) -> Angles:
    angles = rand(rows, tokens, 1, rotary // 2, dtype=torch.float32)
    angles = torch.stack([-angles, angles], -1 if interleaved else -2).flatten(-2)
    return angles.cos(), angles.sin(), interleaved


def _trial(
    rand: RandomInputs, heads: int, width: int, rotary: int, interleaved: bool, training: bool
) -> Trial:
    x = rand(1, rand.rows, heads + 1, width)[:, :, 1:].requires_grad_(training)
    angles = random_angles(rand, 1, rand.rows, rotary, interleaved)
    grad = rand(*x.shape)
    return lambda version: with_gradients([version(x, *angles)], [x], [grad])


ROTATE = Operation("RoPE", _plain, {TRITON: in_triton("rotary", "rotate")}, _trial)
