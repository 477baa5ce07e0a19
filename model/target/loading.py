"""Building the target's modules from the tensors in its files."""

import itertools
import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.kernels.dequantization import Quantized, storage_of
from eagle3_mla.model.layers.experts import MixtureOfExperts, QuantizedExperts
from eagle3_mla.model.layers.linear import QuantizedLinear
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.storage.quantization import Fp4, StoredWeight
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_of
from eagle3_mla.model.target.families.standard import TargetLayer
from eagle3_mla.model.target.model import Target
from eagle3_mla.model.target.tensor_check import check_tensors, check_unread
from eagle3_mla.model.target.tensor_names import (
    empty_layer,
    expert_name,
    expert_shapes,
    may_stay_quantized,
    parameter_dtype,
    stored_parts,
    trunk_parameters,
    trunk_shapes,
)

Weights = dict[str, StoredWeight]  # of a trunk or of an expert, by name


def load_target(
    weights: ModelWeights,
    dtype: str = "auto",
    devices: Sequence[torch.device] | None = None,
    dequantize: bool = False,
) -> Target:
    """Load the whole target, frozen. Several `devices` share its layers equally.

    Quantised weights stay as they are stored. With `dequantize` they take `dtype`, which speeds up long
    passes.
    """
    require_runtime(weights)
    if weights.share_to_download():
        check_tensors(weights)
    weights.fetch_all()
    config = weights.config
    devices = list(devices or [default_device()])[: config.layers]
    compute = inference_dtype(dtype, devices[0])
    bounds = [config.layers * index // len(devices) for index in range(len(devices) + 1)]
    stages = [(device, b - a) for device, (a, b) in zip(devices, itertools.pairwise(bounds), strict=True)]
    with torch.device("meta"):
        target = Target(config, stages)

    shared = weights.shared_tensors()
    target.rope.to(devices[0])
    target.embedding = _frozen(shared.embedding, devices[0], compute)
    target.norm.weight = _frozen(shared.norm, devices[0], compute)
    tied = shared.lm_head is shared.embedding
    target.lm_head.weight = target.embedding if tied else _frozen(shared.lm_head, devices[0], compute)
    target.tower = weights.vision_tower(devices[0], compute)
    target.output_weights = output_weights(weights, devices[0])
    for index, device in enumerate(device for device, count in stages for _ in range(count)):
        target.layers[index] = load_layer(weights, index, device, compute, dequantize)
    check_unread(weights)  # last, since a weight that cannot be read names the cause of its unread scales
    return target.eval()


def require_runtime(weights: ModelWeights) -> None:
    if weights.config.unsupported:
        raise UserError(
            f"The target {weights.files.name} is not supported: {weights.config.unsupported}. "
            "Its states can still be captured with capture.backend=transformers, vllm or sglang."
        )


def load_layer(
    weights: ModelWeights, index: int, device: torch.device, dtype: torch.dtype, dequantize: bool
) -> TargetLayer:
    layer = build_trunk(weights.config, index, read_trunk(weights, index), device, dtype, dequantize)
    if not isinstance(layer.mlp, MixtureOfExperts):
        return layer
    if not dequantize and (quantized := _quantized_experts(weights, index, device)):
        layer.mlp.set_submodule("experts", quantized)
        return layer
    experts = layer.mlp.experts.to(dtype).to_empty(device=device)
    for expert, places in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
        write_expert(read_expert(weights, index, expert), *places)
    return layer


def _quantized_experts(weights: ModelWeights, index: int, device: torch.device) -> QuantizedExperts | None:
    """Load the layer's routed experts as stored, or return None unless all have one quantised format."""
    config = weights.config
    stacks = []
    assert config.experts
    for expert in range(config.experts.routed):
        gate, up, down = read_expert(weights, index, expert).values()
        matrices = _joined([gate, up], config.expert_input), _joined([down], config.experts.width)
        for number, matrix in enumerate(matrices):
            if matrix and not expert:
                stacks.append(matrix.empty_stack(config.experts.routed, device))
            if matrix is None or storage_of(matrix) != storage_of(stacks[number]):
                return None
            for stack, part in zip(stacks[number].tensors, matrix.tensors, strict=True):
                stack[expert] = part
    return QuantizedExperts(*stacks)


def _joined(parts: Sequence[StoredWeight], columns: int) -> Quantized | None:
    """Return the `parts` one below the other, or None unless all are quantised in one format.

    Blocks are cut to a height that divides every part's rows, so that the result can be split and stacked.
    """
    scales = [part.scales for part in parts if part.scales is not None]
    if parts[0].quantization is None or any(part.quantization != parts[0].quantization for part in parts):
        return None
    height, width = parts[0].quantization.block
    rows = [len(part.values) for part in parts]
    cut = math.gcd(height, *rows)
    values = torch.cat([part.values for part in parts])
    if isinstance(parts[0].quantization, Fp4):
        factors = [factor for part in parts if (factor := part.row_factors) is not None]
        return Quantized(
            values, torch.cat(scales), (1, width), columns, torch.cat(factors) if factors else None
        )
    # Scales of one byte are powers of two, in a type that few operations take.
    scales = [each.float() if each.itemsize == 1 else each for each in scales]
    scales = [
        each.repeat_interleave(height // cut, 0)[: n // cut] for each, n in zip(scales, rows, strict=True)
    ]
    return Quantized(values, torch.cat(scales), (cut, width), columns)


def read_trunk(weights: ModelWeights, index: int) -> Weights:
    shapes = trunk_shapes(weights.config, index)
    return {part: weights.weight(f"model.layers.{index}.{part}", shape) for part, shape in shapes.items()}


def build_trunk(
    config: TargetConfig,
    index: int,
    stored: Weights,
    device: torch.device,
    dtype: torch.dtype,
    dequantize: bool = True,
) -> TargetLayer:
    """Build the layer with its trunk loaded. Its routed experts stay on the meta device."""
    layer = empty_layer(config, index)
    state = {}
    for name, wanted in trunk_parameters(layer).items():
        if not dequantize and may_stay_quantized(name, wanted):
            parts = [stored[part].to(device) for part in stored_parts(config, name, wanted)]
            if matrix := _joined(parts, wanted.shape[1]):
                layer.set_submodule(name.removesuffix(".weight"), QuantizedLinear(matrix))
                continue
        state[name] = torch.empty_like(wanted, device=device, dtype=parameter_dtype(name, dtype))
        for part, piece in stored_parts(config, name, state[name]).items():
            stored[part].to(device).write_to(piece)
    layer.load_state_dict(state, strict=False, assign=True)
    return layer


def read_expert(weights: ModelWeights, index: int, expert: int) -> Weights:
    shapes = expert_shapes(weights.config)
    return {part: weights.weight(expert_name(index, expert, part), shape) for part, shape in shapes.items()}


def write_expert(stored: Weights, gate_up: Tensor, down: Tensor) -> None:
    for part, place in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
        stored[part].to(place.device).write_to(place)


def final_norm(weights: ModelWeights, device: torch.device, dtype: torch.dtype) -> RMSNorm:
    norm = RMSNorm(weights.config.hidden_size, weights.config.rms_norm_eps)
    norm.weight = _frozen(weights.shared_tensors().norm.clone(), device, dtype)
    return norm


def output_weights(weights: ModelWeights, device: torch.device) -> list[Tensor]:
    shapes = family_of(weights.config).output_shapes()
    return [weights.weight(name, shape).values.to(device) for name, shape in shapes.items()]


def _frozen(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(tensor.to(device, dtype), requires_grad=False)
