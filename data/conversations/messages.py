"""One message: its speaker, text, reasoning and tool calls, read from and written to OpenAI's form."""

import re
from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.content_parts import (
    MEDIA,
    MEDIA_KEYS,
    REASONING_KEYS,
    Content,
    read_content,
    read_result,
)
from eagle3_mla.data.conversations.conversation import THINK_CLOSE, THINK_OPEN, BadRow, Generated, Message
from eagle3_mla.data.conversations.tools import read_calls
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_key,
    first_value,
    optional_text,
    plain_name,
    structure,
    whole_numbers,
)
from eagle3_mla.recipe.data import Role, RowFormat

ROLE_KEYS = ("role", "from", "speaker")
FINISH_KEYS = ("finish_reason", "stop_reason")
_CUT_OFF = (
    "length",
    "max_tokens",
    "max_output_tokens",
    "model_context_window_exceeded",
    "incomplete",
    "repetition",
)
_CALL_KEYS = ("tool_calls", "function_call")
_REPLY_KEYS = (*FINISH_KEYS, "status", "weight", "token_ids", "tokenizer")
_ITEMS = ("reasoning", "function_call", "function_call_output")  # the Responses API's, which have no role
_CONTENT_KEYS = ("content", "value", "text", "parts")
_OTHER_KEYS = ("name", "id", "type", "model", "tool_call_id", *_REPLY_KEYS, *ROLE_KEYS)
_CALLING_SPEAKERS = ("function_call", "tool_call")
_SPEAKERS: dict[Role, tuple[str, ...]] = {
    "system": ("system", "developer"),
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "model", "bot", "ai", *_CALLING_SPEAKERS),
    "tool": ("tool", "function", "observation", "ipython", "tool_response", "function_response"),
}
_ROLES = {speaker: role for role, speakers in _SPEAKERS.items() for speaker in speakers}
# An answer that talks about the closing tag has it in the middle of a sentence, or in quotes.
_MENTIONED_CLOSER = re.compile(rf"[\w,:] {THINK_CLOSE}( [a-z(]|[.,;:?!)]|$)|[`'\"]{THINK_CLOSE}[`'\"]")


def read_messages(value: Any, row_format: RowFormat) -> list[Message]:
    """Plain strings are the user's and the assistant's turns in alternation."""
    entries = structure(value)
    if not isinstance(entries, (list, tuple)):
        raise BadRow("wrong type", f"the messages must be a list, not {brief(value)}")
    if all(isinstance(entry, str) for entry in entries) and not any(e.startswith("{") for e in entries[:1]):
        entries = [{"role": ("user", "assistant")[i % 2], "content": e} for i, e in enumerate(entries)]
    messages: list[Message] = []
    after_reasoning = False
    for entry in entries:
        for message in [entry] if isinstance(entry, Message) else _read_entry(entry, row_format):
            continues = after_reasoning or (message.tool_calls and not message.content)
            if continues and messages and messages[-1].role == message.role == "assistant":
                messages[-1] = _joined(messages[-1], message)
            else:
                messages.append(message)
        after_reasoning = _item_kind(entry) == "reasoning"
    return messages


def _joined(first: Message, second: Message) -> Message:
    """Some formats give the reasoning, the text and each call of one reply a message of its own."""
    lost = ("later reasoning of a reply",) if first.reasoning and second.reasoning else ()
    return replace(
        first,
        content=first.content + second.content,
        reasoning=first.reasoning or second.reasoning,
        tool_calls=first.tool_calls + second.tool_calls,
        cut_off=first.cut_off or second.cut_off,
        generated=None,
        unread=first.unread + second.unread + lost,
    )


def read_message(value: Any, row_format: RowFormat) -> Message:
    return _read_entry(value, row_format)[-1]


def has_speaker(value: Any, row_format: RowFormat) -> bool:
    return bool(_item_kind(value) or first_key(_keys(value), (row_format.columns.role, *ROLE_KEYS)))


def is_message(value: Any, row_format: RowFormat) -> bool:
    """Whether it also has something to say. `{"name": "Ann", "role": "chef"}` is no message."""
    said = first_key(_keys(value), (row_format.columns.content, *_CONTENT_KEYS, *_CALL_KEYS))
    return bool(_item_kind(value) or (said and has_speaker(value, row_format)))


def has_known_speaker(value: Any, row_format: RowFormat) -> bool:
    speaker = plain_name(first_value(_keys(value), (row_format.columns.role, *ROLE_KEYS)))
    return bool(_item_kind(value)) or speaker in (*_ROLES, *map(plain_name, row_format.speakers))


def is_cut_off(finish_reason: Any) -> bool:
    return plain_name(finish_reason) in _CUT_OFF


def _keys(value: Any) -> dict[str, Any]:
    return {plain_name(key): entry for key, entry in value.items()} if isinstance(value, dict) else {}


def _item_kind(value: Any) -> str | None:
    is_item = isinstance(value, dict) and value.get("type") in _ITEMS and not value.get("role")
    return value["type"] if is_item and not value.get("from") else None


def _read_entry(value: Any, row_format: RowFormat) -> list[Message]:
    """One message, after the tools' results that its content holds."""
    if isinstance(value, str) and value.startswith("{"):
        value = structure(value)
    entries, columns = fields(value, "a message"), row_format.columns
    if kind := _item_kind(value):
        return [_read_item(kind, entries)]
    speaker_key = first_key(entries, (columns.role, *ROLE_KEYS))
    speaker = entries.get(speaker_key or "")
    role = _role(speaker, entries, row_format)
    if any(key in entries for key in MEDIA_KEYS):
        raise BadRow(MEDIA)
    names = ((columns.content, *_CONTENT_KEYS, "refusal"), _CALL_KEYS, (columns.reasoning, *REASONING_KEYS))
    keys = [first_key(entries, group) for group in names]
    given, calls, reasoning = (entries.get(key or "") for key in keys)
    if not any(keys):
        _check_nothing_unread(entries, row_format)
    if calls is None and plain_name(speaker) in _CALLING_SPEAKERS:
        given, calls = None, given
    content = Content(read_result(given)) if role == "tool" else read_content(given)
    name = optional_text(entries.get("name"), "a name")
    read = (*keys, *_REPLY_KEYS) if role == "assistant" else (keys[0], "tool_call_id")
    others = (key for key in entries if key not in (speaker_key, "name", "type", *read))
    unread = (*content.unread, *(f"{key} in a message" for key in others))
    if (content.results and role != "user") or (content.calls and role != "assistant"):
        raise BadRow("malformed tool", f"a call or a result is in a message of the {role}")
    if role != "assistant":
        call_id = optional_text(entries.get("tool_call_id"), "a call's id")
        if content.results and not content.text.strip():
            return [replace(result, unread=unread) for result in content.results]
        return [*content.results, Message(role, content.text, tool_call_id=call_id, name=name, unread=unread)]
    ids, tokenizer = entries.get("token_ids"), optional_text(entries.get("tokenizer"), "tokenizer")
    reply = Message(
        role,
        content.text,
        reasoning=optional_text(reasoning, "reasoning") or content.reasoning or None,
        tool_calls=read_calls(calls) or content.calls,
        name=name,
        cut_off=any(is_cut_off(entries.get(key)) for key in (*FINISH_KEYS, "status")),
        context_only=entries.get("weight") in (0, "0", "0.0"),
        generated=Generated(whole_numbers(ids, "token_ids"), tokenizer) if ids else None,
        unread=unread,
    )
    return [split_inline_reasoning(reply)]


def _read_item(kind: str, item: dict[str, Any]) -> Message:
    call_id = optional_text(item.get("call_id"), "a call's id")
    if kind == "function_call_output":
        return Message("tool", read_result(item.get("output")), tool_call_id=call_id)
    cut_off = is_cut_off(item.get("status"))
    if kind == "function_call":
        return Message("assistant", tool_calls=read_calls({**item, "id": call_id}), cut_off=cut_off)
    content = read_content(item.get("content"))
    # A summary is not what the model wrote as it reasoned.
    unread = tuple(f"{key} of reasoning" for key in ("summary", "encrypted_content") if key in item)
    return Message("assistant", "", content.reasoning or content.text or None, cut_off=cut_off, unread=unread)


def _role(speaker: Any, entries: dict[str, Any], row_format: RowFormat) -> Role:
    if speaker is None and "type" in entries and "content" not in entries:
        raise BadRow("unknown item", f"a message has no speaker, and the type {brief(entries['type'])}")
    if speaker is None:
        raise BadRow("no speaker", f"a message has the keys {brief(list(entries))}; set data.columns.role")
    mapped = {plain_name(name): role for name, role in row_format.speakers.items()}
    role = mapped.get(plain_name(speaker)) or _ROLES.get(plain_name(speaker))
    if role is None:
        raise BadRow("unknown speaker", f"give {brief(speaker)} a role in data.speakers")
    return role


def _check_nothing_unread(entries: dict[str, Any], row_format: RowFormat) -> None:
    """An empty message with text under an unknown key is misread, not empty."""
    known = (*_OTHER_KEYS, plain_name(row_format.columns.role))
    if unread := [key for key, value in entries.items() if isinstance(value, str) and key not in known]:
        raise BadRow("no content", f"a message has only {brief(unread)}; set data.columns.content")


def split_inline_reasoning(reply: Message) -> Message:
    """Move `<think>R</think>A`, `R</think>A` or an unfinished `<think>R` into the reasoning field."""
    opened = reply.content.lstrip().startswith(THINK_OPEN)
    inline = reply.content.lstrip().removeprefix(THINK_OPEN) if opened else reply.content
    thought, closer, answer = inline.partition(THINK_CLOSE)
    if reply.reasoning is not None:
        repeated = opened and closer and thought.strip() in ("", reply.reasoning.strip())
        return replace(reply, content=answer) if repeated else reply
    if opened:
        return replace(reply, reasoning=thought, content=answer, cut_off=reply.cut_off or not closer)
    around_closer = thought[-2:] + closer + answer[:2]
    if closer and THINK_OPEN not in thought and not _MENTIONED_CLOSER.search(around_closer):
        return replace(reply, reasoning=thought, content=answer)
    return reply


def openai_message(message: Message) -> dict[str, Any]:
    """Empty fields are left out and the content is always text: templates mishandle null and `[]`."""
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
        for call in message.tool_calls
    ]
    optional = {
        "reasoning_content": message.reasoning,
        "tool_calls": calls,
        "tool_call_id": message.tool_call_id,
        "name": message.name,
    }
    return {"role": message.role, "content": message.content} | {k: v for k, v in optional.items() if v}
