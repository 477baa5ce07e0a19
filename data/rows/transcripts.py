"""Joining the records of a file that has a message or an event in each, as agents write their sessions."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from eagle3_mla.data.conversations.columns import RowColumns
from eagle3_mla.data.conversations.content_parts import holds_results
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.message_forms import (
    REPLY_ID,
    is_message,
    is_turn,
    role_in,
    unwrap_message,
)
from eagle3_mla.data.conversations.values import (
    first_key,
    first_value,
    parse_embedded,
    plain_keys,
    plain_name,
)
from eagle3_mla.data.rows.row_shapes import HEADER_NAMES, TRANSCRIPT
from eagle3_mla.data.rows.search import find_messages
from eagle3_mla.recipe.data import RowFormat

ABANDONED = "Transcripts with turns that were taken back or answered again, of which the last version is read"
_SESSION_KEYS = (
    *("session_id", "sessionid", "conversation_id", "conversationid"),
    *("thread_id", "threadid", "chat_id", "dialogue_id", "dialog_id"),
)
_ID_KEYS = ("uuid", "message_id", "id")
_PARENT_KEYS = ("parentuuid", "parent_uuid", "parentid", "parent_id")
_NEW_CONTEXTS = ("session_meta", "compacted", "_system_prompt")  # after these the model sees no earlier turn
_ROW_COLUMNS = set(HEADER_NAMES) - {"text"}  # a message may have `text`


def is_transcript(first_records: Iterator[Any], row_format: RowFormat) -> bool:
    """Return whether a message comes before any record that is a whole row."""
    columns = row_format.columns
    if columns.messages or columns.prompt or columns.text:
        return False
    for record in (_with_usual_wrapper(given, row_format) for given in first_records):
        if _is_row(record):
            return False
        if role_in(record, row_format) and is_message(record, row_format):
            return not _has_a_request(record, row_format)
    return False


def _with_usual_wrapper(record: Any, row_format: RowFormat) -> Any:
    """Put a record's only object under `message`, if it is a message: under any key, and also as text."""
    if not isinstance(record, dict) or _is_row(record) or is_message(record, row_format):
        return record
    values = {key: parse_embedded(value) for key, value in record.items()}
    keys = [key for key, value in values.items() if isinstance(value, dict | list)]
    if len(keys) != 1 or not is_message(message := values.pop(keys[0]), row_format):
        return record
    # An event of another type, such as a summary, may quote a message.
    is_turn_event = record.get("type") in (None, "message", role_in(message, row_format))
    return values | {"message": message} if is_turn_event else record


def _has_a_request(record: Any, row_format: RowFormat) -> bool:
    try:
        return find_messages(RowColumns(record), row_format) is not None
    except BadRow:  # it has several
        return True


def _is_row(record: Any) -> bool:
    columns = (key for key, value in plain_keys(record).items() if value != "")
    return isinstance(record, list) or not _ROW_COLUMNS.isdisjoint(columns)


@dataclass(eq=False)
class _Thread:
    """The turns since the model's context began. They branch where the user went back."""

    number: int  # the number of its first record
    settings: dict[str, Any]
    last: "_Step | None" = None
    steps: int = 0


@dataclass(eq=False)
class _Step:
    """One message, or the pieces of a reply with the results of its calls."""

    thread: _Thread
    before: "_Step | None"
    messages: list[Any] = field(default_factory=list)
    size: int = 0


@dataclass(frozen=True)
class JoinedConversation:
    number: int  # the number of its first record
    row: dict[str, Any]
    size: int  # the characters of the records that hold its messages
    notes: tuple[str, ...]


class Transcript:
    """A file's conversations: one, unless its records name several sessions or start a context anew."""

    def __init__(self, row_format: RowFormat) -> None:
        self.records_since_turn = 0
        self._format = row_format
        self._threads: list[_Thread] = []
        self._last: dict[str, _Step | None] = {}  # by session
        self._steps: dict[tuple[str, str], _Step | None] = {}  # by session and record's id
        self._settings: dict[str, Any] = {}

    def add(self, number: int, record: Any, size: int) -> bool:
        """Return whether the record belongs to the transcript, and is not a whole conversation itself."""
        record = _with_usual_wrapper(record, self._format)
        entries = plain_keys(record)
        if _is_row(record) and "type" not in entries and not is_message(record, self._format):
            return False
        self.records_since_turn += 1
        session = str(first_value(entries, _SESSION_KEYS))
        given = {plain_name(key): value for key, value in record.items()} if entries else {}
        has_parent = first_key(given, _PARENT_KEYS) is not None
        name = (session, str(first_value(entries, _ID_KEYS)))
        if (has_parent or "uuid" in entries) and name[1] != "None" and name in self._steps:
            return True  # it was logged twice
        step = self._last.get(session)
        if has_parent:
            parent = first_value(entries, _PARENT_KEYS)
            step = self._steps.get((session, str(parent)), step) if parent not in (None, "") else None
        if entries.get("type") in _NEW_CONTEXTS or entries.get("role") in _NEW_CONTEXTS:
            step = None
        inner = plain_keys(entries.get("payload"))
        history = inner.get("replacement_history")
        for entry in history if isinstance(history, list) else [record]:
            message = unwrap_message(entry, self._format)
            if is_turn(message, self._format):
                step = self._step_for(message, step, number)
                step.messages.append(message)
                step.size += size
                size = 0
                self.records_since_turn = 0
            else:
                self._read_settings(entries | inner, step)
        self._steps[name] = step
        self._last[session] = step
        return True

    def conversations(self) -> Iterator[JoinedConversation]:
        for thread in self._threads:
            steps = []
            step = thread.last
            while step:
                steps.append(step)
                step = step.before
            messages = [message for step in reversed(steps) for message in step.messages]
            models = (plain_keys(message).get("model") for message in reversed(messages))
            model = next((name for name in models if name and not str(name).startswith("<")), None)
            row = {TRANSCRIPT: messages, "model": model} | thread.settings
            notes = (ABANDONED,) if len(steps) < thread.steps else ()
            yield JoinedConversation(thread.number, row, sum(step.size for step in steps), notes)

    def _step_for(self, message: Any, before: _Step | None, number: int) -> _Step:
        entries = plain_keys(message)
        if before:
            is_result = role_in(message, self._format) == "tool" or holds_results(entries.get("content"))
            reply_id = entries.get(REPLY_ID)
            if is_result or (reply_id and reply_id == before.messages[0].get(REPLY_ID)):
                return before
            thread = before.thread
        else:
            thread = _Thread(number, dict(self._settings))
            self._threads.append(thread)
        thread.last = _Step(thread, before)
        thread.steps += 1
        return thread.last

    def _read_settings(self, entries: dict[str, Any], step: _Step | None) -> None:
        """Keep what a record that is no message says of the model, its instructions and its tools."""
        instructions = first_value(entries, ("base_instructions", "instructions", "system_prompt"))
        instructions = plain_keys(instructions).get("text", instructions)
        found = {"system": instructions, "model": entries.get("model")}
        settings: dict[str, Any] = {key: value for key, value in found.items() if isinstance(value, str)}
        tools = entries.get("tools")
        if isinstance(tools, list) and tools and all(isinstance(tool, dict) for tool in tools):
            settings["tools"] = tools
        self._settings |= settings
        if step:
            step.thread.settings = settings | step.thread.settings
