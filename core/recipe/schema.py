"""A whole recipe, and where its stages write."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from pydantic import model_validator

from eagle3_mla.recipe.capture import CaptureSettings
from eagle3_mla.recipe.data import DataSettings
from eagle3_mla.recipe.draft import DraftSettings
from eagle3_mla.recipe.hub import HubSettings
from eagle3_mla.recipe.section import Count, KernelSetting, Natural, NonNegative, Section
from eagle3_mla.recipe.target import TargetSettings
from eagle3_mla.recipe.train import TrainSettings


class RunPaths:
    """Every path under a run's `output_dir`."""

    @property
    def run_dir(self) -> Path:
        raise NotImplementedError

    @property
    def commits_dir(self) -> Path:
        """The record of the target's commit on the Hub."""
        return self.run_dir / "revision"

    @property
    def defaults_dir(self) -> Path:
        """The record of the defaults that the run began with."""
        return self.run_dir / "defaults"

    @property
    def heartbeat_file(self) -> Path:
        """What the launch that holds the run's lock is doing."""
        return self.run_dir / ".lock-heartbeat"

    @property
    def failures_dir(self) -> Path:
        """The error of each rank, if the last launch failed."""
        return self.run_dir / ".failures"

    @property
    def answers_file(self) -> Path:
        return self.run_dir / "answers" / "answers.jsonl"

    @property
    def recording_dir(self) -> Path:
        """The states that were recorded with the answers, until capture moves them into the store."""
        return self.run_dir / "answers" / "states"

    @property
    def tokens_dir(self) -> Path:
        return self.run_dir / "tokens"

    @property
    def images_dir(self) -> Path:
        """The images of the answers and the tokens."""
        return self.run_dir / "images"

    @property
    def dropped_rows_file(self) -> Path:
        return self.run_dir / "dropped_rows.jsonl"

    @property
    def refused_rows_file(self) -> Path:
        """The dropped rows of data that was refused, where `dropped_rows_file` describes earlier tokens."""
        return self.run_dir / "refused_rows.jsonl"

    @property
    def features_dir(self) -> Path:
        return self.run_dir / "features"

    @property
    def kernels_dir(self) -> Path:
        return self.run_dir / "kernels"

    @property
    def checkpoints_dir(self) -> Path:
        return self.run_dir / "checkpoints"

    @property
    def metrics_file(self) -> Path:
        return self.run_dir / "metrics.jsonl"

    @property
    def curves_file(self) -> Path:
        return self.run_dir / "curves.png"

    @property
    def tensorboard_dir(self) -> Path:
        return self.run_dir / "tensorboard"

    @property
    def head_dir(self) -> Path:
        return self.run_dir / "head"

    @property
    def report_json(self) -> Path:
        return self.run_dir / "report.json"

    @property
    def report_page(self) -> Path:
        return self.run_dir / "report.html"

    @property
    def pilot_dir(self) -> Path:
        return self.run_dir / "pilot"

    @property
    def exports_dir(self) -> Path:
        return self.run_dir / "exports"

    @property
    def card_dir(self) -> Path:
        """The folder in which a dry run of `push` leaves the model card."""
        return self.run_dir / "card"


@dataclass(frozen=True)
class RunFolder(RunPaths):
    """A run that is known by its folder alone."""

    path: Path

    @property
    def run_dir(self) -> Path:
        return self.path


class ServingSettings(Section):
    temperature: NonNegative | None = None
    """The temperature at which the head will be served; 0 is greedy. Checkpoints are chosen, and the head is
    compared and reported on, at this temperature. Default: the median of the logged requests that name one,
    or else 0."""
    max_model_len: Count | None = None
    """The longest context, in tokens, at which the head will be served. `train.long_contexts` reaches up to
    it. Default: the target's context length."""


class Recipe(Section, RunPaths):
    output_dir: Path
    """Where every stage writes."""
    seed: Natural = 0
    """Seeds the rows that are drawn, their order, local regeneration, and training. It does not decide
    whether a conversation is held out."""
    kernels: KernelSetting = "auto"
    """Which kernels run. On a GPU, `auto` takes the fastest one that agrees with plain PyTorch. `triton`
    forces ours, and `torch` the plain ones. It may change between two launches of a run."""
    target: TargetSettings
    data: DataSettings
    capture: CaptureSettings = CaptureSettings()
    draft: DraftSettings = DraftSettings()
    train: TrainSettings = TrainSettings()
    serving: ServingSettings = ServingSettings()
    hub: HubSettings = HubSettings()

    _loaded: Any = None  # see `source_of`

    @model_validator(mode="after")
    def _check_recording(self) -> Self:
        here = self.data.regenerate.backend == "local" and self.capture.backend in ("auto", "resident")
        if self.data.regenerate.record_features and not (here and self.capture.mode == "stored"):
            raise ValueError(
                "has data.regenerate.record_features, which needs data.regenerate.backend=local, "
                "capture.mode=stored, and capture.backend=auto or resident"
            )
        return self

    def changed(self, changes: Mapping[str, Any]) -> "Recipe":
        """Return a copy with other values for some dotted keys."""
        from eagle3_mla.recipe.loading import source_of

        source, defaults = source_of(self)
        return source.with_overrides(changes).resolve(defaults)

    @property
    def run_dir(self) -> Path:
        return self.output_dir.expanduser()

    @property
    def features_dir(self) -> Path:
        return self.capture.dir.expanduser() if self.capture.dir else super().features_dir
