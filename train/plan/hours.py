"""The hours of a whole job: each stage takes as long as the slowest of its GPU, its host and its disk."""

import math
from dataclasses import dataclass

import torch

from eagle3_mla.data.capture.backends.streamed import COPIERS, SHARDS_IN_FLIGHT, windows_per_call
from eagle3_mla.model.cost.decoding import fewest_gpus
from eagle3_mla.model.cost.gpus import Gpu
from eagle3_mla.model.cost.rates import H100_RATES, PAGEABLE_COPY_SPEED, PINNED_COPY_SPEED, Rates
from eagle3_mla.model.cost.regeneration import RegenerationCost
from eagle3_mla.model.cost.stages import StageWork
from eagle3_mla.model.target.streaming.prefetch import READERS
from eagle3_mla.train.plan.hardware import cpu_flops
from eagle3_mla.train.plan.measured_speeds import HOST_COSTS, HostCosts, Stage, measured_host, measured_speed
from eagle3_mla.train.plan.needs import Plan
from eagle3_mla.train.step.feed import reader_count
from eagle3_mla.train.step.held_out import READ_AHEAD

_FORWARD_SHARE = 0.4  # of a training step, for an evaluation, whose teacher has the whole vocabulary


@dataclass(frozen=True)
class Rate:
    flops: float  # what one rank sustains in a stage
    source: str


@dataclass(frozen=True)
class StageHours:
    """The hours that the GPU, the host and the disk need in parallel, and the pauses that stop them all."""

    computing: float
    host: float
    disk: float
    pauses: float

    @property
    def total(self) -> float:
        return max(self.computing, self.host, self.disk) + self.pauses


@dataclass(frozen=True)
class Regeneration:
    hours: float  # by the clock
    concurrency: int
    server: Gpu | None = None  # None for the `local` back end
    gpus: int = 1


@dataclass(frozen=True)
class Hours:
    plan: Plan

    @property
    def regeneration(self) -> Regeneration | None:
        """Return the least that the answers take, or None if there are none to write or no figure to tell.

        Unless the user names a server, it is the job's node, or more GPUs if the target needs them.
        Unless the recipe sets its concurrency, it gets as many requests as its cache holds.
        """
        plan = self.plan
        data = plan.data
        settings = plan.recipe.data.regenerate
        if settings.backend == "none" or not plan.size_is_known:
            return None
        prompts = data.prompt_tokens if settings.backend == "server" else data.tokens - data.labels
        cost = RegenerationCost(plan.size, prompts, data.labels, data.context, data.mean_length)
        if settings.backend == "server":
            gpu, gpus = plan.hardware.server or (plan.hardware.gpu, None)
            if gpus is None:
                gpus = max(fewest_gpus(plan.weights.config, gpu, "tp"), plan.hardware.machine.ranks)
            is_given = "concurrency" in settings.model_fields_set
            concurrency = settings.concurrency if is_given else cost.concurrency(gpu, gpus)
            return Regeneration(cost.server_seconds(gpu, gpus, concurrency) / 3600, concurrency, gpu, gpus)
        if plan.on_gpu:
            seconds = cost.local_seconds(self._rates, plan.target_dtype, settings.batch_size)
        else:
            seconds = cost.flops / cpu_flops(plan.target_dtype)
        return Regeneration(seconds / 3600, settings.batch_size)

    @property
    def capture(self) -> StageHours:
        """The hours of capture.

        Streaming reads and writes while it computes, except for writing the last streaming window of each
        call.
        """
        plan = self.plan
        costs = self.host_costs
        computing = 0.0
        if not plan.records_states:
            computing = self._on_each_rank(
                self._capture_flops * plan.captured_tokens / self.capture_rate.flops
            )
        read = plan.recording_bytes if plan.records_states else plan.weight_bytes_read
        written = plan.captured_bytes if plan.traits.uses_disk else 0
        if plan.backend != "streamed":
            reading = max(self._disk(read), self._host((read * costs.read, 1)))
            writing = max(self._disk(written), self._host((written * costs.write, 1)))
            return StageHours(computing, 0, 0, reading + writing + self._turns)

        windows = math.ceil(plan.tokens_at_once / plan.stream_tokens)
        per_call = windows_per_call(plan.recipe.capture.shard_tokens, plan.stream_tokens)
        last = written * math.ceil(windows / per_call) / windows
        host = self._host(
            (read * costs.read, READERS),
            (plan.captured_bytes * costs.copy, COPIERS),
            ((written - last) * costs.write, SHARDS_IN_FLIGHT),
        )
        if plan.on_gpu:  # every rank gets the whole checkpoint, its part from the host and the rest by link
            share = 1 / plan.hardware.machine.ranks
            seconds = plan.size.all_layer_bytes * max(
                share / PINNED_COPY_SPEED, (1 - share) / self._rates.link_speed
            )
            host = max(host, plan.readings * seconds / 3600)
        saved = plan.windows * plan.saved_bytes if plan.traits.holds_windows else 0
        disk = self._disk(read + written - last) + saved / plan.hardware.disk_speed / 3600
        last_write = max(self._disk(last), self._host((last * costs.write, SHARDS_IN_FLIGHT)))
        return StageHours(computing, host, disk, last_write + self._turns)

    @property
    def training(self) -> StageHours:
        plan = self.plan
        hardware = plan.hardware
        costs = self.host_costs
        computing = self._on_each_rank(
            plan.training.flops_per_epoch() * plan.epochs / self.training_rate.flops
        )
        fed = plan.fed_bytes
        readers = reader_count(hardware.cores, hardware.machine.ranks)
        host = self._host((fed * (costs.feed if plan.traits.uses_disk else costs.copy), readers))
        settings = plan.recipe.train
        evaluations = math.ceil(plan.training.steps / (settings.eval_every or settings.save_every))
        pauses = evaluations * self._evaluation(computing)
        pauses += math.ceil(plan.training.steps / settings.save_every) * self._checkpoint
        if plan.on_gpu and hardware.ranks > 1:
            # Gradients are summed and weights sent back after each step, and no work hides either.
            others = 1 - 1 / hardware.ranks
            computing += (
                plan.training.steps * 12 * plan.training.trained * others / self._rates.link_speed / 3600
            )
            if plan.traits.holds_windows:  # states go up to a GPU, across, and down again
                computing += self._on_each_rank(
                    fed * others * (2 / PINNED_COPY_SPEED + 1 / self._rates.link_speed)
                )
        return StageHours(computing, host, self._disk(plan.feature_bytes_read), pauses)

    @property
    def capture_rate(self) -> Rate:
        plan = self.plan
        length = plan.data.captured_length
        tokens = max(plan.recipe.capture.batch_tokens, plan.data.mean_length)
        batch = StageWork.of_capture(plan.weights.config, tokens, length, plan.backend == "streamed")
        return self._rate("capture", plan.target_dtype, batch, batch.work.flops)

    @property
    def training_rate(self) -> Rate:
        training = self.plan.training
        ranks = self.plan.hardware.ranks
        flops = training.flops_per_epoch() / training.steps_per_epoch / ranks
        return self._rate("training", self.plan.train_dtype, training.step_work(ranks, self._fused), flops)

    @property
    def measured_host_costs(self) -> HostCosts | None:
        """Return what `make bench-host` measured, if it has run here and the plan is for this machine."""
        return measured_host() if self.plan.hardware.is_here else None

    @property
    def host_costs(self) -> HostCosts:
        return self.measured_host_costs or HOST_COSTS

    @property
    def _turns(self) -> float:
        """Return the hours in which the trainer is saved, leaves the device for a window, and comes back."""
        plan = self.plan
        each = self._snapshot if plan.traits.holds_windows else self._checkpoint
        if plan.on_gpu:
            each += 2 * plan.memory.offloaded_bytes / PINNED_COPY_SPEED / 3600
        return plan.windows * each

    @property
    def _snapshot(self) -> float:
        return self.plan.saved_bytes / PAGEABLE_COPY_SPEED / 3600 if self.plan.on_gpu else 0

    @property
    def _checkpoint(self) -> float:
        """Return the hours of one, which the first rank copies, writes, and reads back for its checksum."""
        costs = self.host_costs
        per_byte = costs.write + costs.read + 1 / self.plan.hardware.disk_speed
        return self._snapshot + self.plan.saved_bytes * per_byte / 3600

    def _evaluation(self, training_hours: float) -> float:
        plan = self.plan
        tokens = min(plan.recipe.train.eval_samples * plan.data.mean_length, plan.data.held_out.tokens)
        share = tokens / plan.data.train.tokens / plan.epochs
        read = plan.fed_bytes * share
        computing = _FORWARD_SHARE * training_hours * share
        if plan.on_gpu:
            computing += self._on_each_rank(read / PAGEABLE_COPY_SPEED)
        return max(computing, self._disk(read), self._host((read * self.host_costs.whole, READ_AHEAD)))

    def _host(self, *work: tuple[float, int]) -> float:
        """Return the hours of some work side by side, each as CPU seconds and the threads that a rank has."""
        cores = self.plan.hardware.cores / self.plan.hardware.machine.ranks
        by_threads = max(seconds / threads for seconds, threads in work)
        return self._on_each_rank(max(by_threads, sum(seconds for seconds, _ in work) / cores))

    def _disk(self, size: float) -> float:
        return size / self.plan.hardware.disk_speed / self.plan.hardware.nodes / 3600

    def _on_each_rank(self, seconds: float) -> float:
        return seconds / self.plan.hardware.ranks / 3600

    def _rate(self, stage: Stage, dtype: torch.dtype, work: StageWork, flops: float) -> Rate:
        """Return the rate at which the `flops` of some `work` go by."""
        hardware = self.plan.hardware
        if hardware.flops:
            return Rate(hardware.flops, "as given")
        if not self.plan.on_gpu:
            return Rate(
                cpu_flops(dtype) / hardware.ranks, "estimated from a matrix multiplication on this CPU"
            )
        if speed := measured_speed(hardware.name, stage, self._fused):
            modelled = flops / work.seconds(H100_RATES, dtype, self._fused)
            return Rate(modelled * speed, "scaled to what `make gpu-check` measured on this GPU")
        modelled = flops / work.seconds(self._rates, dtype, self._fused)
        return Rate(modelled, f"by the cost model of the {hardware.gpu.name}")

    @property
    def _rates(self) -> Rates:
        return Rates.of(self.plan.hardware.gpu)

    @property
    def _fused(self) -> bool:
        return self.plan.recipe.kernels != "torch"

    @property
    def _capture_flops(self) -> float:
        return self.plan.size.flops_per_token(self.plan.data.captured_length) + self.plan.tower_flops
