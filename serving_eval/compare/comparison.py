"""From an evaluation of several heads to a verdict on each, against the first."""

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal, get_args

from eagle3_mla.data.lineage import Lineage, tokens_of
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.compare.history import (
    changed_settings,
    checkpoints_tried,
    has_replaced_run,
)
from eagle3_mla.serving_eval.evaluate.conversations import Prompt, conversations
from eagle3_mla.serving_eval.report.capture_problem import recorded_capture_problem
from eagle3_mla.serving_eval.report.difference import (
    MIN_CONVERSATIONS,
    Difference,
    Differences,
    Group,
    differences,
)
from eagle3_mla.serving_eval.report.results import Conditions, HeadResult, Report

Verdict = Literal["better", "mixed", "unclear", "worse"]
_BEST_FIRST: tuple[Verdict, ...] = get_args(Verdict)
# A fall by more than this share on a part of the text stands against `better`, even if it may be chance.
_MAX_UNPROVEN_DROP = 0.05
_FOREIGN_TEXT = (
    "The stored replies are not the target's own, so they cannot rank heads. "
    "`eagle3-mla compare --prompts FILE` decodes instead, and data.regenerate replaces the replies."
)


@dataclass(frozen=True)
class Candidate:
    head: str
    verdict: Verdict
    overall: Difference
    by_source: dict[str, Difference]
    by_position: list[Difference]
    by_images: dict[str, Difference]  # with images and without; empty if no sample has one
    settings: dict[str, tuple[Any, Any]] | None  # the baseline's value and its own, if both recipes are known
    tries: int  # the checkpoints and heads among which it was chosen on these samples
    lowest_gain: float | None  # the lower end of the overall interval, allowing for those tries
    doubts: list[str]  # why a difference on the whole is only `unclear`


@dataclass(frozen=True)
class Comparison:
    verdict: Verdict  # of the candidate that did best
    best: str  # the head to serve: the best of the candidates that are better, or else the baseline
    baseline: str
    candidates: list[Candidate]
    trained_on: dict[str, int | None]  # evaluation samples that each head has seen; None without its run
    image_inputs: dict[str, ImageInput]  # of the heads that read an image's positions
    conditions: Conditions
    estimate: bool
    warnings: list[str]
    notes: list[str]
    foreign_sources: list[str]  # their stored replies are not the target's own, and decide no verdict

    @property
    def exit_status(self) -> int:
        """The exit status: 0 if every candidate is better, 1 if all are worse, and otherwise 3."""
        verdicts = {candidate.verdict for candidate in self.candidates}
        return 0 if verdicts == {"better"} else 1 if verdicts == {"worse"} else 3

    def as_json(self) -> dict[str, Any]:
        return {"format": "eagle3-mla comparison", "version": 1, **asdict(self)}


@dataclass(frozen=True)
class _Evidence:
    """What is known of the samples, for every candidate."""

    prompts: Sequence[Sequence[Prompt]]
    groups: Mapping[int, Group]
    sources: Collection[str]  # each must have enough conversations
    seen: Mapping[str, set[int]]  # the samples that each head trained on
    checked: Collection[Path]  # the runs whose training samples a feature store has on record
    candidates: int
    foreign: Collection[str]  # the sources whose replies are not the target's own


def compare_heads(
    report: Report,
    evaluated: Mapping[int, Sequence[Prompt]],
    known: Mapping[str, set[int]] | None = None,
    sources: Collection[str] = (),
    checked: Collection[Path] = (),
) -> Comparison:
    """Give each head of the report a verdict against the first.

    `evaluated` has the prompts of each sample in the report, and `known` some that heads trained on.
    `known` is complete for the `checked` runs. `sources` must be judged even if no sample is from them.
    """
    baseline, *others = report.heads
    numbers = list(evaluated)
    prompts = list(evaluated.values())
    numbered = [(number, prompt) for number in numbers for prompt in evaluated[number]]
    seen = dict(known or {})
    for head in report.heads:
        if (found := Lineage(head.name).trained_on_prompts([prompt for _, prompt in numbered])) is not None:
            trained = {number for number, _ in itertools.compress(numbered, found)}
            seen[head.name] = seen.get(head.name, set()) | trained
    reported = [report.conversations.get(number, number) for number in numbers]
    conversation = dict(zip(numbers, conversations(prompts, reported), strict=True))
    groups = {part.question: (part.category, conversation[part.question]) for part in baseline.by_question}

    warnings = [
        f"{name} has trained on {len(samples):,} of the {len(evaluated):,} samples here."
        for name, samples in seen.items()
        if samples
    ]
    sources = {*sources, *(source for source, _ in groups.values())}
    foreign = list(report.foreign_sources)
    if own := {sample: group for sample, group in groups.items() if group[0] not in foreign}:
        groups = own
        sources = {*sources} - {*foreign}
        warnings += [f"{name} is left out, since its replies are not the target's own." for name in foreign]
    evidence = _Evidence(prompts, groups, sources, seen, checked, len(others), foreign)
    candidates = [_candidate(baseline, other, evidence, warnings) for other in others]
    leader = min(candidates, key=lambda c: (_BEST_FIRST.index(c.verdict), -c.overall.difference))
    notes = list(report.notes)
    if unknown := [head.name for head in report.heads if head.name not in seen]:
        notes.append(f"No run is at hand to show whether {' or '.join(unknown)} has trained on this text.")
    return Comparison(
        verdict=leader.verdict,
        best=leader.head if leader.verdict == "better" else baseline.name,
        baseline=baseline.name,
        candidates=candidates,
        trained_on={head.name: len(seen[head.name]) if head.name in seen else None for head in report.heads},
        image_inputs={head.name: head.image_input for head in report.heads if head.image_input},
        conditions=report.conditions,
        estimate=report.estimate,
        warnings=list(dict.fromkeys(warnings)),
        notes=notes,
        foreign_sources=foreign,
    )


def _candidate(
    baseline: HeadResult, result: HeadResult, evidence: _Evidence, warnings: list[str]
) -> Candidate:
    used, favoured = _fair_samples(baseline.name, result.name, evidence, warnings)
    if (found := differences(baseline, result, used)) is None:
        raise UserError("Every reply ended with its first token, so there is no round to compare.")
    found = found.without_verdicts(evidence.foreign)
    runs = Lineage(result.name).runs_since(Lineage(baseline.name))
    tried = {run: checkpoints_tried(run, origin, evidence.prompts) for run, origin in runs.items()}
    tries = evidence.candidates * max(sum(filter(None, tried.values())), 1)
    lowest_gain = found.overall.lowest_gain(tries)

    verdict = _verdict(found)
    too_few = list(_too_few(found, evidence.sources))
    doubts = [] if found.by_source.keys().isdisjoint(evidence.foreign) else [_FOREIGN_TEXT]
    if verdict == "better":
        doubts = [*too_few, *_unproven_drops(result.name, found)]
        if problem := recorded_capture_problem(result.name):
            doubts.append(f"{result.name}: {problem}")
        if has_replaced_run(result.name):
            doubts.append(
                f"The folder of the run behind {result.name} now holds a run on other tokens, so nothing "
                "shows whether the head trained on this text."
            )
        if favoured:
            doubts.append(f"{result.name} is measured on samples that it trained on.")
        if lowest_gain is None or lowest_gain <= 0:
            doubts.append(
                f"{result.name} was chosen among {tries} checkpoints or heads on these same samples, and the "
                "best of so many may gain as much by chance. Other text, or more, can decide it."
            )
        for run in runs:
            if run not in evidence.checked and not run.is_dir():
                doubts.append(
                    f"The run {run}, which trained {result.name}, is not at hand, so it may have trained on "
                    "this text. Compare with that run's folder, or on its own held-out --features."
                )
            elif run not in evidence.checked and not tokens_of(run):
                doubts.append(
                    f"The tokens of {run} are gone or replaced, so it may have trained on this text. "
                    "`eagle3-mla prepare` on the recipe that trained it writes them again."
                )
            elif tried[run] is None:
                doubts.append(
                    f"{run} has no metrics.jsonl to say among how many checkpoints it chose on "
                    "these samples. Compare on other text."
                )
    warnings += [*too_few, *_too_few_by_images(found), *doubts]
    return Candidate(
        head=result.name,
        verdict="unclear" if doubts else verdict,
        overall=found.overall,
        by_source=found.by_source,
        by_position=found.by_position,
        by_images=found.by_images,
        settings=changed_settings(baseline.name, result.name),
        tries=tries,
        lowest_gain=lowest_gain,
        doubts=doubts,
    )


def _fair_samples(
    baseline: str, candidate: str, evidence: _Evidence, warnings: list[str]
) -> tuple[dict[int, Group], bool]:
    """Leave out the samples that either head trained on, unless too little of their source would remain.

    Also returns whether any remain that the candidate trained on.
    """
    groups = evidence.groups
    own = evidence.seen.get(candidate, set())
    either = own | evidence.seen.get(baseline, set())
    used = dict(groups)
    favoured = False
    for source in sorted(evidence.sources):
        samples = {sample for sample, group in groups.items() if group[0] == source}
        if not (trained := samples & either):
            continue
        if len({groups[sample] for sample in samples - trained}) >= MIN_CONVERSATIONS:
            used = {sample: group for sample, group in used.items() if sample not in trained}
            warnings.append(f"{len(trained):,} samples of {source} are left out for that reason.")
        else:
            favoured |= bool(trained & own)
            warnings.append(
                f"Too few others remain of {source}, so they count, and favour the head that saw them."
            )
    return used, favoured


def _too_few(found: Differences, sources: Collection[str]) -> Iterator[str]:
    counts = {name: found.by_source[name].conversations if name in found.by_source else 0 for name in sources}
    if few := [f"{name} ({count})" for name, count in sorted(counts.items()) if count < MIN_CONVERSATIONS]:
        yield (
            f"Fewer than {MIN_CONVERSATIONS} conversations prove nothing about {' or '.join(few)}, so no "
            "head is called better. Compare on more text of each source."
        )


def _too_few_by_images(found: Differences) -> Iterator[str]:
    """Warn, but leave the verdict: a user chooses the sources, and cannot choose how rare images are."""
    for name, each in found.by_images.items():
        if each.conversations < MIN_CONVERSATIONS <= found.overall.conversations:
            yield (
                f"Fewer than {MIN_CONVERSATIONS} conversations prove nothing about prompts {name} "
                f"({each.conversations}). If those matter, compare on more of them."
            )


def _parts(found: Differences) -> list[tuple[str, Difference]]:
    """Return the parts of the text on which a head must not lose, by name."""
    kinds = found.by_images.items() if len(found.by_images) > 1 else ()
    return [*found.by_source.items(), *((f"prompts {name}", each) for name, each in kinds)]


def _unproven_drops(head: str, found: Differences) -> Iterator[str]:
    for name, each in _parts(found):
        if each.difference < -_MAX_UNPROVEN_DROP * each.baseline:
            yield (
                f"On {name}, {head} fell from {each.baseline:.3f} to {each.candidate:.3f}, and there are too "
                "few conversations to say whether that is chance."
            )


def _verdict(found: Differences) -> Verdict:
    """Return the verdict. A gain on the whole does not make up for a loss on some part of the text."""
    verdicts = {found.overall.verdict, *(each.verdict for _, each in _parts(found))}
    if "worse" in verdicts:
        return "mixed" if "better" in verdicts and found.overall.verdict != "worse" else "worse"
    return found.overall.verdict
