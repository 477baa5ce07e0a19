"""The main job with the lowest versions that pyproject.toml allows, in an environment of its own.

On Linux the lowest torch is a CUDA build, so the first run downloads several GB into uv's cache.
"""

import json
import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from benchmarks.tiny_targets import save_tiny_target
from tests.fixtures.random_heads import write_conversations

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not os.environ.get("INSTALL_LOWEST"), reason="`make test-lowest` runs it"),
]
ROOT = Path(__file__).parents[2]


def run(*command, folder=None):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """The environment's folder of programs."""
    folder = tmp_path_factory.mktemp("lowest")
    python = folder / "bin/python"
    run(sys.executable, "-m", "venv", folder)
    run(python, "-m", "pip", "install", "uv")
    run(python, "-m", "uv", "pip", "install", "--python", python, "--resolution=lowest-direct", "-e", ROOT)
    yield folder / "bin"
    shutil.rmtree(folder)


def test_every_lower_bound_can_be_installed_beside_the_others(programs):
    listed = json.loads(run(programs / "python", "-m", "pip", "list", "--format=json"))
    installed = {canonicalize_name(package["name"]): Version(package["version"]) for package in listed}
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    higher = {}
    for requirement in map(Requirement, project["dependencies"]):
        (bound,) = (Version(each.version) for each in requirement.specifier if each.operator == ">=")
        version = installed[canonicalize_name(requirement.name)]
        if (version.major, version.minor) != (bound.major, bound.minor):  # a first patch may be withdrawn
            higher[str(requirement)] = str(version)
    assert higher == {}


def test_the_main_job_runs_through_to_its_report(programs, tmp_path):
    target = save_tiny_target(tmp_path / "target", "v3", num_hidden_layers=4, max_position_embeddings=112)
    settings = {
        "target.model": target,
        "output_dir": tmp_path / "run",
        "data.path": write_conversations(tmp_path / "rows.jsonl"),
        "data.max_length": 100,
        "data.held_out": 0.1,
        "capture.max_perplexity": 1e9,  # random weights predict nothing
        "draft.vocab_size": 100,
        "train.steps": 3,
    }
    recipe = ["quickstart", *(f"{key}={value}" for key, value in settings.items())]
    script = ROOT / "train/train_eagle3_mla.py"
    run(programs / "accelerate", "launch", "--num_processes=1", script, *recipe, folder=tmp_path)
    assert (tmp_path / "run/head/model.safetensors").is_file()

    assert "Acceptance length" in run(programs / "eagle3-mla", "run", *recipe, folder=tmp_path)
    report = json.loads((tmp_path / "run/report.json").read_text())
    assert report["acceptance_length"] >= 1 and report["rounds"]
    assert (tmp_path / "run/report.html").is_file()
    for program in ("eagle3-mla", "eval-accept"):
        assert "Usage" in run(programs / program, "--help", folder=tmp_path)
