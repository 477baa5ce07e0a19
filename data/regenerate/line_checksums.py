"""The checksums of the lines of `answers.jsonl`. They stand beside it, so that it stays plain rows."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from xxhash import xxh3_64_hexdigest

from eagle3_mla.atomic import atomic_file, write_text
from eagle3_mla.checksums import CHANGED, MISSING, file_fault
from eagle3_mla.errors import Damaged

FINISHED = "finished_checksum"  # the manifest's key for the checksum of the whole finished file


def checksums_file(answers: Path) -> Path:
    return answers.with_name("line_checksums.txt")


def add_checksum(answers: Path, line: bytes) -> None:
    """Before the line is written, so that no kill leaves a line without one."""
    with checksums_file(answers).open("a") as file:
        file.write(f"\n{xxh3_64_hexdigest(line)}")


class AnswersCheck:
    """What is wrong with the answers at this moment."""

    def __init__(self, answers: Path, manifest: Mapping[str, Any]) -> None:
        self.path, self._finished = answers, manifest.get(FINISHED)

    @cached_property
    def _file_fault(self) -> str | None:
        return self._finished and file_fault(self.path, self._finished)

    @cached_property
    def _known(self) -> set[str] | None:
        """None if the lines need no checksums of their own, or have none."""
        if (self._finished and not self._file_fault) or not checksums_file(self.path).exists():
            return None
        return set(checksums_file(self.path).read_text(errors="replace").split())

    @property
    def is_verifiable(self) -> bool:
        return bool(self._finished) or self._known is not None

    @cached_property
    def damage(self) -> Damaged | None:
        count = 0 if self._known is None else sum(not sound for _, sound in self._lines())
        if not (count or self._file_fault):
            return None
        fault = f"has {count:,} line(s) that are not as they were written" if count else self._file_fault
        return Damaged(self.path, str(fault), "Those rows are answered again.")

    def mend(self) -> None:
        """Move the damaged lines to `damaged.jsonl`, and give all others a checksum."""
        if self._known is None and self._file_fault == CHANGED:
            advice = (
                f"Without {checksums_file(self.path).name} its sound lines cannot be told. Restore either."
            )
            raise Damaged(self.path, CHANGED, advice)
        if self.damage and self._file_fault != MISSING:
            with self.path.with_name("damaged.jsonl").open("ab") as aside:
                aside.writelines(line for line, sound in self._lines() if not sound)
            with atomic_file(self.path) as scratch, scratch.open("wb") as kept:
                kept.writelines(line for line, sound in self._lines() if sound)
        write_text(checksums_file(self.path), "\n".join(xxh3_64_hexdigest(line) for line, _ in self._lines()))

    def _lines(self) -> Iterator[tuple[bytes, bool]]:
        """Each whole line, and whether it is sound. A last line that a kill cut short is no damage."""
        if not self.path.exists():
            return
        with self.path.open("rb") as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    yield line, self._known is None or xxh3_64_hexdigest(line) in self._known
