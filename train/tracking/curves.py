"""`curves.png`: the metrics of a run at a glance."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from eagle3_mla.atomic import atomic_file
from eagle3_mla.console import printable
from eagle3_mla.train.tracking.metrics_file import Line

_MAX_POINTS = 400  # a longer curve shows the means of runs of steps
# The key of each panel, its title, and what its curves are called if it has several.
_PANELS = (
    ("loss_by_ttt_step", "Loss", "TTT step"),
    ("accuracy_by_ttt_step", "Accuracy on the draft vocabulary", "TTT step"),
    ("acceptance_length", "Held-out acceptance length", ""),
    ("acceptance_by_position", "Held-out acceptance by position", "position"),
    ("grad_norm", "Gradient norm before clipping", ""),
    ("learning_rate", "Learning rate", ""),
    ("tokens_per_second", "Tokens/s", ""),
    ("data_wait_seconds", "Seconds a step waits for data", ""),
)


def draw_curves(lines: Sequence[Line], path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(16, 7))
    figure.subplots_adjust(left=0.04, right=0.985, bottom=0.07, top=0.95, wspace=0.24, hspace=0.32)
    lines = sorted(lines, key=lambda line: line["step"])
    estimated = any(line.get("acceptance_is_estimate") for line in lines)
    for axes, (key, title, member) in zip(figure.subplots(2, 4, sharex=True).flat, _PANELS, strict=True):
        note = " (estimate)" if estimated and key.startswith("acceptance") else ""
        axes.set_title(title + note, fontsize=11)
        axes.set_xlabel("optimizer step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.tick_params(labelbottom=True)
        _draw_panel(axes, [line for line in lines if key in line], key, member)
    with atomic_file(path) as scratch:
        figure.savefig(scratch, format="png", dpi=90)


def _draw_panel(axes: Any, lines: Sequence[Line], key: str, member: str) -> None:
    if not lines:
        axes.text(0.5, 0.5, "not measured", ha="center", color="grey", transform=axes.transAxes)
        return
    table = np.column_stack([[line["step"] for line in lines], [line[key] for line in lines]])
    points = np.stack([part.mean(0) for part in np.array_split(table, min(len(table), _MAX_POINTS))])
    marker = "o" if len(points) <= 30 else ""
    for number, values in enumerate(points.T[1:], 1):
        axes.plot(points[:, 0], values, marker=marker, ms=4, label=f"{member} {number}")
    if key == "acceptance_length":
        _draw_sources_and_start(axes, lines)
    else:
        axes.set_ylim(0, points[:, 1:].max() * 1.08 or 1)
    if member:
        axes.legend(fontsize=8)
    axes.grid(alpha=0.3)


def _draw_sources_and_start(axes: Any, lines: Sequence[Line]) -> None:
    """Add a curve for each data source, and the level of the head that the run started from."""
    curves = {"all": axes.lines[0]}
    for name in lines[-1].get("acceptance_by_source", ()):
        points = [
            (line["step"], found)
            for line in lines
            if (found := line.get("acceptance_by_source", {}).get(name))
        ]
        label = f"source {printable(name)}".replace("$", r"\$")  # dollars would start a formula
        (curves[label],) = axes.plot(*zip(*points, strict=True), marker="o", ms=3, lw=1)
    if lines[0]["step"] == 0:
        curves["starting head"] = axes.axhline(lines[0]["acceptance_length"], color="grey", ls="--", lw=1)
    if len(curves) > 1:
        axes.legend(curves.values(), curves.keys(), fontsize=8)
