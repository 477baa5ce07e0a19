"""Cutting JSON files into rows, in bounded memory. Rows stay text, to be parsed where they are used."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.messages import ROLE_KEYS
from eagle3_mla.data.conversations.values import MAX_NESTING, MAX_ROW_CHARACTERS, too_deep, too_large
from eagle3_mla.data.sources.opening import open_text
from eagle3_mla.errors import UserError

_CHUNK = 1 << 20
_BLANK = " \t\r\n\ufeff\x1a\x00"  # files joined with `cat` have byte-order marks in the middle
# A whole string, a bracket, or the quote of a string that does not end in the buffer.
_TOKEN = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"|[][{}"]', re.DOTALL)
_BETWEEN_ROWS = re.compile(rf"[{_BLANK},]*")
_WRAPPER = re.compile(
    r'\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*\[(?=\s*[{\]])', re.IGNORECASE
)
_MESSAGE_LIST = re.compile(rf'\[\s*\{{\s*"(?:{"|".join(ROLE_KEYS)}|content)"', re.IGNORECASE)


def read_json_rows(path: Path) -> Iterator[tuple[int, str | BadRow]]:
    """Each row's first line and its text: from JSON Lines, an array, or objects one after another."""
    with open_text(path) as file:
        head = file.read(_CHUNK).lstrip(_BLANK)
    with open_text(path) as file:
        if _has_a_row_a_line(head):
            yield from read_lines(file)
        else:
            yield from _Scanner(file, path).rows()


def read_lines(file: TextIO) -> Iterator[tuple[int, str | BadRow]]:
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while (rest := file.readline(_CHUNK)) and not rest.endswith("\n"):
                pass
            yield number, too_large()
        elif line := line.strip(_BLANK):
            yield number, line


def _has_a_row_a_line(head: str) -> bool:
    first, _, rest = head.partition("\n")
    if head.startswith("["):
        return bool(_MESSAGE_LIST.match(first))
    if first.rstrip().endswith("}") and rest.lstrip(_BLANK).startswith("{"):
        return True
    is_open = first.startswith("{") and not first.rstrip().endswith("}")
    return not (_WRAPPER.match(head) or (is_open and rest.startswith((" ", "\t", '"'))))


class _Scanner:
    """Finds where each row ends by its brackets alone, so that a row with a syntax error spoils no other.

    A streaming parser cannot go on after such a row. ijson also refuses the NaN that Python writes, and its C
    back end silently changes text that holds half a surrogate pair.
    """

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._buffer, self._position, self._line = "", 0, 1

    def rows(self) -> Iterator[tuple[int, str | BadRow]]:
        self._next_character()
        wrapper = _WRAPPER.match(self._buffer, self._position)
        closers = "]}" if wrapper else "]" if self._next_character() == "[" else ""
        self._take(wrapper.end() if wrapper else self._position + len(closers))
        while (character := self._next_character()) and character in "{[n":
            line = self._line
            if character != "n":
                yield line, self._take(self._end_of_row())
            elif self._buffer.startswith("null", self._position):
                yield line, self._take(self._position + len("null"))
            else:
                break
        for closer in closers:
            if self._next_character() != closer:
                raise self._unexpected()
            self._take(self._position + 1)
        if closers and self._next_character() == "[":
            yield from self.rows()
        elif self._next_character():
            raise self._unexpected()

    def _next_character(self) -> str:
        while True:
            gap = _BETWEEN_ROWS.match(self._buffer, self._position)
            self._take(gap.end() if gap else self._position)
            if len(self._buffer) - self._position >= len("null") or not self._read_more():
                return self._buffer[self._position : self._position + 1]

    def _end_of_row(self) -> int:
        depth, scanned = 0, 0
        while scanned <= MAX_ROW_CHARACTERS and len(self._buffer) - self._position <= 2 * MAX_ROW_CHARACTERS:
            for token in _TOKEN.finditer(self._buffer, self._position + scanned):
                if token[0] == '"':
                    break
                depth += (token[0] in "[{") - (token[0] in "]}")
                scanned = token.end() - self._position
                if depth > MAX_NESTING:
                    raise UserError(f"{self._path}, line {self._line} is {too_deep()}.")
                if depth == 0 and scanned <= MAX_ROW_CHARACTERS:
                    return token.end()
            if not self._read_more() and scanned <= MAX_ROW_CHARACTERS:
                raise UserError(
                    f"{self._path}, line {self._line}: the row that starts here never ends. The file is "
                    "cut short, or a quote or a bracket is missing."
                )
        raise UserError(f"{self._path}, line {self._line} is {too_large()}.")

    def _take(self, end: int) -> str:
        taken = self._buffer[self._position : end]
        self._position, self._line = end, self._line + taken.count("\n")
        return taken

    def _read_more(self) -> bool:
        kept = self._buffer[self._position :]
        more = self._file.read(max(_CHUNK, len(kept)))
        self._buffer, self._position = kept + more, 0
        return bool(more)

    def _unexpected(self) -> UserError:
        found = self._buffer[self._position : self._position + 20]
        cause = f"found {found!r}" if found else "the file is cut short"
        return UserError(
            f"{self._path}, line {self._line}: expected a JSON object for each row, but {cause}."
        )
