"""The time that writing the answers takes, by the cost model.

Every batch is taken to be full, and an engine's host to keep up, so real jobs take longer.
"""

from dataclasses import dataclass, replace

import torch

from eagle3_mla.model.cost.decoding import DecodingCost, Stack, served_weight_bytes
from eagle3_mla.model.cost.gpus import Gpu
from eagle3_mla.model.cost.rates import Rates
from eagle3_mla.model.machine import USABLE
from eagle3_mla.model.target.sizes import TargetSize

_OWN_LAYER_OPERATIONS = 15  # in a step of our decoder: it has 440 for DeepSeek-V2-Lite's 27 layers
_MAX_CONCURRENCY = 1024  # engines admit no more requests unless they are told to


@dataclass(frozen=True)
class RegenerationCost:
    size: TargetSize
    prompt_tokens: float  # that are read
    answer_tokens: float
    context: float  # of the mean answer token
    mean_length: float  # of a conversation

    @property
    def flops(self) -> float:
        per_token = self.size.flops_per_token(2 * self.context)
        return (
            self.prompt_tokens + self.answer_tokens
        ) * per_token + self.answer_tokens * 2 * self.size.embedding

    def concurrency(self, gpu: Gpu, gpus: int) -> int:
        """Return the largest power of two of whole conversations whose cache fits beside the weights."""
        free = USABLE * gpu.memory - served_weight_bytes(self.size.config, gpus, "tp")
        cost = DecodingCost(Rates.of(gpu), gpus, "tp", self.mean_length)
        fitting = int(free / cost.cache_bytes(Stack.of_target(self.size.config), 1))
        return min(1 << (max(fitting, 1).bit_length() - 1), _MAX_CONCURRENCY)

    def server_seconds(self, gpu: Gpu, gpus: int, concurrency: int) -> float:
        """Return the time by the clock on a tensor-parallel server."""
        return self._seconds(Rates.of(gpu), gpus, concurrency)

    def local_seconds(self, rates: Rates, dtype: torch.dtype, batch_size: int) -> float:
        """Return the time on one GPU, in CUDA graphs."""
        own = replace(rates, layer_operations=_OWN_LAYER_OPERATIONS, number_bytes=dtype.itemsize)
        return self._seconds(own, 1, batch_size)

    def _seconds(self, rates: Rates, gpus: int, batch_size: int) -> float:
        target = Stack.of_target(self.size.config, rates.number_bytes)
        step = DecodingCost(rates, gpus, "tp", self.context).step_seconds(target, batch_size)
        prompts = self.prompt_tokens * self.size.flops_per_token(2 * self.context)
        return self.answer_tokens / batch_size * step + prompts / rates.flops / gpus
