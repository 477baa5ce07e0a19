"""Attention for prefill and decoding."""

from contextlib import nullcontext

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

# cuDNN builds a plan for every length that it meets, and samples come in all lengths.
_NO_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor | None = None
) -> Tensor:
    """Causal unless there is a `bias`. Tensors are [rows, tokens, heads, width]."""
    value_width = values.shape[-1]
    width = max(keys.shape[-1], value_width)  # with unequal widths PyTorch builds the whole score matrix
    q, k, v = (pad_width(tensor, width).transpose(1, 2) for tensor in (queries, keys, values))
    with sdpa_kernel(_NO_CUDNN) if q.is_cuda else nullcontext():
        out = F.scaled_dot_product_attention(
            q, k, v, bias, is_causal=bias is None, scale=scale, enable_gqa=q.shape[1] != k.shape[1]
        )
    return out.transpose(1, 2)[..., :value_width]


def shared_key_attention(queries: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor) -> Tensor:
    """For decoding: a few `queries` [rows, tokens, heads, width] on `keys` [rows, groups, context, width].

    The heads of a group act as more tokens, so that each cached key is read once.
    """
    rows, tokens, heads, _ = queries.shape
    groups, context = keys.shape[1:3]
    folded = queries.transpose(1, 2).reshape(rows, groups, heads // groups * tokens, -1)
    scores = (folded @ keys.mT).view(rows, heads, tokens, context)
    weights = torch.add(bias, scores, alpha=scale).softmax(-1)
    out = weights.view(rows, groups, -1, context) @ values
    return out.view(rows, heads, tokens, -1).transpose(1, 2)


def pad_width(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[-1] == width else F.pad(tensor, (0, width - tensor.shape[-1]))
