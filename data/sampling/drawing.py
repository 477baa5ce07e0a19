"""Drawing rows at random from a source of any size. Each comes with the chance that it had."""

import bisect
import itertools
import mmap
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from eagle3_mla.console import progress
from eagle3_mla.data.conversations.values import MAX_ROW_WITH_IMAGES, too_large
from eagle3_mla.data.requests.where import RowFilter
from eagle3_mla.data.sources.finding import SourceFiles
from eagle3_mla.data.sources.records import Record, read_records

_PROBED_FILES = 8  # these stand for all, when it is decided whether a source is plain JSON Lines
_READ_AHEAD = 2  # times the budget is read of files that can only be read whole
_MIN_FILES = 4  # of those
_MIN_LINES = 100  # are drawn even if they are huge, as rows with images are
_MAX_EXCESS = 5  # times the budget is the most that is read for those, or for the rows that `where` keeps


@dataclass(frozen=True)
class Draw:
    """Rows of one source."""

    records: list[Record]
    chances: list[float]  # with which each was drawn
    # The chance that a row of this many characters was drawn, if it lies in the file of a row that was.
    chance_beside: Callable[[float], float]
    file_share: float = 1  # the chance that any other file was read

    @property
    def is_complete(self) -> bool:
        return all(chance == 1 for chance in self.chances)


def row_size(record: Record) -> int:
    return len(str(record.raw))


def draw_rows(source: SourceFiles, budget: float, rng: random.Random) -> Draw:
    """Return all rows if they hold at most `budget` characters, and otherwise about that much of them."""
    sizes = [file.stat().st_size for file in source.files]
    # Under a filter, seeking may read as much as the whole, and find fewer of its rows.
    most = _MAX_EXCESS * budget if source.source.where else budget
    if sum(sizes) > most and _has_a_row_a_line(source):
        return _draw_lines(source, sizes, budget, rng)
    return _thin_stream(source, sizes, budget, rng)


def _has_a_row_a_line(source: SourceFiles) -> bool:
    """Return whether each row is one line of the files as stored, so that a reader can seek to it."""
    if source.results or len({file.suffix for file in source.files}) > 1:
        return False
    for file in source.files[:: max(len(source.files) // _PROBED_FILES, 1)]:
        with file.open("rb") as stored:
            line = _text(stored.readline(MAX_ROW_WITH_IMAGES))
        if (first := next(read_records(file, source.source), None)) and first.raw != line:
            return False
    return True


def _text(line: bytes) -> str:
    return line.decode("utf-8-sig", "surrogateescape").strip()


def _draw_lines(source: SourceFiles, sizes: Sequence[int], budget: float, rng: random.Random) -> Draw:
    """Take the lines that random bytes lie in. The time does not depend on the size of the files."""
    starts = [0, *itertools.accumulate(sizes)]
    total = starts[-1]
    where = RowFilter(source.source.where)
    lines: dict[tuple[int, int], tuple[Record, int]] = {}  # by file and start, each with its size
    tries = 0
    read = 0
    hits = 0  # the tries whose row `where` keeps
    kept = 0  # the bytes of those
    while read < _MAX_EXCESS * budget and (kept < budget or hits < _MIN_LINES):
        position = rng.randrange(total)
        number = bisect.bisect_right(starts, position) - 1
        file = source.files[number]
        start, line = _line_at(file, position - starts[number])
        raw = _text(line) if len(line) <= MAX_ROW_WITH_IMAGES else too_large()
        record = Record(f"{file}, byte {start}", raw, source.source, origin=source.origins[file])
        tries += 1
        read += len(line)
        if raw and where.keeps(record.value):
            lines[number, start] = record, len(line)
            hits += 1
            kept += len(line)

    def chance(size: float) -> float:
        return float(1 - (1 - min(size / total, 1)) ** tries)

    drawn = [lines[place] for place in sorted(lines)]
    return Draw([record for record, _ in drawn], [chance(size) for _, size in drawn], chance)


def _line_at(path: Path, position: int) -> tuple[int, bytes]:
    """Return the start of the line that holds this byte, and the line. An oversized one is cut."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as stored:
        earliest = max(position - MAX_ROW_WITH_IMAGES, 0)
        start = max(stored.rfind(b"\n", earliest, position) + 1, earliest)
        latest = min(start + MAX_ROW_WITH_IMAGES + 1, len(stored))
        return start, stored[start : stored.find(b"\n", position, latest) + 1 or latest]


def _thin_stream(source: SourceFiles, sizes: Sequence[int], budget: float, rng: random.Random) -> Draw:
    """Read some of the files whole. Keep a share of their rows, which halves whenever it is too much."""
    read = (_MAX_EXCESS if source.source.where else _READ_AHEAD) * budget
    numbers = _some_files(source, sizes, read, rng)
    file_share = sum(sizes[number] for number in numbers) / max(sum(sizes), 1) or 1
    kept: list[tuple[float, int, Record]] = []
    share = 1.0
    size = 0
    count = 0
    for record in _with_progress(replace(source, files=tuple(source.files[number] for number in numbers))):
        count += 1
        if (lot := rng.random()) < share:
            kept.append((lot, row_size(record), record))
            size += kept[-1][1]
        while size > budget and len(kept) > 1:
            share /= 2
            kept = [each for each in kept if each[0] < share]
            size = sum(each[1] for each in kept)
    records = [record for _, _, record in kept]
    share = len(kept) / max(count, 1)  # as it came out, which gives the number of rows exactly
    chances = [share * file_share] * len(kept)
    if count <= len(numbers):  # each row has a file of its own
        return Draw(records, chances, lambda _: share * file_share)
    return Draw(records, chances, lambda _: share, file_share)


def _some_files(
    source: SourceFiles, sizes: Sequence[int], stored_bytes: float, rng: random.Random
) -> list[int]:
    numbers = list(range(len(sizes)))
    if source.results:  # they are paired with all the request files
        return numbers
    rng.shuffle(numbers)
    ends = list(itertools.accumulate(sizes[number] for number in numbers))
    return sorted(numbers[: max(bisect.bisect_left(ends, stored_bytes) + 1, _MIN_FILES)])


def _with_progress(source: SourceFiles) -> Iterator[Record]:
    with progress("Sampling", None, "rows") as bar:
        for count, record in enumerate(source.records(), 1):
            if count % 1000 == 0:
                bar.advance(1000)
            yield record
