"""What the pilot takes from the cost model: a job's hours at each size, and a server's speedup."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from eagle3_mla.cli.pilot.training import TrainedParts
from eagle3_mla.cli.pipeline.plan import job_costs, server_for
from eagle3_mla.model.cost.decoding import fewest_gpus
from eagle3_mla.model.cost.gpus import parse_hardware
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe import Recipe
from eagle3_mla.serving_eval.estimate.deployment import Deployment
from eagle3_mla.serving_eval.estimate.load_curve import estimate_obstacle, resolve_deployment
from eagle3_mla.serving_eval.forecast.lengths import Floats
from eagle3_mla.serving_eval.forecast.result import Interval
from eagle3_mla.serving_eval.report.ranges import Range
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from eagle3_mla.train.plan.data_size import ExpectedData
from eagle3_mla.train.plan.job_cost import JobCost

_GRID = 50  # lengths at which the server's model is asked; others are interpolated


@dataclass(frozen=True)
class PricingOptions:
    hardware: str | None  # None for this machine's GPU
    price: float | None
    deployment: Deployment  # with its number of GPUs
    is_server_named: bool  # it then also regenerates, as in `plan`
    batch_size: int
    serving_hours: float

    @classmethod
    def checked(
        cls,
        recipe: Recipe,
        hardware: str | None,
        price: float | None,
        serve_on: str | None,
        batch_size: int,
        serving_hours: float,
    ) -> "PricingOptions":
        """Parse the options, so that a mistake in them shows before the long work."""
        deployment = Deployment.parse(serve_on, None, None, "--serve-on")
        target = TargetSpec.of_recipe(recipe).open(config_only=True).config
        if not estimate_obstacle(target):
            deployment = resolve_deployment(deployment, target)
        elif not deployment.count:
            count = 1 if target.unsupported else fewest_gpus(target, deployment.gpu, deployment.parallelism)
            deployment = replace(deployment, count=count)
        if hardware:
            parse_hardware(hardware)
        elif not torch.cuda.is_available():  # a CPU's hours could not be set against a server's
            hardware = f"1x{deployment.gpu.name}"
        return cls(hardware, price, deployment, serve_on is not None, batch_size, serving_hours)


class Pricing:
    def __init__(self, recipe: Recipe, trained: TrainedParts, depth: int, options: PricingOptions) -> None:
        # A recipe with a fixed number of steps makes as many passes over more data as over its own.
        epochs = trained.parts.epochs / recipe.capture.passes
        self._recipe = recipe.changed({"train.steps": None, "train.epochs": epochs})
        self._tokens = trained.parts.pool.tokens
        self._head = trained.head
        self._shape = TreeShape.of(depth)
        self._options = options
        self._server = None
        self.notes = []
        target = trained.pilot.target.config
        if obstacle := estimate_obstacle(target):
            self.notes.append(
                f"{obstacle} The savings take it to be the acceptance length, which is too high."
            )
        else:
            data = ExpectedData.counted(self._tokens, "")
            self._server = server_for(options.deployment, target, recipe, data)
            self.notes += self._server.cache_notes([options.batch_size])

    def costs(self, labels: Sequence[float]) -> list[JobCost]:
        """Return the cost of the whole job on each of these numbers of supervised tokens."""
        own = int(self._tokens["train"].labels.sum())
        times = [each / own for each in labels]
        options = self._options
        server = options.deployment if options.is_server_named else None
        return job_costs(
            self._recipe, self._tokens, times, hardware=options.hardware, price=options.price, server=server
        )

    def speedup_range(self, length: Interval) -> Range | None:
        """Return a range that covers both the length's interval and the cost model's errors."""
        if not self._server:
            return None
        low, middle, high = map(self._speedup, (length.low, length.estimate, length.high))
        return Range(low.low, middle.estimate, high.high)

    def speedups(self, lengths: Floats) -> Floats:
        if not self._server:
            return lengths
        grid = np.linspace(1, self._shape.depth + 1, _GRID)
        return np.interp(lengths, grid, [self._speedup(length).estimate for length in grid])

    def _speedup(self, length: float) -> Range:
        assert self._server
        return self._server.speedup(self._head, self._shape, length, self._options.batch_size)
