"""The rows of one file, each with its line or row number, still unparsed."""

import itertools
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from eagle3_mla.console import printable
from eagle3_mla.data.conversations.conversation import (
    IMAGES_DROPPED,
    BadImage,
    BadRow,
    Conversation,
    Row,
    example_for_log,
)
from eagle3_mla.data.conversations.values import (
    MAX_ROW_CHARACTERS,
    parse_json,
    plain_name,
    size_without_images,
    too_large,
)
from eagle3_mla.data.images.reader import NO_FILES, ImageReader, Origin
from eagle3_mla.data.requests.served import with_request_settings
from eagle3_mla.data.rows.row_shapes import HEADER_NAMES, read_row
from eagle3_mla.data.rows.transcripts import Transcript, is_transcript
from eagle3_mla.data.sources.columnar import (
    ARROW_FILE_START,
    ARROW_STREAM_START,
    PARQUET_START,
    read_columnar,
)
from eagle3_mla.data.sources.json_rows import read_json_rows, read_lines
from eagle3_mla.data.sources.limits import RowProbe, TranscriptBudget
from eagle3_mla.data.sources.opening import format_suffix, open_bytes, open_text
from eagle3_mla.data.sources.tables import read_csv
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import RowFormat

CSV_SUFFIXES = (".csv", ".tsv")
JSON_SUFFIXES = (".jsonl", ".json", ".ndjson")
COLUMNAR_SUFFIXES = (".parquet", ".arrow", ".feather")
_FIRST_RECORDS = 100  # this many bookkeeping records may precede a transcript's first message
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
    location: str  # as in "chats.jsonl, line 7"
    raw: str | dict[str, Any] | BadRow  # JSON text, a table's row, or why the row could not be cut out
    row_format: RowFormat
    source: int = 0  # which of the recipe's sources it comes from
    asked: "Record | None" = None  # the row that this one is the regenerated form of
    self_prompted: bool = False  # it is regenerated, from a prompt that the target wrote
    repeated: tuple[int, ...] = ()  # the indices of its replies that another row supervises
    side: Side | None = None  # set if the side was decided on the whole source, of which a part is drawn
    notes: tuple[str, ...] = ()  # notes on how it was joined from the records of a transcript
    origin: Origin = NO_FILES

    def value(self) -> Any:
        if isinstance(self.raw, BadRow):
            raise self.raw
        return parse_json(self.raw) if isinstance(self.raw, str) else self.raw

    def row(self, images: ImageReader | None = None, store: bool = True) -> Row:
        """Return the row. One with images needs their reader, which copies none without `store`."""
        value = self.value()
        try:
            row = with_request_settings(read_row(value, self.row_format), value)
        except BadRow as error:
            # The second is a row of some run's answers, which that run dropped.
            if images and (isinstance(error, BadImage) or error.reason == IMAGES_DROPPED):
                images.require_use()
            raise
        content = row.content
        if isinstance(content, Conversation) and any(message.parts for message in content.messages):
            if not images:
                raise BadRow(IMAGES_DROPPED)
            messages = images.messages(content.messages, self.origin, store)
            row = replace(row, content=replace(content, messages=messages))
        return replace(row, notes=row.notes + self.notes) if self.notes else row


def read_records(
    path: Path, row_format: RowFormat, expect_prompts: bool = False, origin: Origin | None = None
) -> Iterator[Record]:
    """Yield a file's records. The format is told from the contents, except that CSV needs its suffix.

    Plain text, one prompt a line, needs the suffix `.txt` or `expect_prompts`.
    """
    with open_bytes(path) as file:
        start = file.read(4)
    rows: Iterator[tuple[int, Any]]
    if start in (PARQUET_START, ARROW_FILE_START, ARROW_STREAM_START):
        unit = "row"
        rows = read_columnar(path, start)
    elif format_suffix(path) in COLUMNAR_SUFFIXES:
        raise UserError(f"{path} is neither Parquet nor Arrow. Was it downloaded whole (git lfs pull)?")
    elif format_suffix(path) in CSV_SUFFIXES:
        names = [plain_name(name) for name in row_format.columns.model_dump().values() if name]
        mapped = [*names, *(name.partition(".")[0] for name in names)]
        unit = "line"
        rows = read_csv(path, {*HEADER_NAMES, *mapped})
    elif _is_plain_text(path, expect_prompts):
        unit = "line"
        rows = _read_prompts(path)
    else:
        unit = "line"
        rows = read_json_rows(path)
    location = f"{printable(path)}, {unit}"
    origin = origin or Origin((path.parent,))
    first: deque[tuple[int, Any]] = deque()  # `itertools.tee` would hold dozens of rows, however large
    has_messages = is_transcript(_first_values(rows, first), row_format)
    rows = itertools.chain((first.popleft() for _ in range(len(first))), rows)
    if has_messages:
        yield from _conversations(rows, path, location, row_format, origin)
        return
    probe = RowProbe(path)
    for number, raw in rows:
        record = Record(f"{location} {number}", raw, row_format, origin=origin)
        if probe.is_due():
            probe.add(f"{unit} {number}", _fault_of(record))
        yield record


def _first_values(rows: Iterator[tuple[int, Any]], taken: deque[tuple[int, Any]]) -> Iterator[Any]:
    """Parse the first rows, as far as they hold no more than one row may. They are added to `taken`."""
    size = 0
    for number, raw in itertools.islice(rows, _FIRST_RECORDS):
        taken.append((number, raw))
        with suppress(BadRow):
            yield parse_json(raw) if isinstance(raw, str) else raw
        if (size := size + len(str(raw))) > MAX_ROW_CHARACTERS:
            return


def _conversations(
    rows: Iterator[tuple[int, Any]], path: Path, location: str, row_format: RowFormat, origin: Origin
) -> Iterator[Record]:
    """Join a transcript's records. One that is broken, or is a whole row, stays a record of its own."""
    transcript = Transcript(row_format)
    budget = TranscriptBudget(path)
    for number, raw in rows:
        record = Record(f"{location} {number}", raw, row_format, origin=origin)
        size = len(str(raw))
        budget.spend(size, transcript.records_since_turn)
        try:
            is_joined = transcript.add(
                number, record.value(), size_without_images(raw) if isinstance(raw, str) else size
            )
        except BadRow:
            is_joined = False
        if not is_joined:
            yield record
    for joined in transcript.conversations():
        raw = joined.row if joined.size <= MAX_ROW_CHARACTERS else too_large()
        yield Record(f"{location} {joined.number}", raw, row_format, notes=joined.notes, origin=origin)


def _fault_of(record: Record) -> str | None:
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
