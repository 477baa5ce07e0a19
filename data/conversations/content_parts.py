"""A message's content when it is a list of parts or blocks: text, images, reasoning, calls and results."""

from dataclasses import dataclass, field
from typing import Any

from eagle3_mla.data.conversations.conversation import BadRow, ImageReference, Message, Part, ToolCall
from eagle3_mla.data.conversations.tools import CALL_ID_KEYS, is_sent_call, read_calls
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_key,
    first_value,
    json_text,
    optional_text,
    parse_embedded,
    plain_keys,
    plain_name,
    text,
)

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thinking_content")
OTHER_MEDIA = "has video, audio or a document"
IMAGE_KEYS = ("image", "images", "image_url")
OTHER_MEDIA_KEYS = ("video", "videos", "audio", "audios", "pixel_values")
_FILE_HOLDERS = ("inline_data", "inlinedata", "file_data", "filedata", "file")
_MEDIA_WORDS = (*IMAGE_KEYS, *OTHER_MEDIA_KEYS, *_FILE_HOLDERS, "document")
_MIME_KEYS = ("mime_type", "mimetype", "media_type", "mediatype", "modality")
_BASE64_KEYS = ("bytes", "base64", "data", "content")
_SOURCE_KEYS = (
    *(*_BASE64_KEYS, *IMAGE_KEYS, *_FILE_HOLDERS, "image_urls", "image_pil", "source"),
    *("url", "uri", "file_uri", "fileuri", "path", "image_path"),
)
_PLACE_KEYS = {"type", "index", "text", "detail"}  # an image part with no others only marks a place
_TEXT_KINDS = ("text", "input_text", "output_text")
_RESULT_PARTS = (*_TEXT_KINDS, "image", "image_url", "input_image", "audio", "video")
_SCREENSHOT = "computer_screenshot"
_MEDIA_KINDS = ("blob", "uri", "media", _SCREENSHOT)
_REASONING_KINDS = (*REASONING_KEYS, "reasoning_text", "think")
_CALL_KINDS = ("tool_use", "tool_call", "toolcall")
_RESULT_KINDS = ("tool_result", "tool_call_response")
_CALL_HOLDERS = ("functioncall", "function_call", "tooluse")  # the keys of parts that have no type
_RESULT_HOLDERS = ("functionresponse", "function_response", "toolresult")
_RESULT_KEYS = ("content", "response", "result", "output")


@dataclass
class Content:
    parts: list[Part] = field(default_factory=list)  # text and images
    reasoning: str = ""
    calls: tuple[ToolCall, ...] = ()
    results: list[Message] = field(default_factory=list)  # some APIs put them in a user's message
    unread: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(part for part in self.parts if isinstance(part, str))

    @property
    def has_images(self) -> bool:
        return not all(isinstance(part, str) for part in self.parts)


def read_content(value: Any) -> Content:
    if not isinstance(value, (list, dict)):
        return Content([optional_text(value, "a message's content") or ""])
    content = Content()
    thoughts = []
    for entry in value if isinstance(value, list) else [value]:
        part = {"text": entry} if isinstance(entry, str) else fields(entry, "a content part")
        kind = plain_name(part.get("type", "text"))
        if kind in _MEDIA_KINDS or any(word in kind or word in part for word in _MEDIA_WORDS):
            content.parts += _media_part(kind, part)
        elif kind in _REASONING_KINDS or part.get("thought") is True:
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
            content.parts.append(text(part.get(kind, ""), "a refusal"))
        elif kind in _TEXT_KINDS and (key := _text_key(part)):
            content.parts.append(text(part.get(key, ""), "a content part"))
            content.unread += [f"{other} in a content part" for other in part if other not in ("type", key)]
        else:
            raise BadRow("unknown content part", brief(entry))
    content.reasoning = "".join(thoughts)
    return content


def image_references(value: Any, is_base64: bool = False) -> list[ImageReference]:
    """Return the images that a value gives: one or a list of them, bare or in any API's wrapping."""
    value = parse_embedded(value)
    if isinstance(value, list):
        return [each for entry in value if entry for each in image_references(entry, is_base64)]
    if isinstance(value, dict) and (key := first_key(given := fields(value, "an image"), _SOURCE_KEYS)):
        return image_references(given[key], key in _BASE64_KEYS)
    return [ImageReference(value, is_base64)]


def _media_part(kind: str, part: dict[str, Any]) -> list[Part]:
    if not _is_image(kind, part):
        raise BadRow(OTHER_MEDIA)
    if part.keys() <= _PLACE_KEYS:
        return [ImageReference(None, index=part["index"] if type(part.get("index")) is int else None)]
    caption = [text(part["text"], "a content part")] if kind == "text" and "text" in part else []
    return [*image_references(part), *caption]


def _is_image(kind: str, part: dict[str, Any]) -> bool:
    if kind == "image" or kind == _SCREENSHOT:
        return True
    inner = plain_keys(first_value(part, _FILE_HOLDERS))
    if media_type := first_value(part, _MIME_KEYS) or first_value(inner, _MIME_KEYS):
        return plain_name(media_type).startswith("image")
    return "image" in kind or first_key(part, IMAGE_KEYS) is not None


def read_result_part(value: Any) -> Message:
    result = fields(value, "a tool's result")
    parts = read_result(first_value(result, _RESULT_KEYS)).parts
    if isinstance(result.get("parts"), list):  # Gemini puts a result's media beside its JSON
        parts += read_content(result["parts"]).parts
    return Message(
        "tool",
        tool_call_id=optional_text(first_value(result, CALL_ID_KEYS), "a call's id"),
        name=None if "type" in result else optional_text(result.get("name"), "a call's name"),
    ).with_parts(parts)


def read_result(value: Any) -> Content:
    """Return a tool's result. It may be text, content parts, or any other JSON, which becomes text."""
    if isinstance(value, dict) and value.keys() == {"type", "value"} and value["type"] in ("text", "json"):
        value = value["value"]
    if parts := _parts_around_image(value):
        return read_content(parts)
    is_parts = isinstance(value, list) and all(
        type(part) is dict and part.get("type") in _RESULT_PARTS for part in value
    )
    if is_parts or isinstance(value, str | None):
        return Content(read_content(value).parts)
    return Content([json_text(value, "a tool's result")])


def _parts_around_image(result: Any) -> list[Any]:
    """Return a result's parts, if it has an image in an API's form. Other JSON may have an `image` too."""
    if isinstance(result, dict):
        result = result.get("content") or result.get("value") or [result]
    if not isinstance(result, list) or not any(map(_is_sent_image, result)):
        return []
    return [
        json_text(part["json"], "a tool's result") if list(plain_keys(part)) == ["json"] else part
        for part in result
    ]


def _is_sent_image(value: Any) -> bool:
    part = plain_keys(value)
    if "type" not in part:
        return plain_keys(part.get("image")).keys() == {"format", "source"}
    if part["type"] in (_SCREENSHOT, "input_image") or (part["type"] == "image_url" and "image_url" in part):
        return True
    has_data = "data" in part and plain_name(first_value(part, _MIME_KEYS)).startswith("image/")
    return has_data or (part["type"] == "image" and "type" in plain_keys(part.get("source")))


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
