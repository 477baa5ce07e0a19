"""The questions that a head is evaluated on."""

from dataclasses import dataclass

from eagle3_mla.data.conversations.conversation import BadRow, Conversation, Rendered
from eagle3_mla.data.conversations.values import fields, first_value, text
from eagle3_mla.data.sources.finding import find_files
from eagle3_mla.data.sources.records import Record, read_records
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import Source


@dataclass(frozen=True)
class Question:
    id: str
    category: str
    turns: tuple[str, ...]
    system: str | None = None


def read_questions(path: str) -> list[Question]:
    """The user's turns from any source of conversations, or from text with one prompt a line."""
    source = find_files(Source(path=path))
    questions: list[Question] = []
    for file in source.files:
        for record in read_records(file, source.source, expect_prompts=True):
            try:
                questions.append(_question(record, len(questions) + 1))
            except BadRow as error:
                raise UserError(
                    f"{record.place} holds no question ({error}). A row needs turns, prompt or messages."
                ) from error
    if not questions:
        raise UserError(f"{path} holds no questions. Give one prompt a line, or rows with turns or messages.")
    return questions


def _question(record: Record, number: int) -> Question:
    value, content = record.value(), record.row().content
    system = None
    if isinstance(content, Conversation):
        turns = tuple(message.content for message in content.messages if message.role == "user")
        system = "\n\n".join(m.content for m in content.messages if m.role == "system") or None
    else:
        turns = (content.text,) if isinstance(content, Rendered) else ()
    if not turns or not all(turn.strip() for turn in turns):
        raise BadRow("a user's turn is missing or empty")
    row = fields(value, "a row") if isinstance(value, dict) else {}
    given_id = first_value(row, ("question_id", "id", "prompt_id", "uuid"))
    question_id = text(number if given_id is None else given_id, "the id")
    return Question(question_id, text(row.get("category", "general"), "the category"), turns, system)
