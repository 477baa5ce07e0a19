"""A message's content when it is a list of parts or blocks: text, reasoning, tool calls and their results."""

from dataclasses import dataclass, field
from typing import Any

from eagle3_mla.data.conversations.conversation import BadRow, Message, ToolCall
from eagle3_mla.data.conversations.tools import CALL_ID_KEYS, is_sent_call, read_calls
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_value,
    json_text,
    optional_text,
    plain_keys,
    plain_name,
    text,
)

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thinking_content")
MEDIA = "has images or other media"
MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios", "pixel_values")
_MEDIA_WORDS = (*MEDIA_KEYS, "file", "document", "inline_data", "inlinedata", "file_data", "filedata")
_TEXT_KINDS = ("text", "input_text", "output_text")
_RESULT_PARTS = (*_TEXT_KINDS, "image", "image_url", "input_image", "audio", "video")
_MEDIA_KINDS = ("blob", "uri")
_REASONING_KINDS = (*REASONING_KEYS, "reasoning_text", "think")
_CALL_KINDS = ("tool_use", "tool_call", "toolcall")
_RESULT_KINDS = ("tool_result", "tool_call_response")
_CALL_HOLDERS = ("functioncall", "function_call", "tooluse")  # the keys of parts that have no type
_RESULT_HOLDERS = ("functionresponse", "function_response", "toolresult")
_RESULT_KEYS = ("content", "response", "result", "output")


@dataclass
class Content:
    text: str = ""
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: list[Message] = field(default_factory=list)  # some APIs put them in a user's message
    unread: list[str] = field(default_factory=list)


def read_content(value: Any) -> Content:
    if not isinstance(value, (list, dict)):
        return Content(optional_text(value, "a message's content") or "")
    content = Content()
    texts = []
    thoughts = []
    for entry in value if isinstance(value, list) else [value]:
        part = {"text": entry} if isinstance(entry, str) else fields(entry, "a content part")
        kind = plain_name(part.get("type", "text"))
        if kind in _MEDIA_KINDS or any(word in kind or word in part for word in _MEDIA_WORDS):
            raise BadRow(MEDIA)
        if kind in _REASONING_KINDS or part.get("thought") is True:
            thought = first_value(part, (kind, "text", "content", "reasoning"))
            thoughts.append(read_content(thought).text)
        elif kind == "redacted_thinking":
            content.unread.append("encrypted reasoning")
        elif call := (part if kind in _CALL_KINDS else first_value(part, _CALL_HOLDERS)):
            content.calls += read_calls(call)
        elif result := (part if kind in _RESULT_KINDS else first_value(part, _RESULT_HOLDERS)):
            content.results.append(read_result_part(result))
            content.unread += ["is_error in a tool's result"] if part.get("is_error") else []
        elif kind == "refusal":
            texts.append(text(part.get(kind, ""), "a refusal"))
        elif kind in _TEXT_KINDS and (key := _text_key(part)):
            texts.append(text(part.get(key, ""), "a content part"))
            content.unread += [f"{other} in a content part" for other in part if other not in ("type", key)]
        else:
            raise BadRow("unknown content part", brief(entry))
    content.text = "".join(texts)
    content.reasoning = "".join(thoughts)
    return content


def read_result_part(value: Any) -> Message:
    result = fields(value, "a tool's result")
    return Message(
        "tool",
        read_result(first_value(result, _RESULT_KEYS)),
        tool_call_id=optional_text(first_value(result, CALL_ID_KEYS), "a call's id"),
        name=None if "type" in result else optional_text(result.get("name"), "a call's name"),
    )


def read_result(value: Any) -> str:
    """Return a tool's result as text. It may be text, content parts, or any other JSON."""
    if isinstance(value, dict) and value.keys() == {"type", "value"} and value["type"] in ("text", "json"):
        value = value["value"]
    is_parts = isinstance(value, list) and all(
        type(part) is dict and part.get("type") in _RESULT_PARTS for part in value
    )
    if is_parts or isinstance(value, str | None):
        return read_content(value).text
    return json_text(value, "a tool's result")


def holds_results(value: Any) -> bool:
    """Return whether a tool's message has a part for each result, and so is no result itself."""
    parts = list(map(plain_keys, value)) if isinstance(value, list) else []
    return bool(parts) and all(
        plain_name(part.get("type")) in _RESULT_KINDS or first_value(part, _RESULT_HOLDERS) for part in parts
    )


def is_typed_part(value: Any) -> bool:
    """Return whether this has just the shape that an API gives a part of a reply."""
    part = plain_keys(value)
    kind = plain_name(part.get("type"))
    if kind in _TEXT_KINDS:
        return "text" in part and part.keys() <= {"type", "text", "citations", "annotations"}
    return is_sent_call(part) or (kind in _REASONING_KINDS and bool(part.keys() & {kind, "text"}))


def _text_key(part: dict[str, Any]) -> str | None:
    if "text" in part or part.keys() <= {"type"}:
        return "text"
    return "content" if part.keys() >= {"type", "content"} else None
