"""The estimated load curve of a head whose acceptance is known."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from eagle3_mla.console import human_bytes
from eagle3_mla.errors import UserError
from eagle3_mla.model.cost.decoding import Stack, fewest_gpus, served_weight_bytes
from eagle3_mla.model.cost.rates import Rates
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.machine import USABLE
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.serving_eval.estimate.deployment import Deployment
from eagle3_mla.serving_eval.estimate.published_errors import describe_errors, pass_error, round_factors
from eagle3_mla.serving_eval.estimate.round_cost import RoundCost
from eagle3_mla.serving_eval.report.ranges import Range
from eagle3_mla.serving_eval.report.results import LoadPoint, Speed, Trial
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

DEFAULT_BATCH_SIZES = (1, 4, 16, 64)


@dataclass(frozen=True)
class Requests:
    """The mean tokens of a request: the prompt's that no prefix cache holds, and the reply's."""

    prompt: float
    reply: float


_NO_PREFILL = Requests(0, 1)


def estimate_obstacle(target: TargetConfig) -> str | None:
    """Return why there is no estimate for this target, or None if there is one."""
    if target.unsupported:
        return f"There is no estimate of the speedup for this target: {target.unsupported}."
    if family_of(target).decoding_obstacle:
        return "There is no estimate of the speedup for Kimi-K3, whose decoding is not modelled."
    return None


def resolve_deployment(deployment: Deployment, target: TargetConfig) -> Deployment:
    """Return the deployment with its number of GPUs filled in.

    A target that does not fit, or whose sizes are unknown, is refused.
    """
    if obstacle := estimate_obstacle(target):
        raise UserError(obstacle)
    count = deployment.count or fewest_gpus(target, deployment.gpu, deployment.parallelism)
    found = replace(deployment, count=count)
    need = served_weight_bytes(target, count, found.parallelism)
    if need > USABLE * found.gpu.memory:
        raise UserError(
            f"The target does not fit on {found}: each GPU would hold {human_bytes(need)} of weights, and "
            f"has {human_bytes(found.gpu.memory)}. Name more GPUs, or only their kind."
        )
    return found


class EstimatedServer:
    def __init__(
        self,
        deployment: Deployment,
        target: TargetConfig,
        stored_context: float,
        requests: Requests = _NO_PREFILL,
    ) -> None:
        self.deployment = resolve_deployment(deployment, target)
        self.target = Stack.of_target(target)
        self.requests = requests
        gpus = self.deployment.count or 1
        weights = served_weight_bytes(target, gpus, deployment.parallelism)
        self.free_bytes = USABLE * deployment.gpu.memory - weights
        context = deployment.context or stored_context
        self.cost = RoundCost(Rates.of(deployment.gpu), gpus, deployment.parallelism, context)

    def break_even_length(self, head: HeadConfig, shape: TreeShape, batch_size: int) -> Range:
        """Return the acceptance length at which a head neither gains nor loses: a round's cost in steps."""
        steps = self._round_seconds(head, shape, batch_size) / self.cost.step_seconds(self.target, batch_size)
        least, most = round_factors(batch_size)
        return Range(max(steps * least, 1), steps, steps * most)  # a round is at least a step

    def decoding_speedup(self, head: HeadConfig, shape: TreeShape, length: float, batch_size: int) -> Range:
        steps = self.break_even_length(head, shape, batch_size)
        return Range(length / steps.high, length / steps.estimate, length / steps.low)

    def speedup(self, head: HeadConfig, shape: TreeShape, length: float, batch_size: int) -> Range:
        """Return the speedup of the whole server, whose prefills take as long with a head as without."""
        decoding = self.decoding_speedup(head, shape, length, batch_size)
        prefill = self._prefill_steps(batch_size)
        prefills = (prefill * (1 - pass_error()), prefill * (1 + pass_error()))
        ends = [(1 + each) / (1 / end + each) for end in (decoding.low, decoding.high) for each in prefills]
        return Range(min(ends), (1 + prefill) / (1 / decoding.estimate + prefill), max(ends))

    def prefill_share(self, batch_size: int) -> float:
        """Return the share of its time that the server spends on prefills, without a head."""
        prefill = self._prefill_steps(batch_size)
        return prefill / (1 + prefill)

    def load_curve(
        self, config: HeadConfig, lengths: Mapping[TreeShape, float], batch_sizes: Sequence[int], tuned: bool
    ) -> list[LoadPoint]:
        """Return, for each batch size, the fastest of the shapes whose acceptance `lengths` are given.

        Like a measured curve, it leaves prefill out.
        """
        points = []
        for size in batch_sizes:
            trials = []
            for shape, length in lengths.items():
                found = self.decoding_speedup(config, shape, length, size)
                seconds = self._round_seconds(config, shape, size)
                trials.append(Trial(shape, length, seconds, found.estimate, speedup_range=found))
            trials.sort(key=lambda trial: -trial.speedup)
            best = trials[0]
            plain = _speed(size, 1, self.cost.step_seconds(self.target, size))
            speed = _speed(size, best.acceptance_length, best.round_seconds)
            points.append(
                LoadPoint(size, best.shape, plain, speed, trials if tuned else [], best.speedup_range)
            )
        return points

    def notes(self, batch_sizes: Sequence[int]) -> list[str]:
        return [
            f"No target was run. Speeds are estimates for {self.deployment}, with {self.cost.context:,.0f} "
            f"tokens in each request's cache. {describe_errors(max(batch_sizes))} Prefill is left out, and "
            "lowers a whole server's gain: `eagle3-mla plan --serve-on` counts it.",
            *self.cache_notes(batch_sizes),
        ]

    def cache_fits(self, batch_size: int) -> bool:
        return self.cost.cache_bytes(self.target, batch_size) <= self.free_bytes

    def cache_notes(self, batch_sizes: Sequence[int]) -> list[str]:
        crowded = [size for size in batch_sizes if not self.cache_fits(size)]
        return [
            f"A 16-bit cache for {size} such requests does not fit beside the weights."
            for size in crowded[:1]
        ]

    def _round_seconds(self, head: HeadConfig, shape: TreeShape, batch_size: int) -> float:
        return self.cost.round_seconds(self.target, Stack.of_head(head, self.target), shape, batch_size)

    def _prefill_steps(self, batch_size: int) -> float:
        """Return how long prefills stop the batch for each plain step, as a multiple of that step."""
        stopped = self.cost.prefill_wait(self.target, batch_size, self.requests.prompt, self.requests.reply)
        return stopped / self.cost.step_seconds(self.target, batch_size)


def _speed(batch_size: int, length: float, seconds: float) -> Speed:
    """Return the speed of one round."""
    return Speed(batch_size, batch_size * length, seconds, 0.0, batch_size * seconds)
