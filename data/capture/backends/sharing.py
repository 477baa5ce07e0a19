"""Capturing a prefix once: passes without the shared tokens, and features that are made whole again."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.data.capture.backends.interface import group_by_tokens
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.prefixes import shared_lengths
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.target.config import TargetConfig


def shared_prefix_lengths(config: TargetConfig, samples: Sequence[Sample]) -> list[int]:
    return shared_lengths(samples) if config.shares_prefixes else [0] * len(samples)


@dataclass(frozen=True)
class Pass:
    """Samples that go through the target together, each without what it shares with the one before."""

    samples: Sequence[Sample]
    shared: Sequence[int]

    @classmethod
    def over(cls, samples: Sequence[Sample], shared: Sequence[int], batch_tokens: int) -> list["Pass"]:
        groups = group_by_tokens(cls(samples, shared).lengths, batch_tokens)
        return [cls(samples[group.start : group.stop], shared[group.start : group.stop]) for group in groups]

    @property
    def lengths(self) -> list[int]:
        return [len(sample.tokens) - shared for sample, shared in zip(self.samples, self.shared, strict=True)]

    @property
    def tokens(self) -> Tensor:
        pairs = zip(self.samples, self.shared, strict=True)
        return torch.from_numpy(np.concatenate([sample.tokens[shared:] for sample, shared in pairs]))

    @property
    def label_rows(self) -> Tensor:
        """The rows of `tokens` that have a label."""
        each = zip(itertools.accumulate(self.lengths, initial=0), self.samples, self.shared, strict=False)
        return torch.from_numpy(
            np.concatenate([start - shared + s.label_positions for start, s, shared in each])
        )

    def features(self, aux: Tensor, final: Tensor) -> Iterator[Features]:
        """Yield each sample's part of the states. `aux` has rows for `tokens`, `final` for `label_rows`."""
        finals = final.split([len(sample.label_positions) for sample in self.samples])
        yield from map(Features, self.samples, aux.split(self.lengths), finals)


class LatestStates:
    """The aux states of the latest sample that a back end gave, with those that it left out."""

    def __init__(self) -> None:
        self._pieces: list[tuple[int, Tensor]] = []  # each with the position of its first row

    def take(self, item: Features, position: int) -> Features:
        """Return `item` with the rows from `position` on."""
        first = item.first_row
        # A view would keep all the states of its batch alive, for as long as samples begin alike.
        self._pieces = [
            (start, rows[: first - start].clone() if start + len(rows) > first else rows)
            for start, rows in self._pieces
            if start < first
        ]
        self._pieces.append((first, item.aux))
        if position >= first:
            return replace(item, aux=item.aux[position - first :])
        aux = torch.cat([rows[max(position - start, 0) :] for start, rows in self._pieces])
        return replace(item, aux=aux, known_finite=False)


def with_shared_rows(captured: Iterable[Features]) -> Iterator[Features]:
    latest = LatestStates()
    return (latest.take(item, 0) for item in captured)
