"""Telling an API's traffic from a model's words, also where its API is unknown or the log begins midway."""

import re

from eagle3_mla.data.conversations.content_parts import is_typed_part
from eagle3_mla.data.conversations.values import parse_embedded

_JSON_START = re.compile(r'\s*+(?:[\[{]|"[\[{]|"(?:data|event):|\w:["{]|HTTP/\d)')
_PROTOCOL_KEY = re.compile(
    r"""\b(?:finish_reason|finishReason|stop_reason|stopReason|stop_type|contentBlockDelta)\\?["']:
    | "event_type":\s*"text-generation"
    | "choices":\s*\[\s*\{(?:"index":\s*\d+,\s*)?"(?:delta|message)":\s*\{""",
    re.VERBOSE,
)
_EVENT_LINE = re.compile(r'^data: ?\{".*', re.MULTILINE)
_CHUNK_KEY = re.compile(r'"(?:delta|choices|candidates)":')
_ERROR_TEXT = re.compile(
    r"""\s*+(?:Error\ code:\ [45]\d\d\ -
    | (?:<!DOCTYPE\ html>\s*+)?<html>\s*+<head>\s*+<title>[45]\d\d\ )""",
    re.VERBOSE,
)


def is_protocol_text(text: str) -> bool:
    """Return whether text is JSON with keys that only APIs write, or is mostly a stream's events.

    An answer that explains an API has prose or a code fence around its examples.
    """
    if _JSON_START.match(text) and _PROTOCOL_KEY.search(text):
        return True
    if "data:" not in text or "```" in text:
        return False
    events = _EVENT_LINE.findall(text)
    return 2 * sum(map(len, events)) > len(text) and any(map(_CHUNK_KEY.search, events))


def is_list_of_parts(text: str) -> bool:
    """Return whether text is a list of calls or content parts, as an API sends them."""
    parts = parse_embedded(text) if text.startswith("[") else None
    return isinstance(parts, list) and bool(parts) and all(map(is_typed_part, parts))


def is_error_body(text: str) -> bool:
    """Return whether the body of a logged response is a server's, a proxy's or a client library's error."""
    body = parse_embedded(text)
    return list(body) in (["error"], ["detail"]) if isinstance(body, dict) else bool(_ERROR_TEXT.match(text))
