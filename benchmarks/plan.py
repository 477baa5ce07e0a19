"""`plan`'s memory and disk figures against real runs, each stage in a process of its own.

python -m benchmarks.plan [CASE ...]
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

from eagle3_mla.console import human_bytes
from eagle3_mla.data.capture.stage import check_capture
from eagle3_mla.recipe import load_recipe
from eagle3_mla.train.plan.data_size import expected_data
from eagle3_mla.train.plan.hardware import Hardware
from eagle3_mla.train.plan.needs import Plan

CASES = {
    "resident": "",
    "streamed": "capture.backend=streamed capture.fp8_aux=true train.batch_labels=4096 train.dtype=float32",
    "online": "capture.mode=online draft.vocab_size=full draft.output_head=trained",
}
_SMALL = ["data.max_rows=40", "train.steps=2"]
# The peak is read from the kernel's own record, which misses no short spike.
_MEASURED = """
import atexit, re, torch
def report():
    host = int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
    print(torch.cuda.max_memory_reserved() if torch.cuda.is_available() else host)
atexit.register(report)
from eagle3_mla.cli.main import main
main()
"""


def peak_of(*arguments: str) -> int:
    return int(subprocess.check_output([sys.executable, "-c", _MEASURED, *arguments], text=True).split()[-1])


def compare(label: str, planned: float, measured: float) -> None:
    error = planned / measured - 1
    print(
        f"{label:<28} plan {human_bytes(planned):>9}, run {human_bytes(measured):>9}: {error:+.1%}",
        flush=True,
    )


def run_case(name: str, folder: Path, changes: list[str]) -> None:
    settings = [f"output_dir={folder / 'run'}", *_SMALL, *CASES[name].split(), *changes]
    recipe = load_recipe("quickstart", settings)
    hardware = Hardware.assumed(recipe, 1, None, None, None, 3, None)
    plan = Plan(recipe, check_capture(recipe), expected_data(recipe, None, folder / "scratch"), hardware)
    disk = plan.disk_bytes  # before the run: a plan prices only what the store lacks
    stages = {"capture": plan.capture_memory, "train": plan.training_memory}
    for stage in ["train"] if plan.traits.keeps_target else stages:
        planned = stages[stage].device + (0 if plan.on_gpu else stages[stage].host)
        compare(f"{name}: memory of {stage}", planned, peak_of(stage, "quickstart", *settings))
    written = sum(path.stat().st_size for path in recipe.output_dir.rglob("*") if path.is_file())
    compare(f"{name}: disk", disk, written)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("words", nargs="*", metavar="CASE", help=f"{', '.join(CASES)}, or KEY=VALUE for all")
    words = parser.parse_args().words
    for name in [word for word in words if "=" not in word] or CASES:
        with tempfile.TemporaryDirectory() as folder:
            run_case(name, Path(folder), [word for word in words if "=" in word])


if __name__ == "__main__":
    main()
