"""Other libraries' causal attention over sequences of any lengths, in one launch for all of them.

Tensors are [tokens, heads, width], with the sequences one after another, and a log-sum-exp is float32
[queries, heads]. As in `mergeable_attention.py`, a backward pass takes the merged output and log-sum-exp.
"""

import importlib.metadata
import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.operation import NotApplicable
from eagle3_mla.model.kernels.mergeable_attention import Gradients, pad_width

aten = torch.ops.aten
_TOKEN_STEP = 1024
_MAX_SLOTS = 1 << 16


class Varlen(ABC):
    """A library's attention for sequences of these `lengths`. The last `queries` tokens of each attend."""

    needs_every_query: ClassVar[bool]  # its causal mask is right only if `queries` equals `lengths`

    def __init__(self, lengths: Sequence[int], queries: Sequence[int], device: torch.device) -> None:
        starts = [list(itertools.accumulate(counts, initial=0)) for counts in (queries, lengths)]
        self._starts = [torch.tensor(row, dtype=torch.int32).to(device, non_blocking=True) for row in starts]
        self._longest = max(queries), max(lengths)

    @classmethod
    @abstractmethod
    def require(cls) -> type["Varlen"]:
        """Return this class, or raise `NotApplicable` if the installed software cannot serve."""

    @staticmethod
    def backward_fits(lengths: Sequence[int]) -> bool:
        return True

    @abstractmethod
    def padded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Pad the keys and values as `forward` and `backward` take them. Those pad the other tensors."""

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """Return the output, which has the width of `v`, and the log-sum-exp."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients: ...


class FlashAttnVarlen(Varlen):
    """The flash-attn package, from 2.7. Version 2 needs values as wide as the keys."""

    needs_every_query = False

    @classmethod
    def require(cls) -> type[Varlen]:
        _require_package("flash-attn", "flash")
        return cls

    def __init__(self, lengths: Sequence[int], queries: Sequence[int], device: torch.device) -> None:
        from flash_attn import flash_attn_interface

        super().__init__(lengths, queries, device)
        self._interface = flash_attn_interface
        self._options = {"dropout_p": 0.0, "causal": True, "softcap": 0.0, "alibi_slopes": None}
        self._options |= {"window_size_left": -1, "window_size_right": -1}

    def padded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        _require_16_bits(keys)
        width = max(keys.shape[-1], values.shape[-1])
        return pad_width(keys, width), pad_width(values, width)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._interface._flash_attn_varlen_forward(
            pad_width(q, k.shape[-1]),
            k,
            v,
            *self._starts,
            *self._longest,
            softmax_scale=scale,
            **self._options,
        )
        return out, lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        width = q.shape[-1]
        grad, q, out = (pad_width(tensor, k.shape[-1]) for tensor in (grad, q, out))
        grad_q, grad_k, grad_v = (tensor.new_empty(tensor.shape) for tensor in (q, k, v))
        tensors = grad, q, k, v, out, lse.T.contiguous(), grad_q, grad_k, grad_v
        self._interface._flash_attn_varlen_backward(
            *tensors, *self._starts, *self._longest, softmax_scale=scale, deterministic=False, **self._options
        )
        return grad_q[..., :width], grad_k, grad_v


class FlashAttn4Varlen(Varlen):
    """The flash-attn-4 package, for Hopper and Blackwell. Values keep their width.

    Its public function cannot be handed a merged output and log-sum-exp, so we call the two beneath it.
    """

    needs_every_query = False

    @classmethod
    def require(cls) -> type[Varlen]:
        _require_package("flash-attn-4", "flash4")
        return cls

    def __init__(self, lengths: Sequence[int], queries: Sequence[int], device: torch.device) -> None:
        from flash_attn.cute import interface

        super().__init__(lengths, queries, device)
        self._interface = interface
        self._options = {
            "cu_seqlens_q": self._starts[0],
            "cu_seqlens_k": self._starts[1],
            "max_seqlen_q": self._longest[0],
            "max_seqlen_k": self._longest[1],
            "causal": True,
        }

    @staticmethod
    def has_kernel(generation: int, key: int, value: int) -> bool:
        """Return whether it takes these widths on GPUs of this major compute capability."""
        if key % 8 or value % 8:
            return False
        if generation == 9:
            return max(key, value) <= 256
        return generation in (10, 11) and (max(key, value) <= 128 or (key, value) in ((192, 128), (256, 256)))

    def padded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        _require_16_bits(keys)
        if keys.is_cuda:
            generation = torch.cuda.get_device_capability(keys.device)[0]
            if not self.has_kernel(generation, keys.shape[-1], values.shape[-1]):
                raise NotApplicable("it has no kernel for these widths on this GPU")
        return keys.contiguous(), values.contiguous()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = self._interface._flash_attn_fwd(
            q, k, v, softmax_scale=scale, return_lse=True, **self._options
        )
        return out, lse.T

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        return self._interface._flash_attn_bwd(
            q, k, v, out, grad, lse.T.contiguous(), softmax_scale=scale, **self._options
        )


class CudnnVarlen(Varlen):
    """cuDNN's ragged batches, through PyTorch. Values keep their width.

    cuDNN builds a plan for each shape that it meets. So short sequences of zeros are added, until the count
    of sequences is a power of two and that of tokens a multiple of `_TOKEN_STEP`.
    """

    needs_every_query = True

    @classmethod
    def require(cls) -> type[Varlen]:
        if torch.__version__ < "2.14":  # see pytorch/pytorch#191576: a call takes 42 ms in place of 0.25
            raise NotApplicable("before 2.14, PyTorch builds cuDNN's plan anew in every call")
        return cls

    def __init__(self, lengths: Sequence[int], queries: Sequence[int], device: torch.device) -> None:
        assert list(lengths) == list(queries)
        extra = (1 << len(lengths).bit_length()) - len(lengths)
        lengths = [*lengths, *[1] * (extra - 1), 1 + -(sum(lengths) + extra) % _TOKEN_STEP]
        super().__init__(lengths, lengths, device)
        self._tokens = sum(lengths)
        self._longest = (_longest_for_plan(lengths),) * 2
        self._lse_by_token = False

    @staticmethod
    def backward_fits(lengths: Sequence[int]) -> bool:
        """Return whether the backward pass has room.

        Its workspace is that of every sequence padded to the longest: 49 kB a slot for Kimi.
        """
        return (1 << len(lengths).bit_length()) * _longest_for_plan(lengths) <= _MAX_SLOTS

    def padded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        _require_16_bits(keys)
        return self._pad_tokens(keys), self._pad_tokens(values)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        out, lse, *_ = aten._cudnn_attention_forward(
            self._pad_tokens(q),
            k,
            v,
            None,
            *self._starts,
            *self._longest,
            True,
            0.0,
            True,
            False,
            scale=scale,
        )
        self._lse_by_token = lse.ndim == 3  # [tokens, heads, 1] or [heads, tokens], by PyTorch's version
        return out[: len(q)], (lse[..., 0] if self._lse_by_token else lse.T)[: len(q)]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        count = len(q)
        grad, q, out, lse = map(self._pad_tokens, (grad, q, out, lse[..., None]))
        lse = lse if self._lse_by_token else lse[..., 0].T.contiguous()
        unused_seed = q.new_zeros((), dtype=torch.long)  # read only under dropout
        tensors = grad, q, k, v, out, lse, unused_seed, unused_seed, None
        grad_q, grad_k, grad_v = aten._cudnn_attention_backward(
            *tensors, *self._starts, *self._longest, 0.0, True, scale=scale
        )
        return grad_q[:count], grad_k, grad_v

    def _pad_tokens(self, tensor: Tensor) -> Tensor:
        return F.pad(tensor, (0, 0, 0, 0, 0, self._tokens - len(tensor))).contiguous()


def _longest_for_plan(lengths: Sequence[int]) -> int:
    return max(1 << (max(lengths) - 1).bit_length(), _TOKEN_STEP)


def _require_package(name: str, extra: str) -> None:
    """Require a package.

    Ask by the distribution's name, because versions 2 and 4 both install a module `flash_attn`.
    """
    try:
        importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        raise NotApplicable(f"{name} is not installed; the extra `{extra}` brings it") from None


def _require_16_bits(keys: Tensor) -> None:
    if keys.is_cuda and keys.element_size() != 2:
        raise NotApplicable("it computes in 16 bits only")
