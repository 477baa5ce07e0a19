"""The reply inside an API's response, as a gateway or a request log records it."""

import re
from dataclasses import dataclass
from typing import Any

from eagle3_mla.data.conversations.content_parts import REASONING_KEYS
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import brief, embedded, fields, first_value, parse_json, text

FAILED = "failed request"
# A reply may itself be JSON, so text is taken for a response only if it has such keys as an API writes.
_RESPONSE_TEXT = re.compile(
    r"""\s*(?:data:\s*|\[\s*)?\{.{0,400}?(?:
    ["']object["']:\s*["'](?:chat\.completion|text_completion|response)
    | ["']choices["']:\s*\[\s*\{\s*["'](?:index|message|delta|finish_reason)["']
    | ["']type["']:\s*["']message(?:_start)?["'] )""",
    re.VERBOSE | re.DOTALL,
)
_EVENT_STREAM = re.compile(r"\s*(?:event:.*\s+)?data:\s*\{")


@dataclass(frozen=True)
class Response:
    messages: list[Any]  # for `read_messages`
    finish_reason: Any = None
    unread: tuple[str, ...] = ()  # keys of the response


def read_response(given: Any) -> Response | None:
    """None if this is no API's response, but an answer or its messages."""
    value = embedded(given)
    if isinstance(value, str) and _EVENT_STREAM.match(value) and '"delta"' in value:
        events = (line[5:].strip() for line in value.split("\n") if line.startswith("data:"))
        return _streamed([parse_json(event) for event in events if event != "[DONE]"])
    if isinstance(value, str) and _RESPONSE_TEXT.match(value):
        raise BadRow("not valid JSON", f"the response is cut short or damaged: {brief(value)}")
    if isinstance(value, list) and any("delta" in _first_of(chunk, "choices") for chunk in value[:2]):
        return _streamed(value)
    return _whole(value) if isinstance(value, dict) else None


def _whole(value: dict[str, Any]) -> Response | None:
    def others(*read: str) -> tuple[str, ...]:
        return tuple(key for key in fields(value, "a response") if key not in read)

    error = value.get("error")
    if isinstance(error, dict) and "message" in error and error.keys() & {"type", "code"}:
        raise BadRow(FAILED, brief(error["message"]))
    if "body" in value and value.keys() & {"status_code", "status", "headers"}:  # a batch's result, or HTTP
        if inner := read_response(value["body"]):
            unread = (*others("body"), *(f"body.{key}" for key in inner.unread))
            return Response(inner.messages, inner.finish_reason, unread)
        if str(value.get("status_code")).startswith(("4", "5")):
            raise BadRow(FAILED, f"status {brief(value['status_code'])}")
    if "delta" in (choice := _first_of(value, "choices")):
        raise BadRow("unknown response", "it is one chunk of a stream; log all of them, as a list")
    if isinstance(choice.get("message"), dict) or {"text", "finish_reason"} <= choice.keys():
        message = choice.get("message") or {"content": choice.get("text")}
        later = ("choices after the first",) if len(value["choices"]) > 1 else ()
        return Response([_reply(message)], choice.get("finish_reason"), others("choices") + later)
    if isinstance((candidate := _first_of(value, "candidates")).get("content"), dict):  # Gemini
        later = ("candidates after the first",) if len(value["candidates"]) > 1 else ()
        return Response(
            [_reply(candidate["content"])], candidate.get("finishReason"), others("candidates") + later
        )
    if _first_of(value, "output").get("type") in ("message", "reasoning", "function_call"):  # Responses
        return Response(value["output"], value.get("status"), others("output", "status"))
    if isinstance(message := value.get("message"), dict) and message.get("role") == "assistant":
        reason = first_value(value, ("finish_reason", "done_reason"))  # a choice on its own, or Ollama
        return Response([message], reason, others("message", "finish_reason", "done_reason"))
    if value.get("role") == "assistant" and ("content" in value or "tool_calls" in value):
        return Response([value])
    if isinstance(value.get("usage"), dict) and value.keys() & {"model", "object", "choices"}:
        raise BadRow("unknown response", f"it has {brief(list(value))}; name its text in data.columns.answer")
    return None


def _streamed(chunks: list[Any]) -> Response:
    """The chunks of a chat completion, joined. A stream that breaks off before its end is a cut reply."""
    texts: dict[str, list[str]] = {key: [] for key in ("content", *REASONING_KEYS)}
    calls: dict[str, dict[str, str]] = {}
    choices = [choice for chunk in chunks if "delta" in (choice := _first_of(chunk, "choices"))]
    if not choices:
        raise BadRow("unknown response", "it is a stream, but not of chat completions")
    first = [choice for choice in choices if not choice.get("index")]
    for choice in first:
        delta = fields(choice["delta"] or {}, "a chunk")
        for key, pieces in texts.items():
            pieces.append(text(delta.get(key, ""), "a chunk's text"))
        for entry in delta["tool_calls"] if isinstance(delta.get("tool_calls"), list) else []:
            piece = fields(entry, "a tool call")
            piece |= fields(piece.get("function", {}), "a tool call")
            call = calls.setdefault(str(piece.get("index")), {"arguments": ""})
            call["arguments"] += text(piece.get("arguments", ""), "a call's arguments")
            call |= {key: piece[key] for key in ("id", "name") if key in piece}
    message = {key: "".join(pieces) for key, pieces in texts.items()} | {"tool_calls": list(calls.values())}
    reason = next((choice["finish_reason"] for choice in first if choice.get("finish_reason")), "incomplete")
    return Response([_reply(message)], reason, ("choices after the first",) * (len(first) < len(choices)))


def _reply(message: Any) -> dict[str, Any]:
    return {**fields(message, "a reply"), "role": "assistant"}


def _first_of(value: Any, key: str) -> dict[str, Any]:
    """The first object in the list under `key`; empty if there is none."""
    entries = value.get(key) if isinstance(value, dict) else None
    return entries[0] if isinstance(entries, list) and entries and isinstance(entries[0], dict) else {}
