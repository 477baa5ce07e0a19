"""Where a plan asks for more than the hardware has."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from huggingface_hub.constants import HF_HUB_CACHE

from eagle3_mla.console import human_bytes
from eagle3_mla.model.machine import USABLE, Memory, free_disk, same_disk
from eagle3_mla.train.plan.needs import Plan

Resource = Literal["regeneration", "training", "capture", "disk", "window", "download"]


@dataclass(frozen=True)
class Shortfall:
    resource: Resource
    excess: float  # bytes too many, or 1 where there is no measure
    problem: str


def shortfalls(plan: Plan) -> Iterator[Shortfall]:
    if plan.recipe.data.regenerate.backend == "local" and not plan.can_decode:
        yield Shortfall("regeneration", 1, "data.regenerate.backend=local needs the whole target.")
    stages: dict[Resource, Memory] = {"training": plan.training_memory, "capture": plan.capture_memory}
    for stage, need in stages.items():
        if not plan.hardware.machine.holds(need):
            yield Shortfall(stage, _excess(plan, need), f"{stage} needs {memory_in_words(plan, need)}.")
    need_on_disk = disk_need(plan)
    free = plan.hardware.free_disk
    if need_on_disk > free:
        problem = f"it writes {human_bytes(need_on_disk)}, and {human_bytes(free)} are free."
        yield Shortfall("disk", need_on_disk - free, problem)
    if plan.window_bytes < 0:
        problem = "capture.disk_gb does not hold the held-out features and one step."
        if plan.traits.holds_windows:
            problem = "capture.window_tokens does not hold one step."
        yield Shortfall("window", 1, problem)
    cache = Path(HF_HUB_CACHE)
    if not _shares_the_disk(plan) and plan.download_bytes > free_disk(cache):
        problem = f"the download does not fit in {cache}. Free some space, or move HF_HUB_CACHE."
        yield Shortfall("download", 1, problem)


def disk_need(plan: Plan) -> float:
    """Return the bytes needed on the disk that holds the features."""
    return plan.disk_bytes + (plan.download_bytes if _shares_the_disk(plan) else 0)


def memory_in_words(plan: Plan, need: Memory) -> str:
    if plan.on_gpu:
        return f"{human_bytes(need.device)} on the GPU and {human_bytes(need.host)} on the host"
    return f"{human_bytes(need.device + need.host)} of memory"


def _shares_the_disk(plan: Plan) -> bool:
    return same_disk(Path(HF_HUB_CACHE), plan.recipe.features_dir)


def _excess(plan: Plan, need: Memory) -> float:
    machine = plan.hardware.machine
    if machine.gpu is None:
        return need.device + need.host - USABLE * machine.host
    return max(need.device - USABLE * machine.gpu, 0) + max(need.host - USABLE * machine.host, 0)
