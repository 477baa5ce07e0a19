"""Rows from CSV and TSV files."""

import csv
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import MAX_ROW_CHARACTERS, plain_name, too_large
from eagle3_mla.data.sources.limits import SkipBudget
from eagle3_mla.data.sources.opening import open_text
from eagle3_mla.errors import UserError

_DELIMITERS = ",;\t|"
_COLUMN_NAME = re.compile(r"[\w.]{0,40}")
_MAX_COLUMNS = 1000  # only this many are searched for a known name
_MAX_HEADER_CELLS = 20_000  # a spreadsheet may write all of its 16,384
_TITLE_LINES = 10  # a spreadsheet may have a title above the header


def read_csv(path: Path, known_columns: set[str]) -> Iterator[tuple[int, dict[str, str] | BadRow]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = _Lines(file, path)
        budget = SkipBudget(path)
        head = list(itertools.islice(lines, _TITLE_LINES))
        skipped, delimiter = _find_header(head, known_columns)
        spaced = f"{delimiter} " in "".join(head[skipped : skipped + 1])
        table = itertools.chain(head[skipped:], lines)
        reader = csv.reader(table, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        header: list[str] = []
        line = skipped + 1
        try:
            for cells in reader:
                text = "".join(cells)
                if header and len(text) + len(cells) > MAX_ROW_CHARACTERS + len(header):
                    budget.skip(len(text) + len(cells))
                    yield line, too_large()
                elif header and cells != header and text.strip():
                    budget.keep(len(text))
                    yield line, _named_cells(header, cells)
                elif not header and text:
                    header = _checked_header(cells, path)
                else:
                    budget.skip(len(text) + len(cells))
                lines.start_row()
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, line {line} is not valid CSV: {error}. Check its quotes.") from error


class _Lines:
    """A file's lines. The `csv` module limits a cell but not a row, which may go on over many lines."""

    def __init__(self, file: TextIO, path: Path) -> None:
        self._file = file
        self._path = path
        self._number = 0
        self.start_row()

    def start_row(self) -> None:
        self._left = 2 * MAX_ROW_CHARACTERS  # a quote is written twice

    def __iter__(self) -> Iterator[str]:
        while line := self._file.readline(self._left + 1):
            self._number += 1
            self._left -= len(line)
            if self._left < 0:
                raise UserError(f"{self._path}, line {self._number} is {too_large()}. Check its quotes.")
            yield line


def _find_header(lines: list[str], known_columns: set[str]) -> tuple[int, str]:
    """Return the number of lines above the header, and the delimiter.

    The header is the first line with a known name. But a title may have one too, such as "Chat, May 2026",
    so a later line of nothing but names is taken if it is more like a header.
    """
    best = (0, 0, False)
    found = (0, max(_DELIMITERS, key="".join(lines[:1]).count))
    for index, line in enumerate(lines):
        delimiter = max(_DELIMITERS, key=line.count)
        cells = [cell.strip().strip('"') for cell in line.split(delimiter, _MAX_COLUMNS)]
        names = [plain_name(cell) for cell in cells if cell]
        likeness = (
            len(known_columns.intersection(names)),
            len(names),
            not any(" " in cell for cell in cells),
        )
        only_names = all(map(_COLUMN_NAME.fullmatch, names)) and not any(map(str.isdigit, names))
        if likeness[0] and (not best[0] or (only_names and likeness > best)):
            best = likeness
            found = (index, delimiter)
        elif best[0] and len(names) > 1:  # the rows have begun
            break
    return found


def _checked_header(cells: list[str], path: Path) -> list[str]:
    if len(cells) > _MAX_HEADER_CELLS:
        raise UserError(f"{path} has more than {_MAX_HEADER_CELLS:,} columns.")
    names = [plain_name(cell) for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        twice = Counter(names).most_common(1)[0][0]
        raise UserError(f"{path} has two columns named {twice!r}. Rename or remove one.")
    return cells


def _named_cells(header: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    if any(cell.strip() for cell in cells[len(header) :]):
        return BadRow("too many cells", f"{len(cells)} under {len(header)} columns; quote the text")
    if any(name.strip() for name in header[len(cells) :]):
        return BadRow("too few cells", f"{len(cells)} under {len(header)} columns")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}
