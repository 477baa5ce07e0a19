"""Planning a recipe, for the command and the Python interface alike."""

import math
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from eagle3_mla.data.capture.stage import check_capture, check_unopened_weights
from eagle3_mla.data.images.backends import require_image_backend
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.gpus import Parallelism
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe import Recipe
from eagle3_mla.serving_eval.estimate.deployment import Deployment
from eagle3_mla.serving_eval.estimate.load_curve import (
    DEFAULT_BATCH_SIZES,
    EstimatedServer,
    Requests,
    estimate_obstacle,
    resolve_deployment,
)
from eagle3_mla.serving_eval.estimate.published_heads import PublishedHead, published_heads
from eagle3_mla.serving_eval.estimate.serving_plan import (
    LoadSpeedups,
    describe_published,
    describe_speedups,
    speedups_by_load,
)
from eagle3_mla.serving_eval.evaluate.workload import batch_sizes_in
from eagle3_mla.train.plan.advice import Advice, Changes, advise
from eagle3_mla.train.plan.data_size import ExpectedData, expected_data, served_data
from eagle3_mla.train.plan.hardware import Hardware
from eagle3_mla.train.plan.hours import Hours
from eagle3_mla.train.plan.job_cost import JobCost, most_tokens
from eagle3_mla.train.plan.needs import Plan
from eagle3_mla.train.plan.report import deadline, notes, overrides, report
from eagle3_mla.train.plan.shortfalls import shortfalls

DISK_SPEED = 3  # GB/s, unless the user gives it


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
    supervised_share: float
    distinct_share: float  # of the tokens, if each shared prefix counts once
    image_tokens: float
    mean_length: float  # of a sample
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
    regeneration_concurrency: int | None  # at which it is priced
    capture_hours: float | None  # None if the target's size is unknown
    training_hours: float
    hours: float  # of the whole job, by the clock
    gpu_hours: float | None  # None without a GPU
    cost: float | None  # None without a price
    max_tokens: float | None  # that fit in the given hours
    speedups: list[LoadSpeedups]  # on the given server
    published_heads: list[PublishedHead]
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
    disk_speed: float = DISK_SPEED,
    tflops: float | None = None,
    cores: int | None = None,
    price: float | None = None,
    hours: float | None = None,
    serve_on: str | None = None,
    parallelism: Parallelism | None = None,
    batch_size: int | str | Sequence[int] | None = None,
) -> PlanResult:
    """Return what a recipe needs. The arguments are the options of `eagle3-mla plan`, in the same units."""
    sizes = DEFAULT_BATCH_SIZES if batch_size is None else batch_sizes_in(batch_size)
    loads = (sizes,) if isinstance(sizes, int) else sizes
    numbers = (
        tokens,
        gpus,
        gpu_memory,
        host_memory,
        free_disk,
        disk_speed,
        tflops,
        cores,
        price,
        hours,
        *loads,
    )
    if wrong := [number for number in numbers if number is not None and not 0 < number < math.inf]:
        raise UserError(f"Every size and speed of a plan must be above 0, and {wrong[0]} is not.")
    if serve_on is None and (parallelism or batch_size):
        raise UserError("--parallelism and --batch-size describe a server, which --serve-on names.")
    machine = Hardware.assumed(
        recipe, gpus, gpu_memory, host_memory, free_disk, disk_speed, tflops, cores, hardware
    )
    if price and machine.machine.gpu is None:
        raise UserError(
            "--price is that of a GPU-hour, and this machine has no GPU. Name some, as in --hardware 8xH100."
        )
    deployment = None if serve_on is None else Deployment.parse(serve_on, parallelism, None, "--serve-on")
    target = check_capture(recipe, config_only=True)
    if target.has_listing:
        check_unopened_weights(recipe, target)
    if deployment and not estimate_obstacle(target.config):
        deployment = resolve_deployment(deployment, target.config)
        machine = replace(machine, server=(deployment.gpu, deployment.count))
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        data = expected_data(recipe, tokens, Path(scratch) / "given")
        if data.has_images:
            require_image_backend(recipe.capture.backend, target.files)
        counted = {recipe.data.model_dump_json(): data}

        def replan(changes: Changes, hardware: Hardware) -> Plan:
            changed = recipe.changed(changes)
            if (key := changed.data.model_dump_json()) not in counted:
                # Only what was counted just now is quick to count again.
                is_quick = data.store and data.store.folder.is_relative_to(scratch)
                again = is_quick and expected_data(changed, None, Path(scratch) / str(len(counted)))
                counted[key] = again or data.scaled(changed, data.tokens)
            return Plan(changed, target, counted[key], hardware)

        found = replan({}, machine)
        result = _result(found, advise(found, replan), price)
        if hours:
            result = _with_deadline(result, found, hours)
        return _with_speedups(result, found, deployment, loads) if deployment else result


def job_costs(
    recipe: Recipe,
    store: TokenStore,
    times: Sequence[float],
    *,
    hardware: str | None = None,
    price: float | None = None,
    server: Deployment | None = None,
) -> list[JobCost]:
    """Return the cost of the recipe's whole job on each multiple of the training tokens in `store`."""
    machine = Hardware.assumed(recipe, None, None, None, None, DISK_SPEED, None, None, hardware)
    if server:
        machine = replace(machine, server=(server.gpu, server.count))
    target = check_capture(recipe, config_only=True)
    data = ExpectedData.counted(store, "")
    totals = (each * data.train.tokens / (1 - recipe.data.held_out) for each in times)
    return [JobCost.of(Plan(recipe, target, data.scaled(recipe, total), machine), price) for total in totals]


def server_for(
    deployment: Deployment, target: TargetConfig, recipe: Recipe, data: ExpectedData
) -> EstimatedServer:
    """Return the model of a server whose requests are like the recipe's `data`, at their whole length."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        data = served_data(recipe, data, target.max_positions, Path(scratch))
        requests = Requests(data.prompt_tokens / data.labels * data.reply_length, data.reply_length)
        return EstimatedServer(deployment, target, data.context, requests)


def _with_deadline(result: PlanResult, found: Plan, hours: float) -> PlanResult:
    def plan_for(tokens: float) -> Plan:
        return Plan(found.recipe, found.weights, found.data.scaled(found.recipe, tokens), found.hardware)

    tokens = most_tokens(plan_for, hours)
    line = deadline(hours, tokens, plan_for(tokens) if tokens else None)
    return replace(result, max_tokens=tokens, text=f"{result.text}\n\n{line}")


def _with_speedups(
    result: PlanResult, found: Plan, deployment: Deployment, loads: Sequence[int]
) -> PlanResult:
    config = found.weights.config
    speedups = []
    if obstacle := estimate_obstacle(config):
        lines = [obstacle]
    else:
        server = server_for(deployment, config, found.recipe, found.data)
        speedups = speedups_by_load(server, found.head, loads)
        lines = list(describe_speedups(server, speedups))
    published = published_heads(found.weights.files.name, config)
    text = "\n".join([result.text, "", *lines, "", *describe_published(published)])
    return replace(result, speedups=speedups, published_heads=published, text=text)


def _result(found: Plan, advice: Advice, price: float | None) -> PlanResult:
    problems = [each.problem for each in shortfalls(found)]
    data = found.data
    hours = Hours(found)
    regeneration = hours.regeneration
    job = JobCost.of(found, price)
    return PlanResult(
        fits=not problems,
        problems=problems,
        overrides=overrides(advice.changes),
        hardware=advice.hardware,
        can_decode=found.can_decode,
        target_parameters=found.size.parameters if found.size_is_known else None,
        tokens=data.tokens,
        supervised_tokens=data.labels,
        supervised_share=data.labels / data.tokens,
        distinct_share=data.distinct_share,
        image_tokens=data.tokens * data.image_share,
        mean_length=data.mean_length,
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
        regeneration_hours=regeneration.hours * regeneration.gpus if regeneration else None,
        regeneration_concurrency=regeneration.concurrency if regeneration else None,
        capture_hours=hours.capture.total if found.size_is_known else None,
        training_hours=hours.training.total,
        hours=job.hours,
        gpu_hours=job.gpu_hours,
        cost=job.cost,
        max_tokens=None,
        speedups=[],
        published_heads=[],
        notes=list(notes(found)),
        text="\n".join(report(found, advice, price)),
    )
