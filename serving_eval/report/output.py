"""Showing a report and writing its files."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from eagle3_mla.atomic import write_text
from eagle3_mla.console import say
from eagle3_mla.manifest import write_json
from eagle3_mla.serving_eval.report.as_json import report_json
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.report.terminal import print_report


def output_report(
    report: Report, json_file: Path | None, html_file: Path | None, gate: Mapping[str, Any] | None = None
) -> None:
    """Print the report and write its files. `gate` is the decision on whether a run's head may ship."""
    report.notes[:0] = [
        f"{head} has trained on {count:,} of these questions, so it scores too well."
        for head, count in report.trained_on.items()
        if count
    ]
    report.notes[:0] = _gate_notes(gate) if gate else _history_notes(report)
    print_report(report)
    if json_file:
        write_json(json_file, report_json(report) | ({"gate": gate} if gate else {}))
    if html_file:
        from eagle3_mla.serving_eval.report.page import report_page  # matplotlib is slow to import

        write_text(html_file, report_page(report))
    if json_file or html_file:
        say(f"Report: {' and '.join(str(file) for file in (html_file, json_file) if file)}")


def _gate_notes(gate: Mapping[str, Any]) -> list[str]:
    notes = [f"Not fit to ship: {objection}" for objection in gate["objections"]]
    if gate["verdict"] == "better":
        notes.append("On the stored held-out replies, the head is better than the one that it started from.")
    return notes


def _history_notes(report: Report) -> list[str]:
    if report.conditions.source == "server":  # which does not say what head it runs
        return []
    from eagle3_mla.serving_eval.report.capture_problem import recorded_capture_problem  # it imports torch

    problems = {head.name: recorded_capture_problem(head.name) for head in report.heads}
    return [f"{name}: {problem}" for name, problem in problems.items() if problem]
