"""Finding and repairing damage in a run's answers."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3_mla.checksums import MISSING, Part, file_checksum, file_fault, size_of, verify_files
from eagle3_mla.data.checked_lines import CheckedLines
from eagle3_mla.data.migrations.lines import line_checksums_file, old_answers, write_line_checksums
from eagle3_mla.data.regenerate.answer_store import keyed_answers_part
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import StoredFormat

ANSWERS = StoredFormat("eagle3-mla answers", 3, checked=True, copied=True)
FINISHED = "finished_checksum"  # the manifest's key for the checksum of the whole finished file
KEYS_CHECKSUM = "row_keys_checksum"  # and for that of `row_keys.txt`
_ADVICE = "Those rows are answered again."


class AnswersCheck:
    """The result of verifying a run's answers at this moment."""

    def __init__(self, answers: Path, manifest: Mapping[str, Any]) -> None:
        self._manifest = manifest
        self._is_finished = FINISHED in manifest
        self._file_fault = file_fault(answers, manifest[FINISHED]) if self._is_finished else None
        self._log = CheckedLines(answers, old_answers(answers, manifest, self._file_fault))

    @property
    def is_verifiable(self) -> bool:
        return self._is_finished or all(line.is_verified for line in self._log.valid_lines())

    @cached_property
    def damage(self) -> Damaged | None:
        if self._is_finished and not self._file_fault:
            return None
        of_lines = self._log.damage(_ADVICE)
        return of_lines or (Damaged(self._log.path, self._file_fault, _ADVICE) if self._file_fault else None)

    def repair(self) -> None:
        """Prepare the file for more lines: move damaged ones to `damaged.jsonl`, and rewrite old ones."""
        path = self._log.path
        if self.damage and self._file_fault != MISSING:
            with path.with_name("damaged.jsonl").open("ab") as aside:
                aside.writelines(line.text for line in self._log.lines() if not line.body)
        if any(line.is_old or not line.body for line in self._log.lines()):
            self._log.replace(line.body for line in self._log.valid_lines())
        if self._manifest:
            outdated = ("version", FINISHED, "finished_bytes")
            ANSWERS.write(
                path.parent, {key: value for key, value in self._manifest.items() if key not in outdated}
            )
        line_checksums_file(path).unlink(missing_ok=True)

    def add_checksums(self) -> None:
        path = self._log.path
        write_line_checksums(self._log)
        if self._manifest.get("finished_bytes") == size_of([path]):
            ANSWERS.write(path.parent, {**self._manifest, FINISHED: file_checksum(path)})


def answer_parts(path: Path) -> Iterator[Part]:
    folder = path.parent
    keys_file = folder / "row_keys.txt"
    try:
        manifest = ANSWERS.read(folder)
    except UserError:  # there are no answers, or the manifest has been reported
        return

    def check() -> bool:
        if damage := (found := AnswersCheck(path, manifest)).damage:
            raise damage
        return found.is_verifiable

    def drop_damaged() -> str:
        AnswersCheck(path, manifest).repair()
        return "kept its valid lines; the recipe's next launch answers the other rows again"

    def check_keys() -> bool:
        verify_files(folder, {keys_file.name: manifest[KEYS_CHECKSUM]}, "")
        return True

    def drop_keys() -> str:
        keys_file.unlink(missing_ok=True)
        ANSWERS.write(
            folder, {key: value for key, value in ANSWERS.read(folder).items() if key != KEYS_CHECKSUM}
        )
        return "deleted; the keys are worked out again when they are needed"

    yield Part(
        path, size_of([path]), check, drop_damaged, lambda: AnswersCheck(path, manifest).add_checksums()
    )
    if KEYS_CHECKSUM in manifest:
        yield Part(keys_file, 0, check_keys, drop_keys)
    if (folder / "earlier.jsonl").exists():
        yield keyed_answers_part(folder / "earlier.jsonl")
