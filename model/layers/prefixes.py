"""Passes over sequences that begin as the one before them does. Only their new tokens are computed.

A layer's attention gets the rest from the sequence before: from the same pass, or carried over from the last.
"""

from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Prefixes:
    """The shared prefixes of a pass.

    Tensors are [1, tokens, ...]. A *table* has the first sequence's shared tokens, then all new ones.
    """

    shared: tuple[int, ...]  # for each sequence, the tokens that it shares with the one before
    lengths: tuple[int, ...]  # and those that are new
    kept: int  # the tokens of the last sequence that the next pass shares
    carried: MutableMapping[nn.Module, list[Tensor]]  # from pass to pass, for each module that needs some

    def tables(self, owner: nn.Module, *new: Tensor) -> list[Tensor]:
        """Return the table of each `new` tensor. Each `owner` calls this once in every pass."""
        tables = list(new)
        if self.shared[0]:
            tables = [torch.cat(pair, 1) for pair in zip(self.carried.pop(owner), new, strict=True)]
        if self.kept:
            rows = self._last_rows()
            self.carried[owner] = [torch.cat([table[:, part] for part in rows], 1) for table in tables]
        return tables

    def sequences(self, *tables: Tensor) -> Iterator[tuple[slice, list[Tensor]]]:
        """Yield each sequence's new tokens among the pass's, and all its rows of each table.

        Those are overwritten by the next sequence's.
        """
        if len(self.lengths) == 1:
            yield slice(0, self.lengths[0]), list(tables)
            return
        longest = max(map(sum, zip(self.shared, self.lengths, strict=True)))
        before = self.shared[0]
        buffers = [table.new_empty(1, longest, *table.shape[2:]) for table in tables]
        start = 0
        for shared, length in zip(self.shared, self.lengths, strict=True):
            present = shared if start else 0
            end = shared + length
            for buffer, table in zip(buffers, tables, strict=True):
                buffer[:, present:end] = table[:, before + start + present - shared : before + start + length]
            yield slice(start, start + length), [buffer[:, :end] for buffer in buffers]
            start += length

    def _last_rows(self) -> list[slice]:
        """Return the table's rows for the `kept` tokens."""
        rows = []
        wanted = self.kept
        stop = self.shared[0] + sum(self.lengths)
        for shared, length in zip(self.shared[::-1], self.lengths[::-1], strict=True):
            stop -= length
            if wanted > shared:
                rows.append(slice(stop, stop + wanted - shared))
                wanted = shared
        return [slice(0, wanted), *rows[::-1]]
