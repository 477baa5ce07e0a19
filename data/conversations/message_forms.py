"""Recognising a message by its shape: who speaks, and which key wraps it."""

from typing import Any

from eagle3_mla.data.conversations.values import first_key, first_value, plain_keys, plain_name
from eagle3_mla.recipe.data import Role, RowFormat

ROLE_KEYS = ("role", "from", "speaker")
CONTENT_KEYS = ("content", "value", "text", "parts", "message")
CALL_KEYS = ("tool_calls", "function_call", "toolcalls")
CALLING_SPEAKERS = ("function_call", "tool_call")
REPLY_ID = "reply_id"  # the key under which `unwrap_message` gives what the pieces of one reply share
_SPEAKERS: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer", "_system_prompt"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", *CALLING_SPEAKERS),
    "tool": (
        *("tool", "function", "observation", "ipython"),
        *("tool_response", "function_response", "tool_result", "toolresult"),
    ),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
_SPEAKER_TYPES = ("system", "human", "user", "ai", "assistant", "tool")
_WRAPPERS = ("message", "payload", "item", "data", "kwargs")
# The Responses API's items have no role.
_CALL_ITEMS = ("function_call", "custom_tool_call", "computer_call")
_ITEMS = ("reasoning", *_CALL_ITEMS, *(f"{call}_output" for call in _CALL_ITEMS))


def unwrap_message(value: Any, row_format: RowFormat) -> Any:
    """Return the message in `value` with its speaker under a role's key, or `value` if it holds none."""
    outer = plain_keys(value)
    if item_kind(value):
        return value
    if _speaker(outer, row_format) is not None:
        inner = plain_keys(outer.get("message"))
        return outer | inner | {"message": None} if "content" in inner else value
    for key in _WRAPPERS:
        inner = plain_keys(outer.get(key))
        if item_kind(inner) or _is_unknown_call(inner):
            return inner
        if _speaker(inner, row_format) is not None:
            return inner | {REPLY_ID: inner.get("id"), "id": None}
        if "content" in inner and (speaker := _implied_speaker(inner) or _implied_speaker(outer)):
            return inner | {"role": speaker}
    if outer.keys() & {"content", "message"} and (speaker := _implied_speaker(outer)):
        return outer | {"role": speaker, "source": None}
    return value


def role_of(speaker: Any, row_format: RowFormat) -> Role | None:
    mapped = {plain_name(name): role for name, role in row_format.speakers.items()}
    return mapped.get(plain_name(speaker)) or _ROLES.get(plain_name(speaker))


def role_in(value: Any, row_format: RowFormat) -> Role | None:
    """Return the role of a message with a known speaker, or else None."""
    message = unwrap_message(value, row_format)
    if kind := item_kind(message):
        return "tool" if kind.endswith("_output") else "assistant"
    return role_of(_speaker(plain_keys(message), row_format), row_format)


def has_speaker(value: Any, row_format: RowFormat) -> bool:
    message = unwrap_message(value, row_format)
    return bool(item_kind(message)) or _speaker(plain_keys(message), row_format) is not None


def is_message(value: Any, row_format: RowFormat) -> bool:
    """Return whether `value` has a speaker and something to say, unlike `{"name": "Ann", "role": "chef"}`."""
    message = unwrap_message(value, row_format)
    said = first_key(plain_keys(message), (row_format.columns.content, *CONTENT_KEYS, *CALL_KEYS))
    return bool(item_kind(message) or (said and has_speaker(message, row_format)))


def is_bookkeeping(message: Any, row_format: RowFormat) -> bool:
    """Return whether this is an agent's note to itself, which has a role but was never sent to the model."""
    speaker = plain_name(_speaker(plain_keys(message), row_format))
    return (speaker.startswith("_") or speaker == "exit") and not role_of(speaker, row_format)


def is_turn(event: Any, row_format: RowFormat) -> bool:
    """Return whether an unwrapped event was part of what the model saw or wrote, be it unreadable."""
    if has_speaker(event, row_format):
        return not is_bookkeeping(event, row_format)
    entries = plain_keys(event)
    lacks_speaker = "type" not in entries and first_key(entries, (row_format.columns.content, *CONTENT_KEYS))
    return bool(lacks_speaker) or _is_unknown_call(event)


def item_kind(value: Any) -> str | None:
    is_item = isinstance(value, dict) and value.get("type") in _ITEMS and not value.get("role")
    return value["type"] if is_item and not value.get("from") else None


def _is_unknown_call(value: Any) -> bool:
    """Return whether this is an item that the model wrote or saw, and that cannot be read."""
    kind = value.get("type") if isinstance(value, dict) else None
    return isinstance(kind, str) and kind.endswith(("_call", "_call_output")) and kind not in _ITEMS


def _speaker(entries: dict[str, Any], row_format: RowFormat) -> Any:
    return first_value(entries, (row_format.columns.role, *ROLE_KEYS))


def _implied_speaker(entries: dict[str, Any]) -> str | None:
    """Return the speaker that a type, a class's path or a step's source names."""
    if entries.keys() >= {"source", "message"} and "type" not in entries:
        return "assistant" if plain_name(entries["source"]) == "agent" else str(entries["source"])
    if "subtype" in entries or "level" in entries:  # a notice that an agent shows its user
        return None
    path = entries.get("id")
    kind = plain_name(path[-1] if isinstance(path, list) and path else entries.get("type"))
    kind = kind.removesuffix("messagechunk").removesuffix("message")
    return kind if kind in _SPEAKER_TYPES else None
