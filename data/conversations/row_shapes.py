"""Recognising a row by its columns."""

from typing import Any

from eagle3_mla.console import printable
from eagle3_mla.data.conversations.conversation import (
    UNANSWERED,
    BadRow,
    Conversation,
    Message,
    Rendered,
    Row,
    Tokenized,
)
from eagle3_mla.data.conversations.messages import MEDIA, MEDIA_KEYS, REASONING_KEYS, ROLE_KEYS, read_messages
from eagle3_mla.data.conversations.tools import lift_hermes_calls, read_tools
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_key,
    first_value,
    optional_text,
    plain_name,
    structure,
    text,
    whole_numbers,
)
from eagle3_mla.recipe.data import RowFormat

# In each list, the first key that a row has is the one that is read.
_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
_PROMPTS = ("instruction", "prompt", "question", "problem", "query", "input", "message_1")
_ANSWERS = ("completion", "response", "output", "solution", "answer", "message_2", "chosen")
_FINAL_REPLIES = (
    "completion",
    "response",
    "output",
    "chosen",
)  # beside messages, `answer` is often for grading
_MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
_IGNORED_LABEL = -100
KNOWN_COLUMNS = (*_MESSAGES, *_PROMPTS, "turns", "text", "input_ids")


def read_row(value: Any, row_format: RowFormat) -> Row:
    row = fields({"messages": value} if isinstance(value, list) else value, "a row")
    if any(row.get(key) for key in MEDIA_KEYS):
        raise BadRow(MEDIA)
    if UNANSWERED in row:
        failure = fields(row[UNANSWERED], UNANSWERED)
        reason, detail = (printable(failure.get(key, "")) for key in ("reason", "detail"))
        raise BadRow(reason or "no answer", f"from {printable(row.get('source'))}: {detail}".rstrip(": "))
    columns = row_format.columns
    if key := first_key(row, [columns.messages]):
        return _listed_messages(key, row, row_format)
    if key := first_key(row, [columns.prompt]):
        return _pair(key, row, row_format)
    if key := first_key(row, [columns.text]):
        return Row(key, Rendered(text(row[key], key)))
    if mapped := columns.messages or columns.prompt or columns.text:
        raise BadRow("unknown shape", f"data.columns names {mapped!r}, but the row has {_listed(row)}")
    if "input_ids" in row and (key := first_key(row, _MASKS)):
        return Row(f"input_ids, {key}", _tokenized(row, key))
    if key := first_key(row, _MESSAGES):
        return _listed_messages(key, row, row_format)
    if "turns" in row and not isinstance(row["turns"], int):
        return _conversation("turns", _turns(row["turns"], row_format), row, row_format)
    has_answer = first_key(row, (columns.answer, *_ANSWERS))
    if (key := first_key(row, _PROMPTS)) and (has_answer or "text" not in row):
        return _pair(key, row, row_format)
    if "text" in row:
        return Row("text", Rendered(text(row["text"], "text")))
    if "input_ids" in row:
        raise BadRow("unknown shape", "input_ids needs a loss_mask beside it")
    raise BadRow("unknown shape", f"the row has {_listed(row)}; name its parts in data.columns")


def _listed(row: dict[str, Any]) -> str:
    return f"the columns {brief(list(row))}" if row else "no values"


def _conversation(shape: str, messages: list[Message], row: dict[str, Any], row_format: RowFormat) -> Row:
    columns = row_format.columns
    system = first_value(row, (columns.system, "system", "system_prompt", "system_message"))
    if system is not None and not any(message.role == "system" for message in messages):
        messages = [*read_messages([{"role": "system", "content": system}], row_format), *messages]
    if not messages:
        raise BadRow("no messages")
    if any(message.role == "user" and not message.content.strip() for message in messages):
        raise BadRow("empty question", "a user's message has no text")
    tools = read_tools(first_value(row, (columns.tools, "tools", "functions")))
    if tools or any(message.role == "tool" for message in messages):
        messages = lift_hermes_calls(messages)
    may_be_rendered = shape == "prompt, completion" and len(messages) == 2
    return Row(shape, Conversation(tuple(messages), tools, may_be_rendered))


def _listed_messages(key: str, row: dict[str, Any], row_format: RowFormat) -> Row:
    """If the messages end with a user or a tool, the last reply may be in a column of its own."""
    messages = read_messages(row[key], row_format)
    answer_key = first_key(row, [row_format.columns.answer] if row_format.columns.answer else _FINAL_REPLIES)
    if answer_key and messages and messages[-1].role in ("user", "tool"):
        key, messages = f"{key}, {answer_key}", _with_answer(messages, answer_key, row, row_format)
    return _conversation(key, messages, row, row_format)


def _pair(prompt_key: str, row: dict[str, Any], row_format: RowFormat) -> Row:
    keys, prompt = [prompt_key], row[prompt_key]
    if prompt_key == "instruction" and (context_key := first_key(row, ("input", "context"))):
        keys.append(context_key)
        prompt = f"{text(prompt, prompt_key)}\n\n{text(row[context_key], context_key)}"
    messages = _message_list(prompt, row_format) or read_messages(
        [{"role": "user", "content": prompt}], row_format
    )
    if answer_key := first_key(row, [row_format.columns.answer] if row_format.columns.answer else _ANSWERS):
        keys.append(answer_key)
        messages = _with_answer(messages, answer_key, row, row_format)
    if earlier := _history(row.get("history"), row_format):
        keys, messages = ["history", *keys], earlier + messages
    return _conversation(", ".join(keys), messages, row, row_format)


def _with_answer(
    messages: list[Message], key: str, row: dict[str, Any], row_format: RowFormat
) -> list[Message]:
    """Append the answer column. If it holds the whole conversation, prompt included, use it alone."""
    reasoning = first_value(row, (row_format.columns.reasoning, *REASONING_KEYS))
    reply = {
        "role": "assistant",
        "content": row[key],
        # Nemotron's `reasoning` column holds "on" or "off", not the reasoning.
        "reasoning": reasoning if isinstance(reasoning, str) and reasoning not in ("on", "off") else None,
        "finish_reason": row.get("finish_reason"),
    }
    answers = _message_list(row[key], row_format) or read_messages([reply], row_format)
    repeats_prompt = answers[: len(messages)] == messages
    return answers if repeats_prompt else messages + answers


def _history(value: Any, row_format: RowFormat) -> list[Message]:
    """The turns before an Alpaca row's: messages, or pairs of a question and its answer."""
    turns = structure(value) if isinstance(value, str) and value.startswith("[[") else value
    if messages := _message_list(turns, row_format):
        return messages
    if not (isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns)):
        return []  # a column of that name may hold anything
    spoken = (turn for pair in turns for turn in zip(("user", "assistant"), pair, strict=True))
    return read_messages([{"role": role, "content": content} for role, content in spoken], row_format)


def _message_list(value: Any, row_format: RowFormat) -> list[Message]:
    """The messages in a column that may hold either text or messages; none if it holds text."""
    if isinstance(value, str) and value.startswith("[{"):
        try:
            value = structure(value)
        except BadRow:
            return []
    entries = value if isinstance(value, list) else [value]
    keys = [plain_name(key) for key in entries[0]] if entries and isinstance(entries[0], dict) else []
    has_speaker = first_key(dict.fromkeys(keys), (row_format.columns.role, *ROLE_KEYS))
    return read_messages(entries, row_format) if has_speaker else []


def _turns(value: Any, row_format: RowFormat) -> list[Message]:
    turns = structure(value) if isinstance(value, str) and value.startswith("[") else value
    turns = turns if isinstance(turns, list) else [turns]
    return _message_list(turns, row_format) or read_messages(
        [{"role": "user", "content": turn} for turn in turns], row_format
    )


def _tokenized(row: dict[str, Any], mask_key: str) -> Tokenized:
    ids, values = whole_numbers(row["input_ids"], "input_ids"), whole_numbers(row[mask_key], mask_key)
    if len(ids) != len(values):
        raise BadRow("malformed tokens", f"{len(ids)} input_ids, but {len(values)} values in {mask_key}")
    if mask_key != "labels" and not set(values) <= {0, 1}:
        raise BadRow("malformed tokens", f"{mask_key} may hold only 0 and 1")
    unsupervised = _IGNORED_LABEL if mask_key == "labels" else 0
    conversation_id = optional_text(first_value(row, ("conversation_id", "primary_id")), "an id")
    return Tokenized(ids, tuple(value != unsupervised for value in values), conversation_id)
