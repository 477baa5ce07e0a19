"""How a template writes tools, calls and results, learnt by rendering made-up ones."""

import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from eagle3_mla.data.conversations.conversation import BadRow, Message

# Kimi's ids, `functions.NAME:INDEX`, are generated text, and the only place where a call names its function.
Numbering = Literal["as_given", "by_conversation", "by_reply"]
_NAME = "zqname"
_ID = "zqcallid0"
_VALUE = "zqvalue"
_RESULT = "zqresult"
_DESCRIPTION = "zqdescription"


@dataclass(frozen=True)
class CallForm:
    writes_calls: bool
    writes_results: bool
    lists_tools: bool
    arguments_as_object: bool
    numbering: Numbering
    failure: str = ""  # the template's own error, if it fails on a call and its result in every form


def probe_call_form(apply: Callable[[list[dict[str, Any]], list[dict[str, Any]]], str]) -> CallForm:
    """Find out how a template writes tools. `apply(messages, tools)` renders without a generation prompt."""
    question = {"role": "user", "content": "?"}
    errors: list[str] = []

    def attempt(messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> str:
        try:
            return apply([question, *messages], tools)
        except BadRow as error:
            errors.append(error.detail)
            return ""

    def exchange(arguments: Any) -> str:
        call = {"id": _ID, "type": "function", "function": {"name": _NAME, "arguments": arguments}}
        result = {"role": "tool", "content": _RESULT, "tool_call_id": _ID}
        return attempt([{"role": "assistant", "content": "", "tool_calls": [call]}, result], [])

    text = exchange(json.dumps({"key": _VALUE}))
    as_object = _VALUE not in text or f'{_VALUE}\\"' in text  # it refused JSON text, or escaped it again
    if as_object:
        text = exchange({"key": _VALUE})
    failure = ", or ".join(dict.fromkeys(errors)) if len(errors) == 2 else ""
    numbering: Numbering = "as_given"
    if f"functions.{_NAME}:0" in text:
        numbering = "by_reply"
    elif _ID in text and _NAME not in text:
        numbering = "by_conversation"
    function = {"name": "f", "description": _DESCRIPTION, "parameters": {"type": "object", "properties": {}}}
    declared = attempt([], [{"type": "function", "function": function}])
    return CallForm(_VALUE in text, _RESULT in text, _DESCRIPTION in declared, as_object, numbering, failure)


def with_call_ids(messages: Sequence[Message], numbering: Numbering) -> list[Message]:
    """Give every call an id, and every result the id of its call."""
    renamed: list[Message] = []
    unanswered: list[tuple[str | None, str]] = []  # the last reply's ids: as in the data, and as renamed
    count = 0
    for message in messages:
        if message.tool_calls:
            count = 0 if numbering == "by_reply" else count
            calls = []
            unanswered = []
            for call in message.tool_calls:
                is_native = re.fullmatch(rf"functions\.{re.escape(call.name)}:\d+", call.id or "")
                keep = numbering == "as_given" or (numbering == "by_conversation" and is_native)
                call_id = call.id if call.id and keep else f"functions.{call.name}:{count}"
                calls.append(replace(call, id=call_id))
                unanswered.append((call.id, call_id))
                count += 1
            message = replace(message, tool_calls=tuple(calls))
        elif message.role == "tool" and unanswered:
            given = [given_id for given_id, _ in unanswered]
            index = given.index(message.tool_call_id) if message.tool_call_id in given else 0
            message = replace(message, tool_call_id=unanswered.pop(index)[1])
        renamed.append(message)
    return renamed
