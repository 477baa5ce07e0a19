"""The report's tables as plain text, for the terminal and the page alike."""

from collections.abc import Callable
from dataclasses import dataclass

from eagle3_mla.serving_eval.report.results import HeadResult, Report, Speed

_SHOWN_TRIALS = 8


@dataclass(frozen=True)
class Rows:
    header: list[str]
    sections: list[list[list[str]]]


def summary(report: Report) -> Rows:
    """A column for each head. A row that no head has a value for is left out."""

    def section(cells: dict[str, Callable[[HeadResult], object]]) -> list[list[str]]:
        rows = [[label, *(str(cell(head) or "") for head in report.heads)] for label, cell in cells.items()]
        return [row for row in rows if any(row[1:])]

    estimated = " (estimate)" if report.estimate else ""
    baseline = report.baseline
    acceptance = section(
        {
            "Draft": lambda head: head.shape,
            f"Acceptance length{estimated}": lambda head: head.overall,
            "Accepted by position": lambda head: " ".join(
                f"{p:.0%}" for p in head.overall.acceptance.by_position
            ),
            "Rounds": lambda head: f"{head.overall.acceptance.rounds:,}",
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
    contexts = [
        [f"Context {label}", *(str(head.by_context.get(top, "")) for head in report.heads)]
        for top, label in report.context_labels().items()
    ]
    sections = [acceptance, speed, *(rows for rows in (categories, contexts) if len(rows) > 1)]
    return Rows(["", *(head.name for head in report.heads)], [rows for rows in sections if rows])


def trials(head: HeadResult) -> Rows:
    rows = [
        [str(t.shape), f"{t.acceptance_length:.2f}", f"{1000 * t.round_seconds:.2f} ms", f"{t.speedup:.2f}x"]
        for t in head.trials[:_SHOWN_TRIALS]
    ]
    return Rows([f"Best of {len(head.trials)} shapes", "Acceptance", "Round", "Predicted speedup"], [rows])


def _format(value: float | None, template: str) -> str:
    return "" if value is None else template.format(value)


def _rate(speed: Speed | None) -> str:
    return _format(speed.tokens_per_second if speed else None, "{:,.1f}")


def _prefill(speed: Speed | None) -> str:
    return f"{1000 * speed.prefill_seconds / speed.prompts:,.0f} ms a prompt" if speed else ""


def _round_time(head: HeadResult) -> str:
    time = head.round_time
    if time is None:
        return ""
    shares = f"draft {time.draft / time.total:.0%}, verify {time.verify / time.total:.0%}"
    return f"{1000 * time.total:.1f} ms: {shares}, rest {time.rest / time.total:.1%}"
