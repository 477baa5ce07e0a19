"""Giving a run the answers that it or another run already has, and passing its new ones on."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from eagle3_mla.atomic import write_text
from eagle3_mla.checksums import file_checksum, file_fault
from eagle3_mla.console import progress, warn
from eagle3_mla.data.conversations.conversation import BadRow, Conversation
from eagle3_mla.data.migrations.answers import recovered_key, take_by_beginning
from eagle3_mla.data.migrations.lines import line_checksums_file
from eagle3_mla.data.regenerate.answer_store import (
    KnownAnswers,
    SeenBodies,
    SharedWriter,
    answered_rows,
    keyed_answers,
    keyed_body,
    shared_file_to_write,
    shared_files,
    shared_folder,
)
from eagle3_mla.data.regenerate.answers_check import KEYS_CHECKSUM
from eagle3_mla.data.regenerate.journal import Journal
from eagle3_mla.data.regenerate.row_keys import RowKeys
from eagle3_mla.data.stores.locks import activity_lock, lock
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.schema import Recipe

SELF_PROMPT_LOCATION = "a prompt that the target wrote"
Rows = Iterable[tuple[str, Conversation | BadRow]]  # the location and content of each drawn row


class AnswerReuse:
    """The reuse of answers within a run and between runs.

    Beside `answers.jsonl`, `row_keys.txt` has each row's key, and `earlier.jsonl` the answers to the data
    that the run had before.
    """

    def __init__(self, recipe: Recipe, keys: RowKeys) -> None:
        self._answers = recipe.answers_file
        self._keys = keys
        self._keys_file = self._answers.with_name("row_keys.txt")
        self._earlier = self._answers.with_name("earlier.jsonl")
        self._features_dir = recipe.features_dir  # a pilot shares its answers there, even without capture.dir
        self._store = recipe.features_dir if recipe.capture.dir else None
        self._writer: SharedWriter | None = None
        self._row_keys: list[str] = []

    @property
    def shared_as(self) -> str | None:
        """The name of this run's file in `capture.dir`."""
        return self._writer.path.name if self._writer else None

    def needs_sharing(self, manifest: Mapping[str, Any]) -> bool:
        return self._store is not None and self._own_file(manifest) is None

    def archive(self, manifest: Mapping[str, Any]) -> None:
        """Move the answers to `earlier.jsonl` because the run's rows have changed.

        Rows that come again reuse them.
        """
        recorded = self._recorded_keys(manifest["rows"], manifest)

        def bodies() -> Iterator[bytes]:
            for row in answered_rows(self._answers):
                with suppress(LookupError, TypeError):  # damaged: the row is answered again
                    key = recorded[row["index"]] if recorded else recovered_key(self._keys, row, manifest)
                    yield keyed_body(key, row)

        earlier = keyed_answers(self._earlier)
        every = itertools.chain(bodies(), (line.body for line in earlier.valid_lines()))
        earlier.replace(filter(SeenBodies().is_new, every))
        self.clear()

    def clear(self, earlier_too: bool = False) -> None:
        for path in (self._answers, line_checksums_file(self._answers), self._keys_file):
            path.unlink(missing_ok=True)
        if earlier_too:
            self._earlier.unlink(missing_ok=True)

    def has_keys(self, rows: int, manifest: Mapping[str, Any]) -> bool:
        return bool(self._recorded_keys(rows, manifest))

    def find_keys(self, rows: Rows, drawn: int, self_prompts: int, manifest: Mapping[str, Any]) -> str:
        """Load or compute the row keys, and return the checksum of their file."""
        self._row_keys = self._recorded_keys(drawn + self_prompts, manifest)
        if not self._row_keys:
            with progress("Reading the prompts", drawn, "rows") as bar:  # it fetches and decodes their images
                for _, conversation in rows:
                    self._row_keys.append(self._keys.of_turns(conversation)[-1])
                    bar.advance()
            self._row_keys += map(self._keys.of_self_prompt, range(self_prompts))
            write_text(self._keys_file, "\n".join(self._row_keys))
        return file_checksum(self._keys_file)

    @contextmanager
    def sharing(self, manifest: Mapping[str, Any]) -> Iterator[None]:
        """Put the run's answers in `capture.dir`, if it has one, and those that the block `add`s as well."""
        with ExitStack() as held:
            if store := self._store:
                files = shared_files(store, self._keys.settings)
                try:
                    held.enter_context(activity_lock(store, "regeneration"))
                    with lock(store):
                        path = shared_file_to_write(store, self._keys.settings, self._own_file(manifest))
                    self._writer = SharedWriter(path, files)
                except UserError as error:
                    warn(f"Other runs will not get this one's answers. {error}")
                for row in answered_rows(self._answers):
                    self.add(row)
            yield

    def add(self, row: Mapping[str, Any]) -> None:
        if self._writer and row["index"] in range(len(self._row_keys)):
            self._writer.add(self._row_keys[row["index"]], row)

    def fill(self, journal: Journal, rows: Rows) -> int:
        """Give the journal the answers that are known, and return their number.

        What the run has just shared is left out, or a resumed run would copy answers among equal rows.
        """
        shared = shared_files(self._features_dir, self._keys.settings)
        known = KnownAnswers([self._earlier, *(path for path in shared if path.name != self.shared_as)])
        if not known:
            return 0
        before = len(journal)
        self_prompts = itertools.repeat((SELF_PROMPT_LOCATION, None))
        for index, (key, (location, conversation)) in enumerate(
            zip(self._row_keys, itertools.chain(rows, self_prompts), strict=False)
        ):
            if not journal.lacks(index):
                continue
            if answer := known.take(key) or take_by_beginning(known, self._keys, conversation):
                journal.append(row := {"index": index, "source": location, **answer})
                self.add(row)
        return len(journal) - before

    def _recorded_keys(self, rows: int, manifest: Mapping[str, Any]) -> list[str]:
        """Return the stored row keys, or an empty list if they have to be computed again."""
        if KEYS_CHECKSUM in manifest and file_fault(self._keys_file, manifest[KEYS_CHECKSUM]):
            return []
        keys = self._keys_file.read_text(errors="replace").split() if self._keys_file.exists() else []
        return keys if len(keys) == rows else []

    def _own_file(self, manifest: Mapping[str, Any]) -> Path | None:
        """Return the file that an earlier launch shared the present `answers.jsonl` in."""
        if not (self._store and manifest.get("shared_as") and self._answers.exists()):
            return None
        path = shared_folder(self._store) / Path(manifest["shared_as"]).name
        return path if path.exists() else None
