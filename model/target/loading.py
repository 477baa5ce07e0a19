"""Building the target's modules from the tensors in its files."""

import itertools
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.layers.experts import MixtureOfExperts
from eagle3_mla.model.layers.grouped_attention import GroupedShape
from eagle3_mla.model.layers.norm import RMSNorm
from eagle3_mla.model.storage.quantization import StoredWeight
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.model import Target, TargetLayer

Weights = dict[str, StoredWeight]  # of a trunk or of an expert, by name


def load_target(
    model: str | ModelWeights, dtype: str = "auto", devices: Sequence[torch.device] | None = None
) -> Target:
    """The whole target, frozen. Several `devices` share its layers equally."""
    weights = model if isinstance(model, ModelWeights) else ModelWeights(model)
    require_runtime(weights)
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
    for index, device in enumerate(device for device, count in stages for _ in range(count)):
        target.layers[index] = load_layer(weights, index, device, compute)
    return target.eval()


def require_runtime(weights: ModelWeights) -> None:
    if weights.config.unsupported:
        raise UserError(
            f"The target {weights.files.name} is not supported: {weights.config.unsupported}. "
            "Its states can still be captured with capture.backend=transformers, vllm or sglang."
        )


def load_layer(weights: ModelWeights, index: int, device: torch.device, dtype: torch.dtype) -> TargetLayer:
    """Quantised weights are widened to `dtype`."""
    layer = build_trunk(weights.config, index, read_trunk(weights, index), device, dtype)
    if isinstance(layer.mlp, MixtureOfExperts):
        experts = layer.mlp.experts.to(dtype).to_empty(device=device)
        for expert, places in enumerate(zip(experts.gate_up_proj, experts.down_proj, strict=True)):
            write_expert(read_expert(weights, index, expert), *places)
    return layer


def read_trunk(weights: ModelWeights, index: int) -> Weights:
    """A layer's trunk is everything in it except the routed experts."""
    config = weights.config
    return {
        part: weights.weight(f"model.layers.{index}.{part}", piece.shape)
        for name, wanted in trunk_parameters(empty_layer(config, index)).items()
        for part, piece in _parts(config, name, wanted).items()
    }


def build_trunk(
    config: TargetConfig, index: int, stored: Weights, device: torch.device, dtype: torch.dtype
) -> TargetLayer:
    """The layer with its trunk loaded. Its routed experts stay on the meta device."""
    layer, state = empty_layer(config, index), {}
    for name, wanted in trunk_parameters(layer).items():
        state[name] = torch.empty_like(wanted, device=device, dtype=parameter_dtype(name, dtype))
        for part, piece in _parts(config, name, state[name]).items():
            stored[part].to(device).write_to(piece)
    layer.load_state_dict(state, strict=False, assign=True)
    return layer


def read_expert(weights: ModelWeights, index: int, expert: int) -> Weights:
    assert weights.config.experts
    shape = torch.Size([weights.config.experts.width, weights.config.hidden_size])
    return {
        part: weights.weight(f"model.layers.{index}.mlp.experts.{expert}.{part}_proj.weight", wanted)
        for part, wanted in (("gate", shape), ("up", shape), ("down", shape[::-1]))
    }


def write_expert(stored: Weights, gate_up: Tensor, down: Tensor) -> None:
    for part, place in zip(("gate", "up", "down"), (*gate_up.chunk(2), down), strict=True):
        stored[part].to(place.device).write_to(place)


def final_norm(weights: ModelWeights, device: torch.device, dtype: torch.dtype) -> RMSNorm:
    norm = RMSNorm(weights.config.hidden_size, weights.config.rms_norm_eps)
    norm.weight = _frozen(weights.shared_tensors().norm.clone(), device, dtype)
    return norm


def empty_layer(config: TargetConfig, index: int) -> TargetLayer:
    with torch.device("meta"):
        return TargetLayer(config, index).requires_grad_(False)


def trunk_parameters(layer: TargetLayer) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in layer.named_parameters() if ".experts." not in name}


def _parts(config: TargetConfig, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """The stored tensors that make up a parameter, each with its piece of `tensor`."""
    shape = config.attention
    if isinstance(shape, GroupedShape) and ".qkv_proj." in name:
        pieces = tensor.split([heads * shape.width for heads in (shape.heads, shape.groups, shape.groups)])
        return {name.replace("qkv", part): piece for part, piece in zip("qkv", pieces, strict=True)}
    return {name: tensor}


def parameter_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    """The router stays in float32, because close scores decide which experts run."""
    return torch.float32 if "mlp.gate." in name else dtype


def _frozen(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(tensor.to(device, dtype), requires_grad=False)
