"""The least time that writing the answers takes, by the cost model's rates.

A decoding step reads every weight that its batch needs, and the cache. An engine's own overheads, its
exchange among GPUs and batches that are not full are left out, so real jobs take longer.
"""

from dataclasses import dataclass

import torch

from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.train.plan.rates import LAUNCH_SECONDS, MEMORY_SPEED, PRODUCT_FLOPS

_LAYER_OPERATIONS = 16  # in a decoding step with fused kernels: 431 for DeepSeek-V2-Lite's 27 layers
_NUMBER_BYTES = 2  # in the cache and in the embedding


@dataclass(frozen=True)
class RegenerationCost:
    size: TargetSize
    tokens: float  # in the conversations
    answer_tokens: float
    mean_length: float
    batch: int  # conversations that are answered at once

    @property
    def flops(self) -> float:
        output_head = 2 * self.size.embedding
        return self.tokens * self.size.flops_per_token(self.mean_length) + self.answer_tokens * output_head

    def server_seconds(self) -> float:
        """Summed over the server's GPUs, which hold the weights as they are stored."""
        return self._seconds(self._step_seconds(self.size.stored_bytes, self.size.mean_expert_bytes))

    def local_seconds(self, dtype: torch.dtype) -> float:
        """On one GPU, in CUDA graphs."""
        size = self.size
        expert = size.mean_expert_bytes if size.config.quantization else size.expert * dtype.itemsize
        launching = size.config.layers * _LAYER_OPERATIONS * LAUNCH_SECONDS
        return self._seconds(self._step_seconds(size.loaded_bytes(dtype), expert) + launching)

    def _seconds(self, step_seconds: float) -> float:
        prompts = (self.tokens - self.answer_tokens) * self.size.flops_per_token(self.mean_length)
        reading = self.answer_tokens / self.batch * step_seconds + prompts / PRODUCT_FLOPS
        return max(reading, self.flops / PRODUCT_FLOPS)

    def _step_seconds(self, all_bytes: float, expert_bytes: float) -> float:
        """A step reads all weights except its idle experts, and the embedding unless that is tied."""
        size, config = self.size, self.size.config
        unread: float = (size.shared_parameters - size.embedding) * _NUMBER_BYTES
        if config.experts:
            idle = config.experts.routed - config.experts.touched(self.batch)
            unread += sum(map(config.has_experts, range(config.layers))) * idle * expert_bytes
        per_token = config.layers * config.cache.numbers
        cache = self.batch * self.mean_length / 2 * per_token * _NUMBER_BYTES
        return (all_bytes - unread + cache) / MEMORY_SPEED
