"""Cutting JSON files into rows, in bounded memory. Rows stay text, to be parsed where they are used."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.messages import ROLE_KEYS
from eagle3_mla.data.conversations.values import MAX_ROW_CHARACTERS, too_deep, too_large
from eagle3_mla.data.sources.opening import open_text
from eagle3_mla.errors import UserError

_CHUNK = 1 << 20
_BLANK = " \t\r\n\ufeff\x1a\x00"  # files joined with `cat` have byte-order marks in the middle
# Only says where a value ends. ijson would refuse NaN, which Python writes, and alter half an emoji silently.
_DECODER = json.JSONDecoder(strict=False, parse_int=str)
_NOT_BETWEEN_ROWS = re.compile(f"[^{_BLANK},]")
_WRAPPER = re.compile(
    r'\{\s*"(?:data|rows|records|items|examples|train)"\s*:\s*\[(?=\s*[{\]])', re.IGNORECASE
)
_MESSAGE_LIST = re.compile(rf'\[\s*\{{\s*"(?:{"|".join(ROLE_KEYS)}|content)"', re.IGNORECASE)
_NEVER_ENDS = ": the row that starts here never ends. The file is cut short, or a quote or a bracket is wrong"


def read_json_rows(path: Path) -> Iterator[tuple[int, str | BadRow]]:
    """Each row's first line and its text: from JSON Lines, an array, or objects one after another."""
    with open_text(path) as file:
        head = file.read(_CHUNK).lstrip(_BLANK)
    with open_text(path) as file:
        if _is_json_lines(head):
            yield from read_lines(file)
        else:
            yield from _Document(file, path).rows()


def read_lines(file: TextIO) -> Iterator[tuple[int, str | BadRow]]:
    """Each line that is not blank, with its number. One past the size limit is skipped unread."""
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS and not line.endswith("\n"):
            while (rest := file.readline(_CHUNK)) and not rest.endswith("\n"):
                pass
            yield number, too_large()
        elif line := line.strip(_BLANK):
            yield number, line


def _is_json_lines(head: str) -> bool:
    """Told from the first two lines, since a suffix of `.json` or `.jsonl` is often the wrong one."""
    first, _, rest = head.partition("\n")
    if head.startswith("["):
        return bool(_MESSAGE_LIST.match(first))
    if first.rstrip().endswith("}") and rest.lstrip(_BLANK).startswith("{"):
        return True
    is_open = first.startswith("{") and not first.rstrip().endswith("}")
    return not (_WRAPPER.match(head) or (is_open and rest.startswith((" ", "\t", '"'))))


class _Document:
    """Rows that may span lines: an array, an array under one key, or objects one after another."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._buffer, self._position, self._line = "", 0, 1

    def rows(self) -> Iterator[tuple[int, str]]:
        is_array = self._next_character() == "["
        wrapper = _WRAPPER.match(self._buffer, self._position)
        closers = "]}" if wrapper else "]" if is_array else ""
        self._take(wrapper.end() if wrapper else self._position + len(closers))
        while self._next_character() in ("{", "[", "n"):  # an object, a list of messages, or null
            yield self._line, self._take(self._end_of_row())
        for closer in closers:
            if self._next_character() != closer:
                raise self._unexpected()
            self._take(self._position + 1)
        if closers and self._next_character() == "[":  # arrays joined with `cat`
            yield from self.rows()
        elif self._next_character():
            raise self._unexpected()

    def _next_character(self) -> str:
        """The first one after blanks and commas; empty at the end of the file."""
        while not (found := _NOT_BETWEEN_ROWS.search(self._buffer, self._position)):
            self._take(len(self._buffer))
            if not self._read_more():
                return ""
        self._take(found.start())
        return found[0]

    def _end_of_row(self) -> int:
        while True:
            try:
                _, end = _DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise self._error(f" is {too_deep()}") from None
            except json.JSONDecodeError as error:
                end = len(self._buffer)
                if error.pos < end - len("-Infinity") and not error.msg.startswith("Unterminated"):
                    self._take(error.pos)
                    raise self._error(f" is not valid JSON: {error.msg}") from None
                if end - self._position <= MAX_ROW_CHARACTERS:  # the buffer may just end inside the row
                    if self._read_more():
                        continue
                    raise self._error(_NEVER_ENDS) from None
            if end - self._position > MAX_ROW_CHARACTERS:
                raise self._error(f" is {too_large()}")
            return end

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
        return self._error(f": expected a JSON object for each row, but {cause}")

    def _error(self, problem: str) -> UserError:
        return UserError(f"{self._path}, line {self._line}{problem}.")
