"""The answers that a run's folder has already, and whether they still fit its recipe."""

import json
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from eagle3_mla.data.conversations.conversation import IMAGES_DROPPED, UNANSWERED
from eagle3_mla.data.images.links import image_change
from eagle3_mla.data.migrations.weight_digests import model_fingerprint
from eagle3_mla.data.regenerate.answers_check import ANSWERS, AnswersCheck
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.sources.finding import SourceFiles, find_files
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import tokenizer_digest
from eagle3_mla.recipe.data import Source
from eagle3_mla.revision import recorded_commits
from eagle3_mla.staleness import CURRENT, PENDING, Identity, Status

_SETTINGS = {"max_new_tokens", "temperature", "top_p", "extra_body", "prompt_openings", "prompt_tokens"}
REPLAY_BY_CONVERSATION = "replay_by_conversation"  # a manifest of release 219603e lacks this key
IMAGES = "images"  # only the manifest of rows with images has this key
# The parts of the identity that decide which rows are asked.
CHOICE_OF_ROWS = (
    *("the data", "seed", "data.max_rows", "data.copies", "data.row_modes", "data.regenerate.turns"),
    "the requests' own sampling",
)


class ExistingAnswers:
    """A read-only view of the answers in a run's folder. `Answers` adds the writing."""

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
            without_keys(each, CHOICE_OF_ROWS) for each in (self._identity.settings, manifest["inputs"])
        )
        return Identity(now).changes_since(Identity(before))

    def _has_these_rows(self, manifest: Mapping[str, Any]) -> bool:
        """Return whether each line's `index` still counts the same row. More self prompts only add rows."""
        same_draw = all(
            manifest["inputs"].get(name) == self._identity.settings.get(name) for name in CHOICE_OF_ROWS
        )
        has_prompts = manifest.get("self_prompts", 0) <= self.settings.self_prompts
        return same_draw and has_prompts and self._has_these_images(manifest)

    def _has_these_images(self, manifest: Mapping[str, Any]) -> bool:
        if entry := manifest.get(IMAGES):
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

    def mix(self) -> Mix:
        """Return the rows to answer. Answers count their rows, so they keep the draw that they had."""
        manifest = self._manifest() if self.enabled and self.recipe.data.replay else {}
        is_kept = bool(manifest) and not self._changes() and self._has_these_rows(manifest)
        by_opening = is_kept and not manifest.get(REPLAY_BY_CONVERSATION)
        return Mix(self.run.sources, self.recipe.data.max_rows, self.recipe.seed, by_opening, self.run.images)

    def _has_answers(self) -> bool:
        """Return whether the file is worth keeping.

        It is not if it is absent, or is ours and holds only failures, as after a wrong address or model.
        """
        if not self.path.exists():
            return False
        with self.path.open("rb") as lines:
            return not self._manifest() or any(map(_is_answer, lines))


def without_keys(entries: Mapping[str, Any], names: Sequence[str]) -> dict[str, Any]:
    return {name: value for name, value in entries.items() if name not in names}


def _is_answer(line: bytes) -> bool:
    try:
        return UNANSWERED not in json.loads(line)
    except (ValueError, TypeError):  # a line that a kill cut short
        return False
