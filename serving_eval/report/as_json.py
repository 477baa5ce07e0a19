"""The report as JSON. The first head's results are repeated at the top level."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

from eagle3_mla.acceptance import Acceptance
from eagle3_mla.model.storage.checksums.head import head_checksum
from eagle3_mla.recipe.run_record import hub_name
from eagle3_mla.serving_eval.report.difference import against_first
from eagle3_mla.serving_eval.report.results import Conditions, Estimate, HeadResult, LoadPoint, Report, Speed

FORMAT = "eagle3-mla report"
VERSION = 1


def report_json(report: Report) -> dict[str, Any]:
    heads = [_head(report, head) for head in report.heads]
    return {
        "format": FORMAT,
        "version": VERSION,
        "conditions": asdict(report.conditions),
        "prompts_on_hub": _on_hub(report.conditions),
        "target_fingerprint": report.target_fingerprint,
        "estimate": report.estimate,
        "foreign_sources": list(report.foreign_sources),
        "notes": report.notes,
        "baseline": _speed(report.baseline),
        **heads[0],
        "heads": heads,
    }


def _on_hub(conditions: Conditions) -> bool:
    """Return whether the prompts are a data set on the Hub.

    A relative path can look like a Hub name, and only in the working folder can the two be told apart.
    """
    return conditions.source != "features" and hub_name(conditions.prompts) is not None


def _head(report: Report, head: HeadResult) -> dict[str, Any]:
    labels = report.context_labels()
    paired = against_first(report, head)
    is_at_hand = report.conditions.source != "server" and Path(head.name).expanduser().is_dir()
    return {
        "draft": head.name,
        "digest": head_checksum(head.name) if is_at_hand else None,
        "trained_on": report.trained_on.get(head.name),
        "shape": head.shape and asdict(head.shape),
        "image_input": head.image_input,
        **_estimate(head.overall),
        "acceptance_by_category": {name: _estimate(found) for name, found in head.by_category.items()},
        "acceptance_by_mode": {
            mode: {"share": share, **_estimate(report.in_mode(head, mode))}
            for mode, share in report.mode_shares().items()
        },
        "acceptance_by_images": {name: _estimate(found) for name, found in head.by_images.items()},
        "acceptance_by_context": {labels[top]: _estimate(found) for top, found in head.by_context.items()},
        "outside_vocabulary": head.outside_vocabulary,
        "against_first": paired and asdict(paired),
        "speedup": report.speedup(head),
        "by_batch_size": list(map(_load_point, head.load_curve)),
        "turn_off_above": head.turn_off_above,
        "speculative": _speed(head.speed),
        "diverged": head.diverged,
        "round_seconds": head.round_time and asdict(head.round_time),
        "tuning": [asdict(trial) for trial in head.trials],
        "advice": head.advice,
        "commands": head.commands,
        "outputs": head.outputs,
        # vLLM counts the rounds of a whole batch, and not those of each question.
        "rounds_by_question": None if report.conditions.source == "server" else _rounds_by_question(head),
    }


def _rounds_by_question(head: HeadResult) -> list[dict[str, Any]]:
    """Return each question's rounds, from which a user can pair the heads of two reports."""
    totals: dict[tuple[int, bool], Acceptance] = {}
    for part in head.by_question:
        key = part.question, part.with_images
        totals[key] = totals[key] + part.acceptance if key in totals else part.acceptance
    return [
        {"question": question, "with_images": with_images, "rounds_by_gain": total.rounds_by_gain}
        for (question, with_images), total in totals.items()
    ]


def _estimate(estimate: Estimate) -> dict[str, Any]:
    return {
        "acceptance_length": estimate.acceptance.length,
        "acceptance_interval": estimate.interval,
        "acceptance_by_position": estimate.acceptance.by_position,
        "rounds": estimate.acceptance.rounds,
        "tokens": estimate.acceptance.tokens,
    }


def _load_point(point: LoadPoint) -> dict[str, Any]:
    return {
        "batch_size": point.batch_size,
        "speedup": point.speedup,
        "estimate": point.estimate,
        "speedup_range": point.speedup_range and asdict(point.speedup_range),
        "speculate": None if point.speedup is None else point.pays,
        "shape": point.shape and asdict(point.shape),
        "baseline": _speed(point.baseline),
        "speculative": _speed(point.speed),
        "tuning": [asdict(trial) for trial in point.trials],
    }


def _speed(speed: Speed | None) -> dict[str, Any] | None:
    if speed is None:
        return None
    rates = {"tokens_per_second": speed.tokens_per_second, "seconds_per_token": speed.seconds_per_token}
    return asdict(speed) | rates
