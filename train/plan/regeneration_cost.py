"""The least time that writing the answers takes, by the cost model.

An engine's exchange among GPUs and batches that are not full are left out, so real jobs take longer.
"""

from dataclasses import dataclass, replace

import torch

from eagle3_mla.model.cost.decoding import DecodingCost, Stack
from eagle3_mla.model.cost.rates import Rates
from eagle3_mla.model.target.sizes import TargetSize

_OWN_LAYER_OPERATIONS = 15  # in a step of our decoder: it has 440 for DeepSeek-V2-Lite's 27 layers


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

    def server_seconds(self, rates: Rates) -> float:
        """Return the sum over the server's GPUs. Their number is unknown, so launches are left out."""
        return self._seconds(replace(rates, operation_seconds=0))

    def local_seconds(self, rates: Rates, dtype: torch.dtype) -> float:
        """Return the time on one GPU, in CUDA graphs."""
        own = replace(rates, layer_operations=_OWN_LAYER_OPERATIONS, number_bytes=dtype.itemsize)
        return self._seconds(own)

    def _seconds(self, rates: Rates) -> float:
        target = Stack.of_target(self.size.config, rates.number_bytes)
        step = DecodingCost(rates, 1, "tp", self.mean_length / 2).step_seconds(target, self.batch)
        prompts = (self.tokens - self.answer_tokens) * self.size.flops_per_token(self.mean_length)
        return self.answer_tokens / self.batch * step + prompts / rates.flops
