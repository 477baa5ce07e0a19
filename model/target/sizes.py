"""How large a target is and how much work it does, from its config alone."""

import functools
import re
from collections import Counter
from dataclasses import dataclass

import torch

from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.storage.quantization import Fp4, MxFp8, PackedInt4, Quantization
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target.tensor_names import (
    configured_format,
    empty_layer,
    expert_name,
    expert_shapes,
    is_float32,
    may_stay_quantized,
    stored_parts,
    trunk_parameters,
)

_PLAIN_BYTES = 2  # of a stored weight that is not quantised
_Counts = Counter[Quantization]  # of parameters, by their format


@dataclass(frozen=True)
class TargetSize:
    config: TargetConfig
    trunks: tuple[int, ...]  # the parameters of each layer, without its routed experts
    expert: int  # the parameters of one routed expert
    trunk_formats: tuple[_Counts, ...]  # the parameters of each trunk that are stored quantised
    expert_formats: tuple[_Counts, ...]  # the same for one routed expert of each layer
    kept: _Counts  # those of the whole target that a device holds quantised too
    float32: int  # those that are float32 on a device

    @staticmethod
    @functools.cache
    def of(config: TargetConfig) -> "TargetSize":
        layers = [trunk_parameters(empty_layer(config, index)) for index in range(config.layers)]
        trunks = tuple(sum(tensor.numel() for tensor in layer.values()) for layer in layers)
        expert = 3 * config.expert_input * config.experts.width if config.experts else 0
        trunk_formats = []
        expert_formats = []
        kept: _Counts = Counter()
        for index, layer in enumerate(layers):
            in_trunk: _Counts = Counter()
            for name, tensor in layer.items():
                counts = _parameter_formats(config, index, name, tensor)
                in_trunk += counts
                if may_stay_quantized(name, tensor) and _is_one_format(counts, tensor.numel()):
                    kept += counts
            trunk_formats.append(in_trunk)
            expert_formats.append(_expert_formats(config, index))
            if config.experts and _experts_stay_quantized(config, index):
                kept.update({each: n * config.experts.routed for each, n in expert_formats[-1].items()})
        float32 = sum(
            tensor.numel() for layer in layers for name, tensor in layer.items() if is_float32(name)
        )
        return TargetSize(config, trunks, expert, tuple(trunk_formats), tuple(expert_formats), kept, float32)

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
        """The number of routed experts in all layers together."""
        return sum(map(self.experts_in, range(self.config.layers)))

    @property
    def routed_parameters(self) -> int:
        return self.routed_experts * self.expert

    @property
    def parameters(self) -> int:
        norms = self.config.hidden_size * (1 + len(family_of(self.config).output_shapes()))
        return self.shared_parameters + norms + sum(self.trunks) + self.routed_parameters

    def loaded_bytes(self, dtype: torch.dtype, dequantize: bool = False) -> float:
        """Return what the whole target takes on a device, after `load_target` with these arguments."""
        everything = self.parameters * dtype.itemsize + self.float32 * (4 - dtype.itemsize)
        if dequantize:
            return everything
        return everything - sum(n * (dtype.itemsize - _device_bytes(each)) for each, n in self.kept.items())

    def expert_bytes_in(self, layer: int) -> float:
        """Return the size of one of a layer's routed experts. This and the sizes below are as stored."""
        return _stored_bytes(self.expert, self.expert_formats[layer]) if self.experts_in(layer) else 0

    @functools.cached_property
    def expert_bytes(self) -> float:
        """The size of the largest routed expert, for which there must be room."""
        return max(map(self.expert_bytes_in, range(self.config.layers)))

    @functools.cached_property
    def mean_expert_bytes(self) -> float:
        total = sum(
            self.experts_in(layer) * self.expert_bytes_in(layer) for layer in range(self.config.layers)
        )
        return total / max(self.routed_experts, 1)

    def trunk_bytes(self, layer: int) -> float:
        return _stored_bytes(self.trunks[layer], self.trunk_formats[layer])

    def layer_bytes(self, layer: int) -> float:
        return self.trunk_bytes(layer) + self.experts_in(layer) * self.expert_bytes_in(layer)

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
        config = self.config
        shape = self.config.attention
        sparse_layers = sum(map(config.has_experts, range(config.layers)))
        active = (
            sum(self.trunks) + sparse_layers * (config.experts.active if config.experts else 0) * self.expert
        )
        widths = shape.key_width + shape.value_width if isinstance(shape, MLAShape) else 2 * shape.width
        linear = sum(map(config.has_linear_attention, range(config.layers)))
        per_pair = (config.layers - linear) * shape.heads * widths
        active += family_of(config).recurrent_products()
        if config.index:
            per_pair += config.index.pattern.count("F") * config.index.heads * config.index.width
        return 2 * (active + per_pair * sample_length / 2)


def _stored_bytes(parameters: int, quantized: _Counts) -> float:
    saved = sum(count * (_PLAIN_BYTES - each.bytes_per_weight) for each, count in quantized.items())
    return parameters * _PLAIN_BYTES - saved


def _device_bytes(quantization: Quantization) -> float:
    """Return the bytes of one weight on a device. A device holds MXFP8's scales in float32."""
    return 1 + 4 / quantization.block[1] if isinstance(quantization, MxFp8) else quantization.bytes_per_weight


def _is_one_format(counts: _Counts, parameters: int) -> bool:
    return list(counts.values()) == [parameters]


def _parameter_formats(config: TargetConfig, layer: int, name: str, parameter: torch.Tensor) -> _Counts:
    counts: _Counts = Counter()
    if parameter.ndim == 2 and not is_float32(name):
        for part, piece in stored_parts(config, name, parameter).items():
            if quantization := _declared_format(config, f"model.layers.{layer}.{part}"):
                counts[quantization] += piece.numel()
    return counts


def _expert_matrices(config: TargetConfig, layer: int) -> dict[str, Quantization | None]:
    """Return the format of each of an expert's matrices.

    The first expert stands for all of a layer, since the engines run them in one kernel.
    """
    parts = expert_shapes(config) if config.has_experts(layer) else ()
    return {part: _declared_format(config, expert_name(layer, 0, part)) for part in parts}


def _expert_formats(config: TargetConfig, layer: int) -> _Counts:
    counts: _Counts = Counter()
    for part, quantization in _expert_matrices(config, layer).items():
        if quantization:
            counts[quantization] += expert_shapes(config)[part].numel()
    return counts


def _experts_stay_quantized(config: TargetConfig, layer: int) -> bool:
    formats = _expert_matrices(config, layer)
    return bool(formats) and all(formats.values()) and formats["gate"] == formats["up"]


def _declared_format(config: TargetConfig, name: str) -> Quantization | None:
    """Return a matrix's format as the config gives it. Reading goes by the tensors that are there."""
    quantization = config.quantization
    if isinstance(quantization, Fp4) and not re.match(quantization.modules, name.removesuffix(".weight")):
        return None
    if isinstance(quantization, PackedInt4) and config.experts and ".experts." not in name:
        return None  # Kimi's INT4 releases quantise their routed experts alone
    return configured_format(config, name)
