"""Prompts from a run's held-out conversations, as many as a quick report can decode."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from eagle3_mla.data.conversations.conversation import Message, RequestSettings
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.questions import Question
from eagle3_mla.data.stores.tokens import Sample, TokenStore
from eagle3_mla.model.vision.image import Image
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings

FEWEST_CONVERSATIONS = 6  # if the budget allows fewer, decoding would say too little
# A prompt is prefilled about twice. Timing the shapes and the result prefills about this many more.
_TIMED_PREFILLS = 24


@dataclass(frozen=True)
class Budget:
    """How much a report may decode."""

    conversations: int
    max_new_tokens: int
    prefill_tokens: int

    def allows(self, lengths: Sequence[int]) -> bool:
        total = sum(lengths)
        prefilled = 2 * total + _TIMED_PREFILLS * total / len(lengths)
        return len(lengths) <= self.conversations and prefilled <= self.prefill_tokens


@dataclass(frozen=True)
class StoredQuestion(Question):
    """A held-out sample, up to where one of its replies begins."""

    sample: Sample = field(kw_only=True)
    length: int = field(kw_only=True)
    mode: str | None = field(kw_only=True)


@dataclass(frozen=True)
class HeldOutWorkload(Workload):
    """A workload whose prompts are stored tokens, so they are exactly those that the target was served."""

    questions: Sequence[StoredQuestion]

    @classmethod
    def of(
        cls, run: RunInputs, questions: Sequence[StoredQuestion], settings: WorkloadSettings
    ) -> "HeldOutWorkload":
        served = [RequestSettings()] * len(questions)
        return cls(settings, questions, run.encoder, run.stop_tokens, run.target.config.max_positions, served)

    @cached_property
    def modes(self) -> dict[int, str]:
        return {index: question.mode for index, question in enumerate(self.questions) if question.mode}

    def prompt(self, index: int, answers: Sequence[Sequence[int]]) -> list[int]:
        question = self.questions[index]
        return list(question.sample.tokens[: question.length].tolist())

    def images(self, index: int, turn: int) -> Sequence[Image]:
        images = self.questions[index].sample.images
        if not images:
            return ()
        assert self.template.images
        return self.template.images.processor.seen_in(self.prompt(index, ()), images)


def held_out_questions(run: RunInputs, count: int) -> list[StoredQuestion]:
    """Draw up to `count` held-out conversations, and one of the replies of each.

    Those that the run's checkpoints were not chosen on come first.
    """
    recipe = run.recipe
    tokens = TokenStore(recipe.tokens_dir)
    samples = tokens["held_out"]
    modes = tokens.names("held_out", "modes")
    numbers = samples.conversations
    generator = np.random.default_rng(recipe.seed)
    order = generator.permutation(np.unique(numbers))
    order = order[np.argsort(np.isin(order, numbers[: recipe.train.eval_samples]), kind="stable")]
    questions: list[StoredQuestion] = []
    for number in order:
        replies = [
            (index, start)
            for index in np.flatnonzero(numbers == number).tolist()
            for start in _reply_starts(samples[index])
            if start + 1 < run.target.config.max_positions
        ]
        if replies:
            index, start = replies[generator.integers(len(replies))]
            sample = samples[index]
            shown = Message("user", run.encoder.template.decode(sample.tokens[:start].tolist()))
            source = tokens.source_names[samples.sources[index]]
            questions.append(
                StoredQuestion(
                    str(index), source, ((shown,),), sample=sample, length=start, mode=modes[index]
                )
            )
        if len(questions) == count:
            break
    return questions


def within_budget(questions: Sequence[StoredQuestion], budget: Budget) -> Sequence[StoredQuestion]:
    """Return the first of the questions, or none if too few fit.

    No long prompt is cut or passed over for a shorter one, since acceptance and speed depend on the length.
    """
    lengths = [question.length for question in questions]
    counts = range(len(questions), min(FEWEST_CONVERSATIONS, len(questions)) - 1, -1)
    return questions[: next((count for count in counts if count and budget.allows(lengths[:count])), 0)]


def _reply_starts(sample: Sample) -> list[int]:
    return list((np.flatnonzero(sample.mask[1:] & ~sample.mask[:-1]) + 1).tolist())
