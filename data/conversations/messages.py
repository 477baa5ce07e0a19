"""One message: its speaker, text, reasoning and tool calls, read from and written to OpenAI's form."""

import re
from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.conversation import THINK_CLOSE, THINK_OPEN, BadRow, Generated, Message
from eagle3_mla.data.conversations.tools import read_calls
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_value,
    json_text,
    optional_text,
    plain_name,
    structure,
    text,
    whole_numbers,
)
from eagle3_mla.recipe.data import Role, RowFormat

ROLE_KEYS = ("role", "from", "speaker")
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking", "thinking_content")
MEDIA = "has images or other media"
MEDIA_KEYS = ("image", "images", "image_url", "video", "videos", "audio", "audios", "pixel_values")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_OTHER_KEYS = ("name", "id", "tool_call_id", "finish_reason", "tokenizer", *ROLE_KEYS)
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
    entries = structure(value)
    if not isinstance(entries, (list, tuple)):
        raise BadRow("wrong type", f"the messages must be a list, not {brief(value)}")
    messages: list[Message] = []
    for entry in entries:
        message = entry if isinstance(entry, Message) else read_message(entry, row_format)
        last = messages[-1] if messages else None
        if last and last.role == "assistant" and message.tool_calls and not message.content:
            # Some formats give the text and each call of one reply a message of its own.
            calls, reasoning = last.tool_calls + message.tool_calls, last.reasoning or message.reasoning
            messages[-1] = replace(last, tool_calls=calls, reasoning=reasoning, generated=None)
        else:
            messages.append(message)
    return messages


def read_message(value: Any, row_format: RowFormat) -> Message:
    if isinstance(value, str) and value.startswith("{"):
        value = structure(value)
    entries, columns = fields(value, "a message"), row_format.columns
    speaker = first_value(entries, (columns.role, *ROLE_KEYS))
    role = _role(speaker, entries, row_format)
    if any(key in entries for key in MEDIA_KEYS):
        raise BadRow(MEDIA)
    content = first_value(entries, (columns.content, *_CONTENT_KEYS))
    calls = first_value(entries, ("tool_calls", "function_call"))
    reasoning = first_value(entries, (columns.reasoning, *REASONING_KEYS))
    if content is None and calls is None and reasoning is None:
        _check_nothing_unread(entries, row_format)
    if calls is None and plain_name(speaker) in _CALLING_SPEAKERS:
        content, calls = None, content
    if role == "tool" and not isinstance(content, str | None) and not _is_parts(content):
        content = json_text(content, "a tool's result")
    content, reasoning_parts = _content(content)
    name = optional_text(entries.get("name"), "a name")
    if role != "assistant":
        call_id = optional_text(entries.get("tool_call_id"), "a call's id")
        return Message(role, content, tool_call_id=call_id, name=name)
    ids, tokenizer = entries.get("token_ids"), optional_text(entries.get("tokenizer"), "tokenizer")
    reply = Message(
        role,
        content,
        reasoning=optional_text(reasoning, "reasoning") or reasoning_parts or None,
        tool_calls=read_calls(calls),
        name=name,
        cut_off=plain_name(entries.get("finish_reason")) in ("length", "max_tokens"),
        context_only=entries.get("weight") in (0, "0", "0.0"),
        generated=Generated(whole_numbers(ids, "token_ids"), tokenizer) if ids else None,
    )
    return split_inline_reasoning(reply)


def _role(speaker: Any, entries: dict[str, Any], row_format: RowFormat) -> Role:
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


def _is_parts(content: Any) -> bool:
    kinds = ("text", "image", "image_url", "audio", "video")
    return isinstance(content, list) and all(type(p) is dict and p.get("type") in kinds for p in content)


def _content(value: Any) -> tuple[str, str]:
    """The text and the reasoning in a string or in a list of content parts."""
    if not isinstance(value, (list, dict)):
        return optional_text(value, "a message's content") or "", ""
    texts, thoughts = [], []
    for entry in value if isinstance(value, list) else [value]:
        part = {"text": entry} if isinstance(entry, str) else fields(entry, "a content part")
        kind = plain_name(part.get("type", "text"))
        if any(word in kind or word in part for word in (*MEDIA_KEYS, "file", "document", "inline_data")):
            raise BadRow(MEDIA)
        if kind in REASONING_KEYS:
            thoughts.append(text(part.get(kind, part.get("text", "")), "reasoning"))
        elif kind in ("text", "input_text", "output_text") and ("text" in part or set(part) <= {"type"}):
            texts.append(text(part.get("text", ""), "a content part"))
        else:
            raise BadRow("unknown content part", brief(entry))
    return "".join(texts), "".join(thoughts)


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
