"""The reply inside an API's response, as a gateway, a tracer or a request log records it."""

import re
from dataclasses import dataclass, replace
from typing import Any

from eagle3_mla.data.conversations.content_parts import is_typed_part
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.finish_reasons import FINISH_HOLDERS, FINISH_KEYS, finish_reason_in
from eagle3_mla.data.conversations.message_forms import CALL_KEYS, is_message, item_kind, role_in
from eagle3_mla.data.conversations.tools import is_sent_call
from eagle3_mla.data.conversations.values import (
    brief,
    first_key,
    first_value,
    parse_embedded,
    parse_json,
    plain_keys,
    plain_name,
)
from eagle3_mla.data.rows.placeholders import require_real_text
from eagle3_mla.data.rows.protocol_text import is_protocol_text
from eagle3_mla.data.rows.streams import FAILED, UNKNOWN_RESPONSE, chunks_in, first_of, is_chunk, join_chunks
from eagle3_mla.recipe.data import RowFormat

# A reply may itself be JSON, so text is taken for a response only if it has such keys as an API writes.
_RESPONSE_TEXT = re.compile(
    r"""\s*+(?:\[\s*+)?\{.{0,400}?(?:
    ["']object["']:\s*["'](?:chat\.completion|text_completion|response)
    | ["']choices["']:\s*\[\s*\{\s*["'](?:index|message|delta|finish_reason)["']
    | ["']candidates["']:\s*\[\s*\{\s*["']content["']
    | ["'](?:toolCallId|tool_calls)["']:
    | ["']id["']:\s*["'][\w.:-]*["'],\s*["']type["']:\s*["']function["']
    | (?<=\{)\s*["']role["']:\s*["']assistant["']
    | ["']type["']:\s*["']message(?:_start)?["'] )""",
    re.VERBOSE | re.DOTALL,
)
_WRAPPERS = ("body", "response", "output", "result", "data", "message")
_TEXT_KEYS = ("text", "generated_text", "content", "completion", "response")
_USAGE_KEYS = ("usage", "usage_metadata", "usagemetadata", "token_usage")
_ANY_SPEAKERS = RowFormat()


@dataclass(frozen=True)
class Response:
    messages: list[Any]  # for `read_messages`
    finish_reason: Any = None
    unread: tuple[str, ...] = ()  # keys of the response
    continues: bool = False  # its API takes a last message of the assistant for the start of the reply
    reports_end: bool = False  # its API gives a finish reason to every reply that has ended


def read_response(given: Any) -> Response | None:
    """Return None if this is no API's response, but an answer or its messages."""
    response = _parse(parse_embedded(given))
    if response or not (isinstance(given, str) and is_protocol_text(given)):
        return response
    if given.startswith('"') and given.endswith('"'):  # it was saved as JSON twice
        return read_response(parse_json(given))
    raise BadRow(UNKNOWN_RESPONSE, f"it is an API's traffic, in a form that is not read: {brief(given)}")


def _parse(value: Any) -> Response | None:
    if (chunks := chunks_in(value)) is not None:
        return _parse_object(join_chunks(chunks))
    if isinstance(value, str) and _RESPONSE_TEXT.match(value):
        require_real_text(value)
        raise BadRow("not valid JSON", f"the response is cut short or damaged: {brief(value)}")
    if isinstance(value, list):
        return _parse_list(value)
    return _parse_object(value) if isinstance(value, dict) else None


def require_success(status: Any) -> None:
    if re.fullmatch(r"[45]\d\d(\.0)?", str(status)):
        raise BadRow(FAILED, f"status {brief(status)}")


def _parse_list(entries: list[Any]) -> Response | None:
    """Read a list of calls or of content parts, or the first of several choices, but no list of turns."""
    if all(map(item_kind, entries)):
        return None
    if all(map(is_sent_call, entries)):
        return Response([{"role": "assistant", "tool_calls": entries}])
    if all(map(is_typed_part, entries)):
        return Response([{"role": "assistant", "content": entries}])
    if is_message(entries[0], _ANY_SPEAKERS) and not first_key(plain_keys(entries[0]), FINISH_KEYS):
        return None
    if any(role_in(entry, _ANY_SPEAKERS) in ("user", "tool") for entry in entries):
        return None
    first = _parse_object(entries[0]) if isinstance(entries[0], dict) else None
    if first and len(entries) > 1:
        return replace(first, unread=(*first.unread, "choices after the first"))
    return first


def _parse_object(value: dict[str, Any]) -> Response | None:
    entries = plain_keys(value)

    def others(*read: str) -> tuple[str, ...]:
        return tuple(key for key in entries if key not in (*read, *FINISH_KEYS) and entries[key] != [])

    _require_no_error(entries)
    reason = finish_reason_in(entries)
    for key in ("choices", "candidates", "generations"):
        if choice := _first_choice(entries, key):
            later = (f"{key} after the first",) if len(entries[key]) > 1 else ()
            return replace(
                choice,
                finish_reason=choice.finish_reason or reason,
                unread=others(key) + later,
                reports_end=key != "generations",
            )
    if first_of(entries, "output").get("type") == "message" or item_kind(first_of(entries, "output")):
        return Response(entries["output"], entries.get("status"), others("output", "status"))
    for key in _WRAPPERS:
        is_http = key == "body" and entries.keys() & {"status_code", "status", "headers"}
        if (is_http or isinstance(entries.get(key), dict)) and (inner := read_response(entries.get(key))):
            unread = (*others(key), *(f"{key}.{name}" for name in inner.unread))
            own_reason = inner.finish_reason if reason is None else reason
            return replace(inner, finish_reason=own_reason, unread=unread)
    if entries.keys() & {"body", "headers"}:
        require_success(first_value(entries, ("status_code", "status")))
    if role_in(value, _ANY_SPEAKERS) == "assistant" and (reason or is_message(value, _ANY_SPEAKERS)):
        is_messages_api = entries.get("type") == "message" and "stop_reason" in value
        return Response([value], reason, continues=is_messages_api, reports_end=is_messages_api)
    if "parts" in plain_keys(content := entries.get("content")):  # a candidate on its own
        return Response([_reply(content)], reason, others("content"))
    calls = first_value(entries, CALL_KEYS)
    if isinstance(calls, list) and calls and all(map(is_sent_call, calls)):
        return Response([_reply(value)], reason)
    is_generated = "meta_info" in entries or "generated_text" in entries or is_chunk(value)
    reports_end = "meta_info" in entries or not set(FINISH_KEYS).isdisjoint(map(plain_name, value))
    has_reason = reports_end or (first_key(entries, FINISH_HOLDERS) and reason not in (None, "incomplete"))
    if (is_generated or has_reason) and isinstance(answer := first_value(entries, _TEXT_KEYS), str):
        require_real_text(answer)
        unread = others(*_TEXT_KEYS, *FINISH_HOLDERS)
        return Response([_reply({"content": answer})], reason, unread, reports_end=reports_end)
    if is_generated or has_reason or _has_usage(entries):
        raise BadRow(UNKNOWN_RESPONSE, f"it has {brief(list(value))}; name its text in data.columns.answer")
    return None


def _first_choice(entries: dict[str, Any], key: str) -> Response | None:
    choices = entries.get(key)
    if key == "generations" and isinstance(choices, list) and choices and isinstance(choices[0], list):
        choices = choices[0]  # there is a list for each prompt
    given = first_of({key: choices}, key)
    choice = plain_keys(given)
    reason = finish_reason_in(choice)
    message = choice.get("message") or choice.get("content")
    if isinstance(message, dict):
        reason = reason or finish_reason_in(plain_keys(message))
        is_wrapped = role_in(message, _ANY_SPEAKERS) == "assistant"
        return Response([message if is_wrapped else _reply(message)], reason)
    if "delta" in given:
        raise BadRow(UNKNOWN_RESPONSE, "it is one chunk of a stream; log all of them, as a list")
    if "text" in given and (reason or given.keys() & {"finish_reason", "generation_info"}):
        require_real_text(str(given["text"]))
        return Response([_reply({"content": given["text"]})], reason)
    if reason is not None and first_key(choice, FINISH_KEYS):
        raise BadRow(FAILED, f"it has no reply, and the finish reason {brief(reason)}")
    return None


def _require_no_error(entries: dict[str, Any]) -> None:
    error = entries if entries.get("object") == "error" else entries.get("error")
    if isinstance(error, dict) and "message" in error and error.keys() & {"type", "code"}:
        raise BadRow(FAILED, brief(error["message"]))


def _has_usage(entries: dict[str, Any]) -> bool:
    usage = first_value(entries, _USAGE_KEYS)
    if not isinstance(usage, dict):
        return str(entries.get("object")).startswith(("chat.completion", "text_completion"))
    return bool(entries.keys() & {"model", "object", "choices"}) or "token" in str(list(usage)).lower()


def _reply(message: Any) -> dict[str, Any]:
    return {**plain_keys(message), "role": "assistant"}
