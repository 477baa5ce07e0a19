"""Spans of a sample's labels, and the rows that each trains."""

from dataclasses import dataclass

import numpy as np

from eagle3_mla.data.stores.tokens import Sample


@dataclass(frozen=True)
class Span:
    """The labels `start` to `stop` of a sample, counted among its labels."""

    sample: int
    start: int
    stop: int
    weight: float = 1.0
    # Drafts start at the labels `phase`, `phase + stride` and so on: the anchors.
    stride: int = 1
    phase: int = 0
    # It trains every step of the drafts that start at its labels. Otherwise, the steps that end at them.
    whole_chains: bool = False

    def __len__(self) -> int:
        return self.stop - self.start

    def reach(self, depth: np.ndarray, steps: int) -> slice:
        """Return the labels whose rows the span needs, which are more if it starts or ends inside a reply."""
        if not self.whole_chains:
            return slice(self.start - min(int(depth[self.start]), steps - 1), self.stop)
        continuing = np.logical_and.accumulate(depth[self.stop : self.stop + steps - 1] > 0)
        return slice(self.start, self.stop + int(continuing.sum()))

    def trained(self, depth: np.ndarray, steps: int) -> np.ndarray:
        """Return whether each label is trained at each step, as [steps, the labels of `reach`].

        `depth` is from `depths`.
        """
        reach = self.reach(depth, steps)
        step = np.arange(steps)[:, None]
        labels = np.arange(reach.start, reach.stop)
        owners = labels - step if self.whole_chains else labels
        is_owned = (self.start <= owners) & (owners < self.stop)
        return is_owned & (step <= depth[labels]) & ((labels - step) % self.stride == self.phase)


def depths(label_positions: np.ndarray) -> np.ndarray:
    """Return how many labels precede each one in its reply.

    A label is trained at the steps up to its depth.
    """
    index = np.arange(len(label_positions))
    begins = np.diff(label_positions, prepend=-1) != 1
    return index - np.maximum.accumulate(index * begins)


@dataclass(frozen=True)
class Piece:
    """The labels and rows that a span takes of its sample."""

    labels: slice
    rows: np.ndarray  # the position of each label's row
    trained: np.ndarray  # [steps, labels]
    weight: float

    @classmethod
    def of(cls, span: Span, sample: Sample, steps: int) -> "Piece | None":
        """Return the piece, or None if it has nothing to train, as when the sample's capture failed."""
        positions = sample.label_positions
        if not len(span) or not len(positions):
            return None
        depth = depths(positions)
        labels = span.reach(depth, steps)
        trained = span.trained(depth, steps)
        return cls(labels, positions[labels] - 1, trained, span.weight) if trained.any() else None

    @property
    def length(self) -> int:
        """The number of tokens up to the last trained row. Later ones are never attended to."""
        return int(self.rows[-1]) + 1
