"""A whole recipe, and where its stages write."""

from pathlib import Path
from typing import Self

from pydantic import model_validator

from eagle3_mla.recipe.capture import CaptureSettings
from eagle3_mla.recipe.data import DataSettings
from eagle3_mla.recipe.draft import DraftSettings
from eagle3_mla.recipe.hub import HubSettings
from eagle3_mla.recipe.section import KernelSetting, Natural, Section
from eagle3_mla.recipe.target import TargetSettings
from eagle3_mla.recipe.train import TrainSettings


class Recipe(Section):
    output_dir: Path
    """Where every stage writes."""
    seed: Natural = 0
    """Seeds the split, the order of the data and the head's first weights."""
    kernels: KernelSetting = "auto"
    """`auto` takes, on a GPU, the fastest kernel that agrees with plain PyTorch. `triton` forces ours, and
    `torch` the plain ones. It may change between two launches of a run."""
    target: TargetSettings
    data: DataSettings
    capture: CaptureSettings = CaptureSettings()
    draft: DraftSettings = DraftSettings()
    train: TrainSettings = TrainSettings()
    hub: HubSettings = HubSettings()

    @model_validator(mode="after")
    def _check_recording(self) -> Self:
        here = self.data.regenerate.backend == "local" and self.capture.backend in ("auto", "resident")
        if self.data.regenerate.record_features and not (here and self.capture.mode == "stored"):
            raise ValueError(
                "has data.regenerate.record_features, which needs data.regenerate.backend=local, "
                "capture.mode=stored, and capture.backend=auto or resident"
            )
        return self

    @property
    def recording_dir(self) -> Path:
        return self.output_dir.expanduser() / "answers" / "states"

    @property
    def tokens_dir(self) -> Path:
        return self.output_dir.expanduser() / "tokens"

    @property
    def features_dir(self) -> Path:
        return (self.capture.dir or self.output_dir / "features").expanduser()

    @property
    def checkpoints_dir(self) -> Path:
        return self.output_dir.expanduser() / "checkpoints"

    @property
    def kernels_dir(self) -> Path:
        return self.output_dir.expanduser() / "kernels"

    @property
    def head_dir(self) -> Path:
        return self.output_dir.expanduser() / "head"
