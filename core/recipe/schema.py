"""A whole recipe, and where its stages write."""

from pathlib import Path

from eagle3_mla.recipe.data import DataSettings
from eagle3_mla.recipe.draft import DraftSettings
from eagle3_mla.recipe.hub import HubSettings
from eagle3_mla.recipe.section import Natural, Section
from eagle3_mla.recipe.target import CaptureSettings, TargetSettings
from eagle3_mla.recipe.train import TrainSettings


class Recipe(Section):
    output_dir: Path
    """Where every stage writes."""
    seed: Natural = 0
    """Seeds the split, the order of the data and the head's first weights."""
    target: TargetSettings
    data: DataSettings
    capture: CaptureSettings = CaptureSettings()
    draft: DraftSettings = DraftSettings()
    train: TrainSettings = TrainSettings()
    hub: HubSettings = HubSettings()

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
    def head_dir(self) -> Path:
        return self.output_dir.expanduser() / "head"
