"""Lists and objects as Python and numpy print them, which is how pandas and `datasets` write them to CSV.

`ast.literal_eval` does not do. numpy leaves out the commas, so that it would join neighbouring strings, and
its syntax tree takes 500 bytes of memory for each character.
"""

import ast
import json
import re
import warnings
from typing import Any

_TOKEN = re.compile(
    r"""\s*+( '[^'\\]*+(?:\\.[^'\\]*+)*+' | "[^"\\]*+(?:\\.[^"\\]*+)*+"
    | [-+]?\d[\d.]*+(?:e[-+]?\d+)? | array\( | dtype=[^()]{1,40} | \w+ | \S | \Z )""",
    re.VERBOSE | re.DOTALL,
)
_WORDS = {"None": None, "True": True, "False": False, "nan": None}
_CLOSERS = {"[": "]", "(": ")", "array(": ")"}


def parse_printed(text: str, max_nesting: int) -> Any:
    """Parse a printed value. It raises ValueError at anything else, such as numpy's `...` in a long array."""
    reader = _Reader(text)
    value = reader.value(max_nesting)
    reader.expect("")
    return value


class _Reader:
    def __init__(self, text: str) -> None:
        self._tokens = (match[1] for match in _TOKEN.finditer(text))
        self._next = next(self._tokens)

    def value(self, levels: int) -> Any:
        token = self._take()
        if token not in ("{", *_CLOSERS):
            return _scalar(token)
        if not levels:
            raise ValueError("nested too deeply")
        if token == "{":
            return self._object(levels - 1)
        items = []
        while not self._skip(_CLOSERS[token]):
            if self._next.startswith("dtype="):
                self._take()
            else:
                items.append(self.value(levels - 1))
                self._skip(",")
        return items[0] if token == "array(" and items else items

    def expect(self, token: str) -> None:
        if not self._skip(token):
            raise ValueError(f"expected {token!r}")

    def _object(self, levels: int) -> dict[str, Any]:
        entries = {}
        while not self._skip("}"):
            key = _scalar(self._take())
            self.expect(":")
            entries[key if isinstance(key, str) else json.dumps(key)] = self.value(levels)
            if self._next != "}":
                self.expect(",")
        return entries

    def _skip(self, token: str) -> bool:
        found = self._next == token
        if found:
            self._take()
        return found

    def _take(self) -> str:
        token = self._next
        self._next = next(self._tokens, "")
        return token


def _scalar(token: str) -> Any:
    if token in _WORDS:
        return _WORDS[token]
    if len(token) < 2 or token[0] not in "'\"":
        return int(token) if token.lstrip("+-").isdigit() else float(token)
    if "\\" not in token:
        return token[1:-1]
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(token)
    except SyntaxError as error:
        raise ValueError(error.msg) from None
