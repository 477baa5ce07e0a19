"""The least time that writing the answers takes, by the cost model's rates.

A decoding step reads every weight that its batch needs, and the cache. An engine's own overheads, its
exchange among GPUs and batches that are not full are left out, so real jobs take longer.
"""

from dataclasses import dataclass

import torch

from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.train.plan.rates import HOST_SECONDS, MEMORY_SPEED, PRODUCT_FLOPS

_LAYER_OPERATIONS = 52  # in a step of our decoder: 1,400 for the 27 layers of DeepSeek-V2-Lite
_CACHE_BYTES = 2  # for each number in the cache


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
        trunks = sum(map(self.size.trunk_bytes, range(self.size.config.layers))) + 2 * self.size.embedding
        return self._seconds(self._step_seconds(trunks, self.size.expert_bytes))

    def local_seconds(self, dtype: torch.dtype) -> float:
        """On one GPU. The weights are widened, and Python issues each operation of a step."""
        trunks = (sum(self.size.trunks) + self.size.embedding) * dtype.itemsize
        issuing = self.size.config.layers * _LAYER_OPERATIONS * HOST_SECONDS
        return self._seconds(max(self._step_seconds(trunks, self.size.expert * dtype.itemsize), issuing))

    def _seconds(self, step_seconds: float) -> float:
        prompts = (self.tokens - self.answer_tokens) * self.size.flops_per_token(self.mean_length)
        reading = self.answer_tokens / self.batch * step_seconds + prompts / PRODUCT_FLOPS
        return max(reading, self.flops / PRODUCT_FLOPS)

    def _step_seconds(self, trunk_bytes: float, expert_bytes: float) -> float:
        config, experts = self.size.config, 0.0
        if config.experts:  # those that some token of the batch is routed to, if routing is even
            idle = (1 - config.experts.active / config.experts.routed) ** self.batch
            experts = sum(map(self.size.experts_in, range(config.layers))) * (1 - idle)
        per_token = config.layers * config.cache.parts * config.cache.groups * config.cache.width
        cache = self.batch * self.mean_length / 2 * per_token * _CACHE_BYTES
        return (trunk_bytes + experts * expert_bytes + cache) / MEMORY_SPEED
