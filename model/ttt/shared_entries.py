"""A token's cache entries are computed once in an optimizer step, however many samples and packs see it.

Packs that share form a chain. Each runs its backward pass only as far as the entries, where the gradients of
all of them add up. After the last, those sums go back through whatever made the entries. That is exact.
"""

import torch
from torch import Tensor

from eagle3_mla.model.ttt.pack import Pack


class SharedEntries:
    """The table of cache entries that a chain of packs shares."""

    def __init__(self) -> None:
        self._table: list[Tensor] = []
        self._waiting: list[tuple[Tensor, Tensor]] = []  # results, and the leaves that stand in for them

    def join(self, pack: Pack, entries: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Return the entries of all the pack's tokens, given those of its own.

        `others` are whatever else was computed on the way to the entries. Use those that are returned.
        """
        if not pack.carried:
            self._table = []
            self._waiting = []
        if pack.sources is None and not pack.is_continued:
            return entries, *others
        upcast = entries.to(torch.promote_types(entries.dtype, torch.float32))  # for the sums of gradients
        results = [self._cut(result) if pack.is_continued else result for result in (upcast, *others)]
        self._table.append(results[0])
        found = results[0] if pack.sources is None else torch.cat(self._table).index_select(0, pack.sources)
        return found.to(entries.dtype), *results[1:]

    def after_backward(self, pack: Pack) -> None:
        if pack.is_continued:
            return
        self._table = []
        if waiting := [(result, leaf.grad) for result, leaf in self._waiting if leaf.grad is not None]:
            results, gradients = zip(*waiting, strict=True)
            torch.autograd.backward(results, gradients)
        self._waiting = []

    def _cut(self, result: Tensor) -> Tensor:
        self._waiting.append((result, result.detach().requires_grad_(result.requires_grad)))
        return self._waiting[-1][1]
