"""Acceptance on the held-out samples, with each rank taking its share of them."""

import functools
import itertools
import operator
from collections import defaultdict, deque
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import TypeVar

from eagle3_mla.acceptance import Acceptance, Intervals, describe_temperature
from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.data.batches.offline_acceptance import StoredDrafts, stored_drafts
from eagle3_mla.data.batches.schedule import PackLimits
from eagle3_mla.data.features.sample import AuxSubset, FeatureSource
from eagle3_mla.data.providers.provider import FeatureProvider
from eagle3_mla.model.decoding.sampling import GREEDY, Sampling
from eagle3_mla.train.parallel.ranks import Ranks
from eagle3_mla.train.step.pack_loss import PackLoss
from eagle3_mla.train.step.read_ahead import FreeDevice, read_or_repair
from eagle3_mla.train.step.trainer import Trainer

READ_AHEAD = 3  # samples, each in a thread
_Name = TypeVar("_Name", bound=Hashable)


@dataclass(frozen=True)
class HeldOutResult:
    samples: int
    acceptance_length: float
    acceptance_by_position: list[float]
    greedy_share: float  # the share of the labels at which the text follows the target's best token
    by_source: dict[str, float] = field(default_factory=dict)  # acceptance lengths, if there are several
    by_mode: dict[str, float] = field(default_factory=dict)  # the same for each mode
    temperature: float = 0.0
    interval: list[float] | None = None  # 95%, of the length; it needs two conversations or more
    position_intervals: list[list[float]] | None = None
    by_images: dict[str, float] = field(default_factory=dict)  # with and without, if there are both

    @property
    def basis(self) -> tuple[int, float]:
        """What it was measured on. Only results with equal bases may be compared."""
        return self.samples, self.temperature

    @property
    def is_estimate(self) -> bool:
        """A decoder's rounds are known exactly only in greedy decoding, on the target's own greedy text."""
        return self.greedy_share < 1 or self.temperature > 0

    def describe(self) -> str:
        positions = " ".join(f"{share:.0%}" for share in self.acceptance_by_position)
        interval = " ({:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        sampling = describe_temperature(self.temperature)
        chain = f"a chain of {len(self.acceptance_by_position)}"
        length = f"held-out acceptance length {self.acceptance_length:.3f}{interval} for {chain}, {sampling}"
        if self.is_estimate:
            length = f"estimated {length}"
        parts = [
            ", ".join(f"{name} {found:.3f}" for name, found in lengths.items())
            for lengths in (self.by_source, self.by_mode, self.by_images)
            if lengths
        ]
        return "; ".join([f"{length}, by position {positions}", *parts])

    def caveat(self) -> str:
        if self.temperature:
            return (
                "Held-out acceptance is an estimate: at a temperature, each draft counts with the target's "
                "probability of it. eval-accept measures it by decoding."
            )
        return (
            "Held-out acceptance is an estimate, since the text is not the target's greedy output "
            f"({int(self.greedy_share * 100)}% of its tokens are). eval-accept measures it by decoding."
        )


@dataclass(frozen=True)
class HeldOutSet:
    """The held-out samples that a run is measured on. They are the first of the split."""

    features: FeatureSource
    aux_layers: Sequence[int]  # the layers that the features hold
    sources: Sequence[str]  # the data source of each
    modes: Sequence[str | None]  # the mode of each, where it is known
    conversations: Sequence[int]  # the number of each one's conversation
    image_counts: Sequence[int]  # the images of each
    temperature: float = 0.0
    images: ImageInputs | None = None  # those of training, with one of them fixed for each sample

    @property
    def basis(self) -> tuple[int, float]:
        return len(self), self.temperature

    def __len__(self) -> int:
        return len(self.sources)


def measure_held_out(
    trainer: Trainer, samples: HeldOutSet, provider: FeatureProvider, free_device: FreeDevice
) -> HeldOutResult | None:
    """Measure a chain as deep as training goes. None if the samples hold no label."""

    def local_rounds() -> list[StoredDrafts]:
        with trainer.backend.unsharded():
            return _local_rounds(trainer.pack_loss, samples, trainer.ranks)

    local = read_or_repair(local_rounds, provider, free_device)
    return _summary(trainer.ranks.gather(local), samples, trainer.pack_loss.steps)


def measure_head(
    load: Callable[[], PackLoss], samples: HeldOutSet, provider: FeatureProvider, ranks: Ranks
) -> HeldOutResult | None:
    """Measure a head that is not being trained. It is not on the device while a shard is captured again."""

    def local_rounds() -> tuple[list[StoredDrafts], int]:
        pack_loss = load()
        return _local_rounds(pack_loss, samples, ranks), pack_loss.steps

    local, steps = read_or_repair(local_rounds, provider, nullcontext)
    return _summary(ranks.gather(local), samples, steps)


def drafts_of(
    pack_loss: PackLoss,
    stored: FeatureSource,
    aux_layers: Sequence[int],
    samples: range,
    depth: int,
    sampling: Sampling = GREEDY,
    images: ImageInputs | None = None,
) -> list[StoredDrafts]:
    """Return the head's drafts for these samples.

    `aux_layers` are those that `stored` holds. The head may read fewer.
    """
    limits = PackLimits(pack_loss.settings.pack_tokens, pack_loss.settings.pack_rows)
    features = AuxSubset(stored, aux_layers, pack_loss.head.config.aux_layers)
    found: list[StoredDrafts] = []
    with ThreadPoolExecutor(READ_AHEAD) as threads:
        reads = (threads.submit(features.__getitem__, index) for index in samples)
        ahead = deque(itertools.islice(reads, READ_AHEAD))
        for index in samples:
            one = {index: ahead.popleft().result()}
            ahead.extend(itertools.islice(reads, 1))
            found += stored_drafts(
                pack_loss.drafting_pass, pack_loss.teacher, one, [index], depth, limits, sampling, images
            )
    return found


def _local_rounds(pack_loss: PackLoss, samples: HeldOutSet, ranks: Ranks) -> list[StoredDrafts]:
    share = range(ranks.rank, len(samples), ranks.count)
    sampling = Sampling(samples.temperature)
    return drafts_of(
        pack_loss, samples.features, samples.aux_layers, share, pack_loss.steps, sampling, samples.images
    )


def _summary(by_rank: Sequence[list[StoredDrafts]], samples: HeldOutSet, depth: int) -> HeldOutResult | None:
    # In the order of the samples, so that no figure depends on the number of ranks.
    drafts = sorted(itertools.chain(*by_rank), key=lambda each: each.sample)
    by_sample = {each.sample: Acceptance(tuple(each.rounds(depth).sum(0).tolist())) for each in drafts}
    acceptance = functools.reduce(operator.add, by_sample.values(), Acceptance.of([], depth))
    if acceptance.length is None:
        return None
    intervals = Intervals.of(list(_grouped(samples.conversations, by_sample).values()))
    kinds = ["with images" if count else "without images" for count in samples.image_counts]
    return HeldOutResult(
        samples=len(samples),
        acceptance_length=acceptance.length,
        acceptance_by_position=acceptance.by_position,
        greedy_share=sum(each.greedy for each in drafts) / sum(each.labels for each in drafts),
        by_source=_lengths_by(samples.sources, by_sample),
        by_mode=_lengths_by(samples.modes, by_sample),
        by_images=_lengths_by(kinds, by_sample),
        temperature=samples.temperature,
        interval=list(intervals.length) if intervals else None,
        position_intervals=list(map(list, intervals.by_position)) if intervals else None,
    )


def _grouped(names: Sequence[_Name], by_sample: dict[int, Acceptance]) -> dict[_Name, Acceptance]:
    groups = defaultdict(list)
    for sample, acceptance in by_sample.items():
        groups[names[sample]].append(acceptance)
    return {name: functools.reduce(operator.add, parts) for name, parts in groups.items()}


def _lengths_by(names: Sequence[str | None], by_sample: dict[int, Acceptance]) -> dict[str, float]:
    """Return the acceptance length under each of the samples' names, if they have several."""
    groups = _grouped(names, by_sample)
    lengths = {name: each.length for name, each in groups.items() if name and each.length}
    return dict(sorted(lengths.items())) if len(lengths) > 1 else {}
