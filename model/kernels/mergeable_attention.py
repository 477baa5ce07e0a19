"""Attention kernels that return their log-sum-exp, so that partial results can be merged.

Tensors are [tokens, heads, width] and a log-sum-exp is float32 [tokens, heads]. A causal call is always
square, so it does not matter to which corner a kernel aligns its mask. A backward pass gives the right
gradient for its part of the keys when it is handed the merged output and the merged log-sum-exp.
"""

from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.errors import UserError, install_hint

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]


class Kernel(Protocol):
    name: str
    equal_widths: bool  # values must be padded to the width of the keys

    def forward(
        self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float
    ) -> tuple[Tensor, Tensor]: ...

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        scale: float,
    ) -> Gradients: ...


def _heads_first(*tensors: Tensor) -> list[Tensor]:
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor[0].transpose(0, 1)


class MatmulKernel:
    """Plain products over blocks of queries: the fallback, and what the others are checked against."""

    name, equal_widths = "matmul", False
    block = 128

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        outs, lses = [], []
        for start in range(0, len(q), self.block):
            scores = self._scores(q, k, start, causal, scale)
            lses.append(scores.logsumexp(-1))
            weights = (scores - lses[-1][..., None]).exp().to(v.dtype)
            outs.append(weights @ v[: scores.shape[-1]].transpose(0, 1))
        return torch.cat(outs, 1).transpose(0, 1), torch.cat(lses, 1).T

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        scale: float,
    ) -> Gradients:
        grad_q, grad_k, grad_v = (torch.zeros_like(tensor, dtype=lse.dtype) for tensor in (q, k, v))
        mean = (grad.to(lse.dtype) * out).sum(-1).T[..., None]
        for start in range(0, len(q), self.block):
            rows = slice(start, start + self.block)
            weights = (self._scores(q, k, start, causal, scale) - lse[rows].T[..., None]).exp()
            keys, block_grad = slice(weights.shape[-1]), grad[rows].transpose(0, 1)
            grad_scores = (weights * (block_grad @ v[keys].permute(1, 2, 0) - mean[:, rows]) * scale).to(
                q.dtype
            )
            grad_q[rows] = (grad_scores @ k[keys].transpose(0, 1)).transpose(0, 1)
            grad_k[keys] += (grad_scores.mT @ q[rows].transpose(0, 1)).transpose(0, 1)
            grad_v[keys] += (weights.to(v.dtype).mT @ block_grad).transpose(0, 1)
        return grad_q, grad_k, grad_v

    def _scores(self, q: Tensor, k: Tensor, start: int, causal: bool, scale: float) -> Tensor:
        stop = start + self.block
        scores = q[start:stop].transpose(0, 1) @ (k[:stop] if causal else k).permute(1, 2, 0)
        scores = scores.to(torch.promote_types(q.dtype, torch.float32)) * scale
        if causal:
            scores.masked_fill_(torch.ones_like(scores[0], dtype=torch.bool).triu(start + 1), -torch.inf)
        return scores


class CpuFlashKernel:
    """Always in float32: in bfloat16 it builds new code for each length, which costs more than it saves."""

    name, equal_widths = "PyTorch's CPU flash attention", True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse = aten._scaled_dot_product_flash_attention_for_cpu(
            *map(Tensor.float, _heads_first(q, k, v)), 0.0, causal, scale=scale
        )
        return _tokens_first(out), _tokens_first(lse)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        scale: float,
    ) -> Gradients:
        grad_q, grad_k, grad_v = aten._scaled_dot_product_flash_attention_for_cpu_backward(
            *map(Tensor.float, _heads_first(grad, q, k, v, out, lse)), 0.0, causal, scale=scale
        )
        return _tokens_first(grad_q), _tokens_first(grad_k), _tokens_first(grad_v)


class CudaFlashKernel:
    """For 16-bit types."""

    name, equal_widths = "PyTorch's flash attention", True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_flash_attention(
            *_heads_first(q, k, v), 0.0, causal, scale=scale
        )
        return _tokens_first(out), _tokens_first(lse)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        scale: float,
    ) -> Gradients:
        unused_seed = torch.empty(2, dtype=torch.uint64, device=q.device)  # read only under dropout
        no_offsets = (None, None, len(q), len(k))  # one sequence: no cumulative lengths
        grad_q, grad_k, grad_v = aten._scaled_dot_product_flash_attention_backward(
            *_heads_first(grad, q, k, v, out),
            lse.T[None].contiguous(),
            *no_offsets,
            0.0,
            causal,
            unused_seed,
            unused_seed[0],
            scale=scale,
        )
        return _tokens_first(grad_q), _tokens_first(grad_k), _tokens_first(grad_v)


class CudaEfficientKernel:
    """For float32. It pads its log-sum-exp to a multiple of 32 queries, and wants it back so."""

    name, equal_widths = "PyTorch's memory-efficient attention", False

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._scaled_dot_product_efficient_attention(
            *_heads_first(q, k, v), None, True, 0.0, causal, scale=scale
        )
        return _tokens_first(out), _tokens_first(lse)[: len(q)]

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        scale: float,
    ) -> Gradients:
        unused_seed = torch.empty((), dtype=torch.long)
        grad_q, grad_k, grad_v, _ = aten._scaled_dot_product_efficient_attention_backward(
            *_heads_first(grad, q, k, v),
            None,
            *_heads_first(out),
            F.pad(lse.T[None], (0, -len(q) % 32), value=torch.inf).contiguous(),
            unused_seed,
            unused_seed,
            0.0,
            [True, True, True, False],
            causal,
            scale=scale,
        )
        return _tokens_first(grad_q), _tokens_first(grad_k), _tokens_first(grad_v)


class FlashAttnKernel:
    """The flash-attn package, version 2.7 or later."""

    name, equal_widths = "flash-attn", True

    def __init__(self) -> None:
        try:
            from flash_attn import flash_attn_interface
        except ImportError as error:
            raise UserError(f"flash-attn cannot be imported ({error}). {install_hint('flash')}") from error
        self._interface = flash_attn_interface
        self._plain = {
            "dropout_p": 0.0,
            "window_size_left": -1,
            "window_size_right": -1,
            "softcap": 0.0,
            "alibi_slopes": None,
        }

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._interface._flash_attn_forward(
            q[None], k[None], v[None], softmax_scale=scale, causal=causal, return_softmax=False, **self._plain
        )
        return out[0], _tokens_first(lse)

    def backward(
        self,
        grad: Tensor,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        out: Tensor,
        lse: Tensor,
        causal: bool,
        scale: float,
    ) -> Gradients:
        grad_q, grad_k, grad_v = (tensor.new_empty(1, *tensor.shape) for tensor in (q, k, v))
        self._interface._flash_attn_backward(
            *(tensor[None] for tensor in (grad, q, k, v, out)),
            lse.T[None].contiguous(),
            grad_q,
            grad_k,
            grad_v,
            softmax_scale=scale,
            causal=causal,
            deterministic=False,
            **self._plain,
        )
        return grad_q[0], grad_k[0], grad_v[0]
