"""What a recipe will need, worked out before anything is downloaded or rented."""

import functools
import math
import time
from dataclasses import dataclass

import torch

from eagle3_mla.data.batches.rolling_windows import RollingWindows
from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.data.stores.features import FeatureSize
from eagle3_mla.data.stores.recorded_states import recorded_layers
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import DTYPES, default_device, describe_device, inference_dtype, training_dtype
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.machine import Machine, Memory, free_disk
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.first_weights.head import head_config
from eagle3_mla.train.plan.data_size import Amount, ExpectedData
from eagle3_mla.train.plan.training_cost import TrainingCost

_GPU_FLOPS = 400e12  # an H100 at 40% of its peak
_CPU_EFFICIENCY = 0.6  # of the speed of one large matrix product
_PROCESS = {False: Memory(host=0.4e9), True: Memory(1e9, 3e9)}  # Python and its libraries; with CUDA


@dataclass(frozen=True)
class Hardware:
    name: str
    machine: Machine  # for one rank
    ranks: int
    free_disk: float
    disk_speed: float  # bytes a second, for each rank
    flops: float | None  # None: this CPU's, which is measured

    @classmethod
    def assumed(
        cls,
        recipe: Recipe,
        gpus: int,
        gpu_gb: float | None,
        host_gb: float | None,
        disk_gb: float | None,
        disk_speed: float,
        tflops: float | None,
    ) -> "Hardware":
        """This machine, except for what is given. A GPU that is given comes with 256 GB of host memory."""
        here = Machine.here(default_device())
        elsewhere = gpu_gb is not None and here.gpu is None
        host = host_gb * 1e9 / gpus if host_gb else 256e9 if elsewhere else here.host / gpus
        machine = Machine(gpu_gb * 1e9 if gpu_gb else here.gpu, host)
        disk = disk_gb * 1e9 if disk_gb else math.inf if elsewhere else free_disk(recipe.features_dir)
        flops = tflops * 1e12 if tflops else _GPU_FLOPS if machine.gpu else None
        name = "GPU" if gpu_gb else describe_device(default_device())
        return cls(name, machine, gpus, disk, disk_speed * 1e9, flops)


class Plan:
    def __init__(
        self, recipe: Recipe, checkpoint: ModelWeights, data: ExpectedData, hardware: Hardware
    ) -> None:
        self.recipe, self.checkpoint, self.data, self.hardware = recipe, checkpoint, data, hardware
        self.mode, self.on_gpu = recipe.capture.mode, hardware.machine.gpu is not None
        self.head, self.size = head_config(recipe, checkpoint), TargetSize.of(checkpoint.config)
        device, layers = torch.device("cuda" if self.on_gpu else "cpu"), len(self.head.aux_layers)
        self.target_dtype = inference_dtype(recipe.target.dtype, device)
        self.train_dtype = training_dtype(recipe.train.dtype, device)
        self.training = TrainingCost.of(recipe, self.head, data)
        self.capture = CaptureMemory(
            recipe, checkpoint.config, layers, self.target_dtype, data.longest, data.train.tokens
        )
        self.backend = self.capture.choose(self._free_for_capture)
        self.feature = FeatureSize.of(
            self.head.hidden_size, layers, recipe.capture.dtype, recipe.capture.fp8_aux
        )

    @property
    def can_decode(self) -> bool:
        """Decoding may spread the layers over all GPUs."""
        weights = Memory(self.size.parameters * self.target_dtype.itemsize / self.hardware.ranks)
        return not self.checkpoint.config.unsupported and self.hardware.machine.holds(weights)

    @property
    def epochs(self) -> float:
        """Passes over the data, those over a window included."""
        return self.training.steps / self.training.steps_per_epoch

    @property
    def captured_tokens(self) -> float:
        times = 1 if self.mode == "stored" else self.epochs / self.recipe.capture.passes
        return self.data.train.tokens * times + self.data.held_out.tokens

    @functools.cached_property
    def window_bytes(self) -> float:
        """Of the training features that are on the disk together. Negative if the budget holds no step."""
        settings, whole = self.recipe.capture, self._bytes(self.data.train)
        if self.mode != "rolling":
            return whole if self.mode == "stored" else 0
        if self.data.store is not None:
            windows = RollingWindows(
                self.recipe, self.data.store, self.head.hidden_size, len(self.head.aux_layers)
            )
            try:
                return windows.largest_bytes()
            except UserError:
                return -1
        room = (settings.disk_gb or 0) * 1e9 - self._bytes(self.data.held_out)
        needed = whole * min(self.epochs / settings.passes, 1)
        return min(room, needed) if room > whole / self.training.steps_per_epoch else -1

    @property
    def feature_bytes(self) -> float:
        return self._bytes(self.data.held_out) + max(self.window_bytes, 0)

    @property
    def checkpoint_bytes(self) -> int:
        return self.training.checkpoint_bytes(self.train_dtype)

    @property
    def head_bytes(self) -> int:
        return self.training.head_bytes(
            2 * self.size.embedding, self.checkpoint.config.quantization is not None
        )

    @property
    def disk_bytes(self) -> float:
        """Under `output_dir` and `capture.dir`. A token and its mask take 5 bytes."""
        tokens = 5 * (self.data.train.tokens + self.data.held_out.tokens)
        return (
            tokens + self.feature_bytes + max(self.recording_bytes, self.checkpoint_bytes + self.head_bytes)
        )

    @property
    def recording_bytes(self) -> float:
        """Of the states that are recorded with the answers. They are deleted before training."""
        states = len(recorded_layers(self.head.aux_layers, self.checkpoint.config.layers))
        per_token = 4 + states * self.head.hidden_size * DTYPES[self.recipe.capture.dtype].itemsize
        return (self.data.train.tokens + self.data.held_out.tokens) * per_token * self._records

    @property
    def _records(self) -> bool:
        return self.recipe.data.regenerate.record_features

    @property
    def tokens_at_once(self) -> float:
        """What one rank has to capture before training goes on."""
        share = max(self.window_bytes, 1) / self._bytes(self.data.train)
        held_out = self.data.held_out.tokens * (self.mode == "stored")
        return (self.data.train.tokens * share + held_out) / self.hardware.ranks

    @property
    def stream_tokens(self) -> int:
        """As capture does it, the tokens at hand are cut into even windows."""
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
    def capture_hours(self) -> tuple[float, float]:
        """Those of computing, and those of reading the weights. Only streaming overlaps the two."""
        if self._records:
            return 0, self.recording_bytes / self.hardware.disk_speed / self._rank_seconds
        flops = self.size.flops_per_token(self.data.mean_length) * self.captured_tokens
        reading = self.weight_bytes_read / self.hardware.disk_speed
        return flops / self.flops(self.target_dtype) / self._rank_seconds, reading / self._rank_seconds

    @property
    def writing_hours(self) -> float:
        written = self.captured_tokens / self.data.train.tokens * self._bytes(self.data.train)
        return 0 if self.mode == "online" else written / self.hardware.disk_speed / self._rank_seconds

    @property
    def training_hours(self) -> float:
        computing = self.training.flops_per_epoch() * self.epochs / self.flops(self.train_dtype)
        return max(computing, self.feature_bytes_read / self.hardware.disk_speed) / self._rank_seconds

    def flops(self, dtype: torch.dtype) -> float:
        return self.hardware.flops or _cpu_flops(dtype) / self.hardware.ranks

    @property
    def _rank_seconds(self) -> float:
        return 3600 * self.hardware.ranks

    def _target_memory(self) -> Memory:
        if self.recipe.capture.uses_server:
            return self.capture.server()
        if self.backend == "streamed":
            return self.capture.streamed(self.stream_tokens)
        return self.capture.resident()

    def _bytes(self, amount: Amount) -> float:
        return self.feature.total(amount.tokens, amount.labels)


@functools.cache
def _cpu_flops(dtype: torch.dtype, size: int = 1024) -> float:
    matrix, seconds = torch.ones(size, size, dtype=dtype), []
    for _ in range(4):
        start = time.perf_counter()
        linear(matrix, matrix)
        seconds.append(time.perf_counter() - start)
    return 2 * size**3 / min(seconds) * _CPU_EFFICIENCY
