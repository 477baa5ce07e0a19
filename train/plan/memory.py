"""The memory of one rank, while it captures and while it trains."""

import functools
from dataclasses import dataclass

import torch

from eagle3_mla.data.capture.backends.memory import CaptureMemory
from eagle3_mla.data.providers.provider import ProviderTraits
from eagle3_mla.model.machine import NO_MEMORY, Machine, Memory
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.train.plan.hardware import Hardware
from eagle3_mla.train.plan.training_cost import TrainingCost

# What Python and its libraries take, by whether there is a GPU.
_PROCESS = {False: Memory(host=0.4e9), True: Memory(1e9, 3e9)}
# Training also loads the tokenizer and PyTorch's optimizers, and its allocator keeps freed memory.
# `python -m benchmarks.plan` shows the effect on a CPU.
_TRAINING_PROCESS = _PROCESS | {False: Memory(host=0.7e9)}


@dataclass(frozen=True)
class RankMemory:
    """What the trainer holds. The methods add what the target and a window of features take beside it."""

    training: TrainingCost
    dtype: torch.dtype  # that training computes in
    size: TargetSize
    hardware: Hardware

    @property
    def free_for_capture(self) -> Machine:
        return self.hardware.machine.without(_PROCESS[self._on_gpu])

    @property
    def offloaded_bytes(self) -> float:
        """What a rank moves to the host for a window: the head, its optimizer and the target's two tables."""
        optimizer = self.training.optimizer_bytes / self.hardware.ranks
        return self.training.weight_bytes(self.dtype) + optimizer + 4 * self.size.embedding

    def beside_capture(self, traits: ProviderTraits) -> Memory:
        """Return what training holds while the target runs."""
        own = self._trainer
        if not traits.offloads_trainer:
            return own if traits.keeps_target else NO_MEMORY
        if not self._on_gpu:
            return Memory(host=own.device + own.host)
        buffers = self.training.host_buffers(self.dtype, self.hardware.ranks, on_gpu=True)
        return Memory(host=self.offloaded_bytes + buffers)

    def while_capturing(self, traits: ProviderTraits, target: Memory) -> Memory:
        beside = self.beside_capture(traits) if traits.offloads_trainer else NO_MEMORY
        return target + beside + _PROCESS[self._on_gpu]

    def while_training(self, traits: ProviderTraits, target: Memory, capture: CaptureMemory) -> Memory:
        """Return the peak. On the host it may be that of the fitted start, before the first step."""
        own = self._trainer
        fitting = self.training.fitting_memory(self.dtype, self.hardware.ranks, self._on_gpu)
        if self._on_gpu:
            own = Memory(own.device, max(own.host, fitting.host))
        else:
            own = max(own, fitting, key=lambda each: each.device + each.host)
        own += _TRAINING_PROCESS[self._on_gpu]
        if traits.holds_windows:
            return own + _window(capture)
        return own + target if traits.keeps_target else own

    @property
    def _on_gpu(self) -> bool:
        return self.hardware.machine.gpu is not None

    @functools.cached_property
    def _trainer(self) -> Memory:
        return self.training.memory(self.dtype, self.hardware.ranks, self._on_gpu)


def target_memory(capture: CaptureMemory, stream_tokens: int | None, size_is_known: bool) -> Memory:
    """Return what the target takes, with its window of features. Only a streamed one has `stream_tokens`."""
    if stream_tokens is not None:
        return capture.streamed(stream_tokens, capture.held_tokens or 0)
    if capture.settings.uses_server:
        return capture.server() + _window(capture)
    return (capture.resident() if size_is_known else capture.writing) + _window(capture)


def _window(capture: CaptureMemory) -> Memory:
    return Memory(host=(capture.held_tokens or 0) * capture.per_token)
