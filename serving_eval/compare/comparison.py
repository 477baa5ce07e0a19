"""From an evaluation of several heads to a verdict on each, against the first."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from eagle3_mla.errors import UserError
from eagle3_mla.serving_eval.compare.difference import FEWEST_SAMPLES, Difference, Differences, differences
from eagle3_mla.serving_eval.compare.history import Prompt, changed_settings, trained_on
from eagle3_mla.serving_eval.report.results import Conditions, HeadResult, Report

Verdict = Literal["better", "mixed", "unclear", "worse"]
EXIT_STATUS: dict[Verdict, int] = {
    "better": 0,
    "mixed": 3,
    "unclear": 3,
    "worse": 1,
}  # best first; 2 is taken


@dataclass(frozen=True)
class Candidate:
    head: str
    verdict: Verdict
    overall: Difference
    by_source: dict[str, Difference]
    by_position: list[Difference]
    settings: dict[str, tuple[Any, Any]] | None  # the baseline's value and its own, if both recipes are known


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict  # of the candidate that did best
    best: str  # the head to serve: the best of the candidates that are better, or else the baseline
    baseline: str
    candidates: list[Candidate]
    trained_on: dict[str, int | None]  # evaluation samples that each head has seen; None without its run
    conditions: Conditions
    estimate: bool
    warnings: list[str]
    notes: list[str]

    @property
    def exit_status(self) -> int:
        return EXIT_STATUS[self.verdict]

    def as_json(self) -> dict[str, Any]:
        return {"format": "eagle3-mla comparison", "version": 1, **asdict(self)}


def compare_heads(
    report: Report, evaluated: Sequence[Sequence[Prompt]], cautions: Sequence[str] = ()
) -> Comparison:
    """`evaluated` holds the prompts of each sample in the report. `cautions` become warnings."""
    baseline, *others = report.heads
    candidates = [_candidate(baseline, other) for other in others]
    leader = min(candidates, key=lambda c: (list(EXIT_STATUS).index(c.verdict), -c.overall.difference))
    seen = {head.name: trained_on(head.name, evaluated) for head in report.heads}
    warnings = list(cautions)
    warnings += [
        f"{name} has trained on {count:,} of the {len(evaluated):,} samples here, so it scores too well."
        for name, count in seen.items()
        if count
    ]
    notes = list(report.notes)
    if unknown := [name for name, count in seen.items() if count is None]:
        notes.append(f"No run is at hand to show whether {' or '.join(unknown)} has trained on this text.")
    if few := [name for name, found in leader.by_source.items() if found.interval is None]:
        warnings.append(f"Fewer than {FEWEST_SAMPLES} samples prove nothing about {' or '.join(few)}.")
    best = leader.head if leader.verdict == "better" else baseline.name
    return Comparison(
        leader.verdict,
        best,
        baseline.name,
        candidates,
        seen,
        report.conditions,
        report.estimate,
        warnings,
        notes,
    )


def _candidate(baseline: HeadResult, result: HeadResult) -> Candidate:
    if (found := differences(baseline, result)) is None:
        raise UserError("Every reply ended with its first token, so there is no round to compare.")
    settings = changed_settings(baseline.name, result.name)
    return Candidate(
        result.name, _verdict(found), found.overall, found.by_source, found.by_position, settings
    )


def _verdict(found: Differences) -> Verdict:
    """A gain on the whole does not make up for a loss on some source."""
    verdicts = {each.verdict for each in (found.overall, *found.by_source.values())}
    if "worse" in verdicts:
        return "mixed" if "better" in verdicts and found.overall.verdict != "worse" else "worse"
    return found.overall.verdict
