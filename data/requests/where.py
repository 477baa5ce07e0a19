"""Choosing rows by their fields, as `data.where` asks."""

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import UTC, date, datetime
from fnmatch import fnmatchcase
from typing import Any

from eagle3_mla.console import warn
from eagle3_mla.data.conversations.columns import RowColumns
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import parse_embedded
from eagle3_mla.data.requests.served import model_of, parts_of
from eagle3_mla.errors import UserError

_CONDITION = re.compile(r"\s*(>=|<=|!=|>|<|==?)?\s*(.*?)\s*", re.DOTALL)
_ORDERS: dict[str, Callable[[Any, Any], bool]] = {
    ">=": operator.ge,
    "<=": operator.le,
    ">": operator.gt,
    "<": operator.lt,
}
_DAY = re.compile(r"\d{4}-\d\d-\d\d")
_MAX_INCOMPARABLE = 0.01  # share of the rows. More are not stray values but another format
_LATEST_SECONDS = 1e11  # a larger Unix time counts milliseconds, or less


class RowFilter:
    """The filter of `data.where`.

    A row is kept if each field equals one of its plain values, and passes all of its comparisons.
    """

    def __init__(self, given: Mapping[str, Any]) -> None:
        self._conditions = dict(_by_dotted_name(given))
        self._absent = list(self._conditions)  # the fields that no row has had so far
        self._incomparable = Counter[str]()  # by field: rows whose value is not the number or date asked for
        self._examples: dict[str, str] = {}
        self.kept = 0
        self.left_out = 0

    def keeps(self, read_value: Callable[[], Any]) -> bool:
        """Return whether the row passes the filter.

        A row that cannot be read is kept, so that it is counted with its fault.
        """
        if not self._conditions:
            return True
        try:
            value = read_value()
            fields = {name: _field(value, name) for name in self._conditions}
        except BadRow:
            return True
        self._absent = [name for name in self._absent if fields[name] is None]
        for name, conditions in self._conditions.items():
            if not all(condition.can_judge(fields[name]) for condition in conditions):
                self._incomparable[name] += 1
                self._examples.setdefault(
                    name, re.sub(r"[^\W\d]", "a", re.sub(r"\d", "9", str(fields[name])[:40]))
                )
        is_kept = all(_passes(fields[name], conditions) for name, conditions in self._conditions.items())
        self.kept += is_kept
        self.left_out += not is_kept
        return is_kept

    def require_rows(self, path: str) -> None:
        """Refuse conditions that did not fit the source at `path`. Call it after all its rows."""
        for name in self._absent if self.kept + self.left_out else ():
            problem = f"data.where names the field {name!r}, but no row of {path} has a value for it."
            if not any(condition.asks_for_absence for condition in self._conditions[name]):
                raise UserError(f"{problem} To take a source whole, give it `where: {{}}`.")
            warn(f"{problem} That condition leaves out no row.")  # as in a log without any error
        for name, count in self._incomparable.items():
            problem = (
                f"data.where cannot compare the field {name!r} in {count:,} rows of {path}, where it looks "
                f"like {self._examples[name]!r}. It reads numbers, Unix times and ISO dates such as "
                "2026-03-01T09:30:00Z."
            )
            if count > _MAX_INCOMPARABLE * (self.kept + self.left_out):
                raise UserError(problem)
            warn(f"{problem} Those rows are left out.")
        if self.left_out and not self.kept:
            raise UserError(
                f"data.where keeps none of the {self.left_out:,} rows of {path}. Without it, `prepare` lists "
                "the models that they name."
            )


class _Condition:
    def __init__(self, name: str, given: Any) -> None:
        parsed = _CONDITION.fullmatch(_as_text(given))
        assert parsed
        self.operator = (parsed[1] or "=").replace("==", "=")
        self._text = parsed[2].casefold()
        self._number = _number(parsed[2])
        self._time = _time(parsed[2]) if _DAY.match(parsed[2]) else None
        self._is_day = bool(_DAY.fullmatch(parsed[2]))
        if self.operator in _ORDERS and self._number is None and self._time is None:
            raise UserError(
                f"data.where.{name} is {given!r}, but {self.operator} needs a number, or a date such as "
                "2026-03-01 or 2026-03-01T09:30:00Z."
            )

    @property
    def asks_for_absence(self) -> bool:
        return self.operator == "=" and self._text == _as_text(None)

    def can_judge(self, field: Any) -> bool:
        """Return false for a value that is given, and that an order such as >= cannot be applied to."""
        if self.operator not in _ORDERS or field in (None, ""):
            return True
        return isinstance(parse_embedded(field), list) or self._comparable(field) is not None

    def holds_for(self, field: Any) -> bool:
        pair = self._comparable(field)
        if self.operator in _ORDERS:
            return pair is not None and _ORDERS[self.operator](*pair)
        text = _as_text(field).strip().casefold()
        is_equal = pair[0] == pair[1] if pair else text == self._text or fnmatchcase(text, self._text)
        return is_equal == (self.operator == "=")

    def _comparable(self, field: Any) -> tuple[Any, Any] | None:
        """Return the field and the condition's value as two times or two numbers, if they are that."""
        if self._time and (time := _time(field)):
            return (time.date(), self._time.date()) if self._is_day else (time, self._time)
        if self._number is not None and (number := _number(field)) is not None:
            return number, self._number
        return None


def _by_dotted_name(given: Mapping[str, Any], inside: str = "") -> Iterator[tuple[str, list[_Condition]]]:
    """Yield each field's dotted name and its conditions.

    The override `data.where.request.user=x` gives nested mappings.
    """
    for key, value in given.items():
        name = inside + key
        if isinstance(value, dict):
            yield from _by_dotted_name(value, f"{name}.")
        else:
            yield name, [_Condition(name, each) for each in (value if isinstance(value, list) else [value])]


def _field(value: Any, name: str) -> Any:
    if name == "model":
        return model_of(value)
    for part in parts_of(value):
        columns = RowColumns(part)
        if found := columns.find([name]):
            return columns.peek(found)
    return None


def _passes(field: Any, conditions: list[_Condition]) -> bool:
    """Return whether a field meets its conditions.

    A field that is a list, such as tags, equals each of its entries.
    """
    listed = parse_embedded(field)
    entries = listed if isinstance(listed, list) and listed else [field]

    def holds(condition: _Condition) -> bool:
        return (all if condition.operator == "!=" else any)(map(condition.holds_for, entries))

    choices = [condition for condition in conditions if condition.operator == "="]
    comparisons = [condition for condition in conditions if condition.operator != "="]
    return (not choices or any(map(holds, choices))) and all(map(holds, comparisons))


def _as_text(value: Any) -> str:
    return "null" if value is None else str(value)


def _number(value: Any) -> int | float | None:
    """Parse a number. Whole numbers stay exact, since an id may have more digits than a float."""
    for kind in (int, float):
        with suppress(ValueError):
            return number if (number := kind(str(value))) == number else None
    return None


def _time(value: Any) -> datetime | None:
    """Read an ISO date or a Unix time. A time without a zone is in UTC."""
    with suppress(ValueError, OverflowError, OSError):
        if isinstance(value, date) or _DAY.match(str(value).strip()):
            time = datetime.fromisoformat(str(value).strip().upper().removesuffix(" UTC"))
            return time.astimezone(UTC) if time.tzinfo else time.replace(tzinfo=UTC)
        if (seconds := _number(value)) is not None:
            for _ in range(3):
                seconds = seconds / 1000 if seconds > _LATEST_SECONDS else seconds
            return datetime.fromtimestamp(seconds, UTC)
    return None
