"""The report's plots, as image files in memory."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from eagle3_mla.console import printable
from eagle3_mla.serving_eval.report.results import Estimate, HeadResult, LoadPoint

STYLE = {
    "text.parse_math": False,  # or else a dollar sign in a name would start a formula
    "svg.fonttype": "none",  # the browser draws the text, in any script
    "font.size": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.titlelocation": "left",
    "axes.titleweight": "bold",
    "legend.frameon": False,
}
_LABEL_LENGTH = 28
PLAIN_COLOUR = "#7a8394"  # the colour of decoding without a head


def position_plot(shares: Mapping[str, Sequence[float]], image_format: str = "svg") -> bytes:
    """Plot acceptance by position. `shares` holds each head's."""
    image = io.BytesIO()
    with _axes(image, image_format, "Rounds that accept each draft position") as axes:
        width = 0.8 / len(shares)
        for index, values in enumerate(shares.values()):
            bars = axes.bar(np.arange(len(values)) + 0.6 + (index + 0.5) * width, values, width)
            axes.bar_label(bars, [f"{value:.0%}" for value in values], fontsize=8)
        axes.set(xticks=range(1, max(map(len, shares.values())) + 1), xlabel="Draft position", ylim=(0, 1.05))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
        _legend(axes, axes.containers, list(shares))
    return image.getvalue()


def interval_plot(title: str, groups: Sequence[str], heads: Mapping[str, Sequence[Estimate | None]]) -> bytes:
    """Plot a line for each group, with each head's acceptance length and its interval."""
    image = io.BytesIO()
    with _axes(image, "svg", title, max(3.2, 1.2 + 0.16 * len(groups) * (1 + len(heads)))) as axes:
        points = []
        for index, estimates in enumerate(heads.values()):
            places = np.arange(len(groups)) + 0.6 * ((index + 0.5) / len(heads) - 0.5)
            lengths = [(found and found.acceptance.length) or np.nan for found in estimates]
            lows, highs = zip(
                *((found and found.interval) or (np.nan, np.nan) for found in estimates), strict=True
            )
            axes.hlines(places, lows, highs, color=f"C{index}", alpha=0.5, linewidth=2)
            points += axes.plot(lengths, places, "o", color=f"C{index}")
        axes.set_yticks(range(len(groups)), [_truncate_label(group) for group in groups])
        axes.set(ylim=(len(groups) - 0.5, -0.5), xlabel="Acceptance length, with its 95% interval")
        axes.set_xlim(left=1)
        axes.grid(axis="x", alpha=0.3)
        _legend(axes, points, list(heads))
    return image.getvalue()


def round_time_plot(heads: Sequence[HeadResult]) -> bytes:
    times = {head.name: head.round_time for head in heads if head.round_time}
    image = io.BytesIO()
    with _axes(image, "svg", "Time in one round") as axes:
        left = np.zeros(len(times))
        for part, colour in (("draft", "#2a9d8f"), ("verify", "#5b6c8f"), ("rest", "#e9a03b")):
            values = [1000 * getattr(time, part) for time in times.values()]
            axes.barh(range(len(times)), values, 0.5, left=left, color=colour, label=part)
            left += values
        axes.set_yticks(range(len(times)), [_truncate_label(name) for name in times])
        axes.set(xlabel="Milliseconds", ylim=(len(times) - 0.25, -0.75))
        axes.figure.legend(ncols=3, loc="outside lower center")
    return image.getvalue()


def speedup_plot(curves: Mapping[str, Sequence[LoadPoint]]) -> bytes:
    image = io.BytesIO()
    first = next(iter(curves.values()))
    estimated = " (estimate)" if first[0].estimate else ""
    with _axes(image, "svg", f"Speedup under load{estimated}") as axes:
        lines = []
        for curve in curves.values():
            speedups = [point.speedup or np.nan for point in curve]
            sizes = [point.batch_size for point in curve]
            lines += axes.plot(sizes, speedups, "o-")
            if ends := [(found.low, found.high) for point in curve if (found := point.speedup_range)]:
                axes.fill_between(
                    sizes, *np.array(ends).T, color=lines[-1].get_color(), alpha=0.2, linewidth=0
                )
        axes.axhline(1, color=PLAIN_COLOUR, linestyle="--")
        axes.set(xscale="log", xlabel="Batch size", ylabel="Speedup", ylim=(0, 1.1 * axes.get_ylim()[1]))
        axes.set_xticks([point.batch_size for point in first], [str(point.batch_size) for point in first])
        axes.minorticks_off()
        _legend(axes, lines, list(curves))
    return image.getvalue()


def throughput_plot(curves: Mapping[str, Sequence[LoadPoint]]) -> bytes:
    """Plot throughput against each request's time per token. Each point is labelled with its batch size."""
    image = io.BytesIO()
    first = next(iter(curves.values()))
    series = [(name, [(point.batch_size, point.speed) for point in curve]) for name, curve in curves.items()]
    if plain := [(point.batch_size, point.baseline) for point in first if point.baseline]:
        series.append(("without a head", plain))
    estimated = " (estimate)" if first[0].estimate else ""
    with _axes(image, "svg", f"Throughput and time per token{estimated}") as axes:
        lines = []
        for index, (_, points) in enumerate(series):
            waits = [1000 * (speed.seconds_per_token or np.nan) for _, speed in points]
            rates = [speed.tokens_per_second or np.nan for _, speed in points]
            lines += axes.plot(waits, rates, "o-", color=f"C{index}" if index < len(curves) else PLAIN_COLOUR)
            for (size, _), place in zip(points, zip(waits, rates, strict=True), strict=True):
                axes.annotate(str(size), place, (4, -9), textcoords="offset points", fontsize=8)
        axes.set(xlabel="Milliseconds a token, for one request", ylabel="Tokens/s, over all requests")
        axes.set(xlim=(0, None), ylim=(0, None))
        _legend(axes, lines, [name for name, _ in series])
    return image.getvalue()


@contextmanager
def _axes(image: io.BytesIO, image_format: str, title: str, height: float = 3.2) -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")
        figure = Figure((5.4, height), layout="constrained")
        yield figure.add_subplot(title=title)
        figure.savefig(image, format=image_format, dpi=144)


def _legend(axes: Axes, handles: Sequence[Any], names: Sequence[str]) -> None:
    if len(names) > 1:
        axes.figure.legend(
            handles, [_truncate_label(name) for name in names], loc="outside lower center", ncols=2
        )


def _truncate_label(label: str) -> str:
    label = printable(label)
    return label if len(label) <= _LABEL_LENGTH else f"…{label[1 - _LABEL_LENGTH :]}"
