"""Showing a report and writing its files."""

from pathlib import Path

from eagle3_mla.atomic import write_text
from eagle3_mla.console import say
from eagle3_mla.manifest import write_json
from eagle3_mla.serving_eval.report.as_json import report_json
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.report.terminal import print_report


def deliver(report: Report, json_file: Path | None, html_file: Path | None) -> None:
    print_report(report)
    if json_file:
        write_json(json_file, report_json(report))
    if html_file:
        from eagle3_mla.serving_eval.report.page import report_page  # matplotlib is slow to import

        write_text(html_file, report_page(report))
    if json_file or html_file:
        say(f"Report: {' and '.join(str(file) for file in (html_file, json_file) if file)}")
