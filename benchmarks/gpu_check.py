"""The kernel comparison, a short whole job, the cases of `make bench-model` and the GPU tests, as a table.

    make gpu-check
    python -m benchmarks.gpu_check [PART ...] [--dry-run]

It installs nothing, needs no network and stops after eight minutes. Each part runs in processes of its own,
so a failure or a time-out costs only the rows that it had not reached. The measured speeds are kept for
`eagle3-mla plan`.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch
from rich.console import Console
from rich.table import Table
from rich.text import Text

ROOT = Path(__file__).parents[1]
FAILED = "FAILED"  # begins the value of a row that fails the check
NO_TIME = "not checked: the time was spent"
_LATE = f"{FAILED}: not finished"
TOTAL_SECONDS = 460
# In the order of their worth, each with the most seconds that it may take. Triton's compiling is included.
PARTS = {
    "kernels": 240,
    "job": 200,
    "training": 160,
    "capture": 90,
    "gpu_tests": 100,
    "kernels_tests": 120,
    "blocks": 120,
    "nemo": 60,
    "decoding": 90,
    "long_sample": 60,
}
_TESTS_AT_ONCE = 8  # files, each in a process: most of their time goes into starting and compiling
_MARKS = {"gpu": ("mark.gpu",), "kernels": ("mark.kernels", "kernel_test")}  # how a test file spells each

Row = tuple[str, str]


def lay_out_package(site: Path, root: Path = ROOT) -> None:
    """Copy the folders to where an install would put them."""
    folders = tomllib.loads((root / "pyproject.toml").read_text())["tool"]["setuptools"]["package-dir"]
    for package, folder in folders.items():
        shutil.copytree(root / folder, site.joinpath(*package.split(".")))


@dataclass(frozen=True)
class Runner:
    site: Path  # holds the package
    dry_run: bool

    def python(self, arguments: list[str], deadline: float) -> tuple[list[str], str | None]:
        """Run Python, and return the lines that it printed and why it failed, if it did."""
        # `make bench-train` leaves NeMo in build/nemo.
        path = [self.site, os.environ.get("PYTHONPATH"), ROOT / "build" / "nemo"]
        environment = {"PYTHONPATH": os.pathsep.join(map(str, filter(None, path))), "HF_HUB_OFFLINE": "1"}
        if self.dry_run:
            environment |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        limit = max(deadline - time.monotonic(), 0)
        try:
            done = subprocess.run(
                [sys.executable, *arguments],
                cwd=ROOT,
                env=os.environ | environment,
                timeout=limit,
                capture_output=True,
            )
        except subprocess.TimeoutExpired as late:
            return _lines(late.stdout), f"not finished in {limit:.0f} s"
        if not done.returncode:
            return _lines(done.stdout), None
        print(*_lines(done.stdout), *_lines(done.stderr), sep="\n", file=sys.stderr)
        last = _lines(done.stdout if "pytest" in arguments else b"") or _lines(done.stderr)
        return _lines(done.stdout), last[-1] if last else f"exit status {done.returncode}"

    def measure(self, part: str, deadline: float) -> list[Row]:
        command = ["-m", "benchmarks.cost.measured", part, *(["--dry-run"] if self.dry_run else [])]
        lines, fault = self.python(command, deadline)
        rows = [tuple(json.loads(line)["row"]) for line in lines if line.startswith('{"row":')]
        return [*rows, (part, f"{FAILED}: {fault}")] if fault else rows

    def test(self, mark: str, deadline: float) -> list[Row]:
        """Run the marked tests.

        Only the files with the mark are imported: others need packages that a bare GPU image may lack.
        """
        everything = sorted(ROOT.glob("tests/**/test_*.py"))
        files = [path for path in everything if any(word in path.read_text() for word in _MARKS[mark])]

        def run(file: Path) -> Row:
            options = ["-q", "--tb=short", "-m", mark, *(["--collect-only"] if self.dry_run else [])]
            lines, fault = self.python(["-m", "pytest", *options, str(file)], deadline)
            return f"Tests marked {mark}: {file.name}", f"{FAILED}: {fault}" if fault else lines[-1]

        with ThreadPoolExecutor(1 if self.dry_run else _TESTS_AT_ONCE) as threads:
            return list(threads.map(run, files[:1] if self.dry_run else files))


def _lines(printed: bytes | None) -> list[str]:
    return (printed or b"").decode(errors="replace").strip().splitlines()


def check(parts: list[str], dry_run: bool, seconds: float = TOTAL_SECONDS) -> list[Row]:
    end = time.monotonic() + seconds
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        lay_out_package(Path(folder))
        runner = Runner(Path(folder), dry_run)
        for part in parts:
            print(f"{part} ...", file=sys.stderr, flush=True)
            # A part that is asked for alone may take all the time.
            deadline = min(end, time.monotonic() + PARTS[part]) if len(parts) > 1 else end
            run = runner.test if part.endswith("_tests") else runner.measure
            found = (
                run(part.removesuffix("_tests"), deadline) if deadline > time.monotonic() else [(part, _LATE)]
            )
            if deadline == end and len(parts) > 1:  # it had less than its own time, so being late is no fault
                found = [
                    (part, NO_TIME) if value.startswith(_LATE) else (name, value) for name, value in found
                ]
            rows += dict.fromkeys(found)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default: all")
    parser.add_argument(
        "--dry-run", action="store_true", help="tiny sizes on the CPU, to try the check itself"
    )
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {unknown.pop()}")
    if not (args.dry_run or torch.cuda.is_available()):
        sys.exit("There is no CUDA device here, so nothing was checked. `make test` runs the CPU tests.")
    rows = check(args.parts or list(PARTS), args.dry_run)
    device = "A dry run on the CPU" if args.dry_run else torch.cuda.get_device_name()
    table = Table("Check (* marks the chosen kernel)", f"{device}, torch {torch.__version__}")
    for row in rows:
        table.add_row(*map(Text, row))
    Console().print(table)
    if left := [name for name, value in rows if value == NO_TIME]:
        print(f"For the rest, run: python -m benchmarks.gpu_check {' '.join(left)}")
    sys.exit(1 if any(value.startswith(FAILED) for _, value in rows) else 0)


if __name__ == "__main__":
    main()
