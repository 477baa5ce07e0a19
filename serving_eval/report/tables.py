"""The report's tables as plain text, for the terminal and the page alike."""

from collections.abc import Callable
from dataclasses import dataclass

from eagle3_mla.serving_eval.report.difference import MIN_CONVERSATIONS, Difference, against_first
from eagle3_mla.serving_eval.report.results import HeadResult, LoadPoint, Report, Speed, Trial

_SHOWN_TRIALS = 6


@dataclass(frozen=True)
class Rows:
    header: list[str]
    sections: list[list[list[str]]]


def summary(report: Report) -> Rows:
    """Return the summary, with a column for each head. A row that no head has a value for is omitted."""

    def section(cells: dict[str, Callable[[HeadResult], object]]) -> list[list[str]]:
        rows = [[label, *(str(cell(head) or "") for head in report.heads)] for label, cell in cells.items()]
        return [row for row in rows if any(row[1:])]

    estimated = " (estimate)" if report.estimate else ""
    baseline = report.baseline
    acceptance = section(
        {
            "Draft": lambda head: head.shape,
            "Input at an image": lambda head: head.image_input,
            f"Acceptance length{estimated}": lambda head: head.overall,
            "Accepted by position": lambda head: " ".join(
                f"{p:.0%}" for p in head.overall.acceptance.by_position
            ),
            "Rounds": lambda head: f"{head.overall.acceptance.rounds:,.0f}",
            "Outside the draft vocabulary": lambda head: _format(head.outside_vocabulary, "{:.1%} of tokens"),
        }
    )
    speed = section(
        {
            "Tokens/s without the head": lambda head: _rate(baseline),
            "Tokens/s with the head": lambda head: _rate(head.speed),
            "Speedup": lambda head: _format(report.speedup(head), "{:.2f}x"),
            "Prefill without the head": lambda head: _prefill(baseline),
            "Prefill with the head": lambda head: _prefill(head.speed),
            "Round": _round_time,
            "Replies that differ from plain": lambda head: (
                head.speed and _format(head.diverged, f"{{}} of {head.speed.prompts} timed")
            ),
        }
    )
    categories = [
        [name, *(str(head.by_category.get(name, "")) for head in report.heads)]
        for name in report.categories()
    ]
    unit = "samples" if report.conditions.source == "features" else "questions"
    modes = [
        [
            f"{mode.capitalize()} ({share:.0%} of {unit})",
            *(str(report.in_mode(h, mode)) for h in report.heads),
        ]
        for mode, share in report.mode_shares().items()
    ]
    images = [
        [name.capitalize(), *(str(head.by_images.get(name, "")) for head in report.heads)]
        for name in report.heads[0].by_images
    ]
    contexts = [
        [f"Context {label}", *(str(head.by_context.get(top, "")) for head in report.heads)]
        for top, label in report.context_labels().items()
    ]
    sections = [acceptance, speed, images, modes, *(rows for rows in (categories, contexts) if len(rows) > 1)]
    return Rows(["", *(head.name for head in report.heads)], [rows for rows in sections if rows])


def paired(report: Report, head: HeadResult) -> Rows | None:
    """Return the head's acceptance against that of the report's first head, on the same text."""
    if (found := against_first(report, head)) is None:
        return None

    def row(label: str, each: Difference, style: str = ".3f") -> list[str]:
        too_few = f"needs {MIN_CONVERSATIONS} conversations"
        return [label, each.describe(style), each.verdict if each.interval else too_few]

    categories = [row(name, each) for name, each in found.by_source.items()]
    positions = [row(f"Position {n}", each, ".1%") for n, each in enumerate(found.by_position, 1)]
    overall = [row("Acceptance length", found.overall)]
    images = [row(name.capitalize(), each) for name, each in found.by_images.items()]
    sections = [overall, *(rows for rows in (images, categories) if len(rows) > 1), positions]
    return Rows([f"{head.name} less {report.heads[0].name}", "Paired (95% interval)", "Verdict"], sections)


def load_curve(head: HeadResult) -> Rows | None:
    """Return the table of the load curve, or None if it would add nothing to the summary."""
    curve = head.load_curve
    if not (len(curve) > 1 or any(point.trials or point.estimate for point in curve)):
        return None
    header = ["Batch size", "Tokens/s (plain→head)", "ms/token (plain→head)"]
    header.append("Speedup (estimate)" if curve[0].estimate else "Speedup")
    if head.trials:
        header.append("Best")

    def row(point: LoadPoint) -> list[str]:
        speeds = point.baseline, point.speed
        rates, waits = (" → ".join(cell(speed) or "?" for speed in speeds) for cell in (_rate, _wait))
        best = str(point.shape) if point.pays else "no speculation"
        return [str(point.batch_size), rates, waits, _speedup(point), best][: len(header)]

    return Rows(header, [list(map(row, curve))])


def trials(point: LoadPoint) -> Rows:
    """Return the best shapes, and plain decoding in its place among them."""
    shown = point.trials[:_SHOWN_TRIALS]
    rows = [
        [
            str(trial.shape),
            f"{trial.acceptance_length:.2f}",
            f"{1000 * trial.round_seconds:.2f} ms",
            _speedup(trial),
            _format(trial.measured_speedup, "{:.2f}x"),
        ]
        for trial in shown
    ]
    ahead = sum(
        (trial.speedup if point.estimate else trial.measured_speedup or 0) > point.break_even
        for trial in shown
    )
    rows.insert(ahead, ["no speculation", "1.00", "", "1.00x", "1.00x"])
    header = [f"Batch size {point.batch_size}", "Acceptance", "Round"]
    header += ["Estimated"] if point.estimate else ["Predicted", "Measured"]
    return Rows(header, [[row[: len(header)] for row in rows]])


def _format(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def _speedup(found: LoadPoint | Trial) -> str:
    return found.speedup_range.as_speedup() if found.speedup_range else _format(found.speedup, "{:.2f}x")


def _rate(speed: Speed | None) -> str:
    return _format(speed.tokens_per_second if speed else None, "{:,.1f}")


def _wait(speed: Speed | None) -> str:
    seconds = speed.seconds_per_token if speed else None
    return _format(seconds and 1000 * seconds, "{:,.1f}")


def _prefill(speed: Speed | None) -> str:
    return f"{1000 * speed.prefill_seconds / speed.prompts:,.0f} ms a prompt" if speed else ""


def _round_time(head: HeadResult) -> str:
    time = head.round_time
    if time is None:
        return ""
    shares = f"draft {time.draft / time.total:.0%}, verify {time.verify / time.total:.0%}"
    return f"{1000 * time.total:.1f} ms: {shares}, rest {time.rest / time.total:.1%}"
