"""One message: its speaker, text, reasoning and tool calls, read from and written to OpenAI's form."""

import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.content_parts import (
    IMAGE_KEYS,
    OTHER_MEDIA,
    OTHER_MEDIA_KEYS,
    REASONING_KEYS,
    holds_results,
    image_references,
    read_content,
    read_result,
    read_result_part,
)
from eagle3_mla.data.conversations.conversation import (
    THINK_CLOSE,
    THINK_OPEN,
    BadImage,
    BadRow,
    GeneratedTokens,
    Message,
)
from eagle3_mla.data.conversations.finish_reasons import (
    FINISH_KEYS,
    NOT_REPORTED,
    STOP_SEQUENCE,
    finish_reason_in,
    is_cut_off,
)
from eagle3_mla.data.conversations.message_forms import (
    CALL_KEYS,
    CALLING_SPEAKERS,
    CONTENT_KEYS,
    REPLY_ID,
    ROLE_KEYS,
    is_bookkeeping,
    is_turn,
    item_kind,
    role_of,
    unwrap_message,
)
from eagle3_mla.data.conversations.tools import read_calls
from eagle3_mla.data.conversations.values import (
    brief,
    fields,
    first_key,
    first_value,
    is_true,
    optional_text,
    parse_embedded,
    parse_integers,
    parse_structure,
    plain_keys,
    plain_name,
    text,
)
from eagle3_mla.model.vision.image import Image, data_url
from eagle3_mla.recipe.data import Role, RowFormat

_WEIGHT_KEYS = ("weight", "loss_mask", "step_loss_mask", "loss", "loss_scale", "train", "training")
_PREFIX_KEYS = ("partial", "prefix")
_CALL_ID_KEYS = ("tool_call_id", "toolcallid")
_REPLY_KEYS = (
    *(*FINISH_KEYS, *_WEIGHT_KEYS, *_PREFIX_KEYS),
    *("status", "token_ids", "tokenizer", "observation", "is_copied_context"),
)
_OTHER_KEYS = (
    *("name", "id", "type", "model", "model_name", "timestamp", REPLY_ID),
    *(*_CALL_ID_KEYS, *_REPLY_KEYS, *ROLE_KEYS),
)
_SYNTHETIC_MODEL = "<synthetic>"  # in place of a model's name, where an agent wrote the reply itself
_INTERRUPTION = "[Request interrupted by user"  # an agent writes this after a reply that its user cut off
_MIN_ECHO_CHARACTERS = 8  # a continuation may begin with a shorter prefix by chance
# An answer that talks about the closing tag has it in the middle of a sentence, or in quotes.
_MENTIONED_CLOSER = re.compile(rf"[\w,:] {THINK_CLOSE}( [a-z(]|[.,;:?!)]|$)|[`'\"]{THINK_CLOSE}[`'\"]")


def read_messages(value: Any, row_format: RowFormat) -> list[Message]:
    """Read a list of messages. Plain strings are the user's and the assistant's turns in alternation."""
    entries = parse_structure(value)
    if not isinstance(entries, (list, tuple)):
        raise BadRow("wrong type", f"the messages must be a list, not {brief(value)}")
    if all(isinstance(entry, str) for entry in entries) and not any(e.startswith("{") for e in entries[:1]):
        entries = [{"role": ("user", "assistant")[i % 2], "content": e} for i, e in enumerate(entries)]
    is_mapped = row_format.speakers or row_format.columns.role or row_format.columns.content
    if not is_mapped and all(map(_is_plain, entries)):
        return list(map(_read_plain, entries))
    messages: list[Message] = []
    pieces: dict[int, list[Message]] = defaultdict(list)  # a reply's later pieces, by its index
    reply = None  # the index of the last reply, until a user speaks
    reply_id = None
    after_reasoning = False
    for entry in _turns(entries, row_format):
        entry_id = entry.get(REPLY_ID) if isinstance(entry, dict) else None
        for message in [entry] if isinstance(entry, Message) else _read_entry(entry, row_format):
            is_next = reply == len(messages) - 1
            is_piece = is_next and (after_reasoning or (message.tool_calls and not message.content))
            if message.role != "assistant":
                if is_next and message.role == "user" and message.content.startswith(_INTERRUPTION):
                    messages[-1] = with_finish_reason(messages[-1], NOT_REPORTED)
                messages.append(message)
                reply = reply if message.role == "tool" else None
            elif is_next and messages[-1].prefilled and messages[-1].context_only:
                messages[-1] = join_continuation(messages[-1], message)
            elif reply is not None and (is_piece or (entry_id and entry_id == reply_id)):
                pieces[reply].append(message)
            else:
                reply = len(messages)
                reply_id = entry_id
                messages.append(message)
        after_reasoning = item_kind(entry) == "reasoning"
    for index, later in pieces.items():
        messages[index] = _join_pieces([messages[index], *later])
    return messages


def with_finish_reason(reply: Message, reason: Any) -> Message:
    """Return the reply, marked as cut off unless `reason` says that the model ended it or nothing at all."""
    if not is_cut_off(reason):
        return reply
    # With no reasoning at all, its text would be taken for reasoning that never ended.
    is_answer = reason in (NOT_REPORTED, STOP_SEQUENCE) and reply.reasoning is None
    return replace(reply, cut_off=True, reasoning="" if is_answer else reply.reasoning)


def as_prefix(message: Message) -> Message:
    """Return a message that the client wrote for the model to go on with. Alone, it is only context."""
    length = len(message.reasoning or "") + len(message.content)
    return replace(message, prefilled=length, context_only=True)


def join_continuation(prefix: Message, rest: Message) -> Message:
    """Return the one reply that a client's prefix and the model's continuation make up."""
    is_echoed = len(prefix.content) >= _MIN_ECHO_CHARACTERS and rest.content.startswith(prefix.content)
    reasoning = (prefix.reasoning or "") + (rest.reasoning or "")
    return replace(
        rest,
        content=rest.content if is_echoed else prefix.content + rest.content,
        # A cut reply with no reasoning at all would be taken for reasoning that never ended.
        reasoning=reasoning or ("" if rest.cut_off and prefix.content else None),
        prefilled=len(reasoning) + len(prefix.content) if prefix.content else len(prefix.reasoning or ""),
        generated=None,
        unread=prefix.unread + rest.unread,
    )


def _is_plain(entry: Any) -> bool:
    """Return whether a message has the commonest form, which is read without looking for other keys."""
    is_pair = type(entry) is dict and len(entry) == 2 and type(entry.get("content")) is str
    return is_pair and entry.get("role") in ("user", "assistant", "system")


def _read_plain(entry: dict[str, Any]) -> Message:
    message = Message(entry["role"], text(entry["content"], "a message's content"))
    return split_inline_reasoning(message) if message.role == "assistant" else message


def _turns(entries: Any, row_format: RowFormat) -> list[Any]:
    """Return the entries unwrapped, without those that the model never saw."""
    if len(entries) == 1 and isinstance(entries[0], list):  # saved as a batch of one
        entries = entries[0]
    given = [parse_structure(e) if isinstance(e, str) and e.startswith("{") else e for e in entries]
    turns = [unwrap_message(entry, row_format) for entry in given]
    if any(turn is not entry for turn, entry in zip(turns, given, strict=True)):  # a list of events
        ids = (plain_keys(entry).get("uuid") or index for index, entry in enumerate(given))
        unique = dict(zip(map(repr, ids), turns, strict=True))  # an event may be logged twice
        return [turn for turn in unique.values() if isinstance(turn, Message) or is_turn(turn, row_format)]
    return [turn for turn in turns if not is_bookkeeping(turn, row_format)]


def _join_pieces(pieces: list[Message]) -> Message:
    """Join the pieces of one reply.

    Some formats give the reasoning, the text and each call of one reply a message of its own.
    """
    thoughts = [piece.reasoning for piece in pieces if piece.reasoning]
    lost = ("later reasoning of a reply",) if len(thoughts) > 1 else ()
    return replace(
        pieces[0],
        content="".join(piece.content for piece in pieces),
        reasoning=thoughts[0] if thoughts else pieces[-1].reasoning,
        tool_calls=tuple(call for piece in pieces for call in piece.tool_calls),
        cut_off=any(piece.cut_off for piece in pieces),
        generated=None,
        unread=(*(name for piece in pieces for name in piece.unread), *lost),
    )


def read_message(value: Any, row_format: RowFormat) -> Message:
    return _read_entry(value, row_format)[-1]


def _read_entry(value: Any, row_format: RowFormat) -> list[Message]:
    """Read one message, and the tools' results that it holds."""
    entries = fields(value, "a message")
    columns = row_format.columns
    if kind := item_kind(value):
        return [_read_item(kind, entries)]
    if "additional_kwargs" in entries:
        entries = fields(parse_embedded(entries.pop("additional_kwargs")), "additional_kwargs") | entries
    speaker_key = first_key(entries, (columns.role, *ROLE_KEYS))
    speaker = entries.get(speaker_key or "")
    role = _role(speaker, entries, row_format)
    if any(key in entries for key in OTHER_MEDIA_KEYS):
        raise BadRow(OTHER_MEDIA)
    names = ((columns.content, *CONTENT_KEYS, "refusal"), CALL_KEYS, (columns.reasoning, *REASONING_KEYS))
    keys = [first_key(entries, group) for group in names]
    given, calls, reasoning = (entries.get(key or "") for key in keys)
    if not any(keys):
        _check_nothing_unread(entries, row_format)
    if calls is None and plain_name(speaker) in CALLING_SPEAKERS:
        calls = given
        given = None
    is_result = role == "tool" and not holds_results(given)
    content = read_result(given) if is_result else read_content(given)
    content.parts[:0] = image_references([entries[key] for key in IMAGE_KEYS if key in entries])
    if role not in ("user", "tool") and content.has_images:
        raise BadImage("misplaced image", f"it is in a message of the {role}")
    name = optional_text(entries.get("name"), "a name")
    read = (*keys, *_REPLY_KEYS) if role == "assistant" else (keys[0], *_CALL_ID_KEYS, *IMAGE_KEYS)
    others = (key for key in entries if key not in (speaker_key, "name", "type", REPLY_ID, *read))
    unread = (*content.unread, *(f"{key} in a message" for key in others))
    if (content.results and role not in ("user", "tool")) or (content.calls and role != "assistant"):
        raise BadRow("malformed tool", f"a call or a result is in a message of the {role}")
    if role != "assistant":
        call_id = optional_text(first_value(entries, _CALL_ID_KEYS), "a call's id")
        if content.results and not (content.text.strip() or content.has_images):
            return [replace(result, unread=unread) for result in content.results]
        message = Message(role, content.text, tool_call_id=call_id, name=name, unread=unread)
        return [*content.results, message.with_parts(content.parts) if content.has_images else message]
    ids = entries.get("token_ids")
    tokenizer = optional_text(entries.get("tokenizer"), "tokenizer")
    reply = Message(
        role,
        content.text,
        reasoning=optional_text(reasoning, "reasoning") or content.reasoning or None,
        tool_calls=read_calls(calls) or content.calls,
        name=name,
        context_only=_is_masked(entries),
        generated=GeneratedTokens(parse_integers(ids, "token_ids"), tokenizer) if ids else None,
        unread=unread,
    )
    reply = with_finish_reason(split_inline_reasoning(reply), finish_reason_in(entries))
    if any(is_true(entries[key]) for key in _PREFIX_KEYS if key in entries):
        reply = as_prefix(reply)
    return [reply, *_read_observation(entries.get("observation"), reply)]


def _is_masked(entries: dict[str, Any]) -> bool:
    """Return whether the data marks a reply as one not to train on, or as not the model's."""
    weights = (entries[key] for key in _WEIGHT_KEYS if key in entries)
    lists = (weight if isinstance(weight, list) else [weight] for weight in weights)
    if any(all(plain_name(number) in ("0", "0.0", "false") for number in numbers) for numbers in lists):
        return True
    return entries.get("model") == _SYNTHETIC_MODEL or entries.get("is_copied_context") is True


def _read_observation(observation: Any, reply: Message) -> list[Message]:
    """Return the results that a step holds beside its reply. Without a call, they came from the user."""
    if observation is None:
        return []
    given = plain_keys(observation).get("results", [{"content": observation}])
    results = [read_result_part(result) for result in (given if isinstance(given, list) else [given])]
    if reply.tool_calls:
        return results
    said = (result for result in results if result.content.strip() or result.parts)
    return [Message("user", result.content, parts=result.parts) for result in said]


def _read_item(kind: str, item: dict[str, Any]) -> Message:
    call_id = optional_text(item.get("call_id"), "a call's id")
    if kind.endswith("_output"):
        return Message("tool", tool_call_id=call_id).with_parts(read_result(item.get("output")).parts)
    cut_off = is_cut_off(finish_reason_in(item))
    if kind == "custom_tool_call":  # its input is free text
        item = item | {"arguments": {"input": item.get("input", "")}}
    if kind == "computer_call":
        item = item | {
            "name": "computer",
            "arguments": item.get("action") or {"actions": item.get("actions")},
        }
    if kind.endswith("_call"):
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
    if not (role := role_of(speaker, row_format)):
        raise BadRow("unknown speaker", f"give {brief(speaker)} a role in data.speakers")
    return role


def _check_nothing_unread(entries: dict[str, Any], row_format: RowFormat) -> None:
    """Refuse an empty message that has text under an unknown key, since it would be misread."""
    known = (*_OTHER_KEYS, *IMAGE_KEYS, plain_name(row_format.columns.role))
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


def url_part(url: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": {"url": url}}


def openai_message(
    message: Message, image_part: Callable[[Image], dict[str, Any]] = lambda image: url_part(data_url(image))
) -> dict[str, Any]:
    """Return the message in OpenAI's form. Its content is text, unless it has images.

    Empty fields are left out, since templates mishandle null and `[]`.
    """
    parts = [
        image_part(part) if isinstance(part, Image) else {"type": "text", "text": part}
        for part in message.parts
    ]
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
    content = parts or message.content
    return {"role": message.role, "content": content} | {k: v for k, v in optional.items() if v}
