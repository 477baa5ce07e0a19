"""The questions of an evaluation, as requests to a decoder or a server."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from eagle3_mla.data.chat.loading import checked_template
from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.sources.questions import Question, read_questions
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens

BUILT_IN_PROMPTS = "builtin:prompts"


@dataclass(frozen=True)
class WorkloadSettings:
    prompts: str = BUILT_IN_PROMPTS
    limit: int | None = None  # use only this many questions, from the start
    turns: int | None = None  # use only this many turns of each question
    max_new_tokens: int = 96
    batch_size: int = 1
    timed: int | None = None  # how many first turns are also timed against plain decoding
    sampling: Sampling = Sampling()  # noqa: RUF009 (frozen)
    template_options: Mapping[str, Any] | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Workload:
    settings: WorkloadSettings
    questions: Sequence[Question]
    template: ChatTemplate
    stop_tokens: tuple[int, ...]
    context_limit: int

    @classmethod
    def load(cls, target: str, context_limit: int, settings: WorkloadSettings) -> "Workload":
        tokenizer = load_tokenizer(target, settings.trust_remote_code)
        template = checked_template(tokenizer, settings.template_options, "--template-options: ")
        return cls.with_template(template, stop_tokens(target, tokenizer), context_limit, settings)

    @classmethod
    def with_template(
        cls, template: ChatTemplate, stops: tuple[int, ...], context_limit: int, settings: WorkloadSettings
    ) -> "Workload":
        """Refuses a first turn that leaves the target no room to answer."""
        questions = read_questions(settings.prompts)[: settings.limit]
        questions = [replace(question, turns=question.turns[: settings.turns]) for question in questions]
        workload = cls(settings, questions, template, stops, context_limit)
        for index, question in enumerate(questions):
            if workload.request(index, []) is None:
                raise UserError(
                    f"Question {question.id} of {settings.prompts} has {len(workload.prompt(index, []))} "
                    f"tokens, and the target's context ends at {context_limit}. Shorten it or leave it out."
                )
        return workload

    @property
    def batch_size(self) -> int:
        return min(self.settings.batch_size, len(self.questions))

    @property
    def turns(self) -> int:
        return max(len(question.turns) for question in self.questions)

    def timed_batches(self) -> list[list[int]]:
        """Whole batches of questions, spread evenly over the file."""
        size, total = self.batch_size, len(self.questions)
        wanted = 8 if self.settings.timed is None else self.settings.timed
        count = size * min(-(-wanted // size), total // size)
        chosen = [index * total // count for index in range(count)]
        return [chosen[start : start + size] for start in range(0, count, size)]

    def prompt(self, index: int, answers: Sequence[Sequence[int]]) -> list[int]:
        """The prompt of question `index` for the turn after the model's own `answers`."""
        question = self.questions[index]
        messages = [{"role": "system", "content": question.system}] if question.system else []
        for turn, answer in zip(question.turns, answers, strict=False):
            text = self.template.decode([token for token in answer if token not in self.stop_tokens])
            messages += [{"role": "user", "content": turn}, {"role": "assistant", "content": text}]
        return self.template.prompt_ids(
            [*messages, {"role": "user", "content": question.turns[len(answers)]}]
        )

    def request(self, index: int, answers: Sequence[Sequence[int]]) -> Request | None:
        """The request for the next turn, or None if the context is full."""
        prompt = self.prompt(index, answers)
        room = min(self.settings.max_new_tokens, self.context_limit - len(prompt))
        return Request(prompt, room, len(answers) * len(self.questions) + index) if room > 0 else None

    def next_requests(self, turn: int, answers: Sequence[Sequence[Sequence[int]]]) -> dict[int, Request]:
        """The requests for `turn`, by question. `answers` holds each question's answers so far."""
        due = [
            i for i, question in enumerate(self.questions) if len(answers[i]) == turn < len(question.turns)
        ]
        return {index: request for index in due if (request := self.request(index, answers[index]))}

    def notes(self, answered: int) -> list[str]:
        """Say where the evaluation did less than was asked. `answered` counts the turns that it ran."""
        notes = []
        if missing := sum(len(question.turns) for question in self.questions) - answered:
            notes.append(f"{missing} later turns were left out: they pass the target's context limit.")
        if self.batch_size < self.settings.batch_size:
            notes.append(
                f"The batch size was {self.batch_size}, not {self.settings.batch_size}: give more questions."
            )
        return notes
