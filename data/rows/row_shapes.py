"""Recognising a row by its columns."""

from contextlib import suppress
from dataclasses import replace
from typing import Any

from eagle3_mla.console import printable
from eagle3_mla.data.conversations.columns import RowColumns
from eagle3_mla.data.conversations.content_parts import MEDIA, MEDIA_KEYS, REASONING_KEYS
from eagle3_mla.data.conversations.conversation import (
    UNANSWERED,
    BadRow,
    Conversation,
    Message,
    Rendered,
    Row,
    Tokenized,
)
from eagle3_mla.data.conversations.messages import (
    FINISH_KEYS,
    has_known_speaker,
    has_speaker,
    is_cut_off,
    is_message,
    read_messages,
)
from eagle3_mla.data.conversations.tools import lift_hermes_calls, read_tools
from eagle3_mla.data.conversations.values import (
    brief,
    embedded,
    fields,
    optional_text,
    structure,
    text,
    whole_numbers,
)
from eagle3_mla.data.rows.responses import read_response
from eagle3_mla.recipe.data import RowFormat

AMBIGUOUS_ANSWER = "Answers that look like a list of messages but are no reply to the prompt, and stay text"
MISSING_HISTORY = "Rows whose earlier turns are missing, because they give only a previous_response_id"
# In each list, the first key that a row has is the one that is read.
_MESSAGES = ("messages", "conversations", "conversation", "chat", "dialogue", "dialog")
_PROMPTS = ("instruction", "prompt", "question", "problem", "query", "input", "message_1")
_ANSWERS = ("completion", "response", "output", "solution", "answer", "message_2", "chosen")
_FINAL_REPLIES = ("completion", "response", "output", "chosen")  # beside messages, `answer` is for grading
_SYSTEM = ("system", "system_prompt", "system_message", "systeminstruction", "system_instruction")
_MASKS = ("loss_mask", "assistant_masks", "completion_mask", "labels")
# Where logs and batch files keep a request, and where they keep its response.
_REQUESTS = ("request", "request.body", "request_body", "body", "params", "payload", "input", "inputs")
_RESPONSES = ("response_body", "outputs", "result", "response.choices", "choices")
_IGNORED_LABEL = -100
KNOWN_COLUMNS = (*_MESSAGES, *_PROMPTS, "turns", "text", "input_ids")
HEADER_NAMES = (*KNOWN_COLUMNS, *_ANSWERS, "request", "request_body", "request.messages", "body.messages")


def read_row(value: Any, row_format: RowFormat) -> Row:
    reader = _RowReader(RowColumns({"messages": value} if isinstance(value, list) else value), row_format)
    content = reader.content()
    in_messages = (
        [part for m in content.messages for part in m.unread] if isinstance(content, Conversation) else []
    )
    unread = dict.fromkeys([*reader.row.unread(), *reader.unread, *in_messages])
    return Row(", ".join(reader.shape), content, tuple(unread), tuple(reader.notes))


class _RowReader:
    def __init__(self, row: RowColumns, row_format: RowFormat) -> None:
        self.row, self._format, self._mapped = row, row_format, row_format.columns
        self.shape: list[str] = []
        self.unread: list[str] = []  # parts of columns that were read
        self.notes: list[str] = []

    def content(self) -> Conversation | Rendered | Tokenized:
        row, mapped = self.row, self._mapped
        if any(row.top.get(key) for key in MEDIA_KEYS):
            raise BadRow(MEDIA)
        if UNANSWERED in row.top:
            failure = fields(row.top[UNANSWERED], UNANSWERED)
            reason, detail = (printable(failure.get(key, "")) for key in ("reason", "detail"))
            source = printable(row.top.get("source"))
            raise BadRow(reason or "no answer", f"from {source}: {detail}".rstrip(": "))
        if key := row.find([mapped.messages]):
            return self._listed_messages(key)
        if key := row.find([mapped.prompt]):
            return self._pair(key)
        if key := row.find([mapped.text]):
            return Rendered(text(self._main(key), key))
        if name := mapped.messages or mapped.prompt or mapped.text:
            raise BadRow("unknown shape", f"data.columns names {name!r}, but the row has {self._listed()}")
        return self._unmapped()

    def _unmapped(self) -> Conversation | Rendered | Tokenized:
        row = self.row
        if "input_ids" in row.top and (key := row.find(_MASKS)):
            return self._tokenized(key)
        if key := row.find(_MESSAGES):
            return self._listed_messages(key)
        if "turns" in row.top and not isinstance(row.top["turns"], int):
            return self._conversation("turns", self._turns(self._main("turns")))
        has_answer = row.find((self._mapped.answer, *_ANSWERS))
        if (key := row.find(_PROMPTS)) and (has_answer or "text" not in row.top):
            # A trace's `input` may be the whole request.
            logged = key == "input" and self._is_message_list(row.peek("input.messages"))
            return self._listed_messages("input.messages") if logged else self._pair(key)
        if "text" in row.top:
            return Rendered(text(self._main("text"), "text"))
        if "input_ids" in row.top:
            raise BadRow("unknown shape", "input_ids needs a loss_mask beside it")
        for inside in ("", *(f"{request}." for request in _REQUESTS)):
            if key := row.find(("messages", "contents"), inside):
                return self._listed_messages(key)
            if key := row.find(("input", "prompt"), inside):
                return self._pair(key)
        if "custom_id" in row.top and row.find(("response", "result")):
            raise BadRow("no request", "this is a batch's result; give its requests, and regenerate")
        raise BadRow("unknown shape", f"the row has {self._listed()}; name its parts in data.columns")

    def _listed(self) -> str:
        return f"the columns {brief(list(self.row.top))}" if self.row.top else "no values"

    def _main(self, key: str) -> Any:
        """Read a column that the report names as part of the row's shape."""
        self.shape.append(key)
        return self.row.take(key)

    def _beside(self, key: str, mapped: str | None, names: tuple[str, ...]) -> str | None:
        """The mapped column, or else one of `names`: in the request that holds `key`, or in the row."""
        inside = key[: key.rfind(".") + 1]
        return self.row.find([mapped]) or self.row.find(names, inside) or self.row.find(names)

    def _listed_messages(self, key: str) -> Conversation:
        """If the messages end with a user or a tool, the last reply may be in a column of its own."""
        messages = read_messages(self._main(key), self._format)
        if messages and messages[-1].role in ("user", "tool"):
            messages = self._with_answer(messages, _FINAL_REPLIES)
        return self._conversation(key, messages)

    def _pair(self, key: str) -> Conversation:
        prompt = self._main(key)
        if key == "instruction" and (context_key := self.row.find(("input", "context"))):
            prompt = f"{text(prompt, key)}\n\n{text(self._main(context_key), context_key)}"
        messages = self._message_list(prompt) or self._spoken([("user", prompt)])
        messages = self._with_answer(messages, _ANSWERS)
        if earlier := self._history(self.row.peek("history")):
            self.row.take("history")
            self.shape.insert(0, "history")
        if key.rpartition(".")[2] == "input" and (name := self._beside(key, None, ("instructions",))):
            earlier = self._spoken([("system", self.row.take(name))]) + earlier  # the Responses API's
        return self._conversation(key, earlier + messages)

    def _conversation(self, key: str, messages: list[Message]) -> Conversation:
        name = self._beside(key, self._mapped.system, _SYSTEM)
        if name and not any(message.role == "system" for message in messages):
            system = self.row.take(name)
            system = system["parts"] if isinstance(system, dict) and "parts" in system else system
            messages = self._spoken([("system", system)]) + messages
        if not messages:
            raise BadRow("no messages")
        if any(message.role == "user" and not message.content.strip() for message in messages):
            raise BadRow("empty question", "a user's message has no text")
        if messages[-1].role == "assistant" and is_cut_off(self.row.take(self.row.find(FINISH_KEYS))):
            messages[-1] = replace(messages[-1], cut_off=True)
        if self._beside(key, None, ("previous_response_id",)):
            self.notes.append(MISSING_HISTORY)
        tools = self._tools(key)
        if tools or any(message.role == "tool" for message in messages):
            messages = lift_hermes_calls(messages)
        may_be_rendered = len(messages) == 2 and (
            self.shape == ["prompt", "completion"] or key.endswith(".prompt")
        )
        return Conversation(tuple(messages), tools, may_be_rendered)

    def _tools(self, key: str) -> tuple[dict[str, Any], ...]:
        if name := self._beside(key, self._mapped.tools, ("tools", "functions")):
            return read_tools(self.row.take(name), self.unread)
        with suppress(BadRow):  # metadata may hold anything under that name
            if tools := read_tools(self.row.peek("metadata.tools"), self.unread):
                self.row.take("metadata.tools")
                return tools
        return ()

    def _with_answer(self, messages: list[Message], names: tuple[str, ...]) -> list[Message]:
        """Append the answer column. If it holds the whole conversation, prompt included, use it alone."""
        row = self.row
        key = row.find([self._mapped.answer] if self._mapped.answer else names)
        if key is None and not self._mapped.answer:
            return messages + self._other_response()
        if key is None:
            return messages
        value = self._main(key)
        if logged := self._response(key, value):
            return messages + logged
        answers = self._message_list(value)
        asked = (m.content.strip() for m in answers[:-1] if m.role == "user")
        if answers[: len(messages)] == messages or (
            len(messages) == 1 and messages[0].content.strip() in asked
        ):
            return answers
        if answers and (answers[0].role == "assistant" or not isinstance(value, str)):
            return messages + answers
        if self._is_message_list(embedded(value)):
            self.notes.append(AMBIGUOUS_ANSWER)
        reply = {"role": "assistant", "content": value, "finish_reason": self._finish_reason(key)}
        name = row.find((self._mapped.reasoning, *REASONING_KEYS))
        # Nemotron's `reasoning` column holds "on" or "off", not the reasoning.
        if name and isinstance(row.peek(name), str) and row.peek(name) not in ("on", "off"):
            reply["reasoning"] = row.take(name)
        return messages + read_messages([reply], self._format)

    def _other_response(self) -> list[Message]:
        """These columns count only if they do hold an API's response."""
        for key in _RESPONSES:
            value = self.row.peek(key)
            value = {"choices": embedded(value)} if key.endswith("choices") else value
            if logged := self._response(key, value):
                self._main(key)
                return logged
        return []

    def _response(self, key: str, value: Any) -> list[Message]:
        if not (response := read_response(value)):
            return []
        self.unread += [f"{key}.{name}" for name in response.unread]
        messages = read_messages(response.messages, self._format)
        if messages and is_cut_off(response.finish_reason or self._finish_reason(key)):
            messages[-1] = replace(messages[-1], cut_off=True)
        return messages

    def _finish_reason(self, key: str) -> Any:
        """From the nearest object around the answer, as for `response.choices.0.message.content`."""
        around = (key[: index + 1] for index in reversed(range(len(key))) if key[index] == ".")
        names = (self.row.find(FINISH_KEYS, inside) for inside in (*around, ""))
        return self.row.take(next(filter(None, names), None))

    def _history(self, value: Any) -> list[Message]:
        """The turns before an Alpaca row's: messages, or pairs of a question and its answer."""
        turns = structure(value) if isinstance(value, str) and value.startswith("[[") else embedded(value)
        if messages := self._message_list(turns):
            return messages
        if not (isinstance(turns, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in turns)):
            return []  # a column of that name may hold anything
        return self._spoken(
            [turn for pair in turns for turn in zip(("user", "assistant"), pair, strict=True)]
        )

    def _turns(self, value: Any) -> list[Message]:
        turns = structure(value) if isinstance(value, str) and value.startswith("[") else value
        turns = turns if isinstance(turns, list) else [turns]
        return self._message_list(turns) or self._spoken([("user", turn) for turn in turns])

    def _spoken(self, turns: list[tuple[str, Any]]) -> list[Message]:
        return read_messages([{"role": role, "content": content} for role, content in turns], self._format)

    def _message_list(self, value: Any) -> list[Message]:
        """The messages in a column that may hold either text or messages; none if it holds text."""
        if isinstance(value, str):
            entries = embedded(value)
            found = self._is_message_list(entries) and any(
                has_known_speaker(e, self._format) for e in entries
            )
        else:
            entries = value if isinstance(value, list) else [value]
            found = bool(entries) and has_speaker(entries[0], self._format)
        return read_messages(entries, self._format) if found else []

    def _is_message_list(self, value: Any) -> bool:
        return isinstance(value, list) and any(is_message(entry, self._format) for entry in value[:1])

    def _tokenized(self, mask_key: str) -> Tokenized:
        ids, values = (whole_numbers(self._main(key), key) for key in ("input_ids", mask_key))
        if len(ids) != len(values):
            raise BadRow("malformed tokens", f"{len(ids)} input_ids, but {len(values)} values in {mask_key}")
        if mask_key != "labels" and not set(values) <= {0, 1}:
            raise BadRow("malformed tokens", f"{mask_key} may hold only 0 and 1")
        unsupervised = _IGNORED_LABEL if mask_key == "labels" else 0
        given_id = optional_text(self.row.take(self.row.find(("conversation_id", "primary_id"))), "an id")
        return Tokenized(ids, tuple(value != unsupervised for value in values), given_id)
