"""Checkpoints: a head's two files, the optimizer's state, and how far the run has come.

The learning rate, the place in the data and the random state follow from the step, and are not stored.
Nothing in a checkpoint depends on the back end or the number of ranks.
"""

import itertools
import shutil
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from eagle3_mla.atomic import PARTIAL_SUFFIX, atomic_folder, finish_removals, remove_folder
from eagle3_mla.checksums import Checksum, file_checksum, file_fault
from eagle3_mla.console import warn
from eagle3_mla.data.migrations.checkpoints import migrate_progress
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import StoredFormat, fingerprint, read_json
from eagle3_mla.model.head_files.folder import write_head_files
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.storage.checksums.head import EXPORT_RECORD, HEAD_FILES
from eagle3_mla.train.parallel.shared_optimizer import OptimizerState
from eagle3_mla.train.step.held_out import HeldOut

CHECKPOINT = StoredFormat("eagle3-mla checkpoint", 2)
_OPTIMIZER = "optimizer.pt"
_FILES = (*HEAD_FILES, _OPTIMIZER, "manifest.json")  # any other file in a checkpoint is the user's
_SECTIONS = ("progress", "meaning", "checksums")  # "meaning" is the run's identity


@dataclass(frozen=True)
class RunState:
    run_id: str  # names the run to a tracker
    total_steps: int
    alpha: list[float]  # the last step's mean acceptance, which sets the hybrid loss's mix
    step: int = 0  # steps done
    train_seconds: float = 0.0
    skipped_steps: int = 0
    skipped_in_a_row: int = 0
    evaluation_due: bool = False  # a run that is told to stop leaves this step's evaluation to the next
    held_out: HeldOut | None = None  # measured at this step
    start: HeldOut | None = None  # the starting head's, if the run fine-tunes one
    peak_learning_rate: float | None = None  # kept, so that a release with another default resumes alike
    window_tokens: int | None = None  # of a window in host memory, for all ranks

    @property
    def finished(self) -> bool:
        return self.step == self.total_steps and not self.evaluation_due


class Checkpoints:
    """The checkpoints of one run. `identity` holds the settings that decide what the run learns."""

    def __init__(self, folder: Path, identity: Mapping[str, Any] | None = None, keep: int = 1) -> None:
        self.folder, self.identity, self.keep = folder, dict(identity or {}), keep

    def all(self) -> list[Path]:
        return sorted(filter(_holds_checkpoint, self.folder.glob("step-" + "[0-9]" * 8)))

    def latest(self) -> Path | None:
        return max(self.all(), default=None)

    def progress(self, path: Path) -> RunState:
        stored = migrate_progress(CHECKPOINT.read(path))
        measured = {key: HeldOut(**stored[key]) for key in ("held_out", "start") if stored[key]}
        return RunState(**{**stored, **measured})

    def finished(self) -> bool:
        latest = self.latest()
        return latest is not None and self.progress(latest).finished

    def best(self) -> Path:
        """The one with the best held-out acceptance. Ties, and runs with no evaluation, take the latest."""
        paths = [path for path in self.all() if not manifest_damage(path)]
        if not paths:
            raise UserError(f"{self.folder} holds no checkpoint.")
        return paths[_best_of([self.progress(path) for path in paths])]

    def would_be_best(self, progress: RunState) -> bool:
        earlier = [self.progress(path) for path in self.all() if not manifest_damage(path)]
        return progress.held_out is not None and _best_of([*earlier, progress]) == len(earlier)

    def optimizer_state(self, path: Path) -> OptimizerState:
        return torch.load(path / _OPTIMIZER, map_location="cpu", weights_only=True, mmap=True)

    def save(self, head: Head, optimizer: OptimizerState, progress: RunState) -> None:
        path = self.folder / f"step-{progress.step:08d}"
        if _holds_checkpoint(path):  # saved before this step's evaluation, so only the manifest changes
            self._write_manifest(path, progress, CHECKPOINT.read(path)["checksums"])
        else:
            with atomic_folder(path) as scratch:
                write_head_files(head, scratch, torch.float32)
                _save_state(optimizer, scratch / _OPTIMIZER)
                self._write_manifest(
                    scratch, progress, {file.name: file_checksum(file) for file in scratch.iterdir()}
                )
        self.prune()

    def prune(self) -> None:
        """Keep the latest few and the best, and nothing that a killed run left half done."""
        best = self.best()
        for path in self.all()[: -self.keep]:
            if path != best:
                remove_folder(path, _FILES)
        finish_removals(self.folder, _FILES)
        for scratch in self.folder.glob(f".step-*{PARTIAL_SUFFIX}"):
            shutil.rmtree(scratch, ignore_errors=True)

    def may_be_best(self, path: Path) -> bool:
        """Whether a damaged checkpoint was the best, or cannot say."""
        return bool(manifest_damage(path)) or path == self.best()

    def delete_all(self) -> None:
        """Delete every checkpoint, the latest last. The user's files stay where they are."""
        EXPORT_RECORD.path(self.folder).unlink(missing_ok=True)
        for path in (*self.folder.glob("damaged-step-" + "[0-9]" * 8), *self.all()):
            remove_folder(path, _FILES)

    def free_place_aside(self, path: Path) -> Path:
        """Return the name for a damaged checkpoint, after clearing it of an earlier one."""
        aside = path.with_name(f"damaged-{path.name}")
        if aside.exists():
            remove_folder(aside, _FILES)
        if aside.exists():  # with files of the user's
            names = (aside.with_name(f"{aside.name}-{number}") for number in itertools.count(1))
            aside.rename(next(name for name in names if not name.exists()))
        return aside

    def set_aside(self, path: Path, fault: str) -> None:
        path.rename(aside := self.free_place_aside(path))
        warn(f"The checkpoint {path} is damaged: {fault}. It is now {aside.name}, and is not used.")

    def _write_manifest(self, folder: Path, progress: RunState, checksums: Mapping[str, Checksum]) -> None:
        content = dict(zip(_SECTIONS, (asdict(progress), self.identity, checksums), strict=True))
        CHECKPOINT.write(folder, {**content, "fingerprint": fingerprint(content)})


def lost_best(path: Path, fault: str) -> Damaged:
    """Going on gives another head than the run would have had, so the user has to ask for it."""
    advice = "It may have been the run's best. Restore it, or run the same command to go on without it."
    return Damaged(path.with_name(f"damaged-{path.name}"), f"is damaged: {fault}", advice)


def damage(path: Path) -> str | None:
    """What is wrong with a checkpoint, if anything. Reads all of it."""
    if fault := manifest_damage(path):
        return fault
    for name, expected in CHECKPOINT.read(path)["checksums"].items():
        if fault := file_fault(path / name, expected):
            return f"{name} {fault}"
    return None


def manifest_damage(path: Path) -> str | None:
    try:
        content = read_json(CHECKPOINT.path(path))
    except UserError:
        return "manifest.json cannot be read"
    if content.get("format") != CHECKPOINT.name or not isinstance(content.get("version"), int):
        return "manifest.json describes no checkpoint"
    CHECKPOINT.read(path)  # one from a later release is refused: it is not damaged
    if content.get("fingerprint") != fingerprint({section: content.get(section) for section in _SECTIONS}):
        return "manifest.json is not as it was written"
    return None


def _holds_checkpoint(path: Path) -> bool:
    """Return False for a folder in which only the user's files are left."""
    return any((path / name).exists() for name in _FILES)


def _best_of(progresses: list[RunState]) -> int:
    """The index of the best. Only figures measured on as many samples as the latest are compared."""
    measured = [(index, progress.held_out) for index, progress in enumerate(progresses) if progress.held_out]
    comparable = [
        (held_out.acceptance_length, index)
        for index, held_out in measured
        if held_out.samples == measured[-1][1].samples
    ]
    return max(comparable)[1] if comparable else len(progresses) - 1


def _save_state(optimizer: OptimizerState, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(optimizer, file)
        except RuntimeError as error:  # on a full disk, torch hides the system's error behind its own
            raise error.__context__ or error from None
