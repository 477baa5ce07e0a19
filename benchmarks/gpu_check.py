"""The GPU tests and the benchmarks on random weights, as one table, within eight minutes.

    make gpu-check

It installs nothing and needs no network. Each part runs in a process of its own, so that one failure
costs one row.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

ROOT = Path(__file__).parents[1]
BENCHMARKS = ("decode", "capture", "long_context", "train_step")  # each has a `gpu_figures`
_TOTAL_SECONDS, _PART_SECONDS = 460, 180
_PRINT_FIGURES = "import json, benchmarks.{} as b; print(json.dumps(b.gpu_figures()))"


def lay_out_package(site: Path, root: Path = ROOT) -> None:
    """Copy the folders to where an install would put them."""
    folders = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in folders.items():
        shutil.copytree(root / folder, site.joinpath(*package.split(".")))


def run_part(arguments: list[str], site: Path, deadline: float) -> tuple[bool, str]:
    """Whether it passed, and its last line."""
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": path, "HF_HUB_OFFLINE": "1"}
    limit = max(min(deadline - time.monotonic(), _PART_SECONDS), 0)
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=environment,
            timeout=limit,
            capture_output=True,
            text=True,
        )
    except subprocess.TimeoutExpired:
        return False, f"not finished in {limit:.0f} s"
    print(done.stdout if done.returncode else "", done.stderr, sep="", end="", file=sys.stderr)
    lines = (done.stdout.strip() or done.stderr.strip()).splitlines()
    return done.returncode == 0, lines[-1] if lines else f"exit status {done.returncode}"


def main() -> None:
    if not torch.cuda.is_available():
        sys.exit("There is no CUDA device here, so nothing was checked. `make test` runs the CPU tests.")
    deadline = time.monotonic() + _TOTAL_SECONDS
    with tempfile.TemporaryDirectory() as folder:
        site = Path(folder)
        lay_out_package(site)
        # Only these files are imported: the others need packages that a bare GPU image may lack.
        files = [
            str(path) for path in sorted(ROOT.glob("tests/**/test_*.py")) if "mark.gpu" in path.read_text()
        ]
        all_passed, line = run_part(["-m", "pytest", "-q", "-m", "gpu", "--tb=short", *files], site, deadline)
        rows = [("GPU tests", line if all_passed else f"FAILED: {line}")]
        for name in BENCHMARKS:
            passed, line = run_part(["-c", _PRINT_FIGURES.format(name)], site, deadline)
            rows += json.loads(line) if passed else [(f"benchmarks/{name}.py", f"FAILED: {line}")]
            all_passed &= passed
    table = Table("Check", f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
    sys.exit(0 if all_passed else 1)


if __name__ == "__main__":
    main()
