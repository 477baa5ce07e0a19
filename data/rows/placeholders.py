"""What loggers and data sets write in place of text. A model neither saw it nor wrote it."""

import re

from eagle3_mla.data.conversations.conversation import BadRow, Message

REDACTED = "redacted by the logger"
TRUNCATED = "truncated by the logger"
WITHHELD = "a placeholder for text that must be fetched from its source"
PRINTED_OBJECT = "a program's object in place of the reply"
_MAX_PLACEHOLDER_CHARACTERS = 200
_REDACTION = re.compile(r"redacted.by.litell?m|^(?:__redacted__|[\[<(]redacted[\]>)])$", re.IGNORECASE)
_WITHHOLDING = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE"  # SPEED-Bench's
_TRUNCATION = re.compile(r"\(litellm_truncated\b|<truncated due to size")
_KEPT_BY_SGLANG = 1024  # characters at each end of a longer text, with three dots between them
_PRINTED_OBJECT = re.compile(
    r"""\s*+(?:
    (?:ChatCompletion\w*|Completion|ModelResponse\w*|Message|Response)\(id=['"]
    | \[?(?:Choices?\(finish_reason|ChatCompletionMessage\(content|AIMessage\w*\(content)=
    | \[?(?:ChatCompletionMessage\w*ToolCall\(id|TextBlock\((?:citations|text))=
    | content=['"].*\ additional_kwargs=\{
    | b['"](?:data:|event:|\{"id":)
    | (?:<[\w.\ <>]{1,200}\ at\ 0x[0-9a-fA-F]+>|\[object\ \w+\]|<(?:async_)?generator>)\s*$
    )""",
    re.VERBOSE,
)


def require_real_message(message: Message) -> None:
    for text in (message.content, message.reasoning, *(call.arguments for call in message.tool_calls)):
        if text:
            require_real_text(text, may_be_redacted=message.role != "tool")
    if message.role == "assistant" and _PRINTED_OBJECT.match(message.content):
        raise BadRow(PRINTED_OBJECT, "log the response as JSON")


def require_real_text(text: str, may_be_redacted: bool = True) -> None:
    """Refuse a logger's placeholder.

    `may_be_redacted` is false for a tool's result, since a tool may itself withhold it from the model.
    """
    if len(text) <= _MAX_PLACEHOLDER_CHARACTERS and may_be_redacted:
        if "redacted" in text.lower() and _REDACTION.search(text.strip()):
            raise BadRow(REDACTED, "let the gateway log messages")
        if _WITHHOLDING in text:
            raise BadRow(WITHHELD, "prepare the data set with its own script")
    is_shortened = len(text) == 2 * _KEPT_BY_SGLANG + 3 and text.startswith("...", _KEPT_BY_SGLANG)
    if is_shortened or ("truncated" in text and _TRUNCATION.search(text)):
        raise BadRow(TRUNCATED, "raise the logger's limit on the length of a text")
