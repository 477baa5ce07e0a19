import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MAY_IMPORT = {
    "core": set(),
    "model": set(),
    "data": {"model"},
    "train": {"model", "data"},
    "serving_eval": {"model", "data"},
}


@pytest.mark.parametrize("folder", MAY_IMPORT)
def test_imports_go_one_way(folder):
    for path in (ROOT / folder).rglob("*.py"):
        used = set(
            re.findall(r"(?:from|import) eagle3_mla\.(model|data|train|serving_eval|cli)\b", path.read_text())
        )
        assert path.name == "train_eagle3_mla.py" or used <= MAY_IMPORT[folder] | {folder}, path


def test_the_wheel_lists_every_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])


def test_no_module_beside_the_launch_script_hides_a_standard_one():
    assert not {path.stem for path in (ROOT / "train").glob("*.py")} & sys.stdlib_module_names


def test_help_and_recipe_checks_do_not_wait_for_torch():
    imports = "eagle3_mla.cli.main, eagle3_mla.cli.commands.eval_accept, eagle3_mla.recipe"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {imports}; assert 'torch' not in sys.modules"], check=True
    )
