"""Rows from CSV, Parquet and Arrow files."""

import csv
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import MAX_ROW_CHARACTERS, plain_name
from eagle3_mla.data.sources.opening import open_bytes, open_text
from eagle3_mla.errors import UserError

PARQUET_START, ARROW_FILE_START, ARROW_STREAM_START = b"PAR1", b"ARRO", b"\xff\xff\xff\xff"
_DELIMITERS = ",;\t|"
_BATCH_ROWS = 256
_COLUMN_NAME = re.compile(r"[\w.]{0,40}")
_MOST_COLUMNS = 1000  # that are searched for a known name
_TITLE_LINES = 10  # a spreadsheet may have a title above the header


def read_csv(path: Path, known_columns: set[str]) -> Iterator[tuple[int, dict[str, str] | BadRow]]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        lines = iter(lambda: file.readline(2 * MAX_ROW_CHARACTERS), "")
        head = list(itertools.islice(lines, _TITLE_LINES))
        skipped, delimiter = _find_header(head, known_columns)
        spaced = f"{delimiter} " in "".join(head[skipped : skipped + 1])
        table = itertools.chain(head[skipped:], lines)
        reader = csv.reader(table, delimiter=delimiter, skipinitialspace=spaced, strict=True)
        header: list[str] = []
        line = skipped + 1
        try:
            for cells in reader:
                if header and cells != header and any(cell.strip() for cell in cells):
                    yield line, _named_cells(header, cells)
                elif not header and any(cells):
                    header = _checked_header(cells, path)
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise UserError(f"{path}, line {line} is not valid CSV: {error}. Check its quotes.") from error


def _find_header(lines: list[str], known_columns: set[str]) -> tuple[int, str]:
    """The number of lines above the header, and the delimiter.

    The header is the first line with a known name. But a title may have one too, such as "Chat, May 2026",
    so a later line of nothing but names is taken if it is more like a header.
    """
    best, found = (0, 0, False), (0, max(_DELIMITERS, key="".join(lines[:1]).count))
    for index, line in enumerate(lines):
        delimiter = max(_DELIMITERS, key=line.count)
        cells = [cell.strip().strip('"') for cell in line.split(delimiter, _MOST_COLUMNS)]
        names = [plain_name(cell) for cell in cells if cell]
        likeness = (
            len(known_columns.intersection(names)),
            len(names),
            not any(" " in cell for cell in cells),
        )
        only_names = all(map(_COLUMN_NAME.fullmatch, names)) and not any(map(str.isdigit, names))
        if likeness[0] and (not best[0] or (only_names and likeness > best)):
            best, found = likeness, (index, delimiter)
        elif best[0] and len(names) > 1:  # the rows have begun
            break
    return found


def _checked_header(cells: list[str], path: Path) -> list[str]:
    names = [plain_name(cell) for cell in cells if cell.strip()]
    if len(set(names)) < len(names):
        twice = max(names, key=names.count)
        raise UserError(f"{path} has two columns named {twice!r}. Rename or remove one.")
    return cells


def _named_cells(header: list[str], cells: list[str]) -> dict[str, str] | BadRow:
    if any(cell.strip() for cell in cells[len(header) :]):
        return BadRow("too many cells", f"{len(cells)} under {len(header)} columns; quote the text")
    if any(name.strip() for name in header[len(cells) :]):
        return BadRow("too few cells", f"{len(cells)} under {len(header)} columns")
    return {name: cell for name, cell in zip(header, cells, strict=False) if name.strip()}


def read_columnar(path: Path, start: bytes) -> Iterator[tuple[int, dict[str, Any]]]:
    """Parquet or Arrow, told apart by the file's first bytes. Rows are numbered from 1."""
    import pyarrow
    import pyarrow.parquet

    with open_bytes(path) as file:
        try:
            if start == PARQUET_START:
                batches = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20).iter_batches(_BATCH_ROWS)
            elif start == ARROW_FILE_START:
                reader = pyarrow.ipc.open_file(file)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = pyarrow.ipc.open_stream(file)
            pieces = (b.slice(i, _BATCH_ROWS) for b in batches for i in range(0, len(b), _BATCH_ROWS))
            yield from enumerate((_without_nulls(row) for piece in pieces for row in piece.to_pylist()), 1)
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise UserError(f"Cannot read {path}: it is damaged or cut short ({error}).") from error


def _without_nulls(value: Any) -> Any:
    """Arrow gives every object the keys of all the others, as nulls, which a template would print."""
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    return [_without_nulls(entry) for entry in value] if isinstance(value, list) else value
