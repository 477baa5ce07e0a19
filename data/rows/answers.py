"""Adding the reply that a row keeps in a column of its own to the messages that it answers."""

from dataclasses import replace
from typing import Any

from eagle3_mla.data.conversations.content_parts import REASONING_KEYS
from eagle3_mla.data.conversations.conversation import (
    BadRow,
    Message,
)
from eagle3_mla.data.conversations.messages import as_prefix, join_continuation, read_messages
from eagle3_mla.data.conversations.values import (
    brief,
    is_true,
    parse_embedded,
    plain_keys,
    plain_name,
)
from eagle3_mla.data.rows.placeholders import REDACTED, require_real_text
from eagle3_mla.data.rows.protocol_text import is_error_body
from eagle3_mla.data.rows.responses import read_response, require_success
from eagle3_mla.data.rows.row_context import RowContext
from eagle3_mla.data.rows.search import find_response
from eagle3_mla.data.rows.streams import FAILED

AMBIGUOUS_ANSWER = "Answers that look like a list of messages but are no reply to the prompt, and stay text"
ANSWERS = ("completion", "response", "output", "solution", "answer", "message_2", "chosen")
FINAL_REPLIES = ("completion", "response", "output", "chosen")  # beside messages, `answer` is for grading
RESPONSES = ("response_body", "outputs", "result", "out", "response.choices", "choices")
_HTTP_STATUS = ("status_code", "http_status", "response_status")
_FAILED_STATUS = ("failed", "failure", "error", "timeout", "cancelled", "canceled", "aborted")
_CONTINUES = ("continue_final_message", "extra_body.continue_final_message")


def with_answer(context: RowContext, messages: list[Message], names: tuple[str, ...]) -> list[Message]:
    """Append the answer column. If it holds the whole conversation, prompt included, use it alone."""
    row = context.row
    key = row.find([context.mapped.answer] if context.mapped.answer else names)
    if key is None and not context.mapped.answer:
        return messages + _other_response(context)
    if key is None:
        return messages
    value = context.main(key)
    if logged := context.response(key, value):
        return messages + logged
    require_success(row.peek(row.find(_HTTP_STATUS) or ""))
    if "." in context.shape[0]:
        _require_answered(context, value)
    if value == "{}" and row.find(("call_type", "proxy_server_request")):
        raise BadRow(REDACTED, "the gateway stored no response")
    if isinstance(value, str):
        require_real_text(value)
    answers = context.message_list(plain_keys(parse_embedded(value)).get("messages", value))
    asked = (m.content.strip() for m in answers[:-1] if m.role == "user")
    if answers[: len(messages)] == messages or (len(messages) == 1 and messages[0].content.strip() in asked):
        return answers
    if answers and (answers[0].role == "assistant" or not isinstance(value, str)):
        return messages + answers
    if answers or context.is_message_list(parse_embedded(value)):
        context.notes.append(AMBIGUOUS_ANSWER)
    reply = {"role": "assistant", "content": value, "finish_reason": context.finish_reason(key)}
    name = row.find((context.mapped.reasoning, *REASONING_KEYS))
    # Nemotron's `reasoning` column holds "on" or "off", not the reasoning.
    if name and isinstance(row.peek(name), str) and row.peek(name) not in ("on", "off"):
        reply["reasoning"] = row.take(name)
    return messages + read_messages([reply], context.format)


def after_assistant(
    context: RowContext, key: str, messages: list[Message], names: tuple[str, ...]
) -> list[Message]:
    """Add the reply to a request that ends with the assistant's message, which may be a prefix."""
    *earlier, last = messages
    switch = context.find_near(key, None, _CONTINUES)
    is_prefix = last.prefilled > 0 or is_true(context.row.take(switch))
    answer_key = context.row.find([context.mapped.answer] if context.mapped.answer else (*names, *RESPONSES))
    response = read_response(context.row.peek(answer_key)) if answer_key else None
    is_pair = names == ANSWERS
    if not (is_prefix or is_pair or response):
        return messages
    whole = with_answer(context, messages, names)
    reply = whole[len(messages) :]
    if not reply or reply[0].role != "assistant" or whole[: len(messages)] != messages:
        return [*earlier, as_prefix(last)] if is_prefix and not reply else whole
    if not is_prefix and _has_same_words(reply[0], last):  # the log has the reply twice
        return [*earlier, replace(reply[0], reasoning=reply[0].reasoning or last.reasoning), *reply[1:]]
    if is_prefix or not response or response.continues or not last.content:
        return [*earlier, join_continuation(last, reply[0]), *reply[1:]]
    raise BadRow(
        "a response follows the assistant's own message",
        "the request does not say that the response continues it, as continue_final_message would",
    )


def _require_answered(context: RowContext, body: Any) -> None:
    """Refuse a logged request that failed. In a data set, such columns and answers may mean anything."""
    status = context.row.peek("status")
    require_success(status)
    if plain_name(status) in _FAILED_STATUS:
        raise BadRow(FAILED, f"status {brief(status)}")
    error = context.row.peek("error")
    if error and plain_name(error) not in ("false", "0", "none", "null", "{}"):
        raise BadRow(FAILED, brief(error))
    if isinstance(body, str) and is_error_body(body):
        raise BadRow(FAILED, brief(body))


def _other_response(context: RowContext) -> list[Message]:
    """Return the reply from the other columns, which count only if they hold an API's response."""
    for key in RESPONSES:
        value = context.row.peek(key)
        value = {"choices": parse_embedded(value)} if key.endswith("choices") else value
        if logged := context.response(key, value):
            context.main(key)
            return logged
    if not (found := find_response(context.row, context.format)):
        return []
    value = context.main(found)
    return context.response(found, value) or context.message_list(value)


def _has_same_words(one: Message, other: Message) -> bool:
    names = [[call.name for call in message.tool_calls] for message in (one, other)]
    return one.content.strip() == other.content.strip() and names[0] == names[1]
