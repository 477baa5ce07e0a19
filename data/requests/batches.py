"""Joining a batch's results to its requests. An id is unique only within one batch."""

import json
import re
import sqlite3
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import parse_embedded, plain_keys
from eagle3_mla.data.rows.row_shapes import KNOWN_COLUMNS
from eagle3_mla.data.rows.streams import FAILED
from eagle3_mla.errors import UserError

_ID_KEYS = ("custom_id", "key")
_REQUEST_KEYS = ("body", "params", "request")
_RESULT_KEYS = ("response", "result", "error")
_OTHER_RESULT_KEYS = ("id", "status")
# What tells the names of a batch's files apart, besides punctuation.
_ROLE_WORDS = re.compile(r"(?<![a-z])(in(put)?|out(put)?|req(uest)?|response|result|error|batch)s?(?![a-z])")
_ADVICE = (
    "Name the files of one batch alike, as in day1-input.jsonl and day1-output.jsonl, or put each batch in "
    "a folder of its own."
)


@dataclass(frozen=True)
class Batch:
    requests: tuple[Path, ...]
    results: tuple[Path, ...]


def batches_of(requests: Sequence[Path], results: Sequence[Path]) -> list[Batch]:
    """Pair the files by their names, and then by their folders. Those that are left are one batch."""
    batches = []
    for key_of in (_name_without_role, lambda path: path.parent):
        groups: dict[Any, tuple[list[Path], list[Path]]] = {}
        for side, paths in enumerate((requests, results)):
            for path in paths:
                groups.setdefault(key_of(path), ([], []))[side].append(path)
        batches += [Batch(tuple(asked), tuple(found)) for asked, found in groups.values() if asked and found]
        requests = [path for asked, found in groups.values() if not found for path in asked]
        results = [path for asked, found in groups.values() if not asked for path in found]
    return [*batches, Batch(tuple(requests), tuple(results))]


def is_result(value: Any) -> bool:
    """Return whether this is a line of a result file, which names its request and does not hold it."""
    if _id_of(value) is None or value.keys().isdisjoint(_RESULT_KEYS):
        return False
    others = value.keys() - {*_ID_KEYS, *_RESULT_KEYS, *_OTHER_RESULT_KEYS}
    if "custom_id" not in value or not others:
        return not others
    # A provider or a script may add a time or a cost. Then the result is known by its envelope.
    envelope = plain_keys(value.get("response") or value.get("result"))
    if envelope.keys().isdisjoint(("body", "type")) and not value.get("error"):
        return False
    holds_more = any(isinstance(parse_embedded(value[key]), list | dict) for key in others - {"usage"})
    return not holds_more and others.isdisjoint(KNOWN_COLUMNS)


class Results:
    """The results of one batch, in a temporary file."""

    def __init__(self) -> None:
        self._table = sqlite3.connect("", check_same_thread=False)
        self._table.execute("CREATE TABLE results (id PRIMARY KEY, place, result, failed, request)")

    def close(self) -> None:
        self._table.close()

    def add(self, location: str, value: dict[str, Any]) -> None:
        """Store a result. A result that succeeded replaces one that failed, as after a retry."""
        result = json.dumps({key: value[key] for key in _RESULT_KEYS if value.get(key)}, default=str)
        failed = _has_failed(value)
        if earlier := self._find(value):
            earlier_location, earlier_result, earlier_failed, _ = earlier
            if failed or result == earlier_result:
                return
            if not earlier_failed:
                raise UserError(f"{earlier_location} and {location} are two results with one id. {_ADVICE}")
        self._table.execute(
            "REPLACE INTO results VALUES (?, ?, ?, ?, NULL)", (_id_of(value), location, result, failed)
        )

    def joined(self, location: str, request: Any) -> dict[str, Any] | BadRow | None:
        """Return the request with its result, or None if it has none."""
        if not (found := self._find(request)) or request.keys().isdisjoint(_REQUEST_KEYS):
            return None
        _, result, failed, earlier_request = found
        if earlier_request:
            raise UserError(f"{earlier_request} and {location} are two requests with one id. {_ADVICE}")
        self._table.execute("UPDATE results SET request = ? WHERE id = ?", (location, _id_of(request)))
        return BadRow(FAILED, "its result is an error") if failed else request | json.loads(result)

    def without_request(self) -> Iterator[tuple[str, BadRow]]:
        for (location,) in self._table.execute("SELECT place FROM results WHERE request IS NULL"):
            yield location, BadRow("no request", "no request in the data has the id of this result")

    def _find(self, value: Any) -> Any:
        query = "SELECT place, result, failed, request FROM results WHERE id = ?"
        return self._table.execute(query, (_id_of(value),)).fetchone()


def _id_of(value: Any) -> str | None:
    ids = (value.get(key) for key in _ID_KEYS) if isinstance(value, dict) else ()
    return next((ascii(str(found)) for found in ids if found is not None), None)


def _has_failed(value: dict[str, Any]) -> bool:
    response = value.get("response") or value.get("result")
    if value.get("error") or not response:
        return True
    if not isinstance(response, dict):
        return False
    is_refused = str(response.get("status_code")).startswith(("4", "5"))
    return is_refused or response.get("type") in ("errored", "canceled", "expired")


def _name_without_role(path: Path) -> tuple[str, ...]:
    return tuple(re.findall(r"[^\W_]+", _ROLE_WORDS.sub(" ", str(path).casefold())))
