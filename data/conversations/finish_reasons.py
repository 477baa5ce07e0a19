"""Whether a reply ended. Only one that did gets a stop token."""

import re
from collections.abc import Mapping
from typing import Any

from eagle3_mla.data.conversations.values import first_value, parse_embedded, plain_keys, plain_name

FINISH_KEYS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
FINISH_HOLDERS = ("meta_info", "details", "response_metadata", "generation_info")
_ENDED = {
    *("stop", "stopped", "end", "end_turn", "end_of_turn", "eos", "eos_token", "stop_token", "stop_sequence"),
    *("complete", "completed", "finished", "done", "tool_calls", "tool_call", "tool_use", "function_call"),
    "1",  # Gemini's STOP
}
_NOT_GIVEN = {"", "none", "null", "nan"}
_UNFINISHED_STATUS = {"incomplete", "in_progress", "failed", "cancelled", "canceled", "aborted"}
_STOP_TOKEN = re.compile(r"<\S+>|\d{2,}")  # some servers give its text or its id


def is_cut_off(finish_reason: Any) -> bool:
    """Return whether a reason is given, and is not one of those for a reply that the model ended."""
    if finish_reason is None:
        return False
    if isinstance(given := parse_embedded(finish_reason), dict):
        return is_cut_off(first_value(plain_keys(given), ("type", "reason", "unified")))
    name = plain_name(finish_reason).removeprefix("finishreason.")
    return not (name in _ENDED or name in _NOT_GIVEN or _STOP_TOKEN.fullmatch(name))


def finish_reason_in(entries: Mapping[str, Any]) -> Any:
    """Return the reason that a message or a response gives, or None."""
    if str(entries.get("status")).lower() in _UNFINISHED_STATUS or entries.get("done") is False:
        return "incomplete"
    holders = (plain_keys(entries[key]) for key in FINISH_HOLDERS if key in entries)
    reasons = (first_value(holder, FINISH_KEYS) for holder in (entries, *holders))
    return next((reason for reason in reasons if reason is not None), None)
