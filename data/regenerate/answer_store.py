"""Answers kept by their row's key, so that no row is answered twice: a run's own, and those in `capture.dir`.

A line has a `key`, an `answer` and a `checksum`. The answer is a line of `answers.jsonl` without its place.
In `capture.dir` each run appends to a file of its own, so runs never wait for each other.
"""

import json
import re
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest, xxh3_128_digest

from eagle3_mla.atomic import atomic_file
from eagle3_mla.data.conversations.conversation import UNANSWERED
from eagle3_mla.data.regenerate.conversation_replay import LATER_TURN_FAILED
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat

SHARED_ANSWERS = StoredFormat("eagle3-mla shared answers", 1)
_FILE_NAME = re.compile(r"[0-9a-f]{16}-\d+-[0-9a-f]{8}\.jsonl")
_LINE = re.compile(rb'\{"key": "([0-9a-f]{32})", "answer": (.*\})(?:, "checksum": "([0-9a-f]{16})")?\}\n')


def shared_folder(store: Path) -> Path:
    return store / "shared-answers"


def shared_files(store: Path, settings: str = "") -> list[Path]:
    """Those made with the settings of this digest, from the oldest on."""
    folder = shared_folder(store)
    if not SHARED_ANSWERS.path(folder).exists():
        return []
    SHARED_ANSWERS.read(folder)  # refuses a later version
    return sorted(path for path in folder.glob(f"{settings}*.jsonl") if _FILE_NAME.fullmatch(path.name))


def new_shared_file(store: Path, settings: str) -> Path:
    """Call it with the store's lock held."""
    folder = shared_folder(store)
    if not SHARED_ANSWERS.path(folder).exists():
        SHARED_ANSWERS.write(folder, {})
    path = folder / f"{settings}-{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"
    write_lines(path, [])
    return path


def answer_text(row: Mapping[str, Any]) -> bytes:
    """What a line of `answers.jsonl` holds besides the row's place in its run."""
    answer = {name: value for name, value in row.items() if name not in ("index", "source")}
    return json.dumps(answer, ensure_ascii=False).encode(errors="backslashreplace")


def keyed_line(key: str, row: Mapping[str, Any]) -> bytes:
    return checked_line(key.encode(), answer_text(row))


def checked_line(key: bytes, answer: bytes) -> bytes:
    checksum = xxh3_64_hexdigest(key + answer).encode()
    return b'{"key": "%s", "answer": %s, "checksum": "%s"}\n' % (key, answer, checksum)


def sound_line(line: bytes) -> re.Match[bytes] | None:
    """A match of its key, its answer and its checksum if it has one. None for a damaged line."""
    found = _LINE.fullmatch(line)
    return found if found and (found[3] is None or line == checked_line(found[1], found[2])) else None


def whole_lines(path: Path) -> Iterator[tuple[int, re.Match[bytes]]]:
    """The offset of each line, and a match of its key and its answer. Damaged lines are left out."""
    offset = 0
    with suppress(FileNotFoundError), path.open("rb") as lines:
        for line in lines:
            if found := sound_line(line):
                yield offset, found
            offset += len(line)


def answered_rows(answers_file: Path) -> Iterator[dict[str, Any]]:
    """The sound lines of a run's `answers.jsonl` that hold an answer."""
    with suppress(FileNotFoundError), answers_file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                row = json.loads(line)
                if isinstance(row, dict) and "index" in row and "messages" in row:
                    yield row


def write_lines(path: Path, lines: Iterable[bytes]) -> None:
    """Replace the file with these lines, each once. They may be read from the file itself."""
    seen = set()
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        for line in lines:
            if (digest := xxh3_128_digest(line)) not in seen:
                seen.add(digest)
                file.write(line)


class KnownAnswers:
    """The answers in some files. Where a row has several, those of the earlier files are given out first."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._places: defaultdict[str, list[tuple[Path, int]]] = defaultdict(list)
        self._given = Counter[str]()
        seen = set()
        for path in files:
            for offset, line in whole_lines(path):
                if (digest := xxh3_128_digest(line[0])) not in seen:
                    seen.add(digest)
                    self._places[line[1].decode()].append((path, offset))

    def __bool__(self) -> bool:
        return bool(self._places)

    def take(self, key: str, again: bool = True) -> dict[str, Any] | None:
        """Equal rows get the answers to their key in turn. With `again`, one may be given out twice."""
        places = self._places.get(key, [])
        while places and (again or self._given[key] < len(places)):
            number = self._given[key] % len(places)
            path, offset = places[number]
            with suppress(ValueError, OSError), path.open("rb") as file:
                file.seek(offset)
                answer: dict[str, Any] = json.loads(file.readline())["answer"]
                self._given[key] += 1
                return answer
            del places[number]  # damaged
        return None


class SharedWriter:
    """Appends to `path` the answers that none of `files` holds."""

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self.path = path
        self._held = {xxh3_128_digest(line[0]) for file in files for _, line in whole_lines(file)}
        if path.stat().st_size:
            self._append(b"\n")  # ends a line that a kill may have cut

    def add(self, key: str, row: Mapping[str, Any]) -> None:
        """A failure is not shared: another run may have a higher limit, or a server that is up."""
        line, failed = keyed_line(key, row), UNANSWERED in row or LATER_TURN_FAILED in row.get("notes", ())
        if not failed and (digest := xxh3_128_digest(line)) not in self._held:
            self._held.add(digest)
            self._append(line)

    def _append(self, line: bytes) -> None:
        try:
            with self.path.open("ab") as file:
                file.write(line)
        except OSError as error:
            raise UserError(
                f"Cannot write {self.path}: {error.strerror}. Finished answers are kept, and the same "
                "command resumes."
            ) from error
