"""The picture of a pilot's result: acceptance, speedup and cost against the data."""

import io
from collections.abc import Sequence
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator

from eagle3_mla.serving_eval.forecast.curve import Curves
from eagle3_mla.serving_eval.forecast.output import count
from eagle3_mla.serving_eval.forecast.result import Interval, PilotResult
from eagle3_mla.serving_eval.report.plots import PLAIN_COLOUR, STYLE
from eagle3_mla.serving_eval.report.ranges import Range

_START_LINE: dict[str, Any] = {"color": PLAIN_COLOUR, "linestyle": "--", "label": "The starting head"}


def pilot_plot(result: PilotResult, curves: Curves) -> bytes:
    """Return a PNG file."""
    image = io.BytesIO()
    with matplotlib.rc_context(STYLE):
        pilot_figure(result, curves).savefig(image, format="png", dpi=144)
    return image.getvalue()


def pilot_figure(result: PilotResult, curves: Curves) -> Figure:
    predictions = result.predictions
    sizes = [each.supervised_tokens for each in predictions]
    speedups = [each.speedup for each in predictions if each.speedup]
    with matplotlib.rc_context(STYLE):
        figure = Figure((11 if speedups else 8, 3.8), layout="constrained")
        panels = figure.subplots(1, 3 if speedups else 2, width_ratios=[3, 2, 2] if speedups else [3, 2])
        _draw_acceptance(panels[0], result, curves)
        if speedups:
            _draw_points(panels[1], sizes, speedups, "C1")
            panels[1].axhline(1, color="black", linewidth=1, label="No head")
            if result.start_speedup:
                panels[1].axhline(result.start_speedup.estimate, **_START_LINE)
            panels[1].set_title("Speedup, modelled")
        has_price = predictions[0].cost is not None
        panels[-1].plot(sizes, [each.cost or each.gpu_hours for each in predictions], "o-", color="C1")
        panels[-1].set(
            title="GPU-hours x price, modelled" if has_price else "GPU-hours, modelled", ylim=(0, None)
        )
        for axes in panels:
            axes.set(xscale="log", xlabel="Supervised tokens")
            axes.xaxis.set_major_locator(LogLocator(subs=(1, 3)))
            axes.xaxis.set_major_formatter(FuncFormatter(lambda tokens, _: count(tokens)))
            axes.minorticks_off()
            axes.axvline(
                result.whole.supervised_tokens, color=PLAIN_COLOUR, linestyle=":", label="The recipe's data"
            )
        legend = {
            label: handle
            for axes in panels
            for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
        figure.legend(legend.values(), legend.keys(), loc="outside lower center", ncols=4)
    return figure


def _draw_acceptance(axes: Axes, result: PilotResult, curves: Curves) -> None:
    measured = [part.supervised_tokens for part in result.parts]
    predicted = [each.supervised_tokens for each in result.predictions]
    sizes = np.geomspace(measured[0], predicted[-1], 60)
    low, middle, high = np.quantile(curves.at(sizes), [0.025, 0.5, 0.975], axis=0)
    axes.fill_between(sizes, low, high, color="C1", alpha=0.15, linewidth=0, label="95% interval")
    axes.plot(sizes, middle, color="C1")
    axes.plot(
        predicted, [each.acceptance_length.estimate for each in result.predictions], "C1o", label="Expected"
    )
    _draw_points(axes, measured, [part.acceptance_length for part in result.parts], "C0", "Measured")
    if result.start:
        start = result.start.estimate
        axes.axhline(start, **_START_LINE)
        low, high = start + np.quantile(curves.at(sizes) - curves.lowest, [0.025, 0.975], axis=0)
        axes.fill_between(
            sizes, low, high, color="C1", alpha=0.3, linewidth=0, label="95% interval of the gain"
        )
    best = result.best_supervised_tokens.estimate
    if 0 < best <= predicted[-1]:
        axes.axvline(best, color="C3", linestyle="-.", label="More stops paying")
    axes.set_title(f"Acceptance length, chain of {result.depth}")


def _draw_points(
    axes: Axes,
    sizes: Sequence[float],
    values: Sequence[Interval | Range],
    colour: str,
    label: str | None = None,
) -> None:
    axes.vlines(
        sizes, [each.low for each in values], [each.high for each in values], colour, alpha=0.5, linewidth=2
    )
    axes.plot(sizes, [each.estimate for each in values], "o", color=colour, label=label)
