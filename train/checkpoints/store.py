"""Checkpoints: a head's two files, the optimizer's state, and how far the run has come.

The learning rate, the place in the data and the random state follow from the step, and are not stored.
Nothing in a checkpoint depends on the back end or the number of ranks.
"""

import itertools
import shutil
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from eagle3_mla.atomic import PARTIAL_SUFFIX, atomic_folder, finish_removals, remove_folder
from eagle3_mla.checksums import Checksum, Part, file_checksum, size_of, verify_files
from eagle3_mla.console import warn
from eagle3_mla.data.migrations.checkpoints import migrate_manifest
from eagle3_mla.errors import Damaged, UserError
from eagle3_mla.manifest import LaterVersion
from eagle3_mla.model.head_files.folder import write_head_files
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.storage.checksums.checkpoint import CHECKPOINT
from eagle3_mla.model.storage.checksums.head import EXPORT_RECORD, HEAD_FILES
from eagle3_mla.train.parallel.sharded_optimizer import OptimizerState
from eagle3_mla.train.step.held_out import HeldOutResult

_OPTIMIZER = "optimizer.pt"
_FILES = (*HEAD_FILES, _OPTIMIZER, "manifest.json")  # any other file in a checkpoint is the user's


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
    held_out: HeldOutResult | None = None  # measured at this step
    start: HeldOutResult | None = None  # the starting head's, if the run fine-tunes one
    peak_learning_rate: float | None = None  # kept, so that a release with another default resumes alike
    window_tokens: int | None = None  # the size of an online window, for all ranks

    @property
    def finished(self) -> bool:
        return self.step == self.total_steps and not self.evaluation_due


class Checkpoints:
    """The checkpoints of one run. `identity` holds the settings that decide what the run learns."""

    def __init__(self, folder: Path, identity: Mapping[str, Any] | None = None, keep: int = 1) -> None:
        self.folder = folder
        self.identity = dict(identity or {})
        self.keep = keep

    def all(self) -> list[Path]:
        return sorted(filter(_holds_checkpoint, self.folder.glob("step-" + "[0-9]" * 8)))

    def latest(self) -> Path | None:
        return max(self.all(), default=None)

    def progress(self, path: Path) -> RunState:
        stored = read_manifest(path)["progress"]
        measured = {key: HeldOutResult(**stored[key]) for key in ("held_out", "start") if stored[key]}
        return RunState(**{**stored, **measured})

    def finished(self) -> bool:
        latest = self.latest()
        return latest is not None and self.progress(latest).finished

    def best(self) -> Path:
        """Return the checkpoint with the best held-out acceptance.

        Ties, and runs with no evaluation, take the latest.
        """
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
            self._write_manifest(path, progress, read_manifest(path)["checksums"])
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
        """Return whether a damaged checkpoint was the best, or is too damaged to tell."""
        return bool(manifest_damage(path)) or path == self.best()

    def delete_all(self) -> None:
        """Delete every checkpoint, the latest last. The user's files stay where they are."""
        EXPORT_RECORD.path(self.folder).unlink(missing_ok=True)
        for path in (*self.folder.glob("damaged-step-" + "[0-9]" * 8), *self.all()):
            remove_folder(path, _FILES)

    def quarantine_path(self, path: Path) -> Path:
        """Return the name for a damaged checkpoint, after clearing it of an earlier one."""
        quarantined = path.with_name(f"damaged-{path.name}")
        if quarantined.exists():
            remove_folder(quarantined, _FILES)
        if quarantined.exists():  # with files of the user's
            names = (quarantined.with_name(f"{quarantined.name}-{number}") for number in itertools.count(1))
            quarantined.rename(next(name for name in names if not name.exists()))
        return quarantined

    def quarantine(self, path: Path, fault: str) -> None:
        path.rename(quarantined := self.quarantine_path(path))
        warn(f"The checkpoint {path} is damaged: {fault}. It is now {quarantined.name}, and is not used.")

    def _write_manifest(self, folder: Path, progress: RunState, checksums: Mapping[str, Checksum]) -> None:
        CHECKPOINT.write(
            folder, {"progress": asdict(progress), "meaning": self.identity, "checksums": checksums}
        )


def lost_best(path: Path, fault: str) -> Damaged:
    """Return the error for a damaged checkpoint that may have been the best.

    Going on gives another head than the run would have had, so the user has to ask for it.
    """
    advice = "It may have been the run's best. Restore it, or run the same command to go on without it."
    return Damaged(path.with_name(f"damaged-{path.name}"), f"is damaged: {fault}", advice)


def read_manifest(path: Path) -> dict[str, Any]:
    """Return a checkpoint's manifest, or raise `Damaged`. One of a later release is refused instead."""
    try:
        return migrate_manifest(path, CHECKPOINT.read(path))
    except (Damaged, LaterVersion):
        raise
    except UserError as error:
        raise Damaged(CHECKPOINT.path(path), "cannot be read") from error


def _verify(path: Path) -> bool:
    verify_files(path, read_manifest(path)["checksums"], "")
    return True


def damage(path: Path) -> str | None:
    """Read all of a checkpoint, and return what is wrong with it."""
    return _fault_found_by(_verify, path)


def manifest_damage(path: Path) -> str | None:
    return _fault_found_by(read_manifest, path)


def _fault_found_by(check: Callable[[Path], object], path: Path) -> str | None:
    try:
        check(path)
    except Damaged as damaged:
        return f"{damaged.path.name} {damaged.fault}"
    return None


def checkpoint_part(path: Path) -> Part:
    def quarantine() -> str:
        checkpoints = Checkpoints(path.parent)
        if all(map(damage, checkpoints.all())):
            raise UserError(
                "The run has no valid checkpoint to resume from. Restore one from a copy, or launch it with "
                "--overwrite to train afresh."
            )
        path.rename(quarantined := checkpoints.quarantine_path(path))
        return f"its checkpoint is now {quarantined.name}, and the run does without it"

    return Part(path, size_of(path.iterdir()), partial(_verify, path), quarantine)


def _holds_checkpoint(path: Path) -> bool:
    """Return False for a folder in which only the user's files are left."""
    return any((path / name).exists() for name in _FILES)


def _best_of(progresses: list[RunState]) -> int:
    """Return the best one's index. Only figures on the latest one's samples and temperature are compared."""
    measured = [(index, progress.held_out) for index, progress in enumerate(progresses) if progress.held_out]
    comparable = [
        (held_out.acceptance_length, index)
        for index, held_out in measured
        if held_out.basis == measured[-1][1].basis
    ]
    return max(comparable)[1] if comparable else len(progresses) - 1


def _save_state(optimizer: OptimizerState, path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(optimizer, file)
        except RuntimeError as error:  # on a full disk, torch hides the system's error behind its own
            raise error.__context__ or error from None
