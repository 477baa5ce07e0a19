"""Joining the chunks of a streamed response. A stream that breaks off before its end is a cut reply."""

import re
from collections import defaultdict
from typing import Any

import httpx
from httpx_sse import EventSource

from eagle3_mla.data.conversations.content_parts import REASONING_KEYS
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.finish_reasons import finish_reason_in
from eagle3_mla.data.conversations.values import brief, fields, parse_embedded, parse_json, plain_keys, text

FAILED = "failed request"
UNKNOWN_RESPONSE = "unknown response"
_OTHER_FIELD = r"(?:event|id|retry)?:[^\r\n]*+"
_EVENT_STREAM = re.compile(rf"[\s\ufeff]*+(?:{_OTHER_FIELD}\s++)*+data:")
_ONLY_FIELDS = re.compile(rf"[\s\ufeff]*+(?:(?:data:[^\r\n]*+|{_OTHER_FIELD})\s*+)++")
_ONLY_COMMENTS = re.compile(r"\s*+(?:: ?\w[^\r\n]*+\r?\n\s*+)++")
_CHUNK_KEY = re.compile(r'data: ?\{.{0,1000}?"(?:delta|choices|candidates)"')
_EVENT_TYPES = ("message_start", "message_delta", "content_block_", "response.")
_FIRST_CHUNKS = 3  # this many are examined, since a stream may open with a ping or a filter's verdict
_BLOCK_TEXTS = {"text": "text", "thinking": "thinking", "partial_json": "input"}  # in a delta, and its block


def is_event_stream(value: str) -> bool:
    """Return whether text is server-sent events. An answer too may begin with `data:`."""
    if _ONLY_COMMENTS.fullmatch(value):
        return True
    if not (start := _EVENT_STREAM.match(value)):
        return False
    if _CHUNK_KEY.match(value, start.end() - len("data:")):
        return True
    is_json = value.startswith(('{"', ' {"'), start.end())
    return bool(_ONLY_FIELDS.fullmatch(value)) and (is_json or value.count("data:") > 1)


def chunks_in(value: Any) -> list[Any] | None:
    """Return the chunks of events, of JSON Lines or of a list, or None if `value` is no stream."""
    if isinstance(value, list) and value and all(isinstance(entry, str) for entry in value):
        value = "\n".join(value)
    if isinstance(value, str) and is_event_stream(value):
        return [chunk for data in _event_data(value) for chunk in _values(data)]
    if isinstance(value, str) and value.startswith("{"):
        first_lines = value.split("\n", _FIRST_CHUNKS)[:_FIRST_CHUNKS]
        return _values(value) if any(is_chunk(parse_embedded(line)) for line in first_lines) else None
    return value if isinstance(value, list) and any(map(is_chunk, value[:_FIRST_CHUNKS])) else None


def is_chunk(value: Any) -> bool:
    if not isinstance(value, dict):
        return False
    return (
        "delta" in first_of(value, "choices")
        or {"text", "finish_reason"} <= first_of(value, "choices").keys()
        or "content" in first_of(value, "candidates")
        or str(value.get("type")).startswith(_EVENT_TYPES)
        or _is_ollama(value)
    )


def join_chunks(chunks: list[Any]) -> dict[str, Any]:
    """Return the response that the server would have sent whole."""
    objects = [chunk for chunk in chunks if isinstance(chunk, dict)]
    if error := next((chunk["error"] for chunk in objects if chunk.get("error")), None):
        raise BadRow(FAILED, brief(error))
    kinds = {str(chunk.get("type")) for chunk in objects}
    if any(kind.startswith("response.") for kind in kinds):
        whole = (chunk["response"] for chunk in objects[::-1] if first_of(chunk.get("response"), "output"))
        if response := next(whole, None):
            return dict(response)
        raise BadRow(FAILED, "its stream breaks off before the event that holds the output")
    if "content_block_start" in kinds:
        return _join_blocks(objects)
    if candidates := [candidate for chunk in objects if (candidate := first_of(chunk, "candidates"))]:
        lists = (plain_keys(candidate.get("content")).get("parts") for candidate in candidates)
        parts = [part for some in lists if isinstance(some, list) for part in some]
        return {"role": "assistant", "content": parts, "finish_reason": _last_reason(candidates)}
    choices = [choice for chunk in objects for choice in _choices(chunk)]
    if not choices:
        raise BadRow(UNKNOWN_RESPONSE, "it is a stream, but holds no chunk of a known API")
    first = [choice for choice in choices if not choice.get("index")]
    whole_choice = {"message": _join_deltas(first), "finish_reason": _last_reason(first)}
    return {"choices": [whole_choice, {}] if len(first) < len(choices) else [whole_choice]}


def first_of(value: Any, key: str) -> dict[str, Any]:
    """Return the first object in the list under `key`, or an empty one."""
    entries = value.get(key) if isinstance(value, dict) else None
    return entries[0] if isinstance(entries, list) and entries and isinstance(entries[0], dict) else {}


def _event_data(stream: str) -> list[str]:
    whole = text(stream, "a stream").lstrip().lstrip("\ufeff") + "\n\n"  # a blank line ends an event
    response = httpx.Response(200, headers={"content-type": "text/event-stream"}, text=whole)
    return [event.data for event in EventSource(response).iter_sse()]


def _values(data: str) -> list[Any]:
    """Parse one JSON value, or one a line: a logger may leave out the blank lines between events."""
    if not isinstance(value := parse_embedded(data), str):
        return [value]
    return [parse_json(line) for line in data.split("\n") if line.strip() not in ("", "[DONE]")]


def _is_ollama(chunk: dict[str, Any]) -> bool:
    return isinstance(chunk.get("done"), bool) and "model" in chunk


def _choices(chunk: dict[str, Any]) -> list[dict[str, Any]]:
    if _is_ollama(chunk):
        delta = chunk.get("message") or {"content": chunk.get("response"), "thinking": chunk.get("thinking")}
        return [
            {"delta": delta, "finish_reason": chunk.get("done_reason", "stop") if chunk["done"] else None}
        ]
    choices = chunk["choices"] if first_of(chunk, "choices") else []
    return [choice for choice in choices if isinstance(choice, dict)]


def _join_deltas(choices: list[dict[str, Any]]) -> dict[str, Any]:
    texts: dict[str, list[str]] = {key: [] for key in ("content", "refusal", *REASONING_KEYS)}
    calls: dict[int, dict[str, Any]] = {}
    arguments: dict[int, list[str]] = defaultdict(list)
    latest: dict[str, int] = {}  # the call that each of the stream's indices stands for
    for choice in choices:
        delta = fields(choice.get("delta") or {"content": choice.get("text")}, "a chunk")
        for key in texts.keys() & delta.keys():
            texts[key].append(text(delta[key], "a chunk's text"))
        entries = delta.get("tool_calls", delta.get("function_call", []))
        for entry in entries if isinstance(entries, list) else [entries]:
            piece = fields(entry, "a tool call")
            piece |= fields(piece.get("function", {}), "a tool call")
            given_index = str(piece.get("index"))
            index = latest.get(given_index)
            has_other_id = index is not None and piece.get("id") not in (None, calls[index].get("id"))
            # Some servers give no index, and some give every call the same one.
            if index is None or ("name" in piece and ("index" not in piece or has_other_id)):
                index = len(calls)
                latest[given_index] = index
            calls.setdefault(index, {}).update({key: piece[key] for key in ("id", "name") if key in piece})
            if isinstance(given := piece.get("arguments", ""), dict):
                calls[index]["arguments"] = given
            else:
                arguments[index].append(text(given, "a call's arguments"))
    whole_calls = [{"arguments": "".join(arguments[index])} | call for index, call in calls.items()]
    return {key: "".join(pieces) for key, pieces in texts.items()} | {"tool_calls": whole_calls}


def _join_blocks(events: list[dict[str, Any]]) -> dict[str, Any]:
    blocks: dict[str, dict[str, Any]] = defaultdict(dict)
    pieces: dict[tuple[str, str], list[str]] = defaultdict(list)
    for event in events:
        index = str(event.get("index"))
        if event.get("type") == "content_block_start":
            blocks[index] = fields(event.get("content_block"), "a content block")
        delta = plain_keys(event.get("delta"))
        for key in _BLOCK_TEXTS.keys() & delta.keys():
            pieces[index, _BLOCK_TEXTS[key]].append(text(delta[key], "a chunk's text"))
    for (index, key), some in pieces.items():
        start = blocks[index].get(key)
        blocks[index][key] = "".join([start, *some] if isinstance(start, str) else some)
    reason = _last_reason([event.get("delta") for event in events])
    return {"type": "message", "role": "assistant", "content": list(blocks.values()), "stop_reason": reason}


def _last_reason(chunks: list[Any]) -> Any:
    reasons = (finish_reason_in(plain_keys(chunk)) for chunk in reversed(chunks))
    return next(filter(None, reasons), "incomplete")
