"""The estimated load curve of a head whose acceptance is known."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.resources import files

import torch
import yaml

from eagle3_mla.console import human_bytes
from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.decoding import Stack
from eagle3_mla.model.cost.rates import Rates
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.machine import USABLE
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.serving_eval.estimate.deployment import Deployment
from eagle3_mla.serving_eval.estimate.round_cost import RoundCost
from eagle3_mla.serving_eval.report.results import LoadPoint, Speed, Trial
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

PUBLISHED_ERRORS = "published_errors.yaml"  # written by benchmarks/speedup_estimate.py


def describe_errors() -> str:
    """Say how far the estimates are from published results."""
    errors = yaml.safe_load(files(__package__).joinpath(PUBLISHED_ERRORS).read_bytes())
    light, heavy = (
        "{least:+.0%} to {most:+.0%}".format(**errors[load]) for load in ("light load", "heavy load")
    )
    return (
        f"On published results, this model's speedups are off by {light} up to batch size "
        f"{errors['light load']['batch_size']}, and by {heavy} at {errors['heavy load']['batch_size']}, the "
        f"largest. Its time for a plain step is off by up to {errors['plain step']:.0%}."
    )


def resolve_deployment(deployment: Deployment, target: TargetConfig) -> Deployment:
    """Return the deployment with its number of GPUs filled in.

    A target that does not fit, or whose sizes are unknown, is refused.
    """
    if target.unsupported:
        raise UserError(f"There is no estimate of the speedup for this target: {target.unsupported}.")
    if family_of(target).decoding_obstacle:
        raise UserError("There is no estimate of the speedup for Kimi-K3, whose decoding is not modelled.")
    counts = [deployment.count] if deployment.count else [1 << power for power in range(11)]
    for count in counts:
        if _weight_bytes(found := replace(deployment, count=count), target) <= USABLE * found.gpu.memory:
            return found
    need = human_bytes(_weight_bytes(found, target))
    memory = human_bytes(found.gpu.memory)
    raise UserError(
        f"The target does not fit on {found}: each GPU would hold {need} of weights, and has {memory}. "
        "Name more GPUs, or only their kind."
    )


def _weight_bytes(deployment: Deployment, target: TargetConfig) -> float:
    """Return the bytes of weights on each GPU."""
    size = TargetSize.of(target)
    whole = size.loaded_bytes(torch.bfloat16)
    experts = size.routed_experts * size.mean_expert_bytes
    split = whole if deployment.parallelism == "tp" else experts
    return whole - split + split / (deployment.count or 1)


class EstimatedServer:
    def __init__(self, deployment: Deployment, target: TargetConfig, stored_context: float) -> None:
        self.deployment = resolve_deployment(deployment, target)
        self.target = Stack.of_target(target)
        self.free_bytes = USABLE * deployment.gpu.memory - _weight_bytes(self.deployment, target)
        context = deployment.context or stored_context
        gpus = self.deployment.count or 1
        self.cost = RoundCost(Rates.of(deployment.gpu), gpus, deployment.parallelism, context)

    def load_curve(
        self, config: HeadConfig, lengths: Mapping[TreeShape, float], batch_sizes: Sequence[int], tuned: bool
    ) -> list[LoadPoint]:
        """Return, for each batch size, the fastest of the shapes whose acceptance `lengths` are given."""
        head = Stack.of_head(config, self.target)
        points = []
        for size in batch_sizes:
            step = self.cost.step_seconds(self.target, size)
            trials = []
            for shape, length in lengths.items():
                seconds = self.cost.round_seconds(self.target, head, shape, size)
                trials.append(Trial(shape, length, seconds, length * step / seconds))
            trials.sort(key=lambda trial: -trial.speedup)
            best = trials[0]
            speeds = _speed(size, 1, step), _speed(size, best.acceptance_length, best.round_seconds)
            points.append(LoadPoint(size, best.shape, *speeds, trials if tuned else [], estimate=True))
        return points

    def notes(self, batch_sizes: Sequence[int]) -> list[str]:
        notes = [
            f"No target was run. Speeds are estimates for {self.deployment}, with {self.cost.context:,.0f} "
            f"tokens in each request's cache. {describe_errors()}"
        ]
        if crowded := [n for n in batch_sizes if self.cost.cache_bytes(self.target, n) > self.free_bytes]:
            notes.append(f"A 16-bit cache for {crowded[0]} such requests does not fit beside the weights.")
        return notes


def _speed(batch_size: int, length: float, seconds: float) -> Speed:
    """Return the speed of one round."""
    return Speed(batch_size, batch_size * length, seconds, 0.0, batch_size * seconds)
