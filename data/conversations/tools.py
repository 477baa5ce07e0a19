"""Tool definitions and tool calls, in their several spellings."""

import re
from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.conversation import BadRow, Message, ToolCall
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_key,
    first_value,
    json_text,
    optional_text,
    parse_embedded,
    parse_structure,
    plain_keys,
    text,
)

_HERMES_CALL = "tool_call"
_HERMES_RESULT = "tool_response"
_SCHEMA_KEYS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for `parameters`
_NAME_KEYS = ("name", "function_name", "toolname", "tool_name")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")
CALL_ID_KEYS = (
    *("tool_call_id", "toolcallid", "tool_use_id", "tooluseid"),
    *("source_call_id", "call_id", "id"),
)


def read_tools(value: Any, unread: list[str]) -> tuple[dict[str, Any], ...]:
    """Return tool definitions in the form of OpenAI's chat API, whichever API's form they came in.

    A tool that the provider hosts has no definition to put in the prompt, and is named in `unread`.
    """
    tools: list[dict[str, Any]] = []
    for entry in _entries(value):
        json_text(entry, "a tool")
        given = fields(entry, "a tool")
        if declared := first_value(given, ("functiondeclarations", "function_declarations")):  # Gemini
            tools += read_tools(declared, unread)
        elif given.get("type", "function") != "function" and not given.keys() & {"name", "function"}:
            unread.append(f"the hosted tool {brief(given['type'])}")
        else:
            tools.append({"type": "function", "function": _function(entry, given)})
    return tuple(tools)


def _function(entry: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    unwrapped = {key: value for key, value in entry.items() if key not in ("type", "cache_control")}
    function = parse_structure(given.get("function", unwrapped))
    if "name" not in fields(function, "a tool"):
        raise BadRow("malformed tool", "a definition has no name")
    if "parameters" not in function:
        function = {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": parse_structure(function["parameters"] or "{}")}
    return dict(function)


def read_calls(value: Any) -> tuple[ToolCall, ...]:
    calls = []
    for entry in _entries(value):
        call = fields(entry, "a tool call")
        function = fields(parse_structure(call["function"]), "a tool call") if "function" in call else call
        if not first_key(function, _NAME_KEYS):
            raise BadRow("malformed tool", "a call has no name")
        arguments = first_value(function, _ARGUMENT_KEYS) or {}
        written = text if isinstance(arguments, str) else json_text
        name = text(first_value(function, _NAME_KEYS), "a tool's name")
        call_id = optional_text(first_value(call, CALL_ID_KEYS), "a call's id")
        calls.append(ToolCall(name, written(arguments, "a call's arguments"), call_id))
    return tuple(calls)


def is_sent_call(value: Any) -> bool:
    """Return whether an API made this call. A model that writes one as JSON gives it no id and no type."""
    call = plain_keys(value)
    function = plain_keys(call.get("function")) or call
    is_typed = call.get("type") in ("function", "tool_use", "tool_call", "tool-call")
    has_id = first_key(call, CALL_ID_KEYS[:-1]) or ("id" in call and (is_typed or function is not call))
    has_arguments = function.keys() & {"arguments", "input", "args"}
    is_sent = has_id or (is_typed and function is not call)
    return bool(is_sent and has_arguments and first_key(function, _NAME_KEYS))


def definition_in(message: Any) -> dict[str, Any] | None:
    """Return the tool that a message defines. Some tracers list the tools as messages of the role `tool`."""
    if not (isinstance(message, dict) and message.get("role") == "tool"):
        return None
    if first_key(plain_keys(message), CALL_ID_KEYS[:-1]):
        return None
    definition = parse_embedded(message.get("content"))
    function = plain_keys(plain_keys(definition).get("function", definition))
    has_schema = first_key(function, ("parameters", *_SCHEMA_KEYS))
    is_described = "description" in function or plain_keys(definition).get("type") == "function"
    return definition if "name" in function and has_schema and is_described else None


def _entries(value: Any) -> list[Any]:
    entries = parse_structure(value) or []
    return [parse_structure(entry) for entry in (entries if isinstance(entries, list) else [entries])]


def lift_hermes_calls(messages: list[Message]) -> list[Message]:
    """Turn `<tool_call>` text into real calls, which the target then writes in its own way.

    If the system prompt asks for this markup, the target would write it too, so the text stays as it is.
    """
    if any(m.role == "system" and f"<{_HERMES_CALL}>" in m.content for m in messages):
        return messages
    lifted: list[Message] = []
    for message in messages:
        if message.role == "assistant" and not message.tool_calls:
            before, blocks = _closing_blocks(message.content, _HERMES_CALL)
            try:
                calls = read_calls(blocks)
            except BadRow:
                calls = ()  # the reply only talks about the markup
            lifted.append(replace(message, content=before.rstrip(), tool_calls=calls) if calls else message)
        elif message.role == "tool" and not message.parts:
            before, blocks = _closing_blocks(message.content, _HERMES_RESULT)
            results = blocks if blocks and not before.strip() else [message.content]
            lifted.extend(replace(message, content=result) for result in results)
        else:
            lifted.append(message)
    return lifted


def _closing_blocks(content: str, tag: str) -> tuple[str, list[str]]:
    """Return the text before the `<tag>` blocks that end `content`, and what each block holds."""
    before, *rest = re.split(f"<{tag}>", content)
    blocks = [block.strip() for block in rest]
    if not all(block.endswith(f"</{tag}>") for block in blocks):
        return content, []
    return before, [block.removesuffix(f"</{tag}>").strip() for block in blocks]
