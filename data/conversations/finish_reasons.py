"""Whether a reply ended. Only one that did gets a stop token."""

import re
from collections.abc import Mapping
from typing import Any

from eagle3_mla.data.conversations.values import first_value, parse_embedded, plain_keys, plain_name

FINISH_KEYS = ("finish_reason", "finishreason", "stop_reason", "stopreason", "done_reason")
FINISH_HOLDERS = ("meta_info", "details", "response_metadata", "generation_info")
NOT_REPORTED = "not_reported"  # the reason of a response whose API gives one whenever a reply ends
STOP_SEQUENCE = "stop_sequence"  # the server met a text of the client's, so the model wrote no stop token
_MATCH_KEYS = ("stop_sequence", "stop_reason", "matched_stop", "matched")  # the text or token that it met
_ENDED = {
    *("stop", "stopped", "end", "end_turn", "end_of_turn", "eos", "eos_token", "stop_token"),
    *("complete", "completed", "finished", "done", "tool_calls", "tool_call", "tool_use", "function_call"),
    *("endturn", "toolcalls", "tooluse", "functioncall"),  # in camel case
    "1",  # Gemini's STOP
}
_NOT_GIVEN = {"", "none", "null", "nan"}
_OUT_OF_TOKENS = {"length", "max_tokens", "max_output_tokens"}
_UNFINISHED_STATUS = {"incomplete", "in_progress", "failed", "cancelled", "canceled", "aborted"}
_STOP_TOKEN = re.compile(r"<\S+>|\d{2,}")  # some servers give its text or its id
_SPECIAL_TOKEN = re.compile(r"<[|\uff5c]\S+>|</s>|\[EOS\]|\d{2,}")  # unlike a client's `</answer>`


def is_cut_off(finish_reason: Any) -> bool:
    """Return whether a reason is given, and is not one of those for a reply that the model ended."""
    if finish_reason is None:
        return False
    if isinstance(given := parse_embedded(finish_reason), dict):
        entries = plain_keys(given)
        return is_cut_off(_with_match(first_value(entries, ("type", "reason", "unified")), entries))
    if isinstance(given, list):  # a reason for each choice
        return any(map(is_cut_off, given[:1]))
    name = plain_name(finish_reason).removeprefix("finishreason.")
    return not (name in _ENDED or name in _NOT_GIVEN or _STOP_TOKEN.fullmatch(name))


def finish_reason_in(entries: Mapping[str, Any]) -> Any:
    """Return the reason that a message or a response gives, or None."""
    if str(entries.get("status")).lower() in _UNFINISHED_STATUS or entries.get("done") is False:
        return "incomplete"
    if entries.get("truncated") is True:
        return "length"
    if plain_name(entries.get("native_finish_reason")) in _OUT_OF_TOKENS:  # a gateway may call that a stop
        return "length"
    holders = (plain_keys(entries[key]) for key in FINISH_HOLDERS if key in entries)
    reasons = (_with_match(first_value(holder, FINISH_KEYS), holder) for holder in (entries, *holders))
    return next((reason for reason in reasons if plain_name(reason) not in _NOT_GIVEN), None)


def _with_match(reason: Any, entries: Mapping[str, Any]) -> Any:
    """Return the reason of a stop by what the server met: a stop token, or the client's stop sequence."""
    if reason not in ("stop", STOP_SEQUENCE):
        return reason
    matches = (entries.get(key) for key in _MATCH_KEYS)
    match = next((m for m in matches if isinstance(m, str) and plain_name(m) != reason and m), None)
    if match is None or (match.strip() and plain_name(match) in _ENDED | _NOT_GIVEN):
        return reason
    return "stop" if _SPECIAL_TOKEN.fullmatch(match) else STOP_SEQUENCE
