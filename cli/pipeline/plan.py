"""Planning a recipe, for the command and the Python interface alike."""

import math
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from eagle3_mla.data.capture.stage import check_capture, check_unopened_weights
from eagle3_mla.errors import UserError
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.plan.advice import Advice, Changes, advise
from eagle3_mla.train.plan.data_size import expected_data
from eagle3_mla.train.plan.hardware import Hardware
from eagle3_mla.train.plan.hours import Hours
from eagle3_mla.train.plan.needs import Plan
from eagle3_mla.train.plan.report import notes, overrides, report
from eagle3_mla.train.plan.shortfalls import shortfalls


@dataclass(frozen=True)
class PlanResult:
    """What a recipe needs. Sizes are in bytes. Memory is that of each rank, and all hours are modelled."""

    fits: bool
    problems: list[str]
    overrides: list[str]  # recipe settings with which it fits
    hardware: Mapping[str, int]  # the options and gigabytes that it needs even then
    can_decode: bool
    target_parameters: int | None  # None if unknown. The bytes below then leave the target out
    tokens: float
    supervised_tokens: float
    steps: int
    capture_backend: str
    window_tokens: int | None  # of a window in host memory, for all ranks
    kept_weight_bytes: float  # that stay in a node's host memory, beside the host bytes below
    capture_device_bytes: float
    capture_host_bytes: float
    training_device_bytes: float
    training_host_bytes: float
    disk_bytes: float
    feature_bytes: float
    download_bytes: float
    regeneration_hours: float | None  # of one GPU, at the least
    capture_hours: float | None  # None if the target's size is unknown
    training_hours: float
    notes: list[str]
    text: str  # what the command prints

    def as_json(self) -> dict[str, Any]:
        return {"format": "eagle3-mla plan", "version": 1, **asdict(self)}


def plan(
    recipe: Recipe,
    *,
    tokens: float | None = None,
    hardware: str | None = None,
    gpus: int | None = None,
    gpu_memory: float | None = None,
    host_memory: float | None = None,
    free_disk: float | None = None,
    disk_speed: float = 3,
    tflops: float | None = None,
    cores: int | None = None,
) -> PlanResult:
    """Return what a recipe needs. The arguments are the options of `eagle3-mla plan`, in the same units."""
    numbers = (tokens, gpus, gpu_memory, host_memory, free_disk, disk_speed, tflops, cores)
    if wrong := [number for number in numbers if number is not None and not 0 < number < math.inf]:
        raise UserError(f"Every size and speed of a plan must be above 0, and {wrong[0]} is not.")
    machine = Hardware.assumed(
        recipe, gpus, gpu_memory, host_memory, free_disk, disk_speed, tflops, cores, hardware
    )
    target = check_capture(recipe, config_only=True)
    if target.has_listing:
        check_unopened_weights(recipe, target)
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        data = expected_data(recipe, tokens, Path(scratch) / "given")
        counted = {recipe.data.model_dump_json(): data}

        def replan(changes: Changes, hardware: Hardware) -> Plan:
            changed = recipe.changed(changes)
            if (key := changed.data.model_dump_json()) not in counted:
                again = expected_data(changed, tokens, Path(scratch) / str(len(counted)))
                # Prepared tokens are not counted under other settings, and a guess must not replace them.
                counted[key] = data.under(changed) if data.store and not again.store else again
            return Plan(changed, target, counted[key], hardware)

        found = replan({}, machine)
        return _result(found, advise(found, replan))


def _result(found: Plan, advice: Advice) -> PlanResult:
    problems = [each.problem for each in shortfalls(found)]
    data = found.data
    hours = Hours(found)
    return PlanResult(
        fits=not problems,
        problems=problems,
        overrides=overrides(advice.changes),
        hardware=advice.hardware,
        can_decode=found.can_decode,
        target_parameters=found.size.parameters if found.size_is_known else None,
        tokens=data.train.tokens + data.held_out.tokens,
        supervised_tokens=data.train.labels + data.held_out.labels,
        steps=found.training.steps,
        capture_backend=found.backend,
        window_tokens=found.window_tokens if found.traits.holds_windows else None,
        kept_weight_bytes=found.kept_bytes,
        capture_device_bytes=found.capture_memory.device,
        capture_host_bytes=found.capture_memory.host,
        training_device_bytes=found.training_memory.device,
        training_host_bytes=found.training_memory.host,
        disk_bytes=found.disk_bytes,
        feature_bytes=found.feature_bytes,
        download_bytes=found.download_bytes,
        regeneration_hours=hours.regeneration,
        capture_hours=hours.capture.total if found.size_is_known else None,
        training_hours=hours.training.total,
        notes=list(notes(found)),
        text="\n".join(report(found, advice)),
    )
