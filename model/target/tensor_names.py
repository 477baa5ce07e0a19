"""The tensors that a target's config implies: their names and shapes, and which may stay quantised."""

import torch
from torch import Tensor

from eagle3_mla.model.layers.grouped_attention import GroupedShape
from eagle3_mla.model.storage.quantization import ModuleFormats, Quantization
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_class, family_of
from eagle3_mla.model.target.families.standard import TargetLayer

Shapes = dict[str, torch.Size]
# The router, because close scores decide which experts run; and the small tensors of linear attention.
_FLOAT32 = ("mlp.gate.", ".A_log", ".dt_bias", "_conv1d.", ".o_norm.")


def configured_format(config: TargetConfig, name: str) -> Quantization | None:
    """Return the format that the weight `name` has if it is quantised."""
    if isinstance(config.quantization, ModuleFormats):
        native = family_class(config.model_type).native_name(name)
        return config.quantization.of(native.removesuffix(".weight"))
    return config.quantization


def empty_layer(config: TargetConfig, index: int) -> TargetLayer:
    with torch.device("meta"):
        return family_of(config).layer_class(config, index).requires_grad_(False)


def trunk_parameters(layer: TargetLayer) -> dict[str, Tensor]:
    """Return the parameters of a layer's trunk, which is everything in it except the routed experts."""
    return {name: tensor for name, tensor in layer.named_parameters() if ".experts." not in name}


def stored_parts(config: TargetConfig, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return the stored tensors that make up a parameter, each with its piece of `tensor`."""
    shape = config.attention
    if isinstance(shape, GroupedShape) and ".qkv_proj." in name:
        pieces = tensor.split([heads * shape.width for heads in (shape.heads, shape.groups, shape.groups)])
        return {name.replace("qkv", part): piece for part, piece in zip("qkv", pieces, strict=True)}
    return {name: tensor}


def trunk_shapes(config: TargetConfig, index: int) -> Shapes:
    """Return the shapes of a trunk's tensors, by their stored names within the layer."""
    return {
        part: piece.shape
        for name, wanted in trunk_parameters(empty_layer(config, index)).items()
        for part, piece in stored_parts(config, name, wanted).items()
    }


def expert_shapes(config: TargetConfig) -> Shapes:
    assert config.experts
    shape = torch.Size([config.experts.width, config.expert_input])
    return {"gate": shape, "up": shape, "down": torch.Size(shape[::-1])}


def expert_name(layer: int, expert: int, part: str) -> str:
    return f"model.layers.{layer}.mlp.experts.{expert}.{part}_proj.weight"


def runtime_shapes(config: TargetConfig) -> Shapes:
    """Return the shapes of all that our runtime reads, but for the three tensors shared with training."""
    shapes = family_of(config).output_shapes()
    for layer in range(config.layers):
        shapes |= {
            f"model.layers.{layer}.{part}": shape for part, shape in trunk_shapes(config, layer).items()
        }
        if config.experts and config.has_experts(layer):
            for part, shape in expert_shapes(config).items():
                shapes |= {expert_name(layer, expert, part): shape for expert in range(config.experts.routed)}
    return shapes


def is_float32(name: str) -> bool:
    return any(part in name for part in _FLOAT32)


def parameter_dtype(name: str, dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if is_float32(name) else dtype


def may_stay_quantized(name: str, parameter: Tensor) -> bool:
    """Return whether this is a trunk's linear layer other than `kv_b_proj`, which absorbed MLA slices."""
    is_matrix = parameter.ndim == 2 and len(parameter) > 1
    return is_matrix and not is_float32(name) and ".kv_b_proj." not in name
