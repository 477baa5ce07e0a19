"""Verifying answers, tokens and features."""

from collections.abc import Iterator
from pathlib import Path

from eagle3_mla.checksums import Part, file_checksum, size_of, verify_files
from eagle3_mla.data.regenerate.answer_store import (
    checked_line,
    sound_line,
    whole_lines,
    write_lines,
)
from eagle3_mla.data.regenerate.line_checksums import FINISHED, AnswersCheck
from eagle3_mla.data.regenerate.reuse import KEYS_CHECKSUM
from eagle3_mla.data.regenerate.stage import ANSWERS
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.recipe.schema import RunFolder

_NEXT_LAUNCH = "the recipe's next launch"


def answer_parts(run: RunFolder) -> Iterator[Part]:
    path, folder = run.answers_file, run.answers_file.parent
    try:
        manifest = ANSWERS.read(folder)
    except UserError:  # there are no answers, or the manifest has been reported
        return

    def check() -> bool:
        if damage := (found := AnswersCheck(path, manifest)).damage:
            raise damage
        return found.is_verifiable

    def drop_damaged() -> str:
        AnswersCheck(path, manifest).mend()
        for key in (FINISHED, "finished_bytes"):
            manifest.pop(key, None)
        ANSWERS.write(folder, manifest)
        return f"kept its sound lines; {_NEXT_LAUNCH} answers the other rows again"

    def add_checksums() -> None:
        AnswersCheck(path, manifest).mend()
        if manifest.get("finished_bytes") == size_of([path]):
            ANSWERS.write(folder, manifest | {FINISHED: file_checksum(path)})

    def check_keys() -> bool:
        verify_files(folder, {"row_keys.txt": manifest[KEYS_CHECKSUM]}, "")
        return True

    def drop_keys() -> str:
        (folder / "row_keys.txt").unlink(missing_ok=True)
        del manifest[KEYS_CHECKSUM]
        ANSWERS.write(folder, manifest)
        return "deleted; the keys are worked out again when they are needed"

    yield Part(path, size_of([path]), check, drop_damaged, add_checksums)
    if KEYS_CHECKSUM in manifest:
        yield Part(folder / "row_keys.txt", 0, check_keys, drop_keys)
    if (folder / "earlier.jsonl").exists():
        yield keyed_answers(folder / "earlier.jsonl")


def keyed_answers(path: Path) -> Part:
    def check() -> bool:
        damaged, verified = 0, True
        with path.open("rb") as lines:
            for line in (line for line in lines if line.endswith(b"\n") and line.strip()):
                found = sound_line(line)
                damaged, verified = damaged + (not found), verified and not (found and found[3] is None)
        if damaged:
            raise Damaged(path, f"has {damaged:,} line(s) that are not as they were written")
        return verified

    def write_again() -> None:
        write_lines(path, (checked_line(line[1], line[2]) for _, line in whole_lines(path)))

    def drop_damaged() -> str:
        write_again()
        return "kept its sound lines; the other rows are answered again when a run needs them"

    return Part(path, size_of([path]), check, drop_damaged, write_again)
