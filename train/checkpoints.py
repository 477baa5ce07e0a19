"""Checkpoints: a head's two files, the optimizer's state, and how far the run has come."""

import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from eagle3_mla.atomic import atomic_folder
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat, differences
from eagle3_mla.model.head import Head
from eagle3_mla.model.head_files import write_head_files

CHECKPOINT = StoredFormat("eagle3-mla checkpoint", 1)


@dataclass(frozen=True)
class Progress:
    step: int  # steps done
    alpha: list[float]  # the last step's mean acceptance, which sets the hybrid loss's mix
    acceptance_length: float | None  # on the held-out samples


class Checkpoints:
    """The checkpoints of one run. `meaning` holds the settings that decide what the run learns."""

    def __init__(self, folder: Path, meaning: dict[str, Any], keep: int) -> None:
        self.folder, self.meaning, self.keep = folder, meaning, keep

    def all(self) -> list[Path]:
        return sorted(self.folder.glob("step-*"))

    def progress(self, path: Path) -> Progress:
        return Progress(**CHECKPOINT.read(path)["progress"])

    def best(self) -> Path:
        """By held-out acceptance; the latest among equals."""
        return max(reversed(self.all()), key=lambda path: self.progress(path).acceptance_length or 0)

    def refuse_other_run(self, overwrite: bool) -> None:
        for path in self.all()[-1:]:
            changes = differences(CHECKPOINT.read(path)["meaning"], self.meaning)
            if changes and overwrite:
                shutil.rmtree(self.folder)
            elif changes:
                raise UserError(
                    f"The checkpoints in {self.folder} belong to a run with other settings: "
                    f"{'; '.join(changes)}. Pass --overwrite to train afresh, or set another output_dir."
                )

    def save(self, head: Head, optimizer: torch.optim.Optimizer, progress: Progress) -> None:
        with atomic_folder(self.folder / f"step-{progress.step:08d}") as scratch:
            write_head_files(head, scratch, torch.float32)
            torch.save(optimizer.state_dict(), scratch / "optimizer.pt")
            CHECKPOINT.write(scratch, {"progress": asdict(progress), "meaning": self.meaning})
        best = self.best()
        for path in self.all()[: -self.keep]:
            if path != best:
                shutil.rmtree(path)

    def optimizer_state(self, path: Path) -> dict[str, Any]:
        return torch.load(path / "optimizer.pt", map_location="cpu", weights_only=True)
