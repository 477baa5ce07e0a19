"""What a GPU has to do to capture one token, from the target's config alone.

It is the cost model in closed form. tests/benchmarks/test_cost_model.py holds it to the traced code.
"""

import math
from dataclasses import dataclass

import torch

from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.sizes import TargetSize
from eagle3_mla.model.target.streaming.layer_pass import WindowLayout
from eagle3_mla.train.plan.rates import (
    FLOAT32_FLOPS,
    MEMORY_SPEED,
    PAGEABLE_COPY_SPEED,
    PRODUCT_FLOPS,
    Work,
    attention_rate,
)


@dataclass(frozen=True)
class CaptureCost:
    config: TargetConfig
    dtype: torch.dtype
    sample_length: float
    batch_tokens: int
    fused: bool  # else the plain version of every operation runs

    def streamed_seconds(self, window: int) -> float:
        """For one token of a window of this size. Copies run beside the work, and the disk is left out."""
        work = self._trunks()
        if experts := self.config.experts:
            layout, hidden = WindowLayout.of(self.config, window, self.dtype), self.config.expert_input
            pieces = math.ceil(window * experts.active / experts.routed / layout.parts / layout.expert_rows)
            # Each part of the window widens every expert. Around its products, rows are gathered and added.
            stepwise = self.config.quantization is not None and not self.fused
            widening = self._moving(TargetSize.of(self.config).expert * (6.3 if stepwise else 1.5))
            each = widening + Work(launches=(21 if stepwise else 3) + (5 if self.fused else 9) * pieces)
            pair = 5 * hidden + 3 * experts.width if self.fused else 13 * hidden + 5 * experts.width
            layer = self._moving(experts.active * pair + 5 * hidden)
            layer += self._float32_router * (not self.fused)
            work += (layer + each * (experts.routed * layout.parts / window)) * self._expert_layers
        return self._seconds(work)

    def resident_seconds(self, feature_bytes: float) -> float:
        """For one token, whose features are copied to the host while the GPU waits."""
        work = self._trunks() + Work(copy_seconds=feature_bytes / PAGEABLE_COPY_SPEED)
        if experts := self.config.experts:  # rows are sorted by expert, sorted back, and summed in float32
            layer = self._moving(experts.active * (9 * self.config.expert_input + 3 * experts.width))
            layer += self._float32_router + Work(launches=12 / self.batch_tokens)
            # With few rows for each expert, reading its weights takes longer than multiplying by them.
            expert = TargetSize.of(self.config).expert
            reading = expert * self.dtype.itemsize * experts.routed / self.batch_tokens
            layer += Work(bytes=max(reading - 2 * expert * experts.active * MEMORY_SPEED / PRODUCT_FLOPS, 0))
            work += layer * self._expert_layers
        return self._seconds(work)

    @property
    def _expert_layers(self) -> int:
        return sum(map(self.config.has_experts, range(self.config.layers)))

    @property
    def _float32_router(self) -> Work:
        """What the router costs more without tensor cores, counted as 16-bit operations of the same time."""
        assert self.config.experts
        flops = 2 * self.config.hidden_size * self.config.experts.routed * (self.dtype != torch.float32)
        return Work(flops * (PRODUCT_FLOPS / FLOAT32_FLOPS - 1), bytes=6 * self.config.hidden_size)

    @property
    def _widths(self) -> tuple[int, int]:
        """Of a head's keys and values."""
        shape = self.config.attention
        return (shape.key_width, shape.value_width) if isinstance(shape, MLAShape) else (shape.width,) * 2

    def _trunks(self) -> Work:
        """All arithmetic, with the bytes and launches of everything but the routed experts."""
        config, size = self.config, TargetSize.of(self.config)
        products = size.flops_per_token(0)
        keys = config.attention.heads * self._widths[0] * (6 if self.fused else 13)
        samples = self.batch_tokens / self.sample_length  # plain attention takes them one by one
        launches = 16 if self.fused else 18 + samples
        if isinstance(config.attention, MLAShape):  # with the router's, since such targets have experts
            launches = 26 if self.fused else 38 + 2 * samples
        layer = self._moving(8 * config.hidden_size + keys) + Work(launches=launches / self.batch_tokens)
        shared = config.experts.shared * config.experts.width if config.experts else 0
        gated = (
            self._expert_layers * shared + (config.layers - self._expert_layers) * config.intermediate_size
        )
        work = Work(products, size.flops_per_token(self.sample_length) - products) + layer * config.layers
        return work + self._moving(gated * (3 if self.fused else 5)) + self._k3_extras()

    def _k3_extras(self) -> Work:
        """The mixtures of attention residuals, and the passes over linear attention's activations."""
        config = self.config
        if not (k3 := config.k3):
            return Work()
        blocks = sum(
            k3.blocks_before(layer) + k3.blocks_before(layer + 1) + 8 for layer in range(config.layers)
        )
        mixtures = self._moving(blocks * config.hidden_size * (1 if self.fused else 14))
        delta = self._moving(k3.delta.heads * k3.delta.width * (36 if self.fused else 260))
        delta += Work(launches=16 / self.batch_tokens if self.fused else 0.3)
        return mixtures + delta * len(k3.delta_layers)

    def _moving(self, numbers: float) -> Work:
        return Work(bytes=numbers * self.dtype.itemsize)

    def _seconds(self, work: Work) -> float:
        return work.seconds(self.dtype, attention_rate(*self._widths, self.fused))
