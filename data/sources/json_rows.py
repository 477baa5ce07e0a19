"""Cutting JSON files into rows, in bounded memory. Rows stay text, to be parsed where they are used."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.message_forms import ROLE_KEYS, is_message
from eagle3_mla.data.conversations.values import (
    MAX_NESTING,
    MAX_ROW_CHARACTERS,
    MAX_ROW_WITH_IMAGES,
    parse_embedded,
    plain_name,
    size_without_images,
    too_deep,
    too_large,
)
from eagle3_mla.data.rows.row_shapes import KNOWN_COLUMNS
from eagle3_mla.data.sources.limits import SkipBudget
from eagle3_mla.data.sources.opening import open_text
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import RowFormat

CHUNK = 1 << 20
_BLANK = " \t\r\n\ufeff\x1a\x00"  # files joined with `cat` have byte-order marks in the middle
# A whole string, a bracket, or the quote of a string that does not end in the buffer.
_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[][{}"]', re.DOTALL)
_BETWEEN_ROWS = re.compile(rf"[{_BLANK},]*")
_WRAPPER_KEYS = ("data", "rows", "records", "items", "examples", "train")
_KEY = re.compile(r'\s*[{,]\s*"([^"\\]*)"\s*:\s*')
_ROWS_START = re.compile(r"\[\s*(?=[{\]])")
_MESSAGE_LIST = re.compile(rf'\[\s*\{{\s*"(?:{"|".join(ROLE_KEYS)}|content)"', re.IGNORECASE)


def read_json_rows(path: Path) -> Iterator[tuple[int, str | BadRow]]:
    """Yield each row's first line and its text: from JSON Lines, an array, or objects one after another."""
    with open_text(path) as file:
        head = file.read(CHUNK).lstrip(_BLANK)
    with open_text(path) as file:
        if _is_json_lines(head):
            yield from read_lines(file, path)
        else:
            yield from _Scanner(file, path).rows()


def read_lines(file: TextIO, path: Path) -> Iterator[tuple[int, str | BadRow]]:
    budget = SkipBudget(path)
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        is_long = len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n")
        if is_long and size_without_images(line) <= MAX_ROW_CHARACTERS:
            line += file.readline(MAX_ROW_WITH_IMAGES + 1 - len(line))
        if is_long and not _fits(line.removesuffix("\n")):
            budget.skip(len(line))
            while not line.endswith("\n") and (line := file.readline(CHUNK)):
                budget.skip(len(line))
            yield number, too_large()
        elif row := line.strip(_BLANK):
            budget.keep(len(row))
            if len(line) > 2 * len(row):
                budget.skip(len(line) - len(row))
            yield number, row
        else:
            budget.skip(len(line))


def _fits(row: str) -> bool:
    if len(row) <= MAX_ROW_CHARACTERS:
        return True
    return len(row) <= MAX_ROW_WITH_IMAGES and size_without_images(row) <= MAX_ROW_CHARACTERS


def _is_json_lines(head: str) -> bool:
    first, _, rest = head.partition("\n")
    if head.startswith("["):
        return _starts_with_message(first)
    if first.rstrip().endswith("}") and rest.lstrip(_BLANK).startswith("{"):
        return True
    is_open = first.startswith("{") and not first.rstrip().endswith("}")
    return not (_wrapped_rows(head, 0) or (is_open and rest.startswith((" ", "\t", '"'))))


def _starts_with_message(array: str) -> bool:
    """Return whether an array is one conversation.

    A row too may have a `role`, but it has a row's columns.
    """
    first, end = _value_at(array, len(array) - len(array[1:].lstrip()))
    if not end:  # damaged, or longer than the text that was read
        return bool(_MESSAGE_LIST.match(array))
    return is_message(first, RowFormat()) and not any(_is_row_column(key) for key in first)


def _wrapped_rows(text: str, position: int) -> int | None:
    """Return where the rows start, if the object at `position` wraps them as `{"data": [...]}` does."""
    while (key := _KEY.match(text, position)) and not _is_row_column(key[1]):
        if key[1].lower() in _WRAPPER_KEYS and _ROWS_START.match(text, key.end()):
            return None if _starts_with_message(text[key.end() :]) else key.end() + 1
        value, position = _value_at(text, key.end())
        if not position or _holds_rows(value):
            break
    return None


def _value_at(text: str, position: int) -> tuple[Any, int]:
    """Return the JSON value that starts there, and its end, which is 0 if there is none."""
    try:
        return json.JSONDecoder(strict=False).raw_decode(text, position)
    except (ValueError, RecursionError):
        return None, 0


def _is_row_column(key: str) -> bool:
    return plain_name(key) in KNOWN_COLUMNS and plain_name(key) != "text"  # a message may have `text`


def _holds_rows(value: Any) -> bool:
    entries = value[:1] if isinstance(value, list) else []
    return any(
        isinstance(entry, dict) and any(plain_name(k) in KNOWN_COLUMNS for k in entry) for entry in entries
    )


class _Scanner:
    """A scanner that finds the end of each row by its brackets alone, so that a syntax error spoils one row.

    A streaming parser cannot go on after such a row. ijson also refuses the NaN that Python writes, and its C
    back end silently changes text that holds half a surrogate pair.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._buffer = ""
        self._position = 0
        self._line = 1
        self._budget = SkipBudget(path)

    def rows(self) -> Iterator[tuple[int, str | BadRow]]:
        self._next_character()
        wrapped = _wrapped_rows(self._buffer, self._position)
        in_array = bool(wrapped) or self._next_character() == "["
        self._take(wrapped or self._position + in_array)
        while (character := self._next_character()) and character in "{[n":
            line = self._line
            if character != "n":
                row = self._take(self._end_of_row())
                self._budget.keep(len(row))
                yield line, row
            elif self._buffer.startswith("null", self._position):
                yield line, self._take(self._position + len("null"))
            else:
                break
        if in_array:
            if self._next_character() != "]":
                raise self._unexpected()
            self._take(self._position + 1)
        if wrapped:
            self._skip_rest_of_wrapper()
        if in_array and self._next_character() == "[":
            yield from self.rows()
        elif self._next_character():
            raise self._unexpected()

    def _next_character(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            self._budget.skip(len(self._take(gap.end() if gap else self._position)))
            if len(self._buffer) - self._position >= len("null") or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _skip_rest_of_wrapper(self) -> None:
        """Skip the rest of the wrapping object.

        What follows the rows may describe them. It may not be more rows, or the rest of one row.
        """
        if self._next_character() not in ('"', "}"):
            raise self._unexpected()
        line = self._line
        rest = parse_embedded("{" + self._take(self._end_of_row(depth=1)))
        if not isinstance(rest, dict):
            raise UserError(f"{self._path}, line {line}: what follows the rows is not valid JSON.")
        if more := [key for key, value in rest.items() if _is_row_column(key) or _holds_rows(value)]:
            raise UserError(
                f"{self._path}, line {line}: the list of rows is followed by {more[0]!r}, which holds data "
                "too. Save one list of rows a file."
            )

    def _end_of_row(self, depth: int = 0) -> int:
        scanned = 0
        while True:
            for token in _TOKEN.finditer(self._buffer, self._position + scanned):
                if token[0] == '"':
                    break
                depth += (token[0] in "[{") - (token[0] in "]}")
                scanned = token.end() - self._position
                if depth > MAX_NESTING:
                    raise UserError(f"{self._path}, line {self._line} is {too_deep()}.")
                if depth == 0:
                    self._require_size(token.end())
                    return token.end()
            self._require_size(len(self._buffer))
            if not self._read_more():
                raise UserError(
                    f"{self._path}, line {self._line}: the row that starts here never ends. The file is "
                    "cut short, or a quote or a bracket is missing."
                )

    def _require_size(self, end: int) -> None:
        if end - self._position > MAX_ROW_CHARACTERS and not _fits(self._buffer[self._position : end]):
            raise UserError(f"{self._path}, line {self._line} is {too_large()}.")

    def _take(self, end: int) -> str:
        taken = self._buffer[self._position : end]
        self._position = end
        self._line += taken.count("\n")
        return taken

    def _read_more(self) -> bool:
        kept = self._buffer[self._position :]
        more = self._file.read(max(CHUNK, len(kept)))
        self._buffer = kept + more
        self._position = 0
        return bool(more)

    def _unexpected(self) -> UserError:
        found = self._buffer[self._position : self._position + 20]
        cause = f"found {found!r}" if found else "the file is cut short"
        return UserError(
            f"{self._path}, line {self._line}: expected a JSON object for each row, but {cause}."
        )
