"""A row's columns: found by plain or dotted name, with a record of which ones were read."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

from eagle3_mla.console import printable
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import fields, parse_embedded, plain_name

_MAX_NAMES = 60  # in a report; some data has other keys in every row
_MAX_DEPTH = 3  # as in extra.invocation_params.tools


class RowColumns:
    """A row's columns, by plain or dotted name.

    `request.messages` is a column of that name, or `messages` in `request`, which may be JSON text.
    A number in a name is an index into a list. Null and empty values count as absent.
    """

    def __init__(self, value: Any) -> None:
        self.top = fields(value, "a row")
        self._opened = {"": self.top}  # the entries of each column that was looked into, by name and a dot
        self._read: set[str] = set()

    def find(self, names: Iterable[str | None], inside: str = "") -> str | None:
        """Return the first of these names that the row has. `inside` is a column's name and a dot."""
        for name in names:
            if name and self.peek(full := inside + plain_name(name)) is not None:
                return full
        return None

    def peek(self, name: str) -> Any:
        """Return the value, or None. It does not count as read."""
        return self.top.get(name) if "." not in name else self._lookup("", name)

    def take(self, name: str | None) -> Any:
        if name is None:
            return None
        self._read.add(name)
        return self.peek(name)

    def unread(self, inside: str = "") -> Iterator[str]:
        """Yield the names of the unread columns.

        Where only a part of a column was read, its other parts are named.
        """
        for key in self._opened[inside]:
            name = inside + key
            if name in self._read:
                continue
            if f"{name}." in self._opened and any(read.startswith(f"{name}.") for read in self._read):
                yield from self.unread(f"{name}.")
            else:
                yield name

    def nested(self, inside: str = "", depth: int = 1) -> Iterator[tuple[str, Any]]:
        """Yield the name and the value of each column that is not read, and of those in its objects."""
        for key, value in list(self._opened[inside].items()):
            name = inside + key
            if name in self._read:
                continue
            value = parse_embedded(value)
            yield name, value
            if isinstance(value, dict) and depth < _MAX_DEPTH:
                with suppress(BadRow):  # an object with ambiguous keys is not searched
                    self._opened.setdefault(f"{name}.", fields(value, name))
                    yield from self.nested(f"{name}.", depth + 1)

    def _lookup(self, inside: str, name: str) -> Any:
        entries = self._opened[inside]
        if name in entries:
            return entries[name]
        for column in (name[:index] for index, character in enumerate(name) if character == "."):
            if column in entries:
                if (inner := f"{inside}{column}.") not in self._opened:
                    self._opened[inner] = _entries(entries[column], column)
                return self._lookup(inner, name[len(column) + 1 :])
        return None


def _entries(value: Any, name: str) -> dict[str, Any]:
    value = parse_embedded(value)
    if isinstance(value, list):
        value = {str(index): entry for index, entry in enumerate(value)}
    return fields(value, name) if isinstance(value, dict) else {}


def count_unread(counts: dict[str, int], names: Iterable[str]) -> None:
    for name in {name if name in counts or len(counts) < _MAX_NAMES else "others": 1 for name in names}:
        counts[name] = counts.get(name, 0) + 1


def listed_counts(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{printable(name)} ({count:,})" for name, count in counts.items())


def has_column(value: Any, name: str, in_messages: bool) -> bool:
    """Return whether a row has that column, even if it is empty.

    `in_messages` also looks for a key at any depth.
    """
    if in_messages and _has_key(value, plain_name(name)):
        return True
    if not isinstance(value, dict):
        return False
    return plain_name(name) in map(plain_name, value) or RowColumns(value).find([name]) is not None


def _has_key(value: Any, name: str) -> bool:
    value = parse_embedded(value)
    if isinstance(value, dict):
        return any(plain_name(key) == name or _has_key(entry, name) for key, entry in value.items())
    return isinstance(value, list) and any(_has_key(entry, name) for entry in value)
