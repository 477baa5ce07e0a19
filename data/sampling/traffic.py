"""The shape of some data, whatever its amount: lengths, supervised tokens, shared prefixes and images."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.checksums import size_of
from eagle3_mla.data.conversations.exchanges import reply_spans
from eagle3_mla.data.stores.prefixes import sharing_of_split
from eagle3_mla.data.stores.tokens import Sample, Samples
from eagle3_mla.model.vision.image import Image, image_positions

Column = NDArray[np.float64]
_READ_SAMPLES = 1000  # of a token store, for what only their masks tell


@dataclass(frozen=True)
class Means:
    """What only the samples' contents tell."""

    context: float  # the position of a label
    reply_length: float
    image_vectors: float  # of one image
    file_bytes_per_vector: float  # of the images' files

    @classmethod
    def of(cls, samples: Sequence[Sample], weights: Column) -> "Means":
        counts = [
            (
                each.label_positions.sum(),
                len(each.label_positions),
                each.mask.sum(),
                len(reply_spans(each.mask)),
                image_positions(each.tokens),
                len(each.images),
                sum(map(_file_bytes, each.images)),
            )
            for each in samples
        ]
        positions, labels, supervised, replies, vectors, images, size = (
            weights @ np.array(counts, float)
        ).tolist()
        return cls(positions / labels, supervised / replies, vectors / (images or 1), size / (vectors or 1))


def _file_bytes(image: Image) -> int:
    return len(image.source) if isinstance(image.source, bytes) else size_of([image.source])


@dataclass(frozen=True)
class Traffic:
    """Samples, each of which stands for `weights` others. Every column has an entry for each of them."""

    weights: Column
    lengths: Column
    labels: Column
    history: Column  # the first tokens that an earlier sample of its conversation has too
    common: Column  # the first tokens that other conversations have too, such as a system prompt
    image_tokens: Column
    means: Means

    @classmethod
    def of_store(cls, samples: Samples) -> "Traffic":
        order, shared = sharing_of_split(samples)
        history = np.zeros(len(samples))
        history[order] = shared
        common = common_lengths(order, shared, samples.conversations)
        count = min(len(samples), _READ_SAMPLES)
        read = [
            samples[index] for index in np.random.default_rng(0).choice(len(samples), count, replace=False)
        ]
        lengths, labels = (np.array(column, float) for column in (samples.lengths, samples.labels))
        images = np.array(samples.image_tokens, float)
        return cls(
            np.ones(len(samples)),
            lengths,
            labels,
            history,
            common,
            images,
            Means.of(read, np.ones(count)),
        )

    def total(self, column: Column) -> float:
        return float(self.weights @ column)

    @property
    def tokens(self) -> float:
        return self.total(self.lengths)

    @property
    def mean_length(self) -> float:
        return self.tokens / float(self.weights.sum())

    def own_tokens(self, together: float = 1.0) -> Column:
        """Return each sample's expected tokens that no other has before them.

        The others are a random share `together` of the data. So the nearest earlier request among them may
        lie several requests back.
        """
        private = np.maximum(self.lengths - self.common, 1)
        added = np.clip(self.lengths - self.history, 1, private)
        return np.asarray(added * (1 - (1 - together) ** (private / added)) / together)

    def own_share(self, together: float = 1.0, shard_tokens: float = np.inf) -> float:
        """Return the share of the tokens that are captured. A shard's first sample is captured whole."""
        own = self.own_tokens(together)
        first = np.minimum(own / shard_tokens, 1)
        return self.total(own + first * (self.lengths - own)) / self.tokens

    @property
    def own_image_share(self) -> float:
        """The share of the captured tokens that stand for images, if those lie evenly after `common`."""
        own = self.own_tokens()
        density = np.minimum(self.image_tokens / np.maximum(self.lengths - self.common, 1), 1)
        return self.total(own * density) / self.total(own)

    @property
    def captured_length(self) -> float:
        """The length of a whole sample whose tokens attend to as many others as the captured tokens do."""
        own = self.own_tokens()
        return self.total(own * (2 * self.lengths - own)) / self.total(own)


def common_lengths(order: NDArray[np.int64], shared: NDArray[np.int64], conversations: np.ndarray) -> Column:
    """Return what each sample shares with other conversations. `order` and `shared` are a sharing order's.

    A conversation's samples are neighbours in that order, and all share what its two ends share.
    """
    ordered = conversations[order]
    starts = np.flatnonzero(np.r_[True, ordered[1:] != ordered[:-1]])
    at_ends = np.maximum(shared[starts], np.r_[shared[starts[1:]], 0])
    common = np.zeros(len(order))
    common[order] = np.repeat(at_ends, np.diff([*starts, len(order)]))
    return common
