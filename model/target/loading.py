"""From a checkpoint's tensor names to the runtime's modules."""

import itertools
import re
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import default_device, inference_dtype
from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.runtime import Target, TargetLayer


def load_target(
    model: str | Checkpoint, dtype: str = "auto", devices: Sequence[torch.device] | None = None
) -> Target:
    """The whole target, frozen. Several `devices` share its layers equally."""
    checkpoint = model if isinstance(model, Checkpoint) else Checkpoint(model)
    checkpoint.fetch_all()
    config = checkpoint.config
    devices = list(devices or [default_device()])[: config.layers]
    compute = inference_dtype(dtype, devices[0])
    bounds = [config.layers * index // len(devices) for index in range(len(devices) + 1)]
    stages = [(device, b - a) for device, (a, b) in zip(devices, itertools.pairwise(bounds), strict=True)]
    with torch.device("meta"):
        target = Target(config, stages)

    ends = checkpoint.ends()
    target.rope.to(devices[0])
    target.embedding = _frozen(ends.embedding, devices[0], compute)
    target.norm.weight = _frozen(ends.norm, devices[0], compute)
    tied = ends.lm_head is ends.embedding
    target.lm_head.weight = target.embedding if tied else _frozen(ends.lm_head, devices[0], compute)
    for index, device in enumerate(device for device, count in stages for _ in range(count)):
        target.layers[index] = load_layer(checkpoint, index, device, compute)
    return target.eval()


def load_layer(checkpoint: Checkpoint, index: int, device: torch.device, dtype: torch.dtype) -> TargetLayer:
    with torch.device("meta"):
        layer = TargetLayer(checkpoint.config, index)
    weights = {}
    for name, wanted in layer.named_parameters():
        tensor = _read(checkpoint, f"model.layers.{index}.{name}")
        if tensor.shape != wanted.shape:
            raise UserError(
                f"Layer {index} of {checkpoint.files.name} has a {name} of shape {list(tensor.shape)}, "
                f"but its config implies {list(wanted.shape)}."
            )
        weights[name] = _frozen(tensor, device, torch.float32 if name.startswith("mlp.gate.") else dtype)
    layer.requires_grad_(False).load_state_dict(weights, assign=True)
    return layer


def random_target(config: TargetConfig, device: torch.device, dtype: torch.dtype) -> Target:
    """For timing a model whose weights are not at hand."""
    with torch.device("meta"):
        target = Target(config, [(device, config.layers)])
    weights = {}
    for name, wanted in target.named_parameters():
        tensor = torch.empty_like(wanted, device=device, dtype=torch.float32 if ".gate." in name else dtype)
        weights[name] = tensor.fill_(1) if "norm" in name else tensor.normal_(0, 0.02)
    target.requires_grad_(False).load_state_dict(weights, assign=True)
    return target.to(device).eval()


def _read(checkpoint: Checkpoint, name: str) -> Tensor:
    """The runtime joins some tensors that checkpoints keep apart."""
    if name in checkpoint.file_of:
        return checkpoint.tensor(name)
    if name.endswith(".qkv_proj.weight"):
        return torch.cat([checkpoint.tensor(name.replace("qkv", part)) for part in "qkv"])
    if checkpoint.config.experts and (match := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
        parts = match[2].split("_")
        tensors = [
            checkpoint.tensor(f"{match[1]}.{expert}.{part}_proj.weight")
            for expert in range(checkpoint.config.experts.routed)
            for part in parts
        ]
        return torch.cat(tensors).unflatten(0, (checkpoint.config.experts.routed, -1))
    return checkpoint.tensor(name)


def _frozen(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> nn.Parameter:
    return nn.Parameter(tensor.to(device, dtype), requires_grad=False)
