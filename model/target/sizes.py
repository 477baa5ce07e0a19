"""How large a target is and how much work it does, from its config alone."""

import functools
import re
from dataclasses import dataclass

import torch

from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.storage.quantization import Fp4, PackedInt4
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.tensor_names import (
    empty_layer,
    is_float32,
    may_stay_quantized,
    output_scorer_shapes,
    trunk_parameters,
)

_PLAIN_BYTES = 2  # of a stored weight that is not quantised


@dataclass(frozen=True)
class TargetSize:
    config: TargetConfig
    trunks: tuple[int, ...]  # the parameters of each layer, without its routed experts
    expert: int  # the parameters of one routed expert
    quantized: tuple[int, ...]  # those of each trunk that are stored quantised
    kept: int  # those of all trunks that a device holds quantised too
    float32: int  # those that are float32 on a device

    @staticmethod
    @functools.cache
    def of(config: TargetConfig) -> "TargetSize":
        layers = [trunk_parameters(empty_layer(config, index)) for index in range(config.layers)]
        trunks = tuple(sum(tensor.numel() for tensor in layer.values()) for layer in layers)
        expert = 3 * config.expert_input * config.experts.width if config.experts else 0
        narrow = [
            {name: tensor for name, tensor in layer.items() if _is_quantized(config, index, name, tensor)}
            for index, layer in enumerate(layers)
        ]
        quantized = tuple(sum(tensor.numel() for tensor in layer.values()) for layer in narrow)
        kept = sum(t.numel() for layer in narrow for name, t in layer.items() if may_stay_quantized(name, t))
        float32 = sum(
            tensor.numel() for layer in layers for name, tensor in layer.items() if is_float32(name)
        )
        return TargetSize(config, trunks, expert, quantized, kept, float32)

    def experts_in(self, layer: int) -> int:
        config = self.config
        return config.experts.routed if config.experts and config.has_experts(layer) else 0

    @property
    def embedding(self) -> int:
        return self.config.vocab_size * self.config.hidden_size

    @property
    def shared_parameters(self) -> int:
        return self.embedding * (1 if self.config.tied_embeddings else 2)

    @property
    def routed_experts(self) -> int:
        """In all layers together."""
        return sum(map(self.experts_in, range(self.config.layers)))

    @property
    def routed_parameters(self) -> int:
        return self.routed_experts * self.expert

    @property
    def parameters(self) -> int:
        norms = self.config.hidden_size * (1 + len(output_scorer_shapes(self.config)))
        return self.shared_parameters + norms + sum(self.trunks) + self.routed_parameters

    def loaded_bytes(self, dtype: torch.dtype, widen: bool = False) -> float:
        """What the whole target takes on a device, after `load_target` with these arguments."""
        quantization = self.config.quantization
        everything = self.parameters * dtype.itemsize + self.float32 * (4 - dtype.itemsize)
        if widen or quantization is None:
            return everything
        kept = self.routed_parameters + self.kept
        return everything - kept * (dtype.itemsize - quantization.bytes_per_weight)

    @property
    def expert_bytes(self) -> float:
        """As it is stored, like the other sizes in bytes below."""
        quantization = self.config.quantization
        return self.expert * (quantization.bytes_per_weight if quantization else _PLAIN_BYTES)

    def trunk_bytes(self, layer: int) -> float:
        quantization = self.config.quantization
        saved = _PLAIN_BYTES - quantization.bytes_per_weight if quantization else 0
        return self.trunks[layer] * _PLAIN_BYTES - self.quantized[layer] * saved

    def layer_bytes(self, layer: int) -> float:
        return self.trunk_bytes(layer) + self.experts_in(layer) * self.expert_bytes

    @functools.cached_property
    def all_layer_bytes(self) -> float:
        return sum(map(self.layer_bytes, range(self.config.layers)))

    @property
    def stored_bytes(self) -> float:
        return self.all_layer_bytes + self.shared_parameters * _PLAIN_BYTES

    @functools.cached_property
    def prefetch_bytes(self) -> float:
        """How far streaming reads ahead. Half a layer keeps the disk busy while attention runs."""
        return max(map(self.layer_bytes, range(self.config.layers))) / 2

    def flops_per_token(self, sample_length: float) -> float:
        config, shape = self.config, self.config.attention
        sparse_layers = sum(map(config.has_experts, range(config.layers)))
        active = (
            sum(self.trunks) + sparse_layers * (config.experts.active if config.experts else 0) * self.expert
        )
        widths = shape.key_width + shape.value_width if isinstance(shape, MLAShape) else 2 * shape.width
        linear = sum(map(config.has_linear_attention, range(config.layers)))
        per_pair = (config.layers - linear) * shape.heads * widths
        active += linear * config.k3.delta.products if config.k3 else 0
        if config.index:
            per_pair += config.index.pattern.count("F") * config.index.heads * config.index.width
        return 2 * (active + per_pair * sample_length / 2)


def _is_quantized(config: TargetConfig, layer: int, name: str, parameter: torch.Tensor) -> bool:
    """As the config says. Reading goes by the tensors that are there."""
    quantization = config.quantization
    if quantization is None or parameter.ndim != 2 or is_float32(name):
        return False
    if isinstance(quantization, Fp4):
        return bool(re.match(quantization.modules, f"model.layers.{layer}.{name.removesuffix('.weight')}"))
    return not (isinstance(quantization, PackedInt4) and config.experts)  # Kimi's quantises experts alone
