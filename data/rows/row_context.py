"""One row while it is read: its columns, the messages in them, and what the report will say of it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.columns import RowColumns
from eagle3_mla.data.conversations.conversation import THINK_CLOSE, BadRow, Message
from eagle3_mla.data.conversations.finish_reasons import (
    FINISH_HOLDERS,
    FINISH_KEYS,
    NOT_REPORTED,
)
from eagle3_mla.data.conversations.message_forms import has_speaker, is_message, role_in
from eagle3_mla.data.conversations.messages import read_messages, with_finish_reason
from eagle3_mla.data.conversations.tools import definition_in
from eagle3_mla.data.conversations.values import (
    parse_embedded,
    parse_structure,
)
from eagle3_mla.data.rows.protocol_text import is_list_of_parts, is_protocol_text
from eagle3_mla.data.rows.responses import read_response
from eagle3_mla.data.rows.streams import is_event_stream
from eagle3_mla.recipe.data import RowFormat

_FINISH_HOLDERS = (*FINISH_HOLDERS, "metadata")
_FINISH_COLUMNS = (*FINISH_KEYS, "finish_reasons", "response.finish_reasons")  # the last two in traces


class RowContext:
    def __init__(self, row: RowColumns, row_format: RowFormat) -> None:
        self.row = row
        self.format = row_format
        self.mapped = row_format.columns
        self.shape: list[str] = []
        self.unread: list[str] = []  # parts of columns that were read
        self.notes: list[str] = []
        self.listed_tools: list[dict[str, Any]] = []  # definitions among the messages

    def main(self, key: str) -> Any:
        """Read a column that the report names as part of the row's shape."""
        self.shape.append(key)
        return self.row.take(key)

    def find_near(self, key: str, mapped: str | None, names: tuple[str, ...]) -> str | None:
        """Return the mapped column, or else one of `names` in the request that holds `key` or the row."""
        inside = key[: key.rfind(".") + 1]
        return self.row.find([mapped]) or self.row.find(names, inside) or self.row.find(names)

    def read_messages(self, value: Any) -> list[Message]:
        entries = parse_structure(value)
        if isinstance(entries, list):
            definitions = list(map(definition_in, entries))
            self.listed_tools += filter(None, definitions)
            value = [entry for entry, found in zip(entries, definitions, strict=True) if not found]
        return [each for message in read_messages(value, self.format) for each in self._unwrapped(message)]

    def message_list(self, value: Any) -> list[Message]:
        """Return the messages in a column that may hold either text or messages; none if it holds text."""
        if isinstance(value, str):
            entries = parse_embedded(value)
            entries = [entries] if isinstance(entries, dict) else entries
            found = self.is_message_list(entries) and any(role_in(e, self.format) for e in entries)
        else:
            entries = value if isinstance(value, list) else [value]
            found = bool(entries) and has_speaker(entries[0], self.format)
        return self.read_messages(entries) if found else []

    def is_message_list(self, value: Any) -> bool:
        return isinstance(value, list) and any(is_message(entry, self.format) for entry in value[:1])

    def messages_from_turns(self, turns: list[tuple[str, Any]]) -> list[Message]:
        return read_messages([{"role": role, "content": content} for role, content in turns], self.format)

    def response(self, key: str, value: Any) -> list[Message]:
        if not (response := read_response(value)):
            return []
        self.unread += [f"{key}.{name}" for name in response.unread]
        messages = read_messages(response.messages, self.format)
        reason = response.finish_reason or self.finish_reason(key)
        if not reason and response.reports_end:
            reason = NOT_REPORTED
        return [*messages[:-1], with_finish_reason(messages[-1], reason)] if messages else []

    def finish_reason(self, key: str) -> Any:
        """Return the finish reason of the nearest object around the answer's column `key`."""
        around = (key[: index + 1] for index in reversed(range(len(key))) if key[index] == ".")
        is_flattened = any("." in name for name in self.row.top)
        for inside in (*around, ""):
            holders = (f"{name}." for name in _FINISH_HOLDERS if is_flattened or self.row.peek(inside + name))
            for holder in ("", *holders):
                with suppress(BadRow):  # an object with ambiguous keys is not searched
                    if name := self.row.find(_FINISH_COLUMNS, inside + holder):
                        return self.row.take(name)
        return None

    def _unwrapped(self, message: Message) -> list[Message]:
        """Return the reply in a response or a stream that a logger has stored as a message's text."""
        if message.role != "assistant":
            return [message]
        stored = message.content
        if message.reasoning and _is_response(message.reasoning):  # it was split at the reply's think tag
            stored = message.reasoning + THINK_CLOSE + message.content
        replies = self.response("a message", stored) if _is_response(stored) else []
        return [replace(reply, context_only=message.context_only) for reply in replies] or [message]


def _is_response(text: str) -> bool:
    return is_event_stream(text) or is_protocol_text(text) or is_list_of_parts(text)
