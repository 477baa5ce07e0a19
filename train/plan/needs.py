"""What a recipe will need, worked out before anything is downloaded or rented."""

import functools
import math
from dataclasses import dataclass

import torch

from eagle3_mla.data.batches.rolling_windows import RollingWindows
from eagle3_mla.data.capture.backends.choice import bytes_to_download
from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.data.capture.backends.streamed import windows_per_call
from eagle3_mla.data.capture.sample_set import SampleSet
from eagle3_mla.data.capture.stage import layers_to_store, still_to_capture
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.stores.recorded_states import recorded_layers
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.capacity import decoding_obstacle
from eagle3_mla.model.devices import DTYPES, inference_dtype, training_dtype
from eagle3_mla.model.machine import Machine, Memory
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.first_weights.head import head_config
from eagle3_mla.train.plan.capture_cost import CaptureCost
from eagle3_mla.train.plan.data_size import Amount, ExpectedData
from eagle3_mla.train.plan.hardware import Hardware, cpu_flops
from eagle3_mla.train.plan.measured_speeds import Stage, measured_speed
from eagle3_mla.train.plan.regeneration_cost import RegenerationCost
from eagle3_mla.train.plan.training_cost import TrainingCost

# What Python and its libraries take, by whether there is a GPU.
_PROCESS = {False: Memory(host=0.4e9), True: Memory(1e9, 3e9)}


@dataclass(frozen=True)
class Rate:
    flops: float  # that one rank sustains in a stage
    source: str


class Plan:
    def __init__(self, recipe: Recipe, weights: ModelWeights, data: ExpectedData, hardware: Hardware) -> None:
        self.recipe, self.weights, self.data, self.hardware = recipe, weights, data, hardware
        self.mode, self.on_gpu = recipe.capture.mode, hardware.machine.gpu is not None
        self.head, self.size = head_config(recipe, weights), TargetSize.of(weights.config)
        self.stored_layers = layers_to_store(recipe, weights, self.head.aux_layers)
        device, layers = torch.device("cuda" if self.on_gpu else "cpu"), len(self.stored_layers)
        self.target_dtype = inference_dtype(recipe.target.dtype, device)
        self.train_dtype = training_dtype(recipe.train.dtype, device)
        self.training = TrainingCost.of(recipe, self.head, data)
        self.capture = CaptureMemory(
            recipe, weights.config, layers, self.target_dtype, data.longest, data.train.tokens
        )
        self.backend = self.capture.choose(self._free_for_capture)
        self.feature = FeatureSize.of(
            self.head.hidden_size, layers, recipe.capture.dtype, recipe.capture.fp8_aux
        )

    @property
    def size_is_known(self) -> bool:
        """If not, `size` is that of a dense model of the target's widths, and no figure may come from it."""
        return not self.weights.config.unsupported

    @property
    def can_decode(self) -> bool:
        """Decoding may spread the layers over all GPUs."""
        machines = [self.hardware.machine] * self.hardware.ranks
        return decoding_obstacle(self.weights.config, self.target_dtype, machines) is None

    @property
    def epochs(self) -> float:
        """Passes over the data. Each repeated pass over a rolling window counts."""
        return self.training.steps / self.training.steps_per_epoch

    @functools.cached_property
    def new_share(self) -> float:
        """The share of the tokens that the store lacks. It is looked up only in `stored` mode."""
        if self.mode != "stored" or self.data.store is None:
            return 1
        return self._lacking.tokens / (self.data.train.tokens + self.data.held_out.tokens)

    @functools.cached_property
    def _lacking(self) -> SampleSet:
        assert self.data.store
        return still_to_capture(self.recipe, self.weights, self.data.store.splits, self.stored_layers)

    @functools.cached_property
    def own_share(self) -> float:
        """The share of the captured tokens that no other sample of their shard has before them."""
        if self.data.store is None or self.mode == "online" or self.data.distinct_share == 1:
            return 1
        if self.mode == "stored":
            wanted = self._lacking
        elif self.window_bytes < 0:
            return 1
        else:
            wanted = SampleSet.of(None, {"train": self.data.store["train"]}).subset(
                self._windows.at(0).samples
            )
        saved = wanted.in_sharing_order(self.weights.config).tokens_saved(self.recipe.capture.shard_tokens)
        return 1 - saved / max(wanted.tokens, 1)

    @property
    def computed_share(self) -> float:
        """A server is sent every sample whole, and so is transformers."""
        return self.own_share if self.backend in ("resident", "streamed") else 1

    @functools.cached_property
    def _windows(self) -> RollingWindows:
        assert self.data.store
        sizes, shares = (self.head.hidden_size, len(self.stored_layers)), self.weights.config.shares_prefixes
        return RollingWindows(self.recipe, self.data.store, *sizes, shares=shares)

    @property
    def captured_tokens(self) -> float:
        times = 1 if self.mode == "stored" else self.epochs / self.recipe.capture.passes
        return (
            (self.data.train.tokens * times + self.data.held_out.tokens)
            * self.new_share
            * self.computed_share
        )

    @functools.cached_property
    def window_bytes(self) -> float:
        """The training features that are on the disk at one time. Negative if `disk_gb` holds no step."""
        settings, whole = self.recipe.capture, self._bytes(self.data.train)
        if self.mode != "rolling":
            return self._stored_bytes(self.data.train) if self.mode == "stored" else 0
        if self.data.store is not None:
            try:
                return self._windows.largest_bytes()
            except UserError:
                return -1
        room = (settings.disk_gb or 0) * 1e9 - self._bytes(self.data.held_out)
        needed = whole * min(self.epochs / settings.passes, 1)
        return min(room, needed) if room > whole / self.training.steps_per_epoch else -1

    @property
    def smallest_window_bytes(self) -> float:
        """The held-out features and those of an average step."""
        return self._bytes(self.data.held_out) + self._bytes(self.data.train) / self.training.steps_per_epoch

    @property
    def feature_bytes(self) -> float:
        """Those that the run adds to the disk."""
        return (self._stored_bytes(self.data.held_out) + max(self.window_bytes, 0)) * self.new_share

    @property
    def checkpoint_bytes(self) -> int:
        return self.training.checkpoint_bytes(self.train_dtype)

    @property
    def head_bytes(self) -> int:
        return self.training.head_bytes(2 * self.size.embedding, self.weights.config.quantization is not None)

    @property
    def disk_bytes(self) -> float:
        """Under `output_dir` and `capture.dir`. A token and its mask take 5 bytes."""
        tokens = 5 * (self.data.train.tokens + self.data.held_out.tokens)
        return (
            tokens + self.feature_bytes + max(self.recording_bytes, self.checkpoint_bytes + self.head_bytes)
        )

    @property
    def recording_bytes(self) -> float:
        """The states that regeneration records beside its answers. They are deleted before training."""
        states = len(recorded_layers(self.stored_layers, self.weights.config.layers))
        per_token = 4 + states * self.head.hidden_size * DTYPES[self.recipe.capture.dtype].itemsize
        return (self.data.train.tokens + self.data.held_out.tokens) * per_token * self._records

    @property
    def _records(self) -> bool:
        return self.recipe.data.regenerate.record_features

    @property
    def tokens_at_once(self) -> float:
        """What one rank has to capture before training goes on."""
        if self.mode == "rolling" and self.own_share < 1:
            tokens = float(self._windows.schedule.samples.lengths[self._windows.at(0).samples].sum())
        else:
            share = max(self.window_bytes, 1) / self._stored_bytes(self.data.train)
            tokens = self.data.train.tokens * share + self.data.held_out.tokens * (self.mode == "stored")
        return max(tokens * self.new_share * self.computed_share / self.hardware.ranks, 1)

    @property
    def stream_tokens(self) -> int:
        """The streaming window. Like capture itself, this cuts the tokens at hand into even ones."""
        most = self.capture.stream_tokens(self._free_for_capture) or self.data.longest
        return math.ceil(self.tokens_at_once / math.ceil(self.tokens_at_once / most))

    @property
    def capture_memory(self) -> Memory:
        return self._target_memory() + self._beside_capture

    @property
    def _beside_capture(self) -> Memory:
        """Between rolling windows the head, its optimizer and the target's tables wait on the host."""
        parked = (
            self.training.weight_bytes(self.train_dtype)
            + self.training.optimizer_bytes
            + 4 * self.size.embedding
        )
        return _PROCESS[self.on_gpu] + Memory(host=parked * (self.mode == "rolling"))

    @property
    def _free_for_capture(self) -> Machine:
        return self.hardware.machine.without(self._beside_capture)

    @property
    def training_memory(self) -> Memory:
        own = self.training.memory(self.train_dtype, self.hardware.ranks, self.on_gpu) + _PROCESS[self.on_gpu]
        return own + self._target_memory() if self.mode == "online" else own

    @property
    def weight_bytes_read(self) -> float:
        if self.recipe.capture.uses_server:
            return 2 * self.size.shared_parameters
        at_once = {"streamed": self.stream_tokens}.get(self.backend, self.tokens_at_once)
        readings = self.hardware.ranks if self.mode == "online" else self.captured_tokens / at_once
        return math.ceil(round(readings, 2)) * self.size.all_layer_bytes

    @property
    def feature_bytes_read(self) -> float:
        return 0 if self.mode == "online" else self._bytes(self.data.train) * self.epochs

    @property
    def regeneration_hours(self) -> float | None:
        """Of one GPU's work, or of this CPU's. It is a lower bound, and None if there is none to tell."""
        settings, data = self.recipe.data.regenerate, self.data
        if settings.backend == "none" or not self.size_is_known:
            return None
        tokens, answers = data.train.tokens + data.held_out.tokens, data.train.labels + data.held_out.labels
        batch = settings.batch_size if settings.backend == "local" else settings.concurrency
        cost = RegenerationCost(self.size, tokens, answers, data.mean_length, batch)
        if settings.backend == "server":
            return cost.server_seconds() / 3600
        if self.on_gpu:
            return cost.local_seconds(self.target_dtype) / 3600
        return cost.flops / cpu_flops(self.target_dtype) / 3600

    @property
    def download_bytes(self) -> float:
        if self.recipe.capture.uses_server:
            return 2 * self.size.shared_parameters * self.weights.share_to_download()
        return bytes_to_download(self.weights)

    @property
    def capture_computing_hours(self) -> float:
        flops = self._capture_flops * self.captured_tokens * (not self._records)
        return flops / self.capture_rate.flops / self._rank_seconds

    @property
    def capture_hours(self) -> float:
        """Streaming reads and writes while it computes, except for writing the last window of each call."""
        computing, per_hour = self.capture_computing_hours, self.hardware.disk_speed * self._rank_seconds
        reading = (self.recording_bytes if self._records else self.weight_bytes_read) / per_hour
        written = (
            self.captured_tokens
            / self.computed_share
            / self.data.train.tokens
            * self._stored_bytes(self.data.train)
        )
        writing = written * (self.mode != "online") / per_hour
        if self.backend != "streamed":
            return computing + reading + writing
        windows = math.ceil(self.tokens_at_once / self.stream_tokens)
        per_call = windows_per_call(self.recipe.capture.shard_tokens, self.stream_tokens)
        alone = math.ceil(windows / per_call) / windows
        return max(computing, reading + writing * (1 - alone)) + writing * alone

    @property
    def training_hours(self) -> float:
        computing = self.training.flops_per_epoch() * self.epochs / self.training_rate.flops
        return max(computing, self.feature_bytes_read / self.hardware.disk_speed) / self._rank_seconds

    @property
    def capture_rate(self) -> Rate:
        batch = max(self.recipe.capture.batch_tokens, round(self.data.mean_length))
        cost = CaptureCost(self.weights.config, self.target_dtype, self.data.mean_length, batch, self._fused)
        if self.backend == "streamed":
            seconds = cost.streamed_seconds(self.stream_tokens)
        else:
            seconds = cost.resident_seconds(self.capture.per_token)
        return self._rate("capture", self.target_dtype, self._capture_flops / seconds)

    @property
    def training_rate(self) -> Rate:
        training, ranks = self.training, self.hardware.ranks
        seconds = training.step_seconds(self.train_dtype, ranks, self._fused) * training.steps_per_epoch
        return self._rate("training", self.train_dtype, training.flops_per_epoch() / ranks / seconds)

    def _rate(self, stage: Stage, dtype: torch.dtype, modelled: float) -> Rate:
        if self.hardware.flops:
            return Rate(self.hardware.flops, "as given")
        if not self.on_gpu:
            return Rate(cpu_flops(dtype) / self.hardware.ranks, "from a product timed on this CPU")
        if speed := measured_speed(self.hardware.name, stage, self._fused):
            return Rate(modelled * speed, "scaled to what `make gpu-check` measured on this GPU")
        return Rate(modelled, "by the cost model of an H100")

    @property
    def _fused(self) -> bool:
        return self.recipe.kernels != "torch"

    @property
    def _capture_flops(self) -> float:
        return self.size.flops_per_token(self.data.mean_length)

    @property
    def _rank_seconds(self) -> float:
        return 3600 * self.hardware.ranks

    def _target_memory(self) -> Memory:
        if self.recipe.capture.uses_server:
            return self.capture.server()
        if not self.size_is_known:
            return self.capture.writing
        if self.backend == "streamed":
            return self.capture.streamed(self.stream_tokens)
        return self.capture.resident()

    def _stored_bytes(self, amount: Amount) -> float:
        return self.feature.total(amount.tokens, amount.labels, amount.tokens * (1 - self.own_share))

    def _bytes(self, amount: Amount) -> float:
        return self.feature.total(amount.tokens, amount.labels)
