"""A message's content when it is a list of parts or blocks: text, reasoning, tool calls and their results."""

from dataclasses import dataclass, field
from typing import Any

from eagle3_mla.data.conversations.conversation import BadRow, Message, ToolCall
from eagle3_mla.data.conversations.tools import read_calls
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_value,
    json_text,
    optional_text,
    plain_name,
    text,
)

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thinking_content")
MEDIA = "has images or other media"
MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios", "pixel_values")
_MEDIA_WORDS = (*MEDIA_KEYS, "file", "document", "inline_data", "inlinedata", "file_data", "filedata")
_TEXT_KINDS = ("text", "input_text", "output_text")
_RESULT_PARTS = (*_TEXT_KINDS, "image", "image_url", "input_image", "audio", "video")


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
    content, texts, thoughts = Content(), [], []
    for entry in value if isinstance(value, list) else [value]:
        part = {"text": entry} if isinstance(entry, str) else fields(entry, "a content part")
        kind = plain_name(part.get("type", "text"))
        if any(word in kind or word in part for word in _MEDIA_WORDS):
            raise BadRow(MEDIA)
        if kind in (*REASONING_KEYS, "reasoning_text") or part.get("thought") is True:
            thoughts.append(text(part.get(kind, part.get("text", "")), "reasoning"))
        elif kind == "redacted_thinking":
            content.unread.append("encrypted reasoning")
        elif call := (entry if kind == "tool_use" else first_value(part, ("functioncall", "function_call"))):
            content.calls += read_calls(call)
        elif kind == "tool_result":
            call_id = optional_text(part.get("tool_use_id"), "a call's id")
            content.results.append(Message("tool", read_result(part.get("content")), tool_call_id=call_id))
            content.unread += ["is_error in a tool's result"] if part.get("is_error") else []
        elif result := first_value(part, ("functionresponse", "function_response")):
            result = fields(result, "a tool's result")
            name, call_id = (optional_text(result.get(key), f"a call's {key}") for key in ("name", "id"))
            answer = read_result(result.get("response"))
            content.results.append(Message("tool", answer, tool_call_id=call_id, name=name))
        elif kind == "refusal":
            texts.append(text(part.get(kind, ""), "a refusal"))
        elif kind in _TEXT_KINDS and ("text" in part or set(part) <= {"type"}):
            texts.append(text(part.get("text", ""), "a content part"))
            content.unread += [f"{key} in a content part" for key in part if key not in ("type", "text")]
        else:
            raise BadRow("unknown content part", brief(entry))
    content.text, content.reasoning = "".join(texts), "".join(thoughts)
    return content


def read_result(value: Any) -> str:
    """A tool's result is text, content parts, or any other JSON, which is written out."""
    is_parts = isinstance(value, list) and all(
        type(part) is dict and part.get("type") in _RESULT_PARTS for part in value
    )
    if is_parts or isinstance(value, str | None):
        return read_content(value).text
    return json_text(value, "a tool's result")
