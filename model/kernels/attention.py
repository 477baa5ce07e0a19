"""Attention for prefill and decoding."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Draw, Operation, Trial, in_triton
from eagle3_mla.model.kernels.mergeable_attention import pad_width
from eagle3_mla.model.kernels.varlen_attention import CudnnVarlen, FlashAttnVarlen, Varlen

# cuDNN builds a plan for every length that it meets, and samples come in all lengths.
_NO_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class KeyRanges:
    """Row r sees the keys first[r] <= j < stop[r]. Neither bound falls from one row to the next."""

    first: Tensor  # int32
    stop: Tensor
    pairs: int  # of a row and a key that it sees

    @classmethod
    def of(cls, first: np.ndarray, stop: np.ndarray, device: torch.device) -> "KeyRanges":
        bounds = (
            torch.from_numpy(bound.astype(np.int32)).to(device, non_blocking=True) for bound in (first, stop)
        )
        return cls(next(bounds), next(bounds), int((stop - first).sum()))

    @classmethod
    def causal(cls, lengths: Sequence[int], device: torch.device) -> "KeyRanges":
        """For sequences side by side."""
        first = np.repeat(np.cumsum([0, *lengths[:-1]]), lengths)
        return cls.of(first, np.arange(len(first)) + 1, device)

    def to(self, device: torch.device) -> "KeyRanges":
        return KeyRanges(self.first.to(device), self.stop.to(device), self.pairs)


def packed_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, lengths: Sequence[int], ranges: KeyRanges
) -> Tensor:
    """Causal attention within each of several sequences, with no gradient. `ranges` follows from `lengths`.

    Tensors are [tokens, heads, width]; keys and values may have fewer heads.
    """
    (_, heads, key), (_, key_heads, value) = queries.shape, values.shape
    version = choose(PACKED_ATTENTION, queries, heads=heads, key_heads=key_heads, key=key, value=value)
    return version(queries, keys, values, scale, lengths, ranges)


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor | None = None
) -> Tensor:
    """PyTorch's kernels. Causal unless there is a `bias`. Tensors are [rows, tokens, heads, width]."""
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


def _one_by_one(
    q: Tensor, k: Tensor, v: Tensor, scale: float, lengths: Sequence[int], _: KeyRanges
) -> Tensor:
    pieces = (tensor[None].split(list(lengths), 1) for tensor in (q, k, v))
    return torch.cat([fused_attention(a, b, c, scale) for a, b, c in zip(*pieces, strict=True)], 1)[0]


def _by_library(
    library: type[Varlen], q: Tensor, k: Tensor, v: Tensor, scale: float, lengths: Sequence[int], _: KeyRanges
) -> Tensor:
    attention = library(lengths, lengths, q.device)
    return attention.forward(q, *attention.padded(k, v), scale)[0][..., : v.shape[-1]]


def _in_triton() -> Callable[..., Tensor]:
    attend = in_triton("attention", "range_attention")()
    return lambda q, k, v, scale, _, ranges: attend(ranges, scale, q, k, v)


def _trial(draw: Draw, heads: int, key_heads: int, key: int, value: int) -> Trial:
    lengths = [1 + draw.rows * share // 33 for share in (0, 1, 3, 8, 4)]
    sizes = ((heads, key), (key_heads, key), (key_heads, value))
    inputs = (
        *(draw(sum(lengths), *size) for size in sizes),
        key**-0.5,
        lengths,
        KeyRanges.causal(lengths, draw.device),
    )
    return lambda version: [version(*inputs)]


PACKED_ATTENTION: Operation[Callable[..., Tensor]] = Operation(
    "prefill attention",
    _one_by_one,
    {
        TRITON: _in_triton,
        "flash_attn": lambda: partial(_by_library, FlashAttnVarlen),
        "cudnn": lambda: partial(_by_library, CudnnVarlen),
    },
    _trial,
)
