"""Tool definitions and tool calls, in their several spellings."""

import re
from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.conversation import BadRow, Message, ToolCall
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_value,
    json_text,
    optional_text,
    structure,
    text,
)

_HERMES_CALL, _HERMES_RESULT = "tool_call", "tool_response"
_SCHEMA_KEYS = ("input_schema", "inputSchema")  # Anthropic's and MCP's names for `parameters`


def read_tools(value: Any, unread: list[str]) -> tuple[dict[str, Any], ...]:
    """Definitions in the form of OpenAI's chat API, whichever API's they came in.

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
    function = structure(given.get("function", unwrapped))
    if "name" not in fields(function, "a tool"):
        raise BadRow("malformed tool", "a definition has no name")
    if "parameters" not in function:
        function = {"parameters" if key in _SCHEMA_KEYS else key: value for key, value in function.items()}
    if isinstance(function.get("parameters"), str):
        function = {**function, "parameters": structure(function["parameters"] or "{}")}
    return dict(function)


def read_calls(value: Any) -> tuple[ToolCall, ...]:
    calls = []
    for entry in _entries(value):
        call = fields(entry, "a tool call")
        function = fields(structure(call["function"]), "a tool call") if "function" in call else call
        if "name" not in function:
            raise BadRow("malformed tool", "a call has no name")
        arguments = first_value(function, ("arguments", "parameters", "input", "args")) or {}
        written = text if isinstance(arguments, str) else json_text
        name, call_id = text(function["name"], "a tool's name"), optional_text(call.get("id"), "a call's id")
        calls.append(ToolCall(name, written(arguments, "a call's arguments"), call_id))
    return tuple(calls)


def _entries(value: Any) -> list[Any]:
    entries = structure(value) or []
    return [structure(entry) for entry in (entries if isinstance(entries, list) else [entries])]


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
        elif message.role == "tool":
            before, blocks = _closing_blocks(message.content, _HERMES_RESULT)
            results = blocks if blocks and not before.strip() else [message.content]
            lifted.extend(replace(message, content=result) for result in results)
        else:
            lifted.append(message)
    return lifted


def _closing_blocks(content: str, tag: str) -> tuple[str, list[str]]:
    """The text before the `<tag>` blocks that end `content`, and what each block holds."""
    before, *rest = re.split(f"<{tag}>", content)
    blocks = [block.strip() for block in rest]
    if not all(block.endswith(f"</{tag}>") for block in blocks):
        return content, []
    return before, [block.removesuffix(f"</{tag}>").strip() for block in blocks]
