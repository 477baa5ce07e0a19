"""The lines of logs that are older than `CheckedLines`, each of which had a checksum of its own kind.

They stay as they are until their log is rewritten, and new lines may follow them.
"""

import base64
import json
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from eagle3_mla.atomic import write_text
from eagle3_mla.checksums import CHANGED
from eagle3_mla.data.checked_lines import CheckedLines, OldFormat, body_of
from eagle3_mla.errors import Damaged

_KEYED = re.compile(rb'\{"key": "([0-9a-f]{32})", "answer": (.*\})(?:, "checksum": "([0-9a-f]{16})")?\}\n')


def old_keyed_answer(text: bytes) -> tuple[bytes, bool] | None:
    """Read a shared or earlier answer whose checksum, if it has one, is of its key and its answer."""
    if not (found := _KEYED.fullmatch(text)):
        return None
    key, answer, checksum = found.groups()
    if checksum and checksum.decode() != xxh3_64_hexdigest(key + answer):
        return None
    return b'{"key": "%s", "answer": %s}' % (key, answer), bool(checksum)


def old_index_entry(stamp: str, text: bytes) -> tuple[bytes, bool] | None:
    """Read a line of a shard index whose checksum is of its values."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        entry = json.loads(text)
        described = json.dumps([stamp, *(entry[name] for name in ("file", "bytes", "tokens", "skipped"))])
        if entry.pop("checksum") == xxh3_64_hexdigest(described.encode() + base64.b64decode(entry["keys"])):
            return body_of(entry), True
    return None


def old_answers(answers: Path, manifest: Mapping[str, Any], file_fault: str | None) -> OldFormat | None:
    """Return the reader of a run's answers before version 3, with their checksums beside them, if any.

    `file_fault` is what the checksum of the finished file has found.
    """
    if manifest.get("version", 1) >= 3:
        return None
    is_intact = "finished_checksum" in manifest and not file_fault
    listing = line_checksums_file(answers)
    listed = cache(lambda: set(listing.read_text(errors="replace").split()))
    has_listing = listing.exists()

    def read(text: bytes) -> tuple[bytes, bool] | None:
        if is_intact or (has_listing and xxh3_64_hexdigest(text) in listed()):
            return text.rstrip(), True
        if file_fault == CHANGED and not has_listing:
            raise Damaged(
                answers, CHANGED, f"Without {listing.name} the valid lines cannot be found. Restore either."
            )
        return None if has_listing else (text.rstrip(), False)

    return read


def line_checksums_file(answers: Path) -> Path:
    return answers.with_name("line_checksums.txt")


def write_line_checksums(answers: CheckedLines) -> None:
    """Give old answers checksums without changing their file, by whose bytes the tokens know their data."""
    checksums = [xxh3_64_hexdigest(line.text) for line in answers.valid_lines()]
    write_text(line_checksums_file(answers.path), "\n".join(checksums))
