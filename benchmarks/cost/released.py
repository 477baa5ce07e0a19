"""The cost model against what an H200 measured, on the code that was measured: release 05b99b2."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from rich.table import Table

from benchmarks.cost.pricing import price
from benchmarks.cost.trace import Launch, Trace
from benchmarks.gpu_check import ROOT, lay_out_package
from eagle3_mla.console import say, show

COMMIT = "05b99b2"
# In ms, with torch 2.11: the whole, then the profiler's products, attention, copy and all else.
PACKS = {
    "13 x 512": (171, 87, 11, 6, 58),
    "1 x 4,096": (122, 55, 22, 4, 38),
    "1 x 32,768": (546, 114, 323, 28, 80),
}
MUON_MS = 169
LAYER_MS = 2640
STEP_MS = 6.25
SPEEDUP = 2.07
EAGER_ROUND_MS = 55  # 6.1 times the recorded round, which the step and the speedup give


def trace_release() -> dict[str, Trace]:
    archive = subprocess.run(["git", "archive", COMMIT], cwd=ROOT, stdout=subprocess.PIPE, check=False)
    if archive.returncode:
        sys.exit(f"The check needs a git clone that holds the commit {COMMIT}.")
    with tempfile.TemporaryDirectory() as folder, tarfile.open(fileobj=io.BytesIO(archive.stdout)) as tar:
        source = Path(folder, "source")
        site = Path(folder, "site")
        tar.extractall(source, filter="data")
        lay_out_package(site, source)
        # `benchmarks` is a namespace package: the release's modules come first, and `cost` is today's.
        path = os.pathsep.join(map(str, (site, source, ROOT)))
        command = [sys.executable, "-m", "benchmarks.cost.released_cases"]
        printed = subprocess.check_output(command, cwd=source, env=os.environ | {"PYTHONPATH": path})
    traces = json.loads(printed)
    return {name: Trace([Launch(**one) for one in trace["launches"]]) for name, trace in traces.items()}


def modelled_totals(traces: dict[str, Trace], fitted: bool) -> dict[str, float]:
    def ms(name: str, in_graph: bool = False) -> float:
        return 1e3 * price(traces[name], in_graph, fitted).seconds

    step = ms("decoding step", in_graph=True)
    round_ = ms("speculative round", in_graph=True)
    return {
        **{f"Pack of {name}, ms": ms(name) for name in PACKS},
        "Muon, ms": ms("Muon"),
        "Streamed layer, 524,288 tokens, ms": ms("streamed layer"),
        "Decoding step, ms (fitted)": step,
        "Speedup at an acceptance length of 3": 3 * step / round_,
        "That round without a graph, ms (fitted)": ms("speculative round"),
    }


def measured_totals() -> list[float]:
    return [*(parts[0] for parts in PACKS.values()), MUON_MS, LAYER_MS, STEP_MS, SPEEDUP, EAGER_ROUND_MS]


def check() -> None:
    traces = trace_release()
    bare, full = (modelled_totals(traces, fitted) for fitted in (False, True))
    table = Table("Release 05b99b2", "Measured", "Model", "Without its two fitted constants")
    for name, measured in zip(full, measured_totals(), strict=True):
        table.add_row(name, f"{measured:g}", _beside(full[name], measured), _beside(bare[name], measured))
    show(table)
    table = Table("Pack, ms: model (error)", "Products", "Attention", "Copy", "All else")
    for name, (_, *measured) in PACKS.items():
        cost = price(traces[name])
        parts = (cost.products, cost.attention, cost.copies, cost.other)
        table.add_row(name, *(_beside(1e3 * a, b) for a, b in zip(parts, measured, strict=True)))
    show(table)
    say("Measured on one H200, in one run. The model's constants were chosen with these figures known.")


def _beside(modelled: float, measured: float) -> str:
    decimals = 0 if modelled >= 100 else 1 if modelled >= 10 else 2
    return f"{modelled:,.{decimals}f} ({modelled / measured - 1:+z.0%})"
