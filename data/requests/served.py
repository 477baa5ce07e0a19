"""How a row was served: by which model, with which switches and at which temperature."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from eagle3_mla.console import printable
from eagle3_mla.data.conversations.conversation import Conversation, RequestSettings, Row
from eagle3_mla.data.conversations.values import parse_embedded, plain_name

THINKING_SWITCHES = ("thinking", "enable_thinking")  # as the chat templates name it
_REQUESTS = {"request", "request_body", "body", "params", "payload", "obj", "proxy_server_request", "agent"}
_MAYBE_REQUESTS = {"input", "inputs"}  # or else the user's own JSON
_HISTORIES = {"messages", "contents"}  # an object with one of these is a request, under any name
_OPTIONS = {
    *("extra_body", "options", "sampling_params", "model_parameters", "modelparameters", "parameters"),
    *("invocation_params", "generation_config", "generationconfig"),
}
_RESPONSES = re.compile(r"resp.*|.*response|res|result|outputs?")
_ENVELOPE_KEYS = {"choices", "usage", "candidates", "object", "role", "done"}
_MODEL_KEYS = ("model", "model_name", "model_id", "modelversion")
_SETTINGS = (*THINKING_SWITCHES, "think", "reasoning", "reasoning_effort", "chat_template_kwargs")
_READ = {*_SETTINGS, *_MODEL_KEYS, "temperature", "top_p", "model in a message"}
_MODEL_IN_STREAM = re.compile(r'\s*(?:data|event|id)?:.{0,1000}?"model":\s*"([^"]+)"', re.DOTALL)
_SWITCH_WORDS = {"true": True, "on": True, "enabled": True, "false": False, "off": False, "disabled": False}
_MAX_DEPTH = 5  # as in attributes.llm.request.body.extra_body
_MAX_TEMPERATURE = 2  # no API takes more, so a higher value is some other temperature
_MAX_NAME_LENGTH = 100


def with_request_settings(row: Row, value: Any) -> Row:
    """Add to `row` what `value`, from which it was read, says of its request."""
    content = row.content
    columns = row.shape.split(", ")
    has_reply_column = len(columns) > 1 and columns[0] != "history"
    if not (row.unread or has_reply_column or "." in row.shape):
        return row
    model = model_of(value)
    if isinstance(content, Conversation):
        is_sent = ("." in columns[0] or model is not None) and columns[0] != "turns"
        is_request = has_reply_column or (is_sent and content.messages[-1].role != "assistant")
        content = replace(content, served=replace(read_request_settings(value), is_request=is_request))
    unread = tuple(name for name in row.unread if name.rpartition(".")[2] not in _READ)
    return replace(row, content=content, unread=unread, model=model)


def read_request_settings(value: Any) -> RequestSettings:
    """Read the settings in a request's body, or in a row that holds one."""
    settings: dict[str, Any] = {}
    for part in _request_parts(_entries(value)):
        settings |= {name: part[name] for name in part.keys() & _READ}
    if not settings:
        return RequestSettings()
    variables = _object(settings.get("chat_template_kwargs"))
    reasoning = _entries(settings.get("reasoning"))
    effort = variables.get("reasoning_effort") or settings.get("reasoning_effort") or reasoning.get("effort")
    switches = (
        *(variables.get(name) for name in THINKING_SWITCHES),
        *(settings.get(name) for name in (*THINKING_SWITCHES, "think", "reasoning")),
        _entries(settings.get("thinking")).get("type"),
        reasoning.get("enabled"),
        plain_name(effort) != "none" if isinstance(effort, str) else None,
    )
    others = {
        name: entry
        for name, entry in {**variables, "reasoning_effort": effort}.items()
        if name not in THINKING_SWITCHES and isinstance(entry, bool | int | float | str)
    }
    return RequestSettings(
        thinking=next((switch for switch in map(_switch, switches) if switch is not None), None),
        variables=tuple(sorted(others.items())),
        temperature=_number(settings.get("temperature"), _MAX_TEMPERATURE),
        top_p=_number(settings.get("top_p"), 1) or None,
    )


def model_of(value: Any) -> str | None:
    """Return the model that a row names. The response's comes first, since a request may name an alias."""
    row = _entries(value)
    for part in (*_response_parts(row), *reversed(list(_request_parts(row)))):
        if name := _model_in(part):
            return name
    messages = value if isinstance(value, list) else row.get("messages")
    for message in reversed(messages) if isinstance(messages, list) else ():
        entries = _entries(message)
        if name := _model_in(entries) or _model_in(_entries(entries.get("message"))):
            return name
    return None


def parts_of(value: Any) -> Iterator[Mapping[str, Any]]:
    """Yield the row, then the objects that hold its request and its response."""
    row = _entries(value)
    yield from _request_parts(row)
    yield from _response_parts(row)


def _request_parts(part: Mapping[str, Any], depth: int = 0) -> Iterator[Mapping[str, Any]]:
    """Yield `part`, and then the objects in it that hold a request or its options."""
    yield part
    yield from _requests_in(part, depth, is_request=True)


def _requests_in(part: Mapping[str, Any], depth: int, is_request: bool) -> Iterator[Mapping[str, Any]]:
    """Yield the requests and options in `part`. Outside a request, a name such as `options` says nothing."""
    for name, entry in part.items() if depth < _MAX_DEPTH else ():
        is_named = name == "request" or (is_request and (name in _REQUESTS or name in _OPTIONS))
        may_hold = isinstance(entry, dict) or (isinstance(entry, str) and any(k in entry for k in _HISTORIES))
        if not (is_named or may_hold) or _RESPONSES.fullmatch(name):
            continue
        inner = _entries(entry)
        if is_named or not _HISTORIES.isdisjoint(inner):
            yield from _request_parts(inner, depth + 1)
        elif name not in _MAYBE_REQUESTS:
            yield from _requests_in(inner, depth + 1, is_request=False)


def _response_parts(row: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    for entry in (entry for name, entry in row.items() if _RESPONSES.fullmatch(name)):
        if isinstance(entry, str) and (streamed := _MODEL_IN_STREAM.match(entry)):
            yield {"model": streamed[1]}
            continue
        response = parse_embedded(entry)
        outer = _entries(response[0] if isinstance(response, list) and response else response)
        inner = _entries(outer.get("body") or outer.get("message"))
        if not _ENVELOPE_KEYS.isdisjoint([*outer, *inner]) or "status_code" in outer:
            yield outer
            yield inner


def _model_in(part: Mapping[str, Any]) -> str | None:
    names = (part.get(key) for key in _MODEL_KEYS)
    name = next((name.strip() for name in names if isinstance(name, str) and name.strip()), None)
    return name and printable(name[:_MAX_NAME_LENGTH])


def _object(value: Any) -> dict[Any, Any]:
    value = parse_embedded(value)
    return value if isinstance(value, dict) else {}


def _entries(value: Any) -> dict[str, Any]:
    """Return an object's entries. Flattened ones, such as `request.model`, are also grouped again."""
    entries = {plain_name(key): entry for key, entry in _object(value).items() if entry not in (None, "")}
    groups: dict[str, Any] = {}
    for name, entry in entries.items():
        outer, dot, inner = name.partition(".")
        if dot:
            groups.setdefault(outer, {})[inner] = entry
    return groups | entries


def _switch(value: Any) -> bool | None:
    if isinstance(value, str):
        return _SWITCH_WORDS.get(plain_name(value))
    return bool(value) if value in (True, False) else None


def _number(value: Any, maximum: float) -> float | None:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if 0 <= number <= maximum else None
