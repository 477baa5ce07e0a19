"""The report as one self-contained HTML page."""

import base64
from pathlib import Path

import jinja2

from eagle3_mla.serving_eval.report.plots import (
    interval_plot,
    position_plot,
    round_time_plot,
    speedup_plot,
    throughput_plot,
)
from eagle3_mla.serving_eval.report.results import Report
from eagle3_mla.serving_eval.report.tables import load_curve, paired, summary, trials


def report_page(report: Report) -> str:
    source = Path(__file__).with_name("page.html.jinja").read_text(encoding="utf-8")
    template = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined).from_string(source)
    plots = {title: base64.b64encode(image).decode() for title, image in _plots(report).items()}
    tables = {"summary": summary, "paired": paired, "load_curve": load_curve, "trials": trials}
    return template.render(report=report, plots=plots, **tables)


def _plots(report: Report) -> dict[str, bytes]:
    heads = [head for head in report.heads if head.overall.acceptance.by_position]
    if not heads:
        return {}
    plots = {}
    curves = {head.name: head.load_curve for head in heads if len(head.load_curve) > 1}
    if any(point.speedup for curve in curves.values() for point in curve):
        plots["Speedup by batch size"] = speedup_plot(curves)
    if curves:
        plots["Throughput and time per token"] = throughput_plot(curves)
    shares = {head.name: head.overall.acceptance.by_position for head in heads}
    plots["Acceptance by position"] = position_plot(shares)
    if any(head.round_time for head in heads):
        plots["Time in one round"] = round_time_plot(heads)
    if len(kinds := list(heads[0].by_images)) > 1:
        by_images = {head.name: [head.by_images.get(name) for name in kinds] for head in heads}
        plots["Acceptance with and without images"] = interval_plot("By images", kinds, by_images)
    categories = report.categories()
    contexts = report.context_labels()
    by_category = {head.name: [head.by_category.get(name) for name in categories] for head in heads}
    if len(categories) > 1:
        plots["Acceptance by category"] = interval_plot("By category", categories, by_category)
    by_context = {head.name: [head.by_context.get(top) for top in contexts] for head in heads}
    if len(contexts) > 1:
        labels = list(contexts.values())
        plots["Acceptance by context"] = interval_plot("By tokens of context", labels, by_context)
    return plots
