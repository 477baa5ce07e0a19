"""Settings that make a plan fit. Each is tried in a plan of its own, so the advice is known to work there."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from eagle3_mla.data.capture.backends.by_server import InFlightLimit
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import USABLE, Machine
from eagle3_mla.train.plan.hardware import Hardware
from eagle3_mla.train.plan.needs import Plan
from eagle3_mla.train.plan.shortfalls import Resource, disk_need, shortfalls

Changes = Mapping[str, Any]  # recipe keys and their new values
Replan = Callable[[Changes, Hardware], Plan]  # raises a UserError for settings that contradict each other

LOCAL_SERVER = "http://127.0.0.1:8000/v1"  # where `vllm serve` listens
_ROUNDS = 4  # fixing one shortfall can cause another
_MAX_ROLLING_WINDOW = 1e12  # bytes


@dataclass(frozen=True)
class Advice:
    changes: Changes
    hardware: Mapping[str, int]  # what no setting can do without: `plan`'s options, and their gigabytes


def advise(plan: Plan, replan: Replan) -> Advice:
    """Return changes that make the plan fit, of which none can be left out. There are none if it fits."""
    changes, best = _apply_remedies(plan, replan)
    hardware = plan.hardware
    options = dict[str, int]()
    if _excess(best):
        hardware, options = _enough_hardware(best)
        changes, _ = _apply_remedies(replan(changes, hardware), replan, changes)
    for key in reversed(list(changes)):
        fewer = {name: value for name, value in changes.items() if name != key}
        if (tried := _try(replan, fewer, hardware)) and not _excess(tried):
            changes = fewer
    return Advice(changes, options)


def _apply_remedies(plan: Plan, replan: Replan, changes: Changes | None = None) -> tuple[Changes, Plan]:
    changes = changes or {}
    for _ in range(_ROUNDS):
        for resource, remedies in _REMEDIES.items():
            for remedy in remedies(plan):
                if not (before := _excess(plan, resource)):
                    break
                tried = _try(replan, {**changes, **remedy}, plan.hardware)
                if tried and _excess(tried, resource) < before:
                    changes = {**changes, **remedy}
                    plan = tried
    return changes, plan


def _try(replan: Replan, changes: Changes, hardware: Hardware) -> Plan | None:
    try:
        return replan(changes, hardware)
    except UserError:
        return None


def _excess(plan: Plan, resource: Resource | None = None) -> float:
    wanted = _REMEDIES if resource is None else [resource]
    return sum(found.excess for found in shortfalls(plan) if found.resource in wanted)


def _enough_hardware(plan: Plan) -> tuple[Hardware, dict[str, int]]:
    hardware = plan.hardware
    needs = (plan.capture_memory, plan.training_memory)
    gpu = hardware.machine.gpu
    host = hardware.machine.host
    disk = hardware.free_disk
    options = {}

    def at_least(option: str, given: float, needed: float, ranks: int = 1) -> float:
        if needed <= given:
            return given
        options[option] = math.ceil(1.02 * needed * ranks / 1e9)
        return options[option] * 1e9 / ranks

    if gpu is not None:
        gpu = at_least("--gpu-memory", gpu, max(need.device for need in needs) / USABLE)
    on_host = max(need.host + (need.device if gpu is None else 0) for need in needs) / USABLE
    host = at_least("--host-memory", host, on_host, hardware.ranks)
    disk = at_least("--free-disk", disk, disk_need(plan))
    return replace(hardware, machine=Machine(gpu, host, hardware.machine.ranks), free_disk=disk), options


# The remedies for each shortfall. Those that leave the head as it would have been come first.


def _regeneration(plan: Plan) -> Iterator[Changes]:
    url = plan.recipe.data.regenerate.url or LOCAL_SERVER
    yield {"data.regenerate.backend": "server", "data.regenerate.url": url, **_NO_RECORDING}


def _training(plan: Plan) -> Iterator[Changes]:
    settings = plan.recipe.train
    if plan.traits.keeps_target:  # the target and the head then take turns on the device
        yield {"capture.backend": "streamed"} if plan.backend == "resident" else _rolling(plan)
    for part in (2, 4, 8):
        yield {"train.pack_rows": max(settings.pack_rows // part, 1)}
        yield {"train.pack_tokens": max(settings.pack_tokens // part, 1)}
    yield {"train.recompute": True}
    if plan.head.experts:
        yield {"draft.freeze_experts": True}
        yield {"draft.experts": False}
    yield {"draft.output_head": "frozen"}
    yield from _shorter_samples(plan)


def _capture(plan: Plan) -> Iterator[Changes]:
    settings = plan.recipe.capture
    if settings.uses_server:
        tokens = InFlightLimit(settings, plan.head.hidden_size, len(plan.stored_layers)).tokens
        yield from ({"capture.tokens_in_flight": max(tokens // part, 1)} for part in (2, 4, 8))
    else:
        yield {"capture.backend": "streamed", "capture.stream_tokens": None, **_NO_RECORDING}
    if plan.traits.holds_windows:
        yield {"capture.window_tokens": None}
    for part in (2, 4, 8):
        yield {"capture.shard_tokens": max(settings.shard_tokens // part, 1)}
        yield {"capture.batch_tokens": max(settings.batch_tokens // part, 1)}
    if plan.traits.holds_windows:
        yield _rolling(plan)
    yield from _shorter_samples(plan)


def _disk(plan: Plan) -> Iterator[Changes]:
    yield _NO_RECORDING
    if plan.traits.uses_disk:
        yield _rolling(plan)
    yield {"train.keep_checkpoints": 1}
    yield {"capture.fp8_aux": True}
    yield from _fewer_held_out(plan)


def _window(plan: Plan) -> Iterator[Changes]:
    if plan.traits.holds_windows:
        yield {"capture.window_tokens": None}
    yield _rolling(plan)
    yield from _fewer_held_out(plan)
    yield {"capture.disk_gb": math.ceil(2 * plan.smallest_window_bytes / 1e9)}  # it may need a larger disk


def _rolling(plan: Plan) -> Changes:
    """Return the settings of a rolling window that takes the disk space that the rest of the run leaves."""
    capacity = min(
        0.95 * (plan.hardware.free_disk - disk_need(plan) + plan.feature_bytes), _MAX_ROLLING_WINDOW
    )
    gigabytes = math.floor(capacity / 1e9) if capacity > 1e10 else max(math.floor(capacity / 1e6), 1) / 1e3
    return {"capture.mode": "rolling", "capture.disk_gb": gigabytes, **_NO_RECORDING}


def _fewer_held_out(plan: Plan) -> Iterator[Changes]:
    """Yield ever smaller held-out shares, down to the samples that an evaluation uses."""
    wanted = plan.recipe.train.eval_samples * plan.data.mean_length
    share = plan.recipe.data.held_out
    while share * (plan.data.train.tokens + plan.data.held_out.tokens) > 2 * wanted:
        share = float(f"{share / 2:.1g}")
        yield {"data.held_out": share}


def _shorter_samples(plan: Plan) -> Iterator[Changes]:
    length = plan.recipe.data.max_length
    yield from ({"data.max_length": length // part} for part in (2, 4, 8) if length // part >= 1024)


_NO_RECORDING = {"data.regenerate.record_features": False}
_REMEDIES: Mapping[Resource, Callable[[Plan], Iterator[Changes]]] = {
    "regeneration": _regeneration,
    "training": _training,
    "capture": _capture,
    "disk": _disk,
    "window": _window,
}
