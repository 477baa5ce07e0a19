"""One row while it is read: its columns, the messages in them, and what the report will say of it."""

from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.columns import RowColumns
from eagle3_mla.data.conversations.conversation import (
    Message,
)
from eagle3_mla.data.conversations.finish_reasons import FINISH_HOLDERS, FINISH_KEYS, is_cut_off
from eagle3_mla.data.conversations.message_forms import has_speaker, is_message, role_in
from eagle3_mla.data.conversations.messages import read_messages
from eagle3_mla.data.conversations.tools import definition_in
from eagle3_mla.data.conversations.values import (
    parse_embedded,
    parse_structure,
)
from eagle3_mla.data.rows.responses import read_response
from eagle3_mla.data.rows.streams import is_event_stream
from eagle3_mla.recipe.data import RowFormat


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
        return [each for message in read_messages(value, self.format) for each in self._parse_stream(message)]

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
        if messages and is_cut_off(response.finish_reason or self.finish_reason(key)):
            messages[-1] = replace(messages[-1], cut_off=True)
        return messages

    def finish_reason(self, key: str) -> Any:
        """Return the finish reason of the nearest object around the answer's column `key`."""
        around = (key[: index + 1] for index in reversed(range(len(key))) if key[index] == ".")
        holders = ("", *(f"{holder}." for holder in FINISH_HOLDERS))
        names = (
            self.row.find(FINISH_KEYS, inside + holder) for inside in (*around, "") for holder in holders
        )
        return self.row.take(next(filter(None, names), None))

    def _parse_stream(self, message: Message) -> list[Message]:
        """Return the reply in an event stream that a logger has stored as a message's text."""
        if message.role == "assistant" and is_event_stream(message.content):
            return self.response("a message", message.content)
        return [message]
