"""Limits on a whole file. A small compressed one may hold more blank or unusable rows than can be read."""

import random
from pathlib import Path

from eagle3_mla.data.conversations.values import MAX_ROW_CHARACTERS
from eagle3_mla.errors import UserError

MAX_SKIPPED_CHARACTERS = 16 * MAX_ROW_CHARACTERS
MAX_UNUSABLE_ROWS = 100_000
MAX_TRANSCRIPT_CHARACTERS = 16 * MAX_ROW_CHARACTERS
_MIN_RECORD_CHARACTERS = 512  # characters that take as much memory as a parsed record
_BLANK_LINE = 256  # characters that take as long to skip as one blank line
_ALLOWANCE = 1000  # further characters that may be skipped for each one in a row
_ROWS_PER_PROBE = 100
_UNUSABLE_SHARE = 0.99


class SkipBudget:
    """A limit on the blank lines and oversized rows that may be skipped in one file."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._left = MAX_SKIPPED_CHARACTERS

    def keep(self, characters: int) -> None:
        self._left = min(self._left + _ALLOWANCE * characters, MAX_SKIPPED_CHARACTERS)

    def skip(self, characters: int) -> None:
        self._left -= max(characters, _BLANK_LINE)
        if self._left < 0:
            raise UserError(
                f"{self._path} has more than {MAX_SKIPPED_CHARACTERS:,} characters of blanks and of rows "
                f"past the limit of {MAX_ROW_CHARACTERS:,}, or {MAX_SKIPPED_CHARACTERS // _BLANK_LINE:,} "
                "blank lines, with next to nothing between them. Take them out."
            )


class TranscriptBudget:
    """A limit on the size of a transcript, since its records are joined in memory."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._left = MAX_TRANSCRIPT_CHARACTERS

    def spend(self, characters: int, records_since_turn: int) -> None:
        if records_since_turn > MAX_UNUSABLE_ROWS:
            raise UserError(
                f"{self._path} has {MAX_UNUSABLE_ROWS:,} records in a row without a message. Take them out."
            )
        self._left -= max(characters, _MIN_RECORD_CHARACTERS)
        if self._left < 0:
            raise UserError(
                f"{self._path} has a message or an event in each record. Such a file may hold "
                f"{MAX_TRANSCRIPT_CHARACTERS:,} characters, and a record counts as at least "
                f"{_MIN_RECORD_CHARACTERS}. Split it between conversations, or save one conversation a row."
            )


class RowProbe:
    """A check that stops the reading of a file in which nearly none of many rows is a conversation.

    Parsing is the workers' job, so it asks for only one row in a hundred, at uneven gaps.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._rng = random.Random(0)
        self._gap = _ROWS_PER_PROBE
        self._probed = 0
        self._unusable = 0

    def is_due(self) -> bool:
        self._gap -= 1
        return not self._gap

    def add(self, location: str, fault: str | None) -> None:
        self._gap = self._rng.randrange(1, 2 * _ROWS_PER_PROBE)
        self._probed += 1
        self._unusable += fault is not None
        if self._probed < MAX_UNUSABLE_ROWS // _ROWS_PER_PROBE:
            return
        if self._unusable < _UNUSABLE_SHARE * self._probed:
            self._probed = 0
            self._unusable = 0
        elif fault:
            raise UserError(
                f"{self._path} has about {MAX_UNUSABLE_ROWS:,} rows of which nearly none holds a "
                f"conversation, as at {location} ({fault}). Take them out."
            )
