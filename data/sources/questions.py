"""The questions that a head is evaluated on. They are read as training rows are."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from eagle3_mla.data.conversations.columns import count_unread, listed_counts
from eagle3_mla.data.conversations.conversation import (
    BadRow,
    Conversation,
    Message,
    RenderedText,
    Row,
    example_for_log,
)
from eagle3_mla.data.conversations.values import fields, first_key, text
from eagle3_mla.data.images.reader import ImageReader
from eagle3_mla.data.requests.history import with_fixed_history
from eagle3_mla.data.sources.finding import find_files
from eagle3_mla.data.sources.records import Record, read_records
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import Source

_ID_KEYS = ("question_id", "id", "prompt_id", "uuid", "custom_id")


@dataclass(frozen=True)
class Question:
    id: str
    category: str
    prompts: tuple[tuple[Message, ...], ...]  # for each of the model's answers, the messages since its last
    tools: tuple[dict[str, Any], ...] = ()
    may_be_rendered: bool = False  # its text may already carry the chat template
    location: str = field(default="", compare=False)
    recorded: Conversation = field(default=Conversation(()), compare=False)  # the row, which shows its mode

    @property
    def turns(self) -> tuple[str, ...]:
        """What the user said last before each answer."""
        return tuple([m.content for m in prompt if m.role == "user"][-1] for prompt in self.prompts)


@dataclass
class QuestionFile:
    """The questions, and an account of what else the file holds."""

    path: str
    questions: list[Question] = field(default_factory=list)
    remarks: list[str] = field(default_factory=list)
    unread: dict[str, int] = field(default_factory=dict)
    dropped: dict[str, int] = field(default_factory=dict)
    _examples: dict[str, str] = field(default_factory=dict)

    def drop(self, location: str, error: BadRow) -> None:
        reason = error.reason.replace("data.image_", "--image-")  # an evaluation has options, not a recipe
        self.dropped[reason] = self.dropped.get(reason, 0) + 1
        self._examples.setdefault(reason, example_for_log(location, error.reason, error.detail))

    def require_questions(self) -> None:
        if not self.questions:
            advice = "Give one prompt a line, or rows with turns, prompt or messages."
            raise UserError(" ".join([f"{self.path} holds no questions.", *self.dropped_notes(), advice]))

    def dropped_notes(self) -> list[str]:
        return [
            f"Rows of the prompts that are left out ({reason}): {count:,}, first at {self._examples[reason]}."
            for reason, count in self.dropped.items()
        ]

    def notes(self) -> list[str]:
        unread = [f"Not read from the prompts: {listed_counts(self.unread)}."] if self.unread else []
        return [*self.dropped_notes(), *self.remarks, *unread]


def read_questions(path: str, images: ImageReader | None = None) -> QuestionFile:
    """Read questions from any source of conversations, or from text with one prompt a line.

    Bad rows are counted. So are rows with images, unless `images` reads those.
    """
    source = find_files(Source(path=path), "eval_path")
    found = QuestionFile(path, remarks=[source.describe_other_splits()] if source.other_splits else [])
    records = (
        (file, record)
        for file, origin in source.origins.items()
        for record in read_records(file, source.source, expect_prompts=True, origin=origin)
    )
    noted: dict[str, int] = {}
    for number, (file, record) in enumerate(records, 1):
        location = _without_folder(record, file)
        try:
            row = record.row(images)
            question, read = _question(record, row, number, location)
        except BadRow as error:
            found.drop(location, error)
            continue
        found.questions.append(question)
        count_unread(found.unread, (name for name in row.unread if name not in read))
        count_unread(noted, row.notes)
    found.remarks += [f"{note}: {count:,}." for note, count in noted.items()]
    found.require_questions()
    return found


def _without_folder(record: Record, file: Path) -> str:
    """Return the row's location without its folder.

    A report may be published, so its notes name no folder.
    """
    return f"{file.name}, {record.location.rpartition(', ')[2]}"


def _question(
    record: Record, row: Row, number: int, location: str
) -> tuple[Question, tuple[str | None, ...]]:
    """Return the row's question, and the columns that were read besides the conversation."""
    content = row.content
    if isinstance(content, RenderedText) and content.text.strip():
        content = Conversation((Message("user", content.text),), may_be_rendered=True)
    if not isinstance(content, Conversation) or not any(m.role == "user" for m in content.messages):
        raise BadRow("no question", "no message from a user")
    value = record.value()
    columns = fields(value, "a row") if isinstance(value, dict) else {}
    id_key = first_key(columns, _ID_KEYS)
    question_id = text(columns[id_key] if id_key else number, "the id")
    category = text(columns.get("category", "general"), "the category")
    prompts = _prompts((with_fixed_history(content) if content.served.is_request else content).messages)
    question = Question(
        question_id, category, prompts, content.tools, content.may_be_rendered, location, content
    )
    return question, (id_key, "category")


def _prompts(messages: Sequence[Message]) -> tuple[tuple[Message, ...], ...]:
    """Return the messages before each answer.

    The model's own answers take the place of the recorded ones, turn by turn.
    A tool's result fits only the recorded call. So a conversation with any is one prompt: all of it, up to
    its last result or user's message.
    """
    end = max(index for index, message in enumerate(messages) if message.role in ("user", "tool")) + 1
    if any(message.role == "tool" for message in messages):
        return (tuple(messages[:end]),)
    only_questions = all(message.role != "assistant" for message in messages)
    prompts: list[tuple[Message, ...]] = []
    waiting: list[Message] = []
    for message in messages[:end]:
        is_asked = any(earlier.role == "user" for earlier in waiting)
        is_replaced = message.role == "assistant" and not message.context_only
        if is_asked and (is_replaced or (only_questions and message.role == "user")):
            prompts.append(tuple(waiting))
            waiting = []
        if not (is_replaced and prompts):  # a greeting before the first question stays
            waiting.append(message)
    return (*prompts, tuple(waiting))
