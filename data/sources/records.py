"""The rows of one file, each with its line or row number, still unparsed."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from eagle3_mla.console import printable
from eagle3_mla.data.conversations.conversation import BadRow, Row, example_for_log
from eagle3_mla.data.conversations.values import parse_json, plain_name
from eagle3_mla.data.requests.served import with_served
from eagle3_mla.data.rows.row_shapes import HEADER_NAMES, read_row
from eagle3_mla.data.sources.columnar import (
    ARROW_FILE_START,
    ARROW_STREAM_START,
    PARQUET_START,
    read_columnar,
)
from eagle3_mla.data.sources.json_rows import read_json_rows, read_lines
from eagle3_mla.data.sources.limits import RowProbe
from eagle3_mla.data.sources.opening import format_suffix, open_bytes, open_text
from eagle3_mla.data.sources.tables import read_csv
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import RowFormat

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
# A row that is dropped for another reason, such as an image, is still the data that the user meant.
_NO_CONVERSATION = (
    "unknown shape",
    "wrong type",
    "not valid JSON",
    "nested too deeply",
    "no messages",
    "no speaker",
    "too many cells",
    "too few cells",
)


class Side(NamedTuple):
    conversation: int  # its key
    held_out: bool


@dataclass(frozen=True)
class Record:
    place: str  # as in "chats.jsonl, line 7"
    raw: str | dict[str, Any] | BadRow  # JSON text, a table's row, or why the row could not be cut out
    row_format: RowFormat
    source: int = 0  # which of the recipe's sources it comes from
    asked: "Record | None" = None  # the row that this one is the regenerated form of
    self_prompted: bool = False  # it is regenerated, from a prompt that the target wrote
    repeated: tuple[int, ...] = ()  # the places of its replies that another row supervises
    side: Side | None = None  # where that was decided on its whole source, of which only a part is drawn

    def value(self) -> Any:
        if isinstance(self.raw, BadRow):
            raise self.raw
        return parse_json(self.raw) if isinstance(self.raw, str) else self.raw

    def row(self) -> Row:
        value = self.value()
        return with_served(read_row(value, self.row_format), value)


def read_records(path: Path, row_format: RowFormat, expect_prompts: bool = False) -> Iterator[Record]:
    """The format is told from the contents, except that CSV needs its suffix.

    Plain text, one prompt a line, needs the suffix `.txt` or `expect_prompts`.
    """
    with open_bytes(path) as file:
        start = file.read(4)
    rows: Iterator[tuple[int, Any]]
    if start in (PARQUET_START, ARROW_FILE_START, ARROW_STREAM_START):
        unit, rows = "row", read_columnar(path, start)
    elif format_suffix(path) in COLUMNAR_SUFFIXES:
        raise UserError(f"{path} is neither Parquet nor Arrow. Was it downloaded whole (git lfs pull)?")
    elif format_suffix(path) in CSV_SUFFIXES:
        names = [plain_name(name) for name in row_format.columns.model_dump().values() if name]
        mapped = [*names, *(name.partition(".")[0] for name in names)]
        unit, rows = "line", read_csv(path, {*HEADER_NAMES, *mapped})
    elif _is_plain_text(path, expect_prompts):
        unit, rows = "line", _read_prompts(path)
    else:
        unit, rows = "line", read_json_rows(path)
    name = printable(path)
    probe = RowProbe(path)
    for number, raw in rows:
        record = Record(f"{name}, {unit} {number}", raw, row_format)
        if probe.is_due():
            probe.add(f"{unit} {number}", _why_useless(record))
        yield record


def _why_useless(record: Record) -> str | None:
    try:
        record.row()
    except BadRow as error:
        if error.reason in _NO_CONVERSATION:
            return example_for_log(error.reason, error.reason, error.detail)
    return None


def _is_plain_text(path: Path, expected: bool) -> bool:
    suffix = format_suffix(path)
    if suffix in JSON_SUFFIXES or not (expected or suffix == ".txt"):
        return False
    with open_text(path) as file:
        return not "".join(file.read(4096).split()).startswith(('{"', '[{"', '[[{"'))


def _read_prompts(path: Path) -> Iterator[tuple[int, dict[str, str] | BadRow]]:
    with open_text(path) as file:
        for number, line in read_lines(file, path):
            yield number, {"prompt": line} if isinstance(line, str) else line
