"""The packs of one step, in which a token that an earlier span has is neither read nor computed again.

`model/ttt/shared_entries.py` is the other half.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np
import torch

from eagle3_mla.data.batches.packing import Piece, Span, assemble
from eagle3_mla.data.features.sample import Features, ReadFeatures
from eagle3_mla.data.stores.prefixes import common_length, sharing_order
from eagle3_mla.data.stores.tokens import Sample, Samples
from eagle3_mla.model.ttt.pack import Pack


def in_sharing_order(spans: Sequence[Span], samples: Samples) -> list[Span]:
    """The order within a step does not change its gradient."""
    indices = list(dict.fromkeys(span.sample for span in spans))
    order, _ = sharing_order(lambda place: samples[indices[place]], len(indices))
    places = {indices[place]: number for number, place in enumerate(order.tolist())}
    return sorted(spans, key=lambda span: places[span.sample])


class SharedPacking:
    """A chain of packs keeps all their activations until its last one. `most_held` tokens limit that."""

    def __init__(self, samples: Samples, read: ReadFeatures, steps: int, most_held: int) -> None:
        self._samples, self._read, self._steps, self._most_held = samples, read, steps, most_held
        self._latest: tuple[int, Features] | None = None  # the last sample that was packed
        self._path = np.empty(0, np.int64)  # its tokens so far, as rows of the chain's table
        self._table = self._held = 0  # the table's rows, and those of the samples after the first pack's

    def packs(self, plans: Iterable[Sequence[Span]]) -> list[Pack]:
        packs: list[Pack] = []
        for plan in plans:
            if pack := self._pack(plan):
                if pack.carried:
                    packs[-1] = replace(packs[-1], is_continued=True)
                packs.append(pack)
        return packs

    def _pack(self, spans: Sequence[Span]) -> Pack | None:
        pieces, sources, own = list[tuple[Piece, Features, int]](), [], []
        carried = start = 0
        for span in spans:
            sample = self._samples[span.sample]
            if not (piece := Piece.of(span, sample, self._steps)):
                continue
            is_same = bool(self._latest and self._latest[0] == span.sample)
            first = min(self._common(sample, is_same), int(piece.rows[0]))  # a trained row is always computed
            added = 0 if is_same else len(sample.tokens) - first
            if not pieces and self._held + added > self._most_held:
                first = 0
            features = self._features(span.sample, first, is_same)
            if not len(features.final):  # it is left out
                continue
            if not pieces:
                self._table, self._held = (self._table, self._held) if first else (0, 0)
                carried = self._table
            self._held += added if carried else 0
            self._path = np.concatenate([self._path[:first], self._table + np.arange(piece.length - first)])
            self._latest, self._table = (span.sample, features), self._table + piece.length - first
            pieces.append((piece, features, first))
            sources.append(self._path)
            own.append(start + np.arange(first, piece.length))
            start += piece.length
        if not pieces:
            return None
        if not any(first for *_, first in pieces):
            return assemble(pieces)
        indices = (torch.from_numpy(np.concatenate(parts)) for parts in (own, sources))
        return replace(assemble(pieces), own=next(indices), sources=next(indices), carried=carried)

    def _common(self, sample: Sample, is_same: bool) -> int:
        """The rows that it has in common with the path. A row depends on the token after it too."""
        if is_same or not self._latest:
            return len(self._path)
        return min(max(common_length(self._latest[1].sample.tokens, sample.tokens) - 1, 0), len(self._path))

    def _features(self, index: int, first_row: int, is_same: bool) -> Features:
        if self._latest and is_same and self._latest[1].first_row <= first_row:
            return self._latest[1]
        return self._read(index, first_row)
