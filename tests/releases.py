"""Tiny targets in the files, tensor names and config layouts of the real ones."""

import json
import math
from dataclasses import dataclass, field

import torch
from safetensors.torch import load_file, save_file

from tests.tiny import load_oracle, tiny_model, tiny_tokenizer

FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [10, 12]}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "input_activations": None,
            "weights": {
                "num_bits": 4,
                "type": "int",
                "symmetric": True,
                "strategy": "group",
                "group_size": 8,
            },
        }
    },
}
_KIMI = {"n_group": 1, "topk_group": 1}
# What only transformers writes. The publishers' files say these things in other ways, or not at all.
_NOT_PUBLISHED = ("rope_interleave", "mlp_layer_types", "indexer_types", "layer_types", "qk_head_dim")


@dataclass(frozen=True)
class Release:
    family: str
    model_type: str
    quantization: dict | None = None
    changes: dict = field(default_factory=dict)
    mtp: bool = False


RELEASES = {
    "deepseek-v2": Release("v2", "deepseek_v2"),
    "deepseek-v2-lite": Release("v2-lite", "deepseek_v2"),
    "deepseek-v3": Release("v3", "deepseek_v3", FP8, mtp=True),  # and R1
    "deepseek-v3.1": Release("v3", "deepseek_v3", {**FP8, "scale_fmt": "ue8m0"}, mtp=True),
    "deepseek-v3.2": Release("v32", "deepseek_v32", {**FP8, "scale_fmt": "ue8m0"}, mtp=True),
    "kimi-k2": Release("v3", "kimi_k2", FP8, _KIMI),
    "kimi-k2-thinking": Release("v3", "kimi_k2", INT4, _KIMI),
    "kimi-k2.5": Release("v3", "kimi_k25", INT4, _KIMI),
    "moonlight": Release("v3-plain", "deepseek_v3", None, {"q_lora_rank": None, "n_shared_experts": 2}),
    "glm-4.7-flash": Release("glm-flash", "glm4_moe_lite", mtp=True),
    "glm-5": Release("glm-5", "glm_moe_dsa", mtp=True),
    "glm-5-fp8": Release("glm-5", "glm_moe_dsa", FP8, {"index_topk_freq": 1}, mtp=True),
}


def fp8_blocks(weight, block, powers_of_two=False):
    """The stored tensors and what they stand for, a block at a time."""
    values, meant = torch.empty_like(weight, dtype=torch.float8_e4m3fn), torch.empty_like(weight)
    scales = torch.empty([math.ceil(size / step) for size, step in zip(weight.shape, block, strict=True)])
    for i, row in enumerate(range(0, weight.shape[0], block[0])):
        for j, column in enumerate(range(0, weight.shape[1], block[1])):
            place = (slice(row, row + block[0]), slice(column, column + block[1]))
            scale = weight[place].abs().max() / 448
            scales[i, j] = scale.log2().ceil().exp2() if powers_of_two else scale
            values[place] = (weight[place] / scales[i, j]).to(values.dtype)
            meant[place] = values[place].float() * scales[i, j]
    return {"": values, "_scale_inv": scales}, meant


def int4_groups(weight, group):
    """Packed by compressed-tensors itself."""
    from compressed_tensors.compressors.pack_quantized import helpers as packing

    groups = weight.float().unflatten(1, (-1, group))
    scales = (groups.abs().amax(-1, keepdim=True) / 7.5).bfloat16()
    levels = (groups / scales).round().clamp(-8, 7)
    stored = {
        "_packed": packing.pack_to_int32(levels.flatten(1).to(torch.int8), 4).contiguous(),
        "_scale": scales[..., 0],
        "_shape": torch.tensor(weight.shape, dtype=torch.int32),
    }
    return stored, (levels * scales.float()).flatten(1)


def stored_as(name, weight, quantization):
    linear = weight.ndim == 2 and ".layers." in name and ".gate." not in name and "weights_proj" not in name
    if quantization is INT4 and ".experts." in name:
        return int4_groups(weight, 8)
    if quantization and quantization is not INT4 and linear:
        return fp8_blocks(weight, quantization["weight_block_size"], "scale_fmt" in quantization)
    stored = weight if "correction_bias" in name else weight.bfloat16()
    return {"": stored}, stored.float()


def _published_config(config, release):
    config = {key: value for key, value in config.items() if key not in _NOT_PUBLISHED}
    config |= {"model_type": release.model_type, "num_nextn_predict_layers": int(release.mtp)}
    if release.model_type.startswith("glm"):
        config["indexer_rope_interleave"] = True
    else:
        scaling = config.pop("rope_parameters")
        config["rope_theta"], kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
        config["rope_scaling"] = None if kind == "default" else {**scaling, "type": kind}
    if release.model_type != "deepseek_v2":
        config |= {"topk_method": "noaux_tc", "scoring_func": "sigmoid", "moe_layer_freq": 1}
    if release.quantization:
        config["quantization_config"] = release.quantization
    if release.model_type == "kimi_k25":
        return {
            "architectures": ["KimiK25ForConditionalGeneration"],
            "model_type": "kimi_k25",
            "text_config": {**config, "model_type": "kimi_k2"},
            "vision_config": {"hidden_size": 8},
        }
    return config


def save_release(folder, name, adjust=lambda model: model):
    """Writes `folder/target`, and returns it with a transformers model of the weights that it stands for."""
    release, plain, target = RELEASES[name], folder / "plain", folder / "target"
    model = adjust(tiny_model(release.family, **release.changes))
    model.save_pretrained(plain)
    prefix = "language_model." if release.model_type == "kimi_k25" else ""
    files, meant = {}, {}
    for key, weight in load_file(plain / "model.safetensors").items():
        stored, meant[key] = stored_as(key, weight.clone(), release.quantization)
        number = int(key.split(".")[2]) // 4 if ".layers." in key else "ends"
        files.setdefault(f"model-{number}.safetensors", {}).update(
            {prefix + key + suffix: tensor for suffix, tensor in stored.items()}
        )
    save_file(meant, plain / "model.safetensors", {"format": "pt"})

    target.mkdir()
    places = {key: file for file, tensors in files.items() for key in tensors}
    for file, tensors in files.items():
        save_file(tensors, target / file)
    # These files are listed but not written: nothing may need them.
    if prefix:
        places |= dict.fromkeys(
            ["vision_tower.patch_embed.proj.weight", "mm_projector.proj.0.weight"], "vision"
        )
    if release.mtp:
        places["model.layers.8.eh_proj.weight"] = "mtp"
    (target / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = json.loads((plain / "config.json").read_text())
    (target / "config.json").write_text(json.dumps(_published_config(config, release)))
    tiny_tokenizer().save_pretrained(target)
    return target, load_oracle(plain)
