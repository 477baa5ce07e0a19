"""The `regenerate` stage: it writes the answers that a run's folder lacks."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.checksums import file_checksum
from eagle3_mla.console import progress, say, warn
from eagle3_mla.data.images.backends import require_image_backend
from eagle3_mla.data.images.links import record_images
from eagle3_mla.data.regenerate.answers_check import ANSWERS, FINISHED, KEYS_CHECKSUM, AnswersCheck
from eagle3_mla.data.regenerate.asked_rows import AskedRows
from eagle3_mla.data.regenerate.conversation_replay import Replay
from eagle3_mla.data.regenerate.existing_answers import (
    CHOICE_OF_ROWS,
    IMAGES,
    REPLAY_BY_CONVERSATION,
    ExistingAnswers,
    without_keys,
)
from eagle3_mla.data.regenerate.journal import Journal
from eagle3_mla.data.regenerate.reuse import SELF_PROMPT_LOCATION, AnswerReuse
from eagle3_mla.data.regenerate.row_keys import RowKeys
from eagle3_mla.data.regenerate.self_prompts import SelfPrompts
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.stores.recording_folder import discard_recording
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.staleness import refuse_conflicts

# The parts of the answers' identity that decide only the self prompts.
_PROMPTING = ("data.regenerate.prompt_openings", "data.regenerate.prompt_tokens")


class Answers(ExistingAnswers):
    """The answers in a run's folder. A recipe without regeneration has none to write.

    Whoever writes them holds the run's `output_lock`.
    """

    def write(
        self, overwrite: bool = False, retry_dropped: bool = False, aux_layers: Sequence[int] = ()
    ) -> None:
        """Answer the rows that are not finished yet. The states at `aux_layers` are recorded meanwhile."""
        if not self.enabled:
            return
        path = self.path
        if retry_dropped or not self._has_answers():
            self.run.images.forget_failed_fetches()
        status = self.status()
        refuse_conflicts([status], overwrite)
        if status.is_current and not retry_dropped:
            say(f"The answers in {path} are up to date.")
            if self._reuse.needs_sharing(self._manifest()):
                self._record_finished()
            return
        mix = self._open(bool(status.conflict), aux_layers)
        if retry_dropped and path.exists():
            Journal(path, self._manifest()["rows"]).sort_by_index(only_answered=True)
        self._finish(*self._answer_remaining(mix, aux_layers))

    def write_part(
        self, wanted: NDArray[np.bool_], lender: "Answers", overwrite: bool, aux_layers: Sequence[int]
    ) -> None:
        """Answer the `wanted` rows, and leave the file unfinished. Answers that `lender` has are copied."""
        status = self.status()
        refuse_conflicts([status], overwrite)
        mix = self._open(bool(status.conflict), aux_layers)
        theirs = lender._manifest()
        is_alike = theirs and not lender._changes() and lender._has_these_rows(theirs)
        journal, _ = self._answer_remaining(mix, aux_layers, wanted, lender.path if is_alike else None)
        journal.sort_by_index()

    def _open(self, conflict: bool, aux_layers: Sequence[int]) -> Mix:
        """Return the rows to answer, and leave only answers to those in the file."""
        # Whatever can fail at once does so before `overwrite` deletes anything.
        if self.settings.backend == "local":
            from eagle3_mla.data.regenerate.local import batch_size_that_fits

            batch_size_that_fits(self.run, aux_layers)
        mix = self.mix()
        if not conflict:
            self._repair()
        if conflict or not self._has_answers():
            if self.path.exists():
                discard_recording(self.recipe.recording_dir)
            self._reuse.clear(earlier_too=conflict)
        elif not self._has_these_rows(self._manifest()):
            self._reuse.archive(self._manifest())
        self._has_dropped_images = False
        return mix

    def upgrade(self) -> None:
        """Record the row keys of finished answers that have none, while their data is available."""
        if self.enabled and KEYS_CHECKSUM not in self._manifest() and self.status().is_current:
            self._record_finished()

    def _record_finished(self) -> None:
        with self._sharing(AskedRows(self.mix(), self.run), self._manifest()):
            pass  # there is nothing to add to what the run has

    def _repair(self) -> None:
        check = AnswersCheck(self.path, self._manifest())
        check.repair()
        if check.damage:
            warn(str(check.damage))

    @cached_property
    def _reuse(self) -> AnswerReuse:
        settings = self._identity.settings
        answering = fingerprint(without_keys(settings, CHOICE_OF_ROWS + _PROMPTING))
        prompting = fingerprint([settings[name] for name in _PROMPTING])
        keys = RowKeys(answering, prompting, self.run.encoder.writer.thinks, self.run.images.use)
        return AnswerReuse(self.recipe, keys)

    @contextmanager
    def _sharing(self, asked: AskedRows, manifest: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Write `manifest`, with the name under which the answers are shared, and yield it."""
        reuse = self._reuse
        before = self._manifest()
        has_keys = reuse.has_keys(len(asked) + self.settings.self_prompts, before)
        keys = reuse.find_keys(asked, len(asked), self.settings.self_prompts, before)
        # Finding the keys anew has read every row, and so every image.
        images = before.get(IMAGES) if has_keys else self._record_images()
        with reuse.sharing(self._manifest()):
            written = without_keys(manifest, ("shared_as", IMAGES)) | {KEYS_CHECKSUM: keys}
            written |= {IMAGES: images} if images else {}
            written |= {"shared_as": reuse.shared_as} if reuse.shared_as else {}
            ANSWERS.write(self.path.parent, written)
            yield written

    def _record_images(self) -> dict[str, str] | None:
        reader = self.run.images
        if reader.has_met_images:  # before hours go into answers
            require_image_backend(
                self.recipe.capture.backend, ModelFiles(TargetSpec.of_recipe(self.recipe).source)
            )
        return record_images(reader, self.path.parent) if reader.has_met_images else None

    def _answer_remaining(
        self,
        mix: Mix,
        aux_layers: Sequence[int],
        wanted: NDArray[np.bool_] | None = None,
        lent: Path | None = None,
    ) -> tuple[Journal, dict[str, Any]]:
        """Fill the journal, and return it with its manifest."""
        settings = self.settings
        path = self.path
        rows = len(mix) + settings.self_prompts
        unfinished = {"inputs": self._identity.settings, "rows": rows, "self_prompts": settings.self_prompts}
        if self.recipe.data.replay:
            unfinished[REPLAY_BY_CONVERSATION] = not mix.by_opening
        asked = AskedRows(mix, self.run)
        with self._sharing(asked, unfinished) as manifest:
            journal = Journal(path, rows, wanted)
            mix.print_summary()
            done = len(journal)
            found = journal.copy_from(lent) if lent else 0
            found += self._reuse.fill(journal, asked)
            say(
                f"Answering {journal.missing:,} rows"
                + (f"; {done:,} are done" if done else "")
                + (f"; {found:,} were answered before." if found else ".")
            )
            if journal.missing:
                self._generate(asked, journal, rows, aux_layers)

        if not journal.answered:
            raise UserError(
                f"None of the {len(journal):,} rows got an answer. {path} gives each one's reason."
                + _notes(journal)
            )
        return journal, manifest

    def _finish(self, journal: Journal, manifest: dict[str, Any]) -> None:
        path = self.path
        rows = manifest["rows"]
        journal.sort_by_index()
        finished = {"finished_bytes": path.stat().st_size, FINISHED: file_checksum(path)}
        ANSWERS.write(path.parent, manifest | finished)
        say(f"Answered {journal.answered:,} of {rows:,} rows, in {path}.{_notes(journal)}")
        if journal.answered + journal.copies < rows:
            say("`eagle3-mla regenerate --retry-dropped` tries the rows without an answer again.")

    def _generate(self, asked: AskedRows, journal: Journal, rows: int, aux_layers: Sequence[int]) -> None:
        recipe = self.recipe
        encoder = self.run.encoder
        settings = self.settings
        with progress("Answering", len(journal) + journal.missing, "rows", done=len(journal)) as bar:

            def finish(replay: Replay) -> None:
                journal.append(row := replay.stored_row())
                self._reuse.add(row)
                bar.advance()

            written = journal.prompts_from(len(asked))
            self_prompts = SelfPrompts(settings.prompt_openings, recipe.seed, written, settings.prompt_tokens)
            replays = _replays(asked, rows, journal, self_prompts)
            if settings.backend == "server":
                from eagle3_mla.data.regenerate.remote import answer_remotely

                answer_remotely(recipe, encoder, replays, finish)
            else:
                from eagle3_mla.data.regenerate.local import answer_locally

                encoded = itertools.count(1)

                def on_image() -> None:
                    bar.advance(0, f"images encoded: {next(encoded):,}")

                answer_locally(self.run, replays, finish, aux_layers, IMAGES in self._manifest(), on_image)


def _notes(journal: Journal) -> str:
    return "".join(f"\n  {note}: {count:,}" for note, count in journal.notes.items())


def _replays(asked: AskedRows, rows: int, journal: Journal, self_prompts: SelfPrompts) -> Iterator[Replay]:
    for index, (location, conversation) in enumerate(asked):
        if journal.lacks(index):
            yield Replay(index, location, conversation)
    for index in range(len(asked), rows):
        if journal.lacks(index):
            yield Replay(index, SELF_PROMPT_LOCATION, self_prompts)
