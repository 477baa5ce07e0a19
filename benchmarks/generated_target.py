"""Targets of any size and weight format with random weights, in memory or as files."""

import functools
import json
import math
import re
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor

from eagle3_mla.model.storage.quantization import BlockFp8, Fp4, PackedInt4, Quantization, StoredWeight
from eagle3_mla.model.storage.safetensors_file import read_tensor
from eagle3_mla.model.target.checkpoint import ModelWeights, SharedTensors
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.target.loading import read_expert, read_trunk
from eagle3_mla.model.target.sizes import TargetSize

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "symmetric": True, "group_size": 32}}},
}
NVFP4 = {"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}
MXFP4 = {
    "quant_method": "compressed-tensors",
    "format": "mxfp4-pack-quantized",
    "ignore": ["re:.*self_attn.*"],
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "type": "float", "group_size": 32}}},
}
FORMATS: dict[str, dict[str, Any]] = {
    "BF16": {},
    "block FP8": {"quantization_config": FP8},
    "INT4": {"quantization_config": INT4},
    "NVFP4": {"quantization_config": NVFP4},
    "MXFP4": {"quantization_config": MXFP4},
}
KIMI = {
    "model_type": "deepseek_v3",
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 1,
    "num_attention_heads": 64,
    "num_key_value_heads": 64,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 384,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": 2.827,
    "max_position_embeddings": 262144,
    "rope_theta": 50000.0,
}
KIMI_K3 = {
    "model_type": "kimi_k3",
    "text_config": {
        **{
            key: KIMI[key]
            for key in KIMI
            if key.endswith(("_rank", "_head_dim", "vocab_size", "hidden_size"))
        },
        "intermediate_size": 33792,
        "num_hidden_layers": 93,
        "first_k_dense_replace": 1,
        "num_attention_heads": 96,
        "max_position_embeddings": 1048576,
        "rms_norm_eps": 1e-5,
        "hidden_act": "situ",
        "activation_situ_beta": 4.0,
        "activation_situ_linear_beta": 25.0,
        "attn_res_block_size": 12,
        "linear_attn_config": {
            "num_heads": 96,
            "head_dim": 128,
            "short_conv_kernel_size": 4,
            "gate_lower_bound": -5.0,
            "use_full_rank_gate": True,
            "kda_layers": [layer for layer in range(1, 93) if layer % 4],
        },
        **dict.fromkeys(("mla_use_nope", "mla_use_output_gate", "latent_moe_use_norm"), True),
        "num_experts": 896,
        "num_experts_per_token": 16,
        "num_shared_experts": 2,
        "moe_intermediate_size": 3072,
        "routed_expert_hidden_size": 3584,
        "quantization_config": MXFP4,
    },
}
# 0.42 GB a layer in BF16, of which a token uses a tenth.
SMALL = KIMI | {
    "vocab_size": 16384,
    "hidden_size": 1024,
    "intermediate_size": 4096,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "q_lora_rank": 384,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1024,
}


@dataclass(frozen=True, eq=False)
class _GeneratedExtent:
    """A tensor's bytes, which stand for those of a file."""

    content: Tensor

    @property
    def size(self) -> int:
        return len(self.content)

    def read_into(self, out: Tensor, skip: int) -> None:
        out.copy_(self.content[skip : skip + len(out)])


def _as_if_read(weight: StoredWeight) -> StoredWeight:
    return weight.map(
        lambda tensor: read_tensor(
            _GeneratedExtent(tensor.flatten().view(torch.uint8)), tensor.dtype, tensor.shape
        )
    )


class RandomWeights(ModelWeights):
    """Random weights. All of one shape are the same tensor, so a huge target takes little memory.

    `made` records the weights that were asked for.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        self.config = parse_target_config(config, "generated")
        self._places = {}
        self.processor = None
        self.tower = None
        self.made: dict[str, StoredWeight] = {}

    def weight(self, name: str, shape: torch.Size) -> StoredWeight:
        quantization = self.config.quantization
        if len(shape) == 1:
            weight = StoredWeight(torch.full(shape, float("norm" in name), dtype=torch.bfloat16))
        elif ".gate." in name or len(shape) > 2 or _is_excluded(name, quantization):
            weight = _random(shape, None)
        else:
            weight = _random(shape, quantization)
        self.made[name] = weight
        return _as_if_read(weight)

    def share_to_download(self) -> float:
        return 0.0

    def fetch_all(self) -> None:
        """Fetch nothing, since there are no files."""

    def shared_tensors(self) -> SharedTensors:
        # An embedding that outweighs the layers keeps tokens apart, so that all experts get their share.
        rows = _random(torch.Size([self.config.vocab_size, self.config.hidden_size]), None).values
        return SharedTensors(rows * 200, torch.ones_like(rows[0]), rows)


class DistinctWeights(RandomWeights):
    """16-bit weights that all differ, and layers that outweigh the embedding: for measuring rounding."""

    def weight(self, name: str, shape: torch.Size) -> StoredWeight:
        if len(shape) == 1:
            return super().weight(name, shape)
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
        return _as_if_read(
            StoredWeight(torch.randn(shape, generator=generator).div_(math.sqrt(shape[1])).bfloat16())
        )

    def shared_tensors(self) -> SharedTensors:
        rows = self.weight("embedding", torch.Size([self.config.vocab_size, self.config.hidden_size])).values
        return SharedTensors(rows, torch.ones_like(rows[0]), rows)


def _is_excluded(name: str, quantization: Quantization | None) -> bool:
    if isinstance(quantization, Fp4):
        return not re.match(quantization.modules, name.removesuffix(".weight"))
    return isinstance(quantization, PackedInt4) and ".experts." not in name


@functools.cache
def _random(shape: torch.Size, quantization: Quantization | None) -> StoredWeight:
    if quantization is None:
        return StoredWeight(torch.randn(shape).mul_(0.01).bfloat16())
    blocks = [math.ceil(size / block) for size, block in zip(shape, quantization.block, strict=True)]
    if isinstance(quantization, BlockFp8):
        return StoredWeight(
            torch.randn(shape).to(torch.float8_e4m3fn), torch.full(blocks, 0.01), quantization
        )
    if isinstance(quantization, Fp4):
        pairs = torch.randint(256, (shape[0], shape[1] // 2), dtype=torch.uint8)
        if quantization.name == "MXFP4":
            return StoredWeight(pairs, torch.full(blocks, 119, dtype=torch.uint8), quantization)
        return StoredWeight(
            pairs, torch.ones(blocks).to(torch.float8_e4m3fn), quantization, torch.tensor(0.004)
        )
    words = torch.randint(-(2**31), 2**31, (shape[0], shape[1] // 8), dtype=torch.int32)
    return StoredWeight(words, torch.full(blocks, 0.002, dtype=torch.bfloat16), quantization)


def write_target(folder: Path, config: dict[str, Any]) -> int:
    """Write a file for each layer, and return the bytes written."""
    folder.mkdir(parents=True)
    weights = RandomWeights(config)
    places = {}

    def save(file: str, tensors: dict[str, Tensor]) -> None:
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / file, {"format": "pt"})
        places.update(dict.fromkeys(tensors, file))

    shared = weights.shared_tensors()
    names = ("model.embed_tokens.weight", "model.norm.weight", "lm_head.weight")
    save("ends.safetensors", dict(zip(names, (shared.embedding, shared.norm, shared.lm_head), strict=True)))
    for layer in range(weights.config.layers):
        weights.made.clear()
        read_trunk(weights, layer)
        for expert in range(TargetSize.of(weights.config).experts_in(layer)):
            read_expert(weights, layer, expert)
        tensors = {}
        for name, weight in weights.made.items():
            suffixes = weight.quantization.suffixes if weight.quantization else ("",)
            tensors |= {name + suffix: part for suffix, part in zip(suffixes, weight.tensors, strict=True)}
        save(f"layer-{layer}.safetensors", tensors)
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": places}))
    return sum(path.stat().st_size for path in folder.iterdir())
