"""The folders' order of imports and their sizes, the tests' layout, and a release's promised paths."""

import ast
import importlib.metadata
import re
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# For each top-level folder, the others that it may import.
MAY_IMPORT = {
    "core": set(),
    "model": {"core"},
    "data": {"core", "model"},
    "train": {"core", "model", "data"},
    "serving_eval": {"core", "model", "data"},
    "cli": {"core", "model", "data", "train", "serving_eval"},
}
# Within a top-level folder, each entry may import only those before it. "." stands for the loose files.
ORDER = {
    "core": ". recipe",
    "model": ". vision/image.py kernels/choice kernels/triton kernels kernels/decoding "
    "kernels/triton/decoding kernels/k3 kernels/triton/k3 layers layers/k3 storage storage/checksums "
    "vision target/config.py target/families target target/streaming "
    "decoding heads target_spec.py target_fingerprint.py head_files ttt blocks draft_methods.py cost",
    "data": ". conversations images rows requests sources migrations/tokens.py stores/tokens.py features "
    "stores/sample_keys.py "
    "stores/selections.py migrations stores lineage.py chat run_inputs.py regenerate/self_prompts.py "
    "regenerate/conversation_replay.py regenerate/answer_store.py regenerate/row_keys.py "
    "migrations/answers.py regenerate prepare sampling parts batches capture/backends capture "
    "maintenance providers",
    "train": ". parallel step first_weights checkpoints tracking plan provider_setup.py loop.py stage.py "
    "train_eagle3_mla.py",
    "serving_eval": "speculation report engines estimate evaluate forecast compare check publish tree.py",
    "cli": "status pipeline pilot verify commands api.py main.py",
}
MOST_MODULES = 12


def modules(top):
    return [path for path in (ROOT / top).rglob("*.py") if path.name != "__init__.py"]


def imported_names(path):
    """Every name that a file imports, at its top or inside a function."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def imported_files(path):
    """The product's modules that a file imports."""
    for package, *parts in (name.split(".") for name in imported_names(path)):
        if package == "eagle3_mla" and parts:
            place = Path(*parts) if parts[0] in MAY_IMPORT else Path("core", *parts)
            files = (place.with_suffix(".py"), place / "__init__.py")
            yield from (file for file in files if (ROOT / file).is_file())


def importers(top, pattern):
    """The files under a top-level folder that import a name which matches the pattern."""
    paths = modules(top)
    assert paths
    return [path for path in paths if any(re.match(pattern, name) for name in imported_names(path))]


def rank(file):
    order, inner = ORDER[file.parts[0]].split(), file.relative_to(file.parts[0])
    return order.index(inner.as_posix() if inner.as_posix() in order else inner.parent.as_posix())


def is_allowed(importer, imported):
    if importer.name == "train_eagle3_mla.py":
        return imported.parts[0] == "cli"
    if imported.parts[0] != importer.parts[0]:
        return imported.parts[0] in MAY_IMPORT[importer.parts[0]]
    return imported.name == "__init__.py" or rank(imported) <= rank(importer)


@pytest.mark.parametrize("top", MAY_IMPORT)
def test_imports_go_one_way(top):
    pairs = [(path.relative_to(ROOT), file) for path in modules(top) for file in imported_files(path)]
    assert pairs
    assert [f"{a} imports {b}" for a, b in pairs if not is_allowed(a, b)] == []


def test_no_folder_is_a_heap():
    folders = [path.parent for top in MAY_IMPORT for path in modules(top)]
    assert {folder for folder in folders if folders.count(folder) > MOST_MODULES} == set()


def test_the_tests_mirror_the_source():
    """Each folder of tests has a source folder's name, and each subfolder of the source has its tests."""
    tested = {path.parent.relative_to(ROOT / "tests") for path in (ROOT / "tests").rglob("test_*.py")}
    source = {path.parent.relative_to(ROOT) for top in MAY_IMPORT for path in modules(top)}
    assert tested - source == {Path("benchmarks"), Path("engines")}
    assert {folder for folder in source - tested if len(folder.parts) == 2} == set()


def test_no_test_file_imports_another():
    assert importers("tests", r"tests\.(.*\.)?(test_|conftest)") == []


def test_no_benchmark_imports_the_tests():
    assert importers("benchmarks", r"tests\b") == []


def test_the_wheel_lists_every_package():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    found = {
        ".".join([package, *path.parent.relative_to(ROOT / folder).parts])
        for package, folder in settings["package-dir"].items()
        for path in (ROOT / folder).rglob("*.py")
    }
    assert found == set(settings["packages"])


def test_nothing_beside_the_launch_script_hides_a_standard_or_installed_module():
    taken = sys.stdlib_module_names | importlib.metadata.packages_distributions().keys()
    names = {path.relative_to(ROOT / "train").parts[0].removesuffix(".py") for path in modules("train")}
    assert not names & taken


def test_the_released_imports_keep_their_paths():
    from eagle3_mla.cli import api
    from eagle3_mla.serving_eval.tree import to_sglang

    assert callable(to_sglang)
    for name in ("Answer", "Recipe", "Speculator", "UserError", "load_recipe", "run_stage"):
        assert callable(getattr(api, name))


@pytest.mark.integration
def test_help_and_recipe_checks_do_not_wait_for_torch():
    imports = "eagle3_mla.cli.main, eagle3_mla.cli.commands.eval_accept, eagle3_mla.recipe"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {imports}; assert 'torch' not in sys.modules"], check=True
    )
