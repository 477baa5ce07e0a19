"""`curves.png`: the metrics of a run at a glance."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from eagle3_mla.acceptance import describe_temperature
from eagle3_mla.atomic import atomic_file
from eagle3_mla.console import printable
from eagle3_mla.train.tracking.metrics_file import Line

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LABEL_LENGTH = 24
_MAX_POINTS = 400  # a longer curve shows the means of runs of steps
# The key of each panel, its title, and what its curves are called if it has several.
_PANELS = (
    ("loss_by_ttt_step", "Loss by draft position", "position"),
    ("accuracy_by_ttt_step", "Accuracy on the draft vocabulary", "position"),
    ("acceptance_length", "Held-out acceptance length", ""),
    ("acceptance_by_position", "Held-out acceptance by position", "position"),
    ("grad_norm", "Gradient norm before clipping", ""),
    ("learning_rate", "Learning rate", ""),
    ("tokens_per_second", "Tokens/s", ""),
    ("data_wait_seconds", "Seconds a step waits for data", ""),
)
_INTERVALS = {
    "acceptance_length": "acceptance_interval",
    "acceptance_by_position": "acceptance_position_intervals",
}


def draw_curves(lines: Sequence[Line], path: Path) -> None:
    with atomic_file(path) as scratch:
        curves_figure(lines).savefig(scratch, format="png", dpi=90)


def curves_figure(lines: Sequence[Line]) -> "Figure":
    """Draw the panels. Acceptance that was measured at another temperature than the latest is left out."""
    from matplotlib.figure import Figure
    from matplotlib.ticker import MaxNLocator

    figure = Figure(figsize=(16, 8.5), layout="constrained")
    measured = [line for line in lines if "acceptance_length" in line]
    temperature = measured[-1].get("temperature", 0) if measured else 0
    lines = [
        line for line in lines if "acceptance_length" not in line or line.get("temperature", 0) == temperature
    ]
    lines.sort(key=lambda line: line["step"])
    estimated = ", estimated" if any(line.get("acceptance_is_estimate") for line in lines) else ""
    note = ""
    if measured:
        depth = len(measured[-1]["acceptance_by_position"])
        note = f"\n(chain of {depth}, {describe_temperature(temperature)}{estimated})"
    for axes, (key, title, member) in zip(figure.subplots(2, 4, sharex=True).flat, _PANELS, strict=True):
        axes.set_title(title + note if key in _INTERVALS else title, fontsize=11)
        axes.set_xlabel("optimizer step")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
        axes.tick_params(labelbottom=True)
        _draw_panel(axes, [line for line in lines if key in line], key, member)
    return figure


def _draw_panel(axes: Any, lines: Sequence[Line], key: str, member: str) -> None:
    if not lines:
        axes.text(0.5, 0.5, "not measured", ha="center", color="grey", transform=axes.transAxes)
        return
    points = _points(lines, key)
    marker = "o" if len(points) <= 30 else ""
    legend = {}
    for number, values in enumerate(points.T[1:], 1):
        label = f"{member} {number}" if member else "all"
        (legend[label],) = axes.plot(points[:, 0], values, marker=marker, ms=4)
    if key == "loss_by_ttt_step":
        (legend["total, as logged"],) = axes.plot(*_points(lines, "loss").T, "k--", marker=marker, ms=4, lw=1)
    if key in _INTERVALS:
        legend |= _draw_intervals(axes, lines, _INTERVALS[key])
    if key == "acceptance_length":
        legend |= _draw_sources_and_start(axes, lines)
    else:
        axes.set_ylim(0, axes.dataLim.y1 * 1.08 or 1)
    if member or len(legend) > 1:
        below = {"loc": "upper center", "bbox_to_anchor": (0.5, -0.17)}
        axes.legend(
            legend.values(), legend.keys(), ncols=3 if member else 2, fontsize=8, frameon=False, **below
        )
    axes.grid(alpha=0.3)


def _points(lines: Sequence[Line], key: str) -> np.ndarray:
    """Return a row for each point to draw: its step, and then each curve's value."""
    table = np.column_stack([[line["step"] for line in lines], [line[key] for line in lines]])
    return np.stack([part.mean(0) for part in np.array_split(table, min(len(table), _MAX_POINTS))])


def _draw_intervals(axes: Any, lines: Sequence[Line], key: str) -> dict[str, Any]:
    """Add a band around each of the curves, and return its entry in the legend."""
    lines = [line for line in lines if line.get(key)]
    if not lines:
        return {}
    steps = [line["step"] for line in lines]
    bounds = np.array([line[key] for line in lines]).reshape(len(lines), -1, 2)
    bands = []
    for curve, (lows, highs) in zip(axes.lines, bounds.transpose(1, 2, 0), strict=True):
        width = 0 if len(steps) > 1 else 6  # a band at one step has no area
        bands.append(axes.fill_between(steps, lows, highs, color=curve.get_color(), alpha=0.2, lw=width))
    return {"95% interval": bands[0]}


def _draw_sources_and_start(axes: Any, lines: Sequence[Line]) -> dict[str, Any]:
    """Add a curve for each data source and the starting head's level, and return their legend entries."""
    legend = {}
    for number, name in enumerate(lines[-1].get("acceptance_by_source", ()), 1):
        points = [
            (line["step"], found)
            for line in lines
            if (found := line.get("acceptance_by_source", {}).get(name))
        ]
        shown = printable(name)
        shown = shown if len(shown) <= _LABEL_LENGTH else f"…{shown[1 - _LABEL_LENGTH :]}"
        label = f"{number}: {shown}".replace("$", r"\$")  # dollars would start a formula
        (legend[label],) = axes.plot(*zip(*points, strict=True), marker="o", ms=3, lw=1)
    if lines[0]["step"] == 0:
        legend["starting head"] = axes.axhline(lines[0]["acceptance_length"], color="grey", ls="--", lw=1)
    return legend
