"""What the records of a head's run say: the text that it was trained and chosen on, and its settings."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.run_record import find_origin, runs_behind
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.serving_eval.evaluate.conversations import Prompt, prompts_in


def trained_on(head: str, evaluated: Sequence[Sequence[Prompt]]) -> set[int] | None:
    """The evaluation samples with a prompt that the head, or one that it started from, was trained on.

    None if the tokens of no such run are at hand.
    """
    stores = [store for run in runs_behind(head) if (store := _tokens_of(run))]
    wanted, seen = {prompt for prompts in evaluated for prompt in prompts}, set()
    for store in stores:
        for sample in store["train"]:
            seen |= wanted.intersection(prompts_in(sample))
    return (
        {index for index, prompts in enumerate(evaluated) if not seen.isdisjoint(prompts)} if stores else None
    )


def runs_since(baseline: str, candidate: str) -> list[Path]:
    """Return the candidate's own run and those before it that are not behind the baseline, if at hand."""
    common = {run.resolve() for run in runs_behind(baseline)}
    runs = list(runs_behind(candidate))
    return [run for run in runs if run.is_dir() and (run is runs[0] or run.resolve() not in common)]


def has_tokens(run: Path) -> bool:
    return _tokens_of(run) is not None


def checkpoints_tried(run: Path, evaluated: Sequence[Sequence[Prompt]]) -> int | None:
    """Count the checkpoints among which the run chose its best on any of these samples. None if unknown."""
    if tokens := _tokens_of(run):
        wanted = {prompt for prompts in evaluated for prompt in prompts}
        if all(wanted.isdisjoint(prompts_in(sample)) for sample in tokens["held_out"]):
            return 0
    metrics = RunFolder(run).metrics_file
    steps = set()
    for text in metrics.read_bytes().splitlines() if metrics.is_file() else ():
        with suppress(ValueError, KeyError, TypeError):  # a line that a kill cut short
            line = json.loads(text)
            if "acceptance_length" in line:
                steps.add(line["step"])
    return len(steps - {0}) or None  # step 0 is the starting head


def _tokens_of(run: Path) -> TokenStore | None:
    with suppress(UserError):  # they may have been deleted
        return TokenStore(RunFolder(run).tokens_dir)
    return None


def changed_settings(baseline: str, candidate: str) -> dict[str, tuple[Any, Any]] | None:
    """Each recipe key with another value, and the two values. None unless both recipes are known."""
    one, other = find_origin(baseline), find_origin(candidate)
    if not (one and one.recipe and other and other.recipe):
        return None
    before, after = dict(_flat(one.recipe)), dict(_flat(other.recipe))
    if one.inputs and other.inputs:  # a run of the first release has recorded no paths
        before, after = before | dict(_flat(one.inputs)), after | dict(_flat(other.inputs))
    keys = sorted(before.keys() | after.keys())
    return {key: (before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)}


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
