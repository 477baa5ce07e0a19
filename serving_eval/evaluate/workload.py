"""The questions of an evaluation, as requests to a decoder or a server."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3_mla.console import warn
from eagle3_mla.data.chat.encoder import RowEncoder
from eagle3_mla.data.chat.images import TargetImages
from eagle3_mla.data.chat.loading import replace_template, validated_template
from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.conversations.conversation import (
    BadRow,
    Conversation,
    Message,
    RequestSettings,
    images_of,
)
from eagle3_mla.data.conversations.messages import split_inline_reasoning
from eagle3_mla.data.images.reader import ImageReader
from eagle3_mla.data.sources.questions import Question, read_questions
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from eagle3_mla.model.vision.image import Image
from eagle3_mla.recipe.data import DataSettings
from eagle3_mla.recipe.train import ImageInput

BUILT_IN_PROMPTS = "builtin:prompts"
HELD_OUT_PROMPTS = "the run's held-out conversations"
NO_CURVE_UNTIMED = "Several batch sizes give a load curve, for which --timed must be above 0."
_TOOLS_LEFT_OUT = "Rows with tool calls or results, which the template leaves out of the prompt"


@dataclass(frozen=True)
class WorkloadSettings:
    prompts: str = BUILT_IN_PROMPTS
    limit: int | None = None  # use only this many questions, from the start
    turns: int | None = None  # use only this many turns of each question
    max_new_tokens: int = 96
    batch_size: int | tuple[int, ...] = 1  # several, in ascending order, give a load curve
    timed: int | None = None  # how many first turns are also timed against plain decoding
    untimed_batch_size: int = 1  # the other replies are decoded at this, or at the largest size that is timed
    sampling: Sampling = Sampling()  # noqa: RUF009 (frozen)
    template_options: Mapping[str, Any] | None = None
    trust_remote_code: bool = False
    chat_template: str | None = None  # a Jinja file to use in place of the target's own
    thinking_share: float | None = None  # of the questions that show no mode; default: the template's mode
    image_folders: Sequence[Path] = ()  # into which an image's path may lead, besides the prompts' own
    image_hosts: Sequence[str] = ()  # from which images may be fetched
    image_input: ImageInput | None = None

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        return (self.batch_size,) if isinstance(self.batch_size, int) else self.batch_size


@dataclass(frozen=True)
class Workload:
    settings: WorkloadSettings
    questions: Sequence[Question]
    encoder: RowEncoder
    stop_tokens: tuple[int, ...]
    context_limit: int
    served: Sequence[RequestSettings]  # by question
    reading_notes: Sequence[str] = ()  # what of the prompt file is not in the prompts

    @classmethod
    def for_decoder(cls, weights: ModelWeights, settings: WorkloadSettings) -> "Workload":
        """Load the questions with the context limit and the image options of an opened target."""
        image_options = weights.processor.options if weights.processor else {}
        return cls.load(weights.files.source, weights.config.max_positions, settings, image_options)

    @classmethod
    def load(
        cls,
        target: str,
        context_limit: int,
        settings: WorkloadSettings,
        image_options: Mapping[str, Any] | None = None,
    ) -> "Workload":
        tokenizer = load_tokenizer(target, settings.trust_remote_code)
        replace_template(tokenizer, settings.chat_template)
        images = TargetImages(ModelFiles(target), image_options or {}, tokenizer)
        template = validated_template(tokenizer, settings.template_options, "--template-options: ", images)
        return cls.with_template(template, stop_tokens(target, tokenizer), context_limit, settings)

    @classmethod
    def with_template(
        cls, template: ChatTemplate, stops: tuple[int, ...], context_limit: int, settings: WorkloadSettings
    ) -> "Workload":
        """Read the questions, and skip unusable rows. A first turn that fills the context is refused."""
        images = template.images
        reader = ImageReader(images, None, settings.image_folders, settings.image_hosts) if images else None
        found = read_questions(settings.prompts, reader)
        noted = Counter[str]()
        encoder = RowEncoder(template, DataSettings(path=settings.prompts), len(template.tokenizer))
        candidates = found.questions
        found.questions = []
        modes = []
        default_modes = _spread(settings.thinking_share, len(candidates))
        for question, thinking in zip(candidates, default_modes, strict=True):
            if len(found.questions) == settings.limit:
                break
            first = _conversation(question, [])
            try:
                served = encoder.served(question.recorded)
                served = replace(served, thinking=thinking) if served.thinking is None else served
                length = len(encoder.in_mode(served).prompt(first, context_limit))
                if any(map(images_of, question.prompts[1 : settings.turns])):  # the template may refuse one
                    answers = ["."] * (len(question.prompts[: settings.turns]) - 1)
                    encoder.in_mode(served).prompt(_conversation(question, answers), context_limit)
            except BadRow as error:
                found.drop(question.location, error)
                continue
            if length >= context_limit:
                count = length if length <= 2 * context_limit else f"over {2 * context_limit}"
                raise UserError(
                    f"Question {question.id} of {settings.prompts} has {count} tokens, and the target's "
                    f"context ends at {context_limit}. Shorten it or leave it out."
                )
            noted.update(note.partition(" (see")[0] for note in encoder.tool_notes(first))
            noted[_TOOLS_LEFT_OUT] += any(map(encoder.template_omits, first.messages))
            found.questions.append(replace(question, prompts=question.prompts[: settings.turns]))
            modes.append(served)
        found.require_questions()
        for note in found.dropped_notes():
            warn(note)
        notes = [*found.notes(), *(f"{note}: {count:,}." for note, count in noted.items() if count)]
        return cls(settings, found.questions, encoder, stops, context_limit, modes, notes)

    def subset(self, indices: Sequence[int]) -> "Workload":
        """Return the workload with only these questions."""
        questions = [self.questions[index] for index in indices]
        return replace(self, questions=questions, served=[self.served[index] for index in indices])

    @property
    def template(self) -> ChatTemplate:
        return self.encoder.template

    @property
    def batch_sizes(self) -> tuple[int, ...]:
        """The batch sizes that are timed.

        A single one is cut to the number of questions; several repeat questions.
        """
        asked = self.settings.batch_size
        return (min(asked, len(self.questions)),) if isinstance(asked, int) else asked

    @property
    def turns(self) -> int:
        return max(len(question.turns) for question in self.questions)

    @cached_property
    def modes(self) -> dict[int, str]:
        """The mode of each question that has one."""
        names = (
            self.encoder.in_mode(served).mode_of(question.recorded)
            for question, served in zip(self.questions, self.served, strict=True)
        )
        return {index: name for index, name in enumerate(names) if name}

    @cached_property
    def first_turns(self) -> dict[int, Request]:
        """The request for the first turn of each question."""
        return self.next_requests(0, [[] for _ in self.questions])

    def pick(self, places: Iterable[int]) -> list[int]:
        """Return the questions at these evenly spread places, so that those with images get their share.

        The places count the questions without images first. A file may well have an image in every third row.
        """
        order = sorted(range(len(self.questions)), key=lambda index: bool(self.images(index, 0)))
        return sorted(order[place] for place in places)

    def timed_batches(self, size: int) -> list[list[int]]:
        """Return whole batches of questions, spread evenly over the file."""
        total = len(self.questions)
        wanted = 8 if self.settings.timed is None else self.settings.timed
        count = size * min(-(-wanted // size), max(total // size, 1))
        chosen = self.pick([index * total // count for index in range(count)])
        return [chosen[start : start + size] for start in range(0, count, size)]

    def timed_requests(self, size: int) -> list[list[Request]]:
        """Return the first turns of `timed_batches`. A repeated question draws other random numbers."""
        batches = []
        for batch in self.timed_batches(size):
            copies = (batch[:place].count(index) for place, index in enumerate(batch))
            requests = zip(map(self.first_turns.__getitem__, batch), copies, strict=True)
            batches.append([replace(one, stream=one.stream + (copy << 32)) for one, copy in requests])
        return batches

    def prompt(self, index: int, answers: Sequence[Sequence[int]]) -> list[int]:
        """Return the prompt of question `index` for the turn after the model's own `answers`."""
        texts = [self.template.decode([t for t in answer if t not in self.stop_tokens]) for answer in answers]
        encoder = self.encoder.in_mode(self.served[index])
        return encoder.prompt(_conversation(self.questions[index], texts), self.context_limit)

    def images(self, index: int, turn: int) -> Sequence[Image]:
        """Return the images in the prompt of question `index` for that turn, counted from 0."""
        return images_of(itertools.chain.from_iterable(self.questions[index].prompts[: turn + 1]))

    def count_with_images(self) -> int:
        """Count the questions that have an image in any turn."""
        return sum(bool(self.images(n, len(each.prompts) - 1)) for n, each in enumerate(self.questions))

    def request(self, index: int, answers: Sequence[Sequence[int]]) -> Request | None:
        """Return the request for the next turn, or None if the context is full."""
        prompt = self.prompt(index, answers)
        room = min(self.settings.max_new_tokens, self.context_limit - len(prompt))
        stream = len(answers) * len(self.questions) + index
        return Request(prompt, room, stream, self.images(index, len(answers))) if room > 0 else None

    def next_requests(self, turn: int, answers: Sequence[Sequence[Sequence[int]]]) -> dict[int, Request]:
        """Return the requests for `turn`, by question. `answers` holds each question's answers so far."""
        due = [
            i for i, question in enumerate(self.questions) if len(answers[i]) == turn < len(question.turns)
        ]
        return {index: request for index in due if (request := self.request(index, answers[index]))}

    def notes(self, answered: int) -> list[str]:
        """Say where the evaluation did less than was asked. `answered` counts the turns that it ran."""
        notes = list(self.reading_notes)
        if missing := sum(len(question.turns) for question in self.questions) - answered:
            notes.append(f"{missing} later turns were left out: they pass the target's context limit.")
        asked = self.settings.batch_size
        largest = self.batch_sizes[-1]
        if isinstance(asked, int) and largest < asked:
            notes.append(f"The batch size was {largest}, not {asked}: give more questions.")
        if largest > len(self.questions) and self.settings.timed != 0:
            notes.append(
                f"Batches of more than {len(self.questions)} repeat questions. Copies use the same experts, "
                f"so a mixture of experts runs faster than under real load: give {largest} questions, or "
                f"{3 * largest} with --tune."
            )
        return notes


def _spread(thinking_share: float | None, total: int) -> list[bool | None]:
    """Return whether each of `total` questions thinks. A mode with any share gets at least one."""
    if thinking_share is None:
        return [None] * total
    count = round(thinking_share * total)
    if 0 < thinking_share < 1:
        count = min(max(count, 1), total - 1)
    return [(index + 1) * count // total > index * count // total for index in range(total)]


def _conversation(question: Question, answers: Sequence[str]) -> Conversation:
    """Return the conversation up to the turn after these answers."""
    messages = list(question.prompts[0])
    for answer, following in zip(answers, question.prompts[1:], strict=False):
        messages += [split_inline_reasoning(Message("assistant", answer)), *following]
    return Conversation(tuple(messages), question.tools, question.may_be_rendered)


def batch_sizes_in(given: int | str | Sequence[int] | None) -> int | tuple[int, ...]:
    """Parse `WorkloadSettings.batch_size` from a number, several, or a text such as 1,4,16."""
    if given is None:
        return 1
    parts = given.replace(",", " ").split() if isinstance(given, str) else given
    try:
        sizes = sorted({int(part) for part in (parts if isinstance(parts, Sequence) else [parts])})
    except ValueError:
        sizes = []
    if not sizes or sizes[0] < 1:
        raise UserError(f"The batch size is {given!r}, but must be at least 1, or a list such as 1,4,16.")
    return tuple(sizes) if len(sizes) > 1 else sizes[0]
