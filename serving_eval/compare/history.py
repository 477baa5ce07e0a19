"""What the records of a head's run say: the text that it was chosen on, and its settings."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from eagle3_mla.data.lineage import tokens_of
from eagle3_mla.model.storage.checksums.checkpoint import trained_tokens
from eagle3_mla.recipe.run_record import Origin, find_origin
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.serving_eval.evaluate.conversations import Prompt, prompts_in


def checkpoints_tried(run: Path, origin: Origin, evaluated: Sequence[Sequence[Prompt]]) -> int | None:
    """Count the checkpoints among which the run chose its best on any of these samples. None if unknown."""
    if tokens := tokens_of(run):
        wanted = {prompt for prompts in evaluated for prompt in prompts}
        if all(wanted.isdisjoint(prompts_in(sample)) for sample in tokens["held_out"]):
            return 0
    lengths = held_out_lengths(run) or origin.held_out_lengths or {}
    return len(lengths.keys() - {"0"}) or None  # step 0 is the starting head


def held_out_lengths(run: Path) -> dict[str, float]:
    """Return the acceptance length that the run measured at each step, as far as its metrics are at hand."""
    metrics = RunFolder(run).metrics_file
    lengths = {}
    for text in metrics.read_bytes().splitlines() if metrics.is_file() else ():
        with suppress(ValueError, KeyError, TypeError):  # a line of training, or one that a kill cut short
            line = json.loads(text)
            lengths[str(line["step"])] = float(line["acceptance_length"])
    return lengths


def has_replaced_run(head: str) -> bool:
    """Return whether the head is an export, and its run's folder now holds a run on other tokens."""
    origin = find_origin(head)
    if not (origin and origin.run and origin.tokens):
        return False
    trained = trained_tokens(RunFolder(origin.run).checkpoints_dir)
    return bool(trained) and trained[0] != origin.tokens


def changed_settings(baseline: str, candidate: str) -> dict[str, tuple[Any, Any]] | None:
    """Return the two values of each recipe key that differs, or None unless both recipes are known."""
    one = find_origin(baseline)
    other = find_origin(candidate)
    if not (one and one.recipe and other and other.recipe):
        return None
    before = dict(_flatten(one.recipe))
    after = dict(_flatten(other.recipe))
    for settings, origin in ((before, one), (after, other)):
        if "capture.dir" in settings and one.features and other.features:  # the recipe withholds the path
            settings["capture.dir"] = str(origin.features)
    if one.inputs and other.inputs:  # a run of the first release has recorded no paths
        before = before | dict(_flatten(one.inputs))
        after = after | dict(_flatten(other.inputs))
    keys = sorted(before.keys() | after.keys())
    return {key: (before.get(key), after.get(key)) for key in keys if before.get(key) != after.get(key)}


def _flatten(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
