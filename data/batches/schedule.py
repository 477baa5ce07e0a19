"""Which labels each optimizer step trains on, and how a step is split among ranks and packs.

The steps depend on the seed and the data alone. So every rank works them out for itself, a resumed run
needs only its step number, and the number of ranks does not change what is learnt.
"""

import bisect
import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from eagle3_mla.data.batches.spans import Span, depths
from eagle3_mla.data.stores.tokens import Samples
from eagle3_mla.recipe import Recipe


@dataclass(frozen=True)
class PackLimits:
    tokens: int  # a sample with more tokens gets a pack to itself
    rows: int  # a sample with more labels is split between packs


def steps_in_epoch(labels: float, samples: int, batch_labels: int) -> int:
    return min(max(round(labels / batch_labels), 1), samples)


def steps_in_run(recipe: Recipe, steps_per_epoch: int) -> int:
    return recipe.train.steps or math.ceil(recipe.train.epochs * steps_per_epoch * recipe.capture.passes)


class Schedule:
    """The samples of each step. Each epoch shuffles them, and cuts them into steps of near-equal size.

    A step takes whole samples. With `span_labels`, it takes only that many labels of a longer one. Drafts
    start at one label in `anchor_every`.
    """

    def __init__(
        self,
        samples: Samples,
        batch_labels: int,
        seed: int,
        span_labels: int | None = None,
        anchor_every: int = 1,
    ) -> None:
        self.samples = samples
        self.seed = seed
        self.span_labels = span_labels
        self.anchor_every = anchor_every
        self._usable = np.flatnonzero(samples.labels)
        self._costs = np.minimum(samples.labels, span_labels or np.iinfo(np.int64).max)
        self.labels_per_epoch = int(self._costs.sum())
        self.steps_per_epoch = steps_in_epoch(self.labels_per_epoch, len(self._usable), batch_labels)
        self.epoch = functools.lru_cache(2)(self._plan_epoch)

    def spans(self, step: int) -> list[Span]:
        epoch, index = divmod(step, self.steps_per_epoch)
        return self.spans_of(self.epoch(epoch)[index], epoch)

    def spans_of(self, samples: np.ndarray, visit: int) -> list[Span]:
        """Return the spans of these samples.

        `visit` counts the passes over the data: each draws other anchors, and other spans.
        """
        return [
            replace(span, stride=self.anchor_every, phase=self._phase(sample, visit))
            for sample in samples.tolist()
            for span in self._sample_spans(sample, visit)
        ]

    def labels_of(self, samples: np.ndarray) -> int:
        return int(self._costs[samples].sum())

    def cut(self, order: np.ndarray, steps: int) -> list[np.ndarray]:
        """Split the samples in `order` into `steps` steps with near-equal numbers of labels."""
        ends = np.cumsum(self._costs[order]).tolist()
        bounds = [0]
        for step in range(1, steps):
            even = bisect.bisect_right(ends, ends[-1] * step / steps)
            bounds.append(min(max(even, bounds[-1] + 1), len(order) - (steps - step)))  # no step is empty
        return np.split(order, bounds[1:])

    def label_counts(self, spans: Iterable[Span], steps: int) -> np.ndarray:
        """Return the summed weight of the labels at each TTT step: what that step's loss is divided by."""
        counts = np.zeros(steps)
        for span in spans:
            depth = depths(self.samples[span.sample].label_positions)
            counts += span.weight * span.trained(depth, steps).sum(1)
        return counts

    def _plan_epoch(self, epoch: int) -> list[np.ndarray]:
        order = np.random.default_rng([self.seed, epoch]).permutation(self._usable)
        return self.cut(order, self.steps_per_epoch)

    def _phase(self, sample: int, visit: int) -> int:
        """Return the first anchor of a sample at this visit.

        Within `anchor_every` visits, every label of a sample is an anchor once.
        """
        rounds, turn = divmod(visit, self.anchor_every)
        return int(np.random.default_rng([self.seed, rounds, sample, 1]).permutation(self.anchor_every)[turn])

    def _sample_spans(self, sample: int, visit: int) -> list[Span]:
        labels = int(self.samples.labels[sample])
        size = int(self._costs[sample])
        if size == labels:
            return [Span(sample, 0, labels)]
        # The span wraps round the sample's end, so that every label is drawn equally often.
        # The weight labels / size then makes the loss unbiased.
        start = int(np.random.default_rng([self.seed, visit, sample]).integers(labels))
        windows = ((start, min(start + size, labels)), (0, start + size - labels))
        return [Span(sample, first, last, labels / size) for first, last in windows if last > first]


def split_among_ranks(spans: Sequence[Span], ranks: int) -> list[list[Span]]:
    """Give every rank the same number of labels, give or take one, cutting spans where needed."""
    total = sum(map(len, spans))
    bounds = [total * rank // ranks for rank in range(ranks + 1)]
    offsets = [0, *itertools.accumulate(map(len, spans))]
    return [
        [
            replace(
                span, start=span.start + max(low - offset, 0), stop=span.start + min(high - offset, len(span))
            )
            for span, offset in zip(spans, offsets, strict=False)
            if max(low, offset) < min(high, offset + len(span))
        ]
        for low, high in itertools.pairwise(bounds)
    ]


def into_packs(
    spans: Iterable[Span], lengths: Sequence[int] | np.ndarray, limits: PackLimits
) -> Iterator[list[Span]]:
    """Group the spans, in order, into packs within `limits`. `lengths` is each sample's token count."""
    pack: list[Span] = []
    tokens = 0
    rows = 0
    for span in spans:
        for start in range(span.start, span.stop, limits.rows):
            piece = replace(span, start=start, stop=min(start + limits.rows, span.stop))
            length = int(lengths[span.sample])
            if pack and (tokens + length > limits.tokens or rows + len(piece) > limits.rows):
                yield pack
                pack = []
                tokens = 0
                rows = 0
            pack.append(piece)
            tokens = tokens + length
            rows = rows + len(piece)
    if pack:
        yield pack
