"""Finding a request, its tools and its response by their shapes, under names that we do not know."""

from contextlib import suppress
from typing import Any

from eagle3_mla.data.conversations.columns import RowColumns
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.message_forms import is_message, role_in
from eagle3_mla.data.conversations.tools import read_tools
from eagle3_mla.data.conversations.values import brief
from eagle3_mla.data.rows.responses import read_response
from eagle3_mla.recipe.data import RowFormat

_TOOLS_ENDINGS = ("tools", "functions", "tool_definitions", "tool.definitions")
_REPLY_WORDS = ("response", "output", "completion")
_NOT_THE_REPLY = ("rejected", "expected", "reference", "format", "schema")


def find_messages(row: RowColumns, row_format: RowFormat) -> str | None:
    """Return the column that lists messages, of which one is the user's."""
    found = {
        name: value
        for name, value in row.nested()
        if isinstance(value, list) and "rejected" not in name and _has_question(value, row_format)
    }
    first = next(iter(found), None)
    if first and any(value != found[first] for value in found.values()):
        problem = f"the columns {brief(list(found))} each hold messages; name one in data.columns.messages"
        raise BadRow("unknown shape", problem)
    return first


def find_response(row: RowColumns, row_format: RowFormat) -> str | None:
    """Return the column that holds an API's response. A bare message counts only under a reply's name."""
    for name, value in row.nested():
        if any(word in name for word in _NOT_THE_REPLY):
            continue
        is_named = any(word in name for word in _REPLY_WORDS)
        if is_named and isinstance(value, list) and value and role_in(value[0], row_format) == "assistant":
            return name
        with suppress(BadRow):  # the row then has no reply
            if (response := read_response(value)) and (is_named or response.finish_reason is not None):
                return name
    return None


def find_tools(row: RowColumns) -> str | None:
    """Return the column that defines tools. Metadata may hold anything under such a name."""
    for name, value in row.nested():
        with suppress(BadRow):
            if name.endswith(_TOOLS_ENDINGS) and read_tools(value, []):
                return name
    return None


def _has_question(entries: list[Any], row_format: RowFormat) -> bool:
    return any(role_in(entry, row_format) == "user" and is_message(entry, row_format) for entry in entries)
