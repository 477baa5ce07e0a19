"""What an evaluation found. The table, the JSON file and the page are all made from this."""

import functools
import operator
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from eagle3_mla.acceptance import Acceptance, Intervals
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.report.ranges import Range
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_FIRST_CONTEXT_BUCKET = 64
WITH_IMAGES = "with images"
WITHOUT_IMAGES = "without images"


@dataclass(frozen=True)
class QuestionRounds:
    """The rounds of one question whose context lengths fall in one bucket."""

    question: int
    category: str
    context: int  # the bucket's upper end
    acceptance: Acceptance
    with_images: bool = False  # the context of these rounds holds an image
    conversation: int | None = None  # where several questions may belong to one


def split_by_images(parts: Sequence[QuestionRounds]) -> dict[str, list[QuestionRounds]]:
    """Return the rounds with images and those without. If none has an image, there is nothing to split."""
    with_images = [part for part in parts if part.with_images]
    if not with_images:
        return {}
    split = {WITH_IMAGES: with_images, WITHOUT_IMAGES: [part for part in parts if not part.with_images]}
    return {name: found for name, found in split.items() if found}


def context_bucket(context: int) -> int:
    """Return the smallest power of two, from 64 on, that is at least `context`."""
    return max(_FIRST_CONTEXT_BUCKET, 1 << (context - 1).bit_length())


def question_rounds(
    question: int,
    category: str,
    gains: Sequence[int],
    contexts: Iterable[int],
    depth: int,
    with_images: bool = False,
) -> Iterator[QuestionRounds]:
    by_bucket = defaultdict(list)
    for gain, context in zip(gains, contexts, strict=False):
        by_bucket[context_bucket(context)].append(gain)
    for bucket, bucket_gains in by_bucket.items():
        yield QuestionRounds(question, category, bucket, Acceptance.of(bucket_gains, depth), with_images)


@dataclass(frozen=True)
class Estimate:
    """An acceptance length with its 95% interval, which needs two questions or more."""

    acceptance: Acceptance
    interval: tuple[float, float] | None

    @classmethod
    def of(cls, parts: Iterable[QuestionRounds]) -> "Estimate":
        """Estimate the acceptance.

        Whole conversations are resampled, since the rounds of one answer are far from independent.
        """
        by_question: dict[int, list[Acceptance]] = defaultdict(list)
        for part in parts:
            if part.acceptance.rounds:
                by_question[part.question if part.conversation is None else part.conversation].append(
                    part.acceptance
                )
        each = [functools.reduce(operator.add, parts) for parts in by_question.values()]
        total = functools.reduce(operator.add, each) if each else Acceptance(())
        intervals = Intervals.of(each)
        return cls(total, intervals.length if intervals else None)

    def __str__(self) -> str:
        if self.acceptance.length is None:
            return "none"
        interval = " ({:.2f} to {:.2f})".format(*self.interval) if self.interval else ""
        return f"{self.acceptance.length:.2f}{interval}"


@dataclass(frozen=True)
class Speed:
    """Totals while the timed prompts were answered. `tokens` leaves out those that a prefill gives."""

    prompts: int
    tokens: float
    decode_seconds: float
    prefill_seconds: float
    request_seconds: float = 0.0  # for which requests waited for these tokens, summed over the requests

    @property
    def tokens_per_second(self) -> float | None:
        return self.tokens / self.decode_seconds if self.tokens and self.decode_seconds > 0 else None

    @property
    def seconds_per_token(self) -> float | None:
        """What one user sees."""
        return self.request_seconds / self.tokens if self.tokens else None


def speedup(with_head: Speed | None, without: Speed | None) -> float | None:
    faster, slower = (speed and speed.tokens_per_second for speed in (with_head, without))
    return faster / slower if faster and slower else None


@dataclass(frozen=True)
class RoundTime:
    """Seconds in the head's passes, in the target's pass, and in everything else."""

    draft: float
    verify: float
    rest: float

    @property
    def total(self) -> float:
        return self.draft + self.verify + self.rest


@dataclass(frozen=True)
class Trial:
    """A shape that `--tune` tried."""

    shape: TreeShape
    acceptance_length: float
    round_seconds: float
    speedup: float  # predicted: acceptance length times a plain step's time, over the round's time
    measured_speedup: float | None = None  # on the tuning questions; only the likeliest shapes are measured
    speedup_range: Range | None = None  # if the round's time is the cost model's


@dataclass(frozen=True)
class LoadPoint:
    """The speed with and without a head, while this many requests are decoded together."""

    batch_size: int
    shape: TreeShape | None
    baseline: Speed | None
    speed: Speed
    trials: list[Trial] = field(default_factory=list)  # of `--tune`, best first
    speedup_range: Range | None = None  # if the speeds are the cost model's

    @property
    def estimate(self) -> bool:
        return self.speedup_range is not None

    @property
    def speedup(self) -> float | None:
        return speedup(self.speed, self.baseline)

    @property
    def pays(self) -> bool:
        return (self.speedup or 0) > self.break_even and not self.lost_in_tuning

    @property
    def lost_in_tuning(self) -> bool:
        """Whether even the best shape was measured no faster than plain decoding on the tuning questions."""
        measured = self.trials[0].measured_speedup if self.trials else None
        return measured is not None and measured <= 1

    @property
    def break_even(self) -> float:
        """An estimate must be ahead by its mean error."""
        return 1.1 if self.estimate else 1.0


@dataclass(frozen=True)
class Example:
    prompt: str
    pieces: list[tuple[str, str]]  # (kind, text); the kinds are prefill, accepted and corrected


@dataclass
class HeadResult:
    name: str
    shape: TreeShape | None  # None for a server, which does not report it
    by_question: list[QuestionRounds] = field(default_factory=list)
    outputs: list[list[int]] = field(default_factory=list)  # the generated ids of each turn
    outside_vocabulary: float | None = None  # share of the target's tokens that the head cannot draft
    speed: Speed | None = None
    diverged: int | None = None  # timed replies that differ from the baseline's
    round_time: RoundTime | None = None
    examples: list[Example] = field(default_factory=list)
    load_curve: list[LoadPoint] = field(default_factory=list)  # by rising batch size
    advice: list[str] = field(default_factory=list)  # of `--tune`, as are the commands
    commands: dict[str, str] = field(default_factory=dict)
    image_input: ImageInput | None = None  # None if it read no image: a block head never does

    @property
    def trials(self) -> list[Trial]:
        """The shapes that were tried at the smallest batch size."""
        return self.load_curve[0].trials if self.load_curve else []

    @property
    def turn_off_above(self) -> int | None:
        """The largest batch size at which the head pays, or 0. None if no larger one is known to lose."""
        if not self.load_curve or self.load_curve[-1].pays or self.load_curve[-1].speedup is None:
            return None
        return max((point.batch_size for point in self.load_curve if point.pays), default=0)

    @functools.cached_property
    def overall(self) -> Estimate:
        return Estimate.of(self.by_question)

    @functools.cached_property
    def by_category(self) -> dict[str, Estimate]:
        names = dict.fromkeys(part.category for part in self.by_question)
        return {name: Estimate.of(t for t in self.by_question if t.category == name) for name in names}

    @functools.cached_property
    def by_images(self) -> dict[str, Estimate]:
        return {name: Estimate.of(parts) for name, parts in split_by_images(self.by_question).items()}

    @functools.cached_property
    def by_context(self) -> dict[int, Estimate]:
        buckets = sorted({part.context for part in self.by_question})
        return {bucket: Estimate.of(t for t in self.by_question if t.context == bucket) for bucket in buckets}


@dataclass(frozen=True)
class Conditions:
    """What the figures were measured under."""

    target: str
    source: str  # decoder, features or server
    prompts: str
    questions: int
    device: str
    dtype: str | None
    mode: str | None = None  # eager, or CUDA graphs
    batch_size: int | None = None
    max_new_tokens: int | None = None
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    sample_drafts: bool = False
    with_images: int = 0  # how many of the questions have images

    def __str__(self) -> str:
        sampling = f"temperature {self.temperature:g}, top-p {self.top_p:g}, top-k {self.top_k or 'off'}"
        parts = [
            f"{self.questions} {'samples' if self.source == 'features' else 'questions'} from {self.prompts}",
            self.with_images and f"{self.with_images} with images",
            self.max_new_tokens and f"at most {self.max_new_tokens} new tokens",
            f"{sampling}, seed {self.seed}" if self.temperature else "greedy",
            self.sample_drafts and "sampled drafts",
            self.batch_size and f"batch size {self.batch_size}",
            self.device,
            self.dtype,
            self.mode,
        ]
        return "; ".join(str(part) for part in parts if part)


@dataclass(frozen=True)
class Report:
    conditions: Conditions
    heads: list[HeadResult]
    baseline: Speed | None = None
    notes: list[str] = field(default_factory=list)
    estimate: bool = False  # the acceptance is not what decoding would give exactly
    conversations: Mapping[int, int] = field(default_factory=dict)  # by question; some may share one
    modes: Mapping[int, str] = field(default_factory=dict)  # by question, if the template has modes
    trained_on: Mapping[str, int | None] = field(default_factory=dict)  # how many questions, by head
    target_fingerprint: str | None = None  # a server's is not known
    foreign_sources: Sequence[str] = ()  # the data sources whose stored replies are not the target's own

    def __post_init__(self) -> None:
        if len({head.shape for head in self.heads}) > 1:
            self.notes.append("Heads of different shapes are not paired. `eagle3-mla compare` pairs them.")

    def speedup(self, head: HeadResult) -> float | None:
        """Return the measured speedup at the smallest batch size."""
        return speedup(head.speed, self.baseline)

    def context_labels(self) -> dict[int, str]:
        buckets = sorted({bucket for head in self.heads for bucket in head.by_context})
        return {top: f"{top // 2 + 1 if top > _FIRST_CONTEXT_BUCKET else 1}-{top}" for top in buckets}

    def mode_shares(self) -> dict[str, float]:
        """Return each mode's share of the questions, the commonest first."""
        counts = Counter(self.modes.values()).most_common()
        return {mode: count / self.conditions.questions for mode, count in counts}

    def in_mode(self, head: HeadResult, mode: str) -> Estimate:
        return Estimate.of(part for part in head.by_question if self.modes.get(part.question) == mode)

    def categories(self) -> list[str]:
        return list(dict.fromkeys(name for head in self.heads for name in head.by_category))
