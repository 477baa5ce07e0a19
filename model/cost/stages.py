"""The time of capture and of training on a GPU: their arithmetic, at each stage's efficiency.

An efficiency is the share of a stage's time, attention aside, that its products would take at the full rate.
`make bench-model` finds it in a trace of the real code, and writes it to `efficiencies.yaml`.
"""

import functools
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, Literal

import torch
import yaml

from eagle3_mla.model.cost.rates import ISSUE_SECONDS, Rates, Work
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.sizes import TargetSize

Stage = Literal["streamed capture", "resident capture", "autoregressive training", "block training"]
EFFICIENCIES = "efficiencies.yaml"


@dataclass(frozen=True)
class Efficiency:
    """What a trace showed of one stage, with either the plain or the fused kernels."""

    share: float  # of the time that the products would take at the full rate
    hidden_size: int  # of the model that was traced
    launches: int  # for each pass through a layer

    def at(self, hidden_size: int) -> float:
        """Scale the share to another model. Products grow with the square of the width, the rest with it."""
        return 1 / (1 + (1 / self.share - 1) * self.hidden_size / hidden_size)


def stored_efficiency(stage: Stage, fused: bool) -> Efficiency:
    return Efficiency(**_stored()[stage]["fused" if fused else "plain"])


@functools.cache
def _stored() -> dict[str, Any]:
    return yaml.safe_load(files(__package__).joinpath(EFFICIENCIES).read_bytes())


@dataclass(frozen=True)
class StageWork:
    """One batch of a capture, or one rank's optimizer step."""

    stage: Stage
    work: Work
    layer_passes: float
    hidden_size: int
    key_width: int
    value_width: int

    @classmethod
    def of_capture(
        cls, config: TargetConfig, tokens: float, sample_length: float, streamed: bool
    ) -> "StageWork":
        size = TargetSize.of(config)
        products = size.flops_per_token(0)
        work = Work(products, size.flops_per_token(sample_length) - products) * tokens
        shape = config.attention
        widths = (shape.key_width, shape.value_width) if isinstance(shape, MLAShape) else (shape.width,) * 2
        stage: Stage = "streamed capture" if streamed else "resident capture"
        return cls(stage, work, config.layers, config.hidden_size, *widths)

    def seconds(self, rates: Rates, dtype: torch.dtype, fused: bool) -> float:
        """Return the GPU's time, or the time in which Python issues the work if that is longer."""
        efficiency = stored_efficiency(self.stage, fused)
        products = self.work.products / rates.flops
        overhead = products / efficiency.at(self.hidden_size) - products
        if dtype == torch.float32:  # it has no tensor cores, and moves twice the bytes
            on_gpu = self.work.flops / rates.float32_flops + 2 * overhead
        else:
            on_gpu = products + overhead + self._beside_products(rates, fused)
        return max(on_gpu, self.layer_passes * efficiency.launches * ISSUE_SECONDS)

    def efficiency(self, seconds: float, launches: float, rates: Rates, fused: bool) -> Efficiency:
        """Return the efficiency at which this work takes that long in a 16-bit type."""
        share = self.work.products / rates.flops / (seconds - self._beside_products(rates, fused))
        return Efficiency(round(share, 4), self.hidden_size, round(launches / self.layer_passes))

    def _beside_products(self, rates: Rates, fused: bool) -> float:
        attention = self.work.attention / rates.attention_flops(self.key_width, self.value_width, fused)
        return attention + self.work.bytes / rates.memory_speed
