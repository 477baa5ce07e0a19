"""Attention kernels that return their log-sum-exp, and the merging of their partial results.

Tensors are [tokens, heads, width] and a log-sum-exp is float32 [tokens, heads]. A causal call is always
square, so it does not matter to which corner a kernel aligns its mask. A backward pass gives the right
gradient for its part of the keys when it is handed the merged output and the merged log-sum-exp.
"""

from collections.abc import Sequence
from typing import Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton

aten = torch.ops.aten
Gradients = tuple[Tensor, Tensor, Tensor]


class Kernel(Protocol):
    equal_widths: bool  # values must be padded to the width of the keys

    def supports(self, device: torch.device, dtype: torch.dtype) -> bool: ...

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
    """Attention by plain products over blocks of queries: the reference, and the last resort."""

    equal_widths = False
    block = 128

    def supports(self, device: torch.device, dtype: torch.dtype) -> bool:
        return True

    def forward(self, q: Tensor, k: Tensor, v: Tensor, causal: bool, scale: float) -> tuple[Tensor, Tensor]:
        outs = []
        lses = []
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
            keys = slice(weights.shape[-1])
            block_grad = grad[rows].transpose(0, 1)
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
    """PyTorch's CPU flash attention, in float32: in bfloat16 it builds new code for each length."""

    equal_widths = True

    def supports(self, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type != "cuda"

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
    equal_widths = True

    def supports(self, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cuda" and dtype != torch.float32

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
    """PyTorch's memory-efficient attention. Its log-sum-exp is padded to a multiple of 32 queries."""

    equal_widths = False

    def supports(self, device: torch.device, dtype: torch.dtype) -> bool:
        return device.type == "cuda"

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


def pad_width(tensor: Tensor, width: int) -> Tensor:
    return tensor if tensor.shape[-1] == width else F.pad(tensor, (0, width - tensor.shape[-1]))


class Merge:
    """One softmax over partial results and each row's `own` keys and values, which come in turns."""

    @staticmethod
    def forward(
        q: Tensor, outs: Tensor, lses: Tensor, own: Sequence[Tensor], scale: float
    ) -> tuple[Tensor, Tensor]:
        """Return the merged output and log-sum-exp. `outs` and `lses` have a leading dimension of parts."""
        exact_q = q.to(lses.dtype)
        lses = torch.stack([*lses, *((exact_q * keys).sum(-1) * scale for keys in own[::2])])
        lse = lses.logsumexp(0)
        shares = (lses - lse).exp()[..., None]
        merged = outs[0] * shares[0]
        for part, share in zip([*outs[1:], *own[1::2]], shares[1:], strict=True):
            merged.addcmul_(part, share)
        return merged.to(q.dtype), lse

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
        """Return the queries' whole gradient, then those of `own`.

        `grad_q` is that of the partial results.
        """
        grad_q = grad_q.to(lse.dtype)
        exact_q = q.to(lse.dtype)
        exact_grad = grad.to(lse.dtype)
        grad_own = []
        delta = (exact_grad * merged).sum(-1, keepdim=True)
        for keys, values in zip(own[::2], own[1::2], strict=True):
            share = ((exact_q * keys).sum(-1) * scale - lse).exp()[..., None]
            grad_score = share * ((exact_grad * values).sum(-1, keepdim=True) - delta) * scale
            grad_q.addcmul_(keys, grad_score)
            grad_own += [q * grad_score.to(q.dtype), grad * share.to(q.dtype)]
        return [grad_q.to(q.dtype), *grad_own]


@torch.no_grad()
def favor_own_keys(queries: Tensor, own: Sequence[Tensor]) -> None:
    """In a trial, raise the score of each row's `own` keys by about 5, in place.

    Among thousands of keys they would count only in a sample's first rows. Beside the tiny gradients of all
    the other rows, the rounding in those few would look like a fault.
    """
    for keys in own[::2]:
        keys.add_(queries, alpha=5 * queries.shape[-1] ** -0.5)


def _trial(rand: RandomInputs, key: int, value: int, own: int, parts: int = 1) -> Trial:
    size = (rand.rows, 16)  # any number of heads: a kernel sees only their product with the rows
    q = rand(*size, key)
    grad_q = rand(*size, key)
    grad = rand(*size, value)
    outs = rand(parts, *size, value)
    lses = rand(parts, *size, dtype=torch.float32)
    lses[1:, ::2] = -torch.inf  # rows with no key in that part
    tensors = [rand(*size, width) for width in (key, value) * own]

    def run(version: type[Merge]) -> list[Tensor]:
        merged, lse = version.forward(q, outs, lses, tensors, key**-0.5)
        return [merged, lse, *version.backward(grad, q, merged, lse, tensors, grad_q.clone(), key**-0.5)]

    return run


MERGE = Operation("attention merge", Merge, {TRITON: in_triton("attention_merge", "Merge")}, _trial)
