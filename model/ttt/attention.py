"""The attention of one step of the training-time test (TTT), in each of its versions.

At step k a row attends, in one softmax, to the step-0 keys of its sample up to itself, and to its *own keys*:
the one key that it made at each of the steps 1 to k. `Distractors` are one more part of the same softmax.

A version is one implementation of this, and `kernel_choice.py` picks it. None keeps a score matrix. Our
Triton kernel does all of it at once. The others let a library attend to the step-0 keys, and merge its result
with the k own keys by log-sum-exp.
"""

import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.model.kernels.attention import KeyRanges, KeySet
from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import NotApplicable, in_triton
from eagle3_mla.model.kernels.mergeable_attention import MERGE, Gradients, Kernel, Merge, pad_width
from eagle3_mla.model.kernels.varlen_attention import Varlen
from eagle3_mla.model.ttt.pack import RowRange


class Keys(NamedTuple):
    """What a layer's queries see of some tokens."""

    keys: Tensor  # [tokens, heads, key width]
    values: Tensor  # [tokens, heads, value width]
    index_keys: Tensor  # [tokens, width]: the keys of sparse attention's indexer. Without one the width is 0


@dataclass(frozen=True)
class Viewers:
    """The rows that attend to the distractors, in the forms that the versions need."""

    rows: Tensor  # their indices
    ranges: KeyRanges  # of every row: all distractors, or none

    @classmethod
    def of(cls, is_viewer: np.ndarray, distractors: int, device: torch.device) -> "Viewers":
        stop = np.where(is_viewer, distractors, 0)
        rows = torch.from_numpy(np.flatnonzero(is_viewer)).to(device, non_blocking=True)
        return cls(rows, KeyRanges.of(np.zeros_like(stop), stop, device))


@dataclass(frozen=True)
class DistractorKeys:
    """What the `viewers` see of the distractors in one layer."""

    seen: Keys
    viewers: Viewers
    copies: float  # how many times each distractor counts in the softmax

    @property
    def bias(self) -> float:
        """What is added to the distractors' scores, so that each counts `copies` times."""
        return math.log(self.copies)

    def key_set(self, selected: Tensor | None = None) -> KeySet:
        return KeySet(self.viewers.ranges, self.seen.keys, self.seen.values, self.bias, selected)


class PackAttention(Protocol):
    """Attention for the rows of one pack. Tensors are [rows or tokens, heads, width]."""

    def padded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Return the step-0 keys and values as this version wants them.

        That is done once for all TTT steps.
        """

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        own: Sequence[Tensor],
        scale: float,
        width: int,
        distractors: DistractorKeys | None = None,
    ) -> Tensor:
        """Attend at one TTT step, and return [rows, heads, width].

        `keys` and `values` are those of step 0, for all tokens, from `padded`. `own` holds the rows' keys of
        step 1, their values of step 1, their keys of step 2, and so on. `width` is that of an unpadded value.
        """


class FusedAttention:
    """Our Triton kernel, which holds up to `max_tile` rows or keys in a program."""

    def __init__(self, max_tile: int, ranges: Sequence[RowRange], device: torch.device) -> None:
        self._ranges = key_ranges(ranges, device)
        self._max_tile = max_tile
        self._attend = in_triton("attention", "range_attention")()

    def padded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return keys.contiguous(), values.contiguous()

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        own: Sequence[Tensor],
        scale: float,
        width: int,
        distractors: DistractorKeys | None = None,
    ) -> Tensor:
        further = [distractors.key_set()] if distractors else []
        return self._attend(self._ranges, scale, queries, keys, values, own, self._max_tile, further=further)


class _MergedAttention(ABC):
    """Attention that merges partial results.

    A subclass attends to the step-0 keys, in one part or in several. `kernel_for` gives a PyTorch kernel. It
    takes a tensor and the widths `key` and `value`, as `choose` does.
    """

    def __init__(self, kernel_for: Callable[..., Kernel]) -> None:
        self._kernel_for = kernel_for

    def __call__(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        own: Sequence[Tensor],
        scale: float,
        width: int,
        distractors: DistractorKeys | None = None,
    ) -> Tensor:
        distractor_part = None
        further: Sequence[Tensor] = ()  # the distractors' keys and values
        if distractors:
            kernel = self._kernel_for(queries, key=queries.shape[-1], value=width)
            distractor_part = _DistractorPart(kernel, distractors.viewers.rows, distractors.bias)
            further = _padded_for(kernel, distractors.seen.keys, distractors.seen.values)
        with torch.autocast(queries.device.type, enabled=False):
            return _Attend.apply(self, distractor_part, scale, width, queries, keys, values, *own, *further)

    def merge(self, q: Tensor, width: int, own: Sequence[Tensor], parts: int) -> type[Merge]:
        return Merge

    @abstractmethod
    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, width: int) -> tuple[Tensor, Tensor]:
        """Return the outputs [parts, rows, heads, width], and their log-sum-exps [parts, rows, heads]."""

    @abstractmethod
    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Tensor, lse: Tensor, scale: float
    ) -> Gradients: ...


@dataclass(frozen=True)
class _DistractorPart:
    """The distractors' part of a merged attention: one unmasked call of a kernel, on the viewers' `rows`."""

    kernel: Kernel
    rows: Tensor
    bias: float

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, width: int) -> tuple[Tensor, Tensor]:
        """Return the output and the log-sum-exp of every row."""
        out, lse = self.kernel.forward(self._gather(q, k), k, v, False, scale)
        outs = q.new_zeros(*q.shape[:2], width).index_copy_(0, self.rows, out[..., :width].to(q.dtype))
        return outs, lse.new_full(q.shape[:2], -torch.inf).index_copy_(0, self.rows, lse + self.bias)

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        """Return the gradients. That of the queries has the viewers' rows only."""
        lse = lse.index_select(0, self.rows) - self.bias
        grad_q, grad_k, grad_v = self.kernel.backward(
            self._gather(grad, v), self._gather(q, k), k, v, self._gather(merged, v), lse, False, scale
        )
        return grad_q[..., : q.shape[-1]], grad_k, grad_v

    def _gather(self, by_row: Tensor, like: Tensor) -> Tensor:
        return pad_width(by_row.index_select(0, self.rows), like.shape[-1])


class _Attend(torch.autograd.Function):
    """One softmax over the step-0 keys, the own keys and any distractors, merged from their partial results.

    `tensors` are the queries, the step-0 keys and values, and the own keys and values. With `distractors`,
    their keys and values come last.
    """

    @staticmethod
    def forward(
        ctx: Any,
        step_zero: _MergedAttention,
        distractors: _DistractorPart | None,
        scale: float,
        width: int,
        *tensors: Tensor,
    ) -> Tensor:
        q, keys, values, *own = tensors[:-2] if distractors else tensors
        outs, lses = step_zero.forward(q, keys, values, scale, width)
        if distractors:
            out, lse = distractors.forward(q, tensors[-2], tensors[-1], scale, width)
            outs = torch.cat([outs, out[None]])
            lses = torch.cat([lses, lse[None]])
        merge = step_zero.merge(q, width, own, len(outs))
        merged, lse = merge.forward(q, outs, lses, own, scale)
        ctx.save_for_backward(merged, lse, *tensors)
        ctx.settings = step_zero, distractors, merge, scale
        return merged

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        merged, lse, *tensors = ctx.saved_tensors
        step_zero, distractors, merge, scale = ctx.settings
        q, keys, values, *own = tensors[:-2] if distractors else tensors
        grad = grad.contiguous()
        grad_q, grad_keys, grad_values = step_zero.backward(grad, q, keys, values, merged, lse, scale)
        grad_distractors = []
        if distractors:
            of_viewers, *grad_distractors = distractors.backward(grad, q, *tensors[-2:], merged, lse, scale)
            grad_q.index_add_(0, distractors.rows, of_viewers.to(grad_q.dtype))
        grad_q, *grad_own = merge.backward(grad, q, merged, lse, own, grad_q, scale)
        return None, None, None, None, grad_q, grad_keys, grad_values, *grad_own, *grad_distractors


class PerRangeAttention(_MergedAttention):
    """The plain version: two calls of a PyTorch kernel for each range of rows.

    One is square and causal, over the range itself. The other is unmasked, over the keys before it.
    """

    def __init__(
        self, kernel_for: Callable[..., Kernel], ranges: Sequence[RowRange], _: torch.device
    ) -> None:
        super().__init__(kernel_for)
        self._ranges = ranges

    def padded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return _padded_for(self._kernel_for(keys, key=keys.shape[-1], value=values.shape[-1]), keys, values)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, width: int) -> tuple[Tensor, Tensor]:
        kernel = self._kernel_for(k, key=q.shape[-1], value=width)
        lses = q.new_full((2, *q.shape[:2]), -torch.inf, dtype=torch.promote_types(q.dtype, torch.float32))
        outs = q.new_zeros(2, *q.shape[:2], width)
        q = pad_width(q, k.shape[-1])
        for rows, span, causal in self._calls():
            out, lse = kernel.forward(q[rows], k[span], v[span], causal, scale)
            part = 0 if causal else 1
            outs[part, rows] = out[..., :width]
            lses[part, rows] = lse
        return outs, lses

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        kernel = self._kernel_for(k, key=q.shape[-1], value=merged.shape[-1])
        grad_q = torch.zeros_like(q, dtype=lse.dtype)
        grad_k = torch.zeros_like(k)
        grad_v = torch.zeros_like(v)
        q = pad_width(q, k.shape[-1])
        grad = pad_width(grad, v.shape[-1])
        merged = pad_width(merged, v.shape[-1])
        for rows, span, causal in self._calls():
            of_q, of_k, of_v = kernel.backward(
                grad[rows], q[rows], k[span], v[span], merged[rows], lse[rows], causal, scale
            )
            grad_q[rows] += of_q[..., : grad_q.shape[-1]]
            grad_k[span] += of_k
            grad_v[span] += of_v
        return grad_q, grad_k, grad_v

    def _calls(self) -> Iterator[tuple[slice, slice, bool]]:
        """Yield the rows, the keys, and whether it is causal, of each kernel call."""
        row = 0
        for each in self._ranges:
            rows = slice(row, row + each.count)
            yield rows, slice(each.start, each.start + each.count), True
            if each.start > each.sample_start:
                yield rows, slice(each.sample_start, each.start), False
            row += each.count


class VarlenAttention(_MergedAttention):
    """One call of flash-attn or cuDNN, in which each sample is a sequence.

    Their causal masks want a query for every token from a sample's first trained row on, or from its start.
    The untrained tokens among those get queries of zeros, whose results are dropped and have no gradient.
    """

    def __init__(
        self,
        kernel_for: Callable[..., Kernel],
        library: type[Varlen],
        ranges: Sequence[RowRange],
        device: torch.device,
    ) -> None:
        super().__init__(kernel_for)
        lengths: list[int] = []  # each sample's number of keys
        counts: list[int] = []  # each sample's number of queries, with those of zeros
        places = []  # where the trained rows lie among all those queries
        for start, group in itertools.groupby(ranges, lambda each: each.sample_start):
            rows = token_indices(list(group)) - start
            skipped = 0 if library.needs_every_query else int(rows[0])
            places.append(rows - skipped + sum(counts))
            lengths.append(int(rows[-1]) + 1)
            counts.append(lengths[-1] - skipped)
        if not library.backward_fits(lengths):
            raise NotApplicable("its backward pass would take too much memory for samples this uneven")
        self._library = library(lengths, counts, device)
        self._queries = sum(counts)
        self._places = torch.from_numpy(np.concatenate(places)).to(device, non_blocking=True)

    def padded(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        return self._library.padded(keys, values)

    def merge(self, q: Tensor, width: int, own: Sequence[Tensor], parts: int) -> type[Merge]:
        return choose(MERGE, q, key=q.shape[-1], value=width, own=len(own) // 2, parts=parts)

    def forward(self, q: Tensor, k: Tensor, v: Tensor, scale: float, width: int) -> tuple[Tensor, Tensor]:
        out, lse = self._library.forward(self._scatter(q), k, v, scale)
        return self._trained(out[..., :width])[None], self._trained(lse)[None]

    def backward(
        self, grad: Tensor, q: Tensor, k: Tensor, v: Tensor, merged: Tensor, lse: Tensor, scale: float
    ) -> Gradients:
        grad, q, merged, lse = map(self._scatter, (grad, q, merged, lse))
        grad_q, grad_k, grad_v = self._library.backward(grad, q, k, v, merged, lse, scale)
        return self._trained(grad_q), grad_k, grad_v

    def _scatter(self, rows: Tensor) -> Tensor:
        if len(rows) == self._queries:
            return rows
        return rows.new_zeros(self._queries, *rows.shape[1:]).index_copy_(0, self._places, rows)

    def _trained(self, queries: Tensor) -> Tensor:
        return queries if len(self._places) == self._queries else queries.index_select(0, self._places)


def _padded_for(kernel: Kernel, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    if not kernel.equal_widths:
        return keys, values.contiguous()
    width = max(keys.shape[-1], values.shape[-1])
    return pad_width(keys, width), pad_width(values, width)


def key_ranges(ranges: Sequence[RowRange], device: torch.device) -> KeyRanges:
    """Return the step-0 keys that each row sees: from its sample's start to its token, inclusive."""
    first = np.repeat([each.sample_start for each in ranges], [each.count for each in ranges])
    return KeyRanges.of(first, token_indices(ranges) + 1, device)


def token_indices(ranges: Sequence[RowRange]) -> np.ndarray:
    """Return the index of each row of the `ranges` among the pack's tokens."""
    return np.concatenate([np.arange(each.start, each.start + each.count) for each in ranges])
