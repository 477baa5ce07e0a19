"""Heads for the engine tests, trained by the launch command."""

import shutil
import subprocess
import sys
from dataclasses import dataclass, replace
from pathlib import Path

from typer.testing import CliRunner

from eagle3_mla.cli import main
from tests.engines.processes import engine_python
from tests.fixtures.other_trainers_heads import as_nemo
from tests.fixtures.servable_targets import new_run, once

CASES = {
    "yarn-pruned-both-norms": ("v3", "draft.vocab_size=128"),
    "plain-full-four-layers-no-norms": (
        "v3-plain",
        "draft.aux_layers=[3,4,6,7] draft.fc_norm=false draft.norm_output=false train.export_dtype=float32",
    ),
    "yarn-full-custom-layers-fc-norm": ("v3", "draft.aux_layers=[3,5,6] draft.norm_output=false"),
    "plain-pruned-norm-output": (
        "v3-plain",
        "draft.vocab_size=96 draft.fc_norm=false draft.output_head=trained",
    ),
}
DEFAULT, FOUR_LAYERS, CUSTOM_LAYERS, _ = CASES


@dataclass(frozen=True)
class Trained:
    target: Path
    head: Path
    prompts: Path


@once
def train(tmp_path_factory, case):
    engine_python()  # skips the test before the work, if there is no engine
    family, overrides = CASES[case]
    return launch(new_run(tmp_path_factory, family), overrides)


def launch(run, overrides):
    command = [
        Path(sys.executable).with_name("accelerate"),
        "launch",
        "train/train_eagle3_mla.py",
        run.recipe,
    ]
    subprocess.run([*command, *overrides.split()], cwd=Path(__file__).parents[2], check=True)
    return Trained(run.target, run.head, run.prompts)


def copied(case, folder):
    return replace(case, head=shutil.copytree(case.head, folder / "copy"))


def nemo_exported(case, folder):
    """The head in NeMo's spelling, exported with a smaller vocabulary."""
    source = copied(case, folder).head
    as_nemo(source, case.target)
    options = ["--target", case.target, "--out", folder / "exported", "--vocab-size", 64]
    options += ["--tokens", case.head.parent / "tokens"]
    CliRunner().invoke(main.app, list(map(str, ["export", source, *options])), catch_exceptions=False)
    return replace(case, head=folder / "exported")
