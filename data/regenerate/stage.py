"""The `regenerate` stage: what has to be answered, what already is, and whether that still holds."""

import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.checksums import file_checksum
from eagle3_mla.console import progress, say, warn
from eagle3_mla.data.conversations.conversation import IMAGES_DROPPED, UNANSWERED
from eagle3_mla.data.images.backends import require_image_backend
from eagle3_mla.data.images.links import image_change, record_images
from eagle3_mla.data.migrations.weight_digests import model_fingerprint
from eagle3_mla.data.regenerate.answers_check import ANSWERS, FINISHED, KEYS_CHECKSUM, AnswersCheck
from eagle3_mla.data.regenerate.asked_rows import AskedRows
from eagle3_mla.data.regenerate.conversation_replay import Replay
from eagle3_mla.data.regenerate.journal import Journal
from eagle3_mla.data.regenerate.reuse import SELF_PROMPT_LOCATION, AnswerReuse
from eagle3_mla.data.regenerate.row_keys import RowKeys
from eagle3_mla.data.regenerate.self_prompts import SelfPrompts
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles, find_files
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.data.stores.recording_folder import discard_recording
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import tokenizer_digest
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.data import Source
from eagle3_mla.revision import recorded_commits
from eagle3_mla.staleness import CURRENT, PENDING, Identity, Status, refuse_conflicts

_SETTINGS = {"max_new_tokens", "temperature", "top_p", "extra_body", "prompt_openings", "prompt_tokens"}
_REPLAY_BY_CONVERSATION = "replay_by_conversation"  # a manifest of release 219603e lacks this key
_IMAGES = "images"  # only the manifest of rows with images has this key
# Parts of the identity that decide what is asked, and those that decide only the self prompts.
_CHOICE_OF_ROWS = (
    *("the data", "seed", "data.max_rows", "data.copies", "data.row_modes", "data.regenerate.turns"),
    "the requests' own sampling",
)
_PROMPTING = ("data.regenerate.prompt_openings", "data.regenerate.prompt_tokens")


class Answers:
    """The answers in a run's folder. A recipe without regeneration has none to write.

    Whoever writes them holds the run's `output_lock`.
    """

    def __init__(self, run: RunInputs) -> None:
        self.run = run
        self.recipe = run.recipe
        self.path = run.recipe.answers_file
        self.settings = run.recipe.data.regenerate
        self.enabled = self.settings.backend != "none"

    def status(self) -> Status:
        """Compare the answers with the recipe. Other rows are no conflict, since their answers are reused."""
        if not self.enabled:
            return CURRENT
        if any(file.resolve() == self.path.resolve() for source in self.run.sources for file in source.files):
            raise UserError(
                f"data.path includes {self.path}, which this run writes. Choose another output_dir."
            )
        if not self._has_answers():
            return PENDING
        if changes := self._changes():
            return Status(
                conflict=f"The answers in {self.path} were made with other settings: {'; '.join(changes)}. "
                "Pass --overwrite to replace them, or choose another output_dir."
            )
        manifest = self._manifest()
        is_finished = (
            manifest.get("finished_bytes") == self.path.stat().st_size
            and manifest.get("self_prompts") == self.settings.self_prompts
            and self._has_these_rows(manifest)
        )
        return CURRENT if is_finished and not self.damage() else PENDING

    def damage(self) -> Damaged | None:
        return AnswersCheck(self.path, self._manifest()).damage if self.enabled else None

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

    def as_source(self) -> SourceFiles:
        """Return the finished answers, which take the place of the recipe's data."""
        if not self.status().is_current:
            raise UserError(
                f"The answers in {self.path.parent} are missing, unfinished or made with other "
                "settings. Run `eagle3-mla regenerate` on this recipe first."
            )
        return find_files(Source(path=str(self.path)))

    @cached_property
    def _identity(self) -> Identity:
        """The inputs that decide the answers.

        The server's address and the pace of the work are not among them.
        """
        recipe = self.recipe
        data = self.recipe.data
        rows_are_drawn = data.max_rows or any(source.weight for source in data.sources)
        settings = self.settings.model_dump(mode="json", include=_SETTINGS) | self.settings.usual_sampling
        # These count only where they apply, so that answers that are older than they are stay current.
        asking = {
            "data.copies": data.copies if data.copies == "drop" else None,
            "data.row_modes": data.row_modes,
            "data.regenerate.turns": self.settings.turns if self.settings.turns != "all" else None,
            "the requests' own sampling": [
                name for name in self.settings.usual_sampling if getattr(self.settings, name) is None
            ],
        }
        return Identity(
            {
                "the data": [source.digest() for source in self.run.sources],
                "the model": self._model(),
                "the tokenizer with its template": tokenizer_digest(self.run.tokenizer),
                "seed": recipe.seed if rows_are_drawn else None,
                "data.max_rows": data.max_rows,
                **{name: value for name, value in asking.items() if value},
                "data.template_options": data.template_options,
                **(
                    {"target.revision": revision}
                    if (revision := recipe.target.revision) and not self._is_pinned_late
                    else {}
                ),
                **{f"target.{name}": value for name, value in recipe.target.config_overrides.items()},
                **{f"data.regenerate.{name}": value for name, value in settings.items()},
            }
        )

    @property
    def _is_pinned_late(self) -> bool:
        """Whether `target.revision` only names the commit that the run's first launch recorded."""
        target = self.recipe.target
        return recorded_commits(self.recipe.commits_dir).get(target.model) == target.revision

    def _model(self) -> str:
        """Return the model's identity.

        A served model or one from the Hub goes by its name, and a folder by a digest of its weights.
        """
        name = self.recipe.target.model
        if self.settings.backend == "server":
            return self.settings.model or name
        if ModelFiles(name).folder is None:
            return name
        return model_fingerprint(
            self.run.target.digests(), self._manifest().get("inputs", {}).get("the model")
        )

    def _manifest(self) -> dict[str, Any]:
        folder = self.path.parent
        return ANSWERS.read(folder) if ANSWERS.path(folder).exists() or ANSWERS.is_lost(folder) else {}

    def _changes(self) -> list[str]:
        """Return the changes of setting under which the same row would get another answer."""
        if not (manifest := self._manifest()):
            return ["their manifest.json is gone"]
        now, before = (
            _without(each, _CHOICE_OF_ROWS) for each in (self._identity.settings, manifest["inputs"])
        )
        return Identity(now).changes_since(Identity(before))

    def _has_these_rows(self, manifest: Mapping[str, Any]) -> bool:
        """Return whether each line's `index` still counts the same row. More self prompts only add rows."""
        same_draw = all(
            manifest["inputs"].get(name) == self._identity.settings.get(name) for name in _CHOICE_OF_ROWS
        )
        has_prompts = manifest.get("self_prompts", 0) <= self.settings.self_prompts
        return same_draw and has_prompts and self._has_these_images(manifest)

    def _has_these_images(self, manifest: Mapping[str, Any]) -> bool:
        if entry := manifest.get(_IMAGES):
            return not image_change(self.run.images, self.run.origins, self.path.parent, entry)
        return not (self._has_dropped_images and not self.run.images.use.refusal)

    @cached_property
    def _has_dropped_images(self) -> bool:
        """Whether the answers that this launch found lack rows because they had images."""
        if self.recipe.data.images == "drop" or not self.path.exists():
            return False
        reason = json.dumps(IMAGES_DROPPED).encode()
        with self.path.open("rb") as lines:
            return any(reason in line and not _is_answer(line) for line in lines)

    @cached_property
    def _reuse(self) -> AnswerReuse:
        settings = self._identity.settings
        answering = fingerprint(_without(settings, _CHOICE_OF_ROWS + _PROMPTING))
        prompting = fingerprint([settings[name] for name in _PROMPTING])
        keys = RowKeys(answering, prompting, self.run.encoder.writer.thinks, self.run.images.use)
        return AnswerReuse(self.recipe, keys)

    def mix(self) -> Mix:
        """Return the rows to answer. Answers count their rows, so they keep the draw that they had."""
        manifest = self._manifest() if self.enabled and self.recipe.data.replay else {}
        is_kept = bool(manifest) and not self._changes() and self._has_these_rows(manifest)
        by_opening = is_kept and not manifest.get(_REPLAY_BY_CONVERSATION)
        return Mix(self.run.sources, self.recipe.data.max_rows, self.recipe.seed, by_opening, self.run.images)

    @contextmanager
    def _sharing(self, asked: AskedRows, manifest: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
        """Write `manifest`, with the name under which the answers are shared, and yield it."""
        reuse = self._reuse
        before = self._manifest()
        has_keys = reuse.has_keys(len(asked) + self.settings.self_prompts, before)
        keys = reuse.find_keys(asked, len(asked), self.settings.self_prompts, before)
        # Finding the keys anew has read every row, and so every image.
        images = before.get(_IMAGES) if has_keys else self._record_images()
        with reuse.sharing(self._manifest()):
            written = _without(manifest, ("shared_as", _IMAGES)) | {KEYS_CHECKSUM: keys}
            written |= {_IMAGES: images} if images else {}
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

    def _has_answers(self) -> bool:
        """Return whether the file is worth keeping.

        It is not if it is absent, or is ours and holds only failures, as after a wrong address or model.
        """
        if not self.path.exists():
            return False
        with self.path.open("rb") as lines:
            return not self._manifest() or any(map(_is_answer, lines))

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
            unfinished[_REPLAY_BY_CONVERSATION] = not mix.by_opening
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

                answer_locally(self.run, replays, finish, aux_layers, _IMAGES in self._manifest(), on_image)


def _notes(journal: Journal) -> str:
    return "".join(f"\n  {note}: {count:,}" for note, count in journal.notes.items())


def _without(entries: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}


def _is_answer(line: bytes) -> bool:
    try:
        return UNANSWERED not in json.loads(line)
    except (ValueError, TypeError):  # a line that a kill cut short
        return False


def _replays(asked: AskedRows, rows: int, journal: Journal, self_prompts: SelfPrompts) -> Iterator[Replay]:
    for index, (location, conversation) in enumerate(asked):
        if journal.lacks(index):
            yield Replay(index, location, conversation)
    for index in range(len(asked), rows):
        if journal.lacks(index):
            yield Replay(index, SELF_PROMPT_LOCATION, self_prompts)
