"""Answers kept by their row's key, so that no row is answered twice: a run's own, and those in `capture.dir`.

A line has a `key`, an `answer` and a `checksum`. The answer is a line of `answers.jsonl` without its place.
In `capture.dir` each run appends to a file of its own, so runs never wait for each other.
"""

import json
import re
import time
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from xxhash import xxh3_128_digest

from eagle3_mla.checksums import Part, size_of
from eagle3_mla.data.checked_lines import CheckedLines, body_of
from eagle3_mla.data.conversations.conversation import UNANSWERED
from eagle3_mla.data.migrations.lines import old_keyed_answer
from eagle3_mla.data.regenerate.conversation_replay import LATER_TURN_FAILED
from eagle3_mla.manifest import StoredFormat

SHARED_ANSWERS = StoredFormat("eagle3-mla shared answers", 2)
_FILE_NAME = re.compile(r"[0-9a-f]{16}-\d+-[0-9a-f]{8}\.jsonl")


def shared_folder(store: Path) -> Path:
    return store / "shared-answers"


def shared_files(store: Path, settings: str = "") -> list[Path]:
    """Return the shared answer files that were made with the settings of this digest, oldest first."""
    folder = shared_folder(store)
    if not SHARED_ANSWERS.path(folder).exists():
        return []
    SHARED_ANSWERS.read(folder)  # refuses a later version
    return sorted(path for path in folder.glob(f"{settings}*.jsonl") if _FILE_NAME.fullmatch(path.name))


def shared_file_to_write(store: Path, settings: str, earlier: Path | None) -> Path:
    """Return the run's `earlier` file, or else a new one. Call it with the store's lock held."""
    folder = shared_folder(store)
    SHARED_ANSWERS.write(folder, {})
    if earlier:
        return earlier
    path = folder / f"{settings}-{time.time_ns()}-{uuid.uuid4().hex[:8]}.jsonl"
    keyed_answers(path).replace([])
    return path


def keyed_answers(path: Path) -> CheckedLines:
    return CheckedLines(path, old_keyed_answer)


def answer_of(row: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a line of `answers.jsonl` holds besides its checksum and the row's place in its run."""
    return {name: value for name, value in row.items() if name not in ("index", "source", "checksum")}


def keyed_body(key: str, row: Mapping[str, Any]) -> bytes:
    return body_of({"key": key, "answer": answer_of(row)})


def answered_rows(answers_file: Path) -> Iterator[dict[str, Any]]:
    """Yield the rows of a run's `answers.jsonl` that hold an answer, without verifying them."""
    with suppress(FileNotFoundError), answers_file.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):
                row = json.loads(line)
                if isinstance(row, dict) and "index" in row and "messages" in row:
                    yield row


def keyed_answers_part(path: Path) -> Part:
    log = keyed_answers(path)

    def check() -> bool:
        if damage := log.damage():
            raise damage
        return all(line.is_verified for line in log.lines())

    def write_again() -> None:
        log.replace(line.body for line in log.valid_lines())

    def drop_damaged() -> str:
        write_again()
        return "kept its valid lines; the other rows are answered again when a run needs them"

    return Part(path, size_of([path]), check, drop_damaged, write_again)


class SeenBodies:
    """A set of line digests, so that each line is used once."""

    def __init__(self) -> None:
        self._digests: set[bytes] = set()

    def is_new(self, body: bytes) -> bool:
        before = len(self._digests)
        self._digests.add(xxh3_128_digest(body))
        return len(self._digests) > before


class KnownAnswers:
    """The answers in some files. Where a row has several, those of the earlier files are given out first."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._offsets: defaultdict[str, list[tuple[Path, int]]] = defaultdict(list)
        self._given = Counter[str]()
        seen = SeenBodies()
        for path in files:
            for line in keyed_answers(path).valid_lines():
                if seen.is_new(line.body):
                    with suppress(ValueError):  # a line without a checksum may be damaged
                        self._offsets[line.entry["key"]].append((path, line.offset))

    def __bool__(self) -> bool:
        return bool(self._offsets)

    def take(self, key: str, again: bool = True) -> dict[str, Any] | None:
        """Return an answer to `key`, or None.

        Equal rows get the answers to their key in turn. With `again`, one may be given out twice.
        """
        indices = self._offsets.get(key, [])
        while indices and (again or self._given[key] < len(indices)):
            number = self._given[key] % len(indices)
            path, offset = indices[number]
            with suppress(ValueError, OSError, LookupError, TypeError), path.open("rb") as file:
                file.seek(offset)
                entry = json.loads(file.readline())
                if entry["key"] == key:
                    answer: dict[str, Any] = entry["answer"]
                    self._given[key] += 1
                    return answer
            del indices[number]  # damaged, or the file has been pruned since it was read
        return None


class SharedWriter:
    """A writer that appends to `path` the answers that none of `files` holds."""

    def __init__(self, path: Path, files: Sequence[Path]) -> None:
        self.path = path
        self._held = SeenBodies()
        for file in files:
            for line in keyed_answers(file).valid_lines():
                self._held.is_new(line.body)

    def add(self, key: str, row: Mapping[str, Any]) -> None:
        """Share a row's answer.

        A failure is not shared: another run may have a higher limit, or a server that is up.
        """
        has_failed = UNANSWERED in row or LATER_TURN_FAILED in row.get("notes", ())
        if not has_failed and self._held.is_new(body := keyed_body(key, row)):
            keyed_answers(self.path).append([body])
