"""The difference between two heads on the same text, with its interval."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from statistics import NormalDist
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.serving_eval.report.results import HeadResult, QuestionRounds, Report, split_by_images

Verdict = Literal["better", "worse", "unclear"]
MIN_CONVERSATIONS = 8  # with fewer, resampling gives intervals that are far too narrow
Group = tuple[str, int]  # a sample's source and conversation
RESAMPLES = 2000
_ONE_SIDE = 0.025


@dataclass(frozen=True)
class Difference:
    baseline: float
    candidate: float
    difference: float
    interval: tuple[float, float] | None  # 95%, of the difference
    conversations: int
    verdict: Verdict

    @classmethod
    def of(
        cls, baseline: NDArray[np.float64], candidate: NDArray[np.float64], rounds: NDArray[np.float64]
    ) -> "Difference":
        """Compare two counts per round. `rounds` is [conversations, 2], and the counts are [conversations].

        Whole conversations are drawn again, the same ones for both heads. How easy a text is then cancels,
        so the interval is much narrower than that of either head's own figure.
        """
        table = np.column_stack([baseline, candidate, rounds])

        def rates(rows: NDArray[np.float64]) -> NDArray[np.float64]:
            totals = rows.sum(0)
            return totals[:2] / totals[2:]

        before, after = map(float, rates(table))
        interval = None
        if len(table) >= MIN_CONVERSATIONS:
            generator = np.random.default_rng(0)
            drawn = np.array([rates(generator.choice(table, len(table))) for _ in range(RESAMPLES)])
            # Resampling understates the spread of few samples. These wider quantiles make up for that.
            tail = _tail(len(table))
            low, high = map(float, np.quantile(drawn[:, 1] - drawn[:, 0], [tail, 1 - tail]))
            interval = (low, high)
        return cls(before, after, after - before, interval, len(table), _verdict(interval))

    def lowest_gain(self, tries: int) -> float | None:
        """Return the interval's lower end, for a candidate that is the best of `tries` on these samples.

        The best of many equal heads looks better by chance. So each try gets an equal share of the 2.5% that
        the lower end may miss by (Bonferroni's bound), which holds however alike the tries are.
        """
        if self.interval is None:
            return None
        freedom = self.conversations - 1
        stretch = _student_quantile(_ONE_SIDE / tries, freedom) / _student_quantile(_ONE_SIDE, freedom)
        low = self.interval[0]
        return low - max(self.difference - low, 0) * (stretch - 1)

    def describe(self, style: str = ".3f") -> str:
        """Describe the difference and its interval. That of two percentages is given in points."""
        interval = " ({:+{s}} to {:+{s}})".format(*self.interval, s=style) if self.interval else ""
        return f"{self.difference:+{style}}".replace("%", " points") + interval.replace("%", "")


@dataclass(frozen=True)
class Differences:
    overall: Difference  # in acceptance length
    by_source: dict[str, Difference]
    by_position: list[Difference]  # in the share of rounds that accept each draft position
    by_images: dict[str, Difference]  # with images and without; empty if no round has one

    def without_verdicts(self, sources: Collection[str]) -> "Differences":
        """Return the differences with `unclear` for every figure that the text of `sources` is part of."""

        def unclear(each: Difference) -> Difference:
            return replace(each, verdict="unclear")

        if self.by_source.keys().isdisjoint(sources):
            return self
        return Differences(
            unclear(self.overall),
            {name: unclear(each) if name in sources else each for name, each in self.by_source.items()},
            list(map(unclear, self.by_position)),
            {name: unclear(each) for name, each in self.by_images.items()},
        )


def against_first(report: Report, head: HeadResult) -> Differences | None:
    """Return the paired differences between a head and the report's first.

    None for the first itself, and for a head that was tuned to another shape: deeper drafts gain more anyway.
    """
    first = report.heads[0]
    groups = {
        part.question: (part.category, report.conversations.get(part.question, part.question))
        for part in first.by_question
    }
    found = None if head is first or head.shape != first.shape else differences(first, head, groups)
    return found and found.without_verdicts(report.foreign_sources)


def differences(
    baseline: HeadResult, candidate: HeadResult, groups: Mapping[int, Group]
) -> Differences | None:
    """Return the differences on the samples in `groups`, or None if the heads have no round in common."""
    common, counts = _paired(baseline.by_question, candidate.by_question, groups)
    if not common:
        return None
    sources = np.array([source for source, _ in common], object)
    by_source = {name: _in_length(counts[sources == name]) for name in sorted(set(sources))}
    accepting = (counts[..., position:].sum(-1) for position in range(1, counts.shape[-1]))
    by_position = [Difference.of(each[:, 0], each[:, 1], counts.sum(-1)) for each in accepting]
    by_images = {}
    candidates = split_by_images(candidate.by_question)
    for name, parts in split_by_images(baseline.by_question).items():
        present, some = _paired(parts, candidates.get(name, ()), groups)
        if present:
            by_images[name] = _in_length(some)
    return Differences(_in_length(counts), by_source, by_position, by_images)


def _paired(
    baseline: Iterable[QuestionRounds], candidate: Iterable[QuestionRounds], groups: Mapping[int, Group]
) -> tuple[list[Group], NDArray[np.float64]]:
    """Return the conversations in which both heads have rounds, and those [conversations, 2, gains]."""
    before = _by_group(baseline, groups)
    after = _by_group(candidate, groups)
    common = sorted(before.keys() & after.keys())
    return common, np.array([(before[group], after[group]) for group in common])


def _in_length(counts: NDArray[np.float64]) -> Difference:
    """Return the difference in acceptance length, from the counts that `_paired` gives."""
    tokens = counts @ np.arange(1, counts.shape[-1] + 1)
    return Difference.of(tokens[:, 0], tokens[:, 1], counts.sum(-1))


def _by_group(
    parts: Iterable[QuestionRounds], groups: Mapping[int, Group]
) -> dict[Group, NDArray[np.float64]]:
    """Return each conversation's rounds, by the tokens that they gained."""
    found: dict[Group, NDArray[np.float64]] = {}
    for part in parts:
        if part.acceptance.rounds and (group := groups.get(part.question)):
            found[group] = found.get(group, 0) + np.array(part.acceptance.rounds_by_gain)
    return found


def _tail(samples: int) -> float:
    """Return the share of resamples to leave out on each side: Hesterberg's expanded percentile interval."""
    freedom = samples - 1
    return NormalDist().cdf(_student_quantile(_ONE_SIDE, freedom) * math.sqrt(samples / freedom))


def _student_quantile(share: float, freedom: int) -> float:
    """Return a quantile of Student's t, by the first terms of its Cornish-Fisher expansion."""
    z = NormalDist().inv_cdf(share)
    return z + (z**3 + z) / (4 * freedom) + (5 * z**5 + 16 * z**3 + 3 * z) / (96 * freedom**2)


def _verdict(interval: tuple[float, float] | None) -> Verdict:
    if interval is None or interval[0] <= 0 <= interval[1]:
        return "unclear"
    return "better" if interval[0] > 0 else "worse"
