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
from eagle3_mla.model.vision.image import image_positions
from eagle3_mla.model.vision.tower import VisionTower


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

    def image_vectors(self, tower: VisionTower | None) -> Tensor | None:
        """Return a vector for each negative one of `tokens`, on the host, or None if there is none."""
        parts = []
        for sample, shared in zip(self.samples, self.shared, strict=True):
            if sample.images and (own := image_positions(sample.tokens[shared:])):
                assert tower
                start = image_positions(sample.tokens[:shared])
                parts.append(tower.vectors(sample.images, start, start + own))
        return torch.cat(parts) if parts else None

    def features(self, aux: Tensor, final: Tensor, image_vectors: Tensor | None = None) -> Iterator[Features]:
        """Yield each sample's part of the states. `aux` has rows for `tokens`, `final` for `label_rows`."""
        finals = final.split([len(sample.label_positions) for sample in self.samples])
        for item in map(Features, self.samples, aux.split(self.lengths), finals):
            if image_vectors is not None and (own := image_positions(item.sample.tokens[item.first_row :])):
                yield replace(item, image_vectors=image_vectors[:own])
                image_vectors = image_vectors[own:]
            else:
                yield item


class _LatestRows:
    """The rows that the latest sample has in one tensor, with those that it left to earlier samples."""

    def __init__(self) -> None:
        self.pieces: list[tuple[int, Tensor]] = []  # each with the number of its first row

    def take(self, own: Tensor, first: int, wanted: int) -> Tensor:
        """Return the rows from `wanted` on, of a sample whose `own` rows begin at `first`."""
        # A view would keep all the states of its batch alive, for as long as samples begin alike.
        self.pieces = [
            (start, rows[: first - start].clone() if start + len(rows) > first else rows)
            for start, rows in self.pieces
            if start < first
        ]
        if len(own):
            self.pieces.append((first, own))
        if wanted >= first:
            return own[wanted - first :]
        return torch.cat([rows[max(wanted - start, 0) :] for start, rows in self.pieces])


class LatestStates:
    """The aux states and image vectors of the latest sample that a back end gave, with those left out."""

    def __init__(self) -> None:
        self._aux = _LatestRows()
        self._vectors = _LatestRows()

    def take(self, item: Features, position: int) -> Features:
        """Return `item` with the rows from `position` on."""
        first = item.first_row
        aux = self._aux.take(item.aux, first, position)
        vectors = item.image_vectors
        if vectors is not None or self._vectors.pieces:
            before = (image_positions(item.sample.tokens[:end]) for end in (first, position))
            vectors = self._vectors.take(item.final[:0] if vectors is None else vectors, *before)
            vectors = vectors if len(vectors) else None
        known_finite = item.known_finite and position >= first
        return replace(item, aux=aux, known_finite=known_finite, image_vectors=vectors)


def with_shared_rows(captured: Iterable[Features]) -> Iterator[Features]:
    latest = LatestStates()
    return (latest.take(item, 0) for item in captured)
