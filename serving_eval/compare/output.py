"""A comparison in the terminal."""

import json

from eagle3_mla.console import say, show, warn
from eagle3_mla.recipe.run_record import WITHHELD
from eagle3_mla.serving_eval.compare.comparison import Candidate, Comparison
from eagle3_mla.serving_eval.report.difference import Difference
from eagle3_mla.serving_eval.report.tables import Rows
from eagle3_mla.serving_eval.report.terminal import table

_VERDICTS = {
    "better": "is better than",
    "worse": "is worse than",
    "mixed": "is better in part, but on some of the text worse than",
    "unclear": "is not shown to be better or worse than",
}


def print_comparison(comparison: Comparison) -> None:
    say(f"\n{comparison.conditions.target}: {comparison.conditions}")
    for candidate in comparison.candidates:
        say(f"\nA is {comparison.baseline}, and B is {candidate.head}.")
        show(table(_figures(candidate, comparison.estimate)))
        if candidate.settings:
            rows = [[key, *(_setting(value) for value in pair)] for key, pair in candidate.settings.items()]
            show(table(Rows(["Setting", "A", "B"], [rows])))
        else:
            say(
                "Their recipes are not both known."
                if candidate.settings is None
                else "The recipes are equal."
            )
    say("")
    for note in comparison.notes:
        say(note)
    for warning in comparison.warnings:
        warn(warning)
    for candidate in comparison.candidates:
        say(describe_verdict(candidate, comparison))
    if len(comparison.candidates) > 1:
        say(f"The head to serve is {comparison.best}.")


def describe_verdict(candidate: Candidate, comparison: Comparison) -> str:
    basis = ", by an estimate on the stored text" if comparison.estimate else ""
    if left_out := [name for name in comparison.foreign_sources if name not in candidate.by_source]:
        basis += f", without {' and '.join(left_out)}, whose replies are not the target's own"
    return f"{candidate.head} {_VERDICTS[candidate.verdict]} {comparison.baseline}{basis}."


def _figures(candidate: Candidate, estimate: bool) -> Rows:
    overall = [_row("Length (estimate)" if estimate else "Acceptance length", candidate.overall)]
    images, sources = (
        [_row(f"{name} ({found.conversations:,} conversations)", found) for name, found in parts.items()]
        for parts in (candidate.by_images, candidate.by_source)
    )
    positions = [_row(f"Position {n}", found, ".1%") for n, found in enumerate(candidate.by_position, 1)]
    sections = [overall, *(rows for rows in (images, sources) if len(rows) > 1), positions]
    return Rows([f"Chain of {len(positions)}", "A", "B", "B - A (95% interval)", "B is"], sections)


def _row(label: str, found: Difference, style: str = ".3f") -> list[str]:
    return [
        label,
        f"{found.baseline:{style}}",
        f"{found.candidate:{style}}",
        found.describe(style),
        found.verdict,
    ]


def _setting(value: object) -> str:
    if value is None:
        return "(not set)"
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.replace(WITHHELD, "(not recorded)")
