"""Tiny Mistral targets, EAGLE heads and MTP layers in their publishers' layouts, each with a reference.

A reference is a transformers model of the head's layers, behind a projection that is written out here.
"""

import base64
import json
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

from tests.releases import RELEASES, fp8_blocks, save_release, stored_as
from tests.servable import confident, once
from tests.tiny import VOCAB, tiny_model

BLOCK = [10, 12]
QUANTIZATIONS = {
    "bfloat16": {},
    "tensor": {"quantization": {"qformat_weight": "fp8_e4m3", "qscheme_act": "TENSOR"}},
    "block": {
        "quantization_config": {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "config_groups": {
                "FP8_BLOCK": {
                    "input_activations": {"num_bits": 8, "type": "float", "dynamic": True},
                    "weights": {
                        "num_bits": 8,
                        "type": "float",
                        "strategy": "block",
                        "block_structure": BLOCK,
                    },
                }
            },
        }
    },
}
_MISTRAL_NAMES = [
    (r"^model\.", ""),
    ("embed_tokens", "tok_embeddings"),
    ("lm_head", "output"),
    ("input_layernorm", "attention_norm"),
    ("post_attention_layernorm", "ffn_norm"),
    ("self_attn", "attention"),
    (r"(q|kv)_([ab])_proj", r"w\1_\2"),
    ("_layernorm", "_norm"),
    (r"\.o_proj", ".wo"),
    (r"mlp\.(?=gate\.|experts|shared)", ""),
    (r"\.mlp\.", ".feed_forward."),
    ("gate_proj", "w1"),
    ("down_proj", "w2"),
    ("up_proj", "w3"),
]
_SPECIAL = "<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS] [TOOL_RESULTS] [/TOOL_RESULTS]"
_SPECIAL += " [TOOL_CALLS] <pad> [SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT] [ARGS] [CALL_ID]"
_SPECIAL += " [PREFIX] [SUFFIX]"
MISTRAL_END = 2


def tensors_of(model):
    """Under the names of a published checkpoint: one tensor for each expert."""
    weights = {}
    for name, weight in model.state_dict().items():
        if weight.ndim < 3:
            weights[name] = weight
            continue
        parts = ["gate", "up"] if "gate_up" in name else ["down"]
        for number, expert in enumerate(weight):
            for part, piece in zip(parts, expert.chunk(len(parts)), strict=True):
                weights[f"{name.rpartition('.')[0]}.{number}.{part}_proj.weight"] = piece
    return weights


def write_tekken(folder):
    """Bytes only, after the special tokens."""
    special = [{"rank": i, "token_str": text, "is_control": True} for i, text in enumerate(_SPECIAL.split())]
    vocab = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    config = {"pattern": r" ?\w+|\s+|[^\w\s]+", "version": "v13", "num_vocab_tokens": 256}
    config |= {"default_vocab_size": VOCAB, "default_num_special_tokens": len(special)}
    (folder / "tekken.json").write_text(
        json.dumps({"config": config, "vocab": vocab, "special_tokens": special})
    )


def mistral_params(config):
    yarn = config.rope_parameters
    params = {
        "dim": config.hidden_size,
        "n_layers": config.num_hidden_layers,
        "hidden_dim": config.intermediate_size,
        "n_heads": config.num_attention_heads,
        "n_kv_heads": config.num_attention_heads,
        "head_dim": config.qk_head_dim,
        "norm_eps": config.rms_norm_eps,
        "rope_theta": yarn["rope_theta"],
        "tied_embeddings": False,
        "llama_4_scaling": {
            "original_max_position_embeddings": yarn["original_max_position_embeddings"],
            "beta": yarn["llama_4_scaling_beta"],
        },
        "yarn": {
            "factor": yarn["factor"],
            "original_max_position_embeddings": yarn["original_max_position_embeddings"],
            "beta": yarn["beta_fast"],
            "alpha": yarn["beta_slow"],
            "apply_scale": False,
        },
        "moe": {
            "num_experts": config.n_routed_experts,
            "num_experts_per_tok": config.num_experts_per_tok,
            "num_shared_experts": config.n_shared_experts,
            "expert_hidden_dim": config.moe_intermediate_size,
            "first_k_dense_replace": config.first_k_dense_replace,
            "route_every_n": 1,
            "routed_scale": config.routed_scaling_factor,
            "num_expert_groups": 1,
            "num_expert_groups_per_tok": 1,
        },
    }
    same = ["q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim", "vocab_size"]
    params |= {key: getattr(config, key) for key in [*same, "max_position_embeddings"]}
    if config.first_k_dense_replace >= config.num_hidden_layers:
        del params["moe"]
    return params


def write_mistral(folder, config, weights, quantization):
    """Rounds `weights` in place to what the files stand for."""
    stored = {}
    for name, weight in weights.items():
        for pattern, replacement in _MISTRAL_NAMES:
            name = re.sub(pattern, replacement, name)
        module = name.removesuffix("weight")
        if quantization == "bfloat16" or weight.ndim == 1 or re.search(r"gate\.|tok_emb|output|wq_a", name):
            stored[name] = weight.bfloat16()
            weight.copy_(stored[name])
            continue
        parts, meant = fp8_blocks(weight, BLOCK if quantization == "block" else weight.shape)
        stored[name], scales = parts[""], parts["_scale_inv"]
        if quantization == "block":
            stored[f"{module}weight_scale"] = scales
        else:
            stored |= {f"{module}qscale_weight": scales[0, 0], f"{module}qscale_act": torch.tensor(0.3)}
        weight.copy_(meant)
    folder.mkdir(exist_ok=True)
    (folder / "params.json").write_text(json.dumps(mistral_params(config) | QUANTIZATIONS[quantization]))
    return stored


def save_mistral_target(folder, model, quantization="block", vision=True):
    stored = write_mistral(folder, model.config, tensors_of(model), quantization)
    places = dict.fromkeys(stored, "consolidated-00001-of-00002.safetensors")
    save_file(stored, folder / "consolidated-00001-of-00002.safetensors")
    if vision:  # listed but not written: nothing may need it
        places["vision_encoder.patch_conv.weight"] = "consolidated-00002-of-00002.safetensors"
    (folder / "consolidated.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    write_tekken(folder)
    return folder


@dataclass(frozen=True)
class Drafter:
    target: Path
    name: str  # as `--draft` takes it
    oracle: torch.nn.Module  # the target
    layers: torch.nn.Module
    weights: dict  # of the projection

    def project(self, tokens, states, positions):
        embedded = self.oracle.get_input_embeddings()(tokens)
        if "enorm" in self.weights:
            embedded = torch.where(positions[:, None] == 0, 0, embedded)
            embedded, states = (
                x
                * (x.pow(2).mean(-1, keepdim=True) + self.layers.config.rms_norm_eps).rsqrt()
                * self.weights[name]
                for x, name in ((embedded, "enorm"), (states, "hnorm"))
            )
        return torch.cat([embedded, states], -1) @ self.weights["fc"].T

    def logits(self, tokens, final, row, steps):
        """Of each draft step from `row`. Every step runs the whole sequence again, its own rows included."""
        inputs, logits = self.project(tokens[1 : row + 2], final[: row + 1], torch.arange(row + 1)), []
        for step in range(1, steps + 1):
            output = self.layers.model(inputs_embeds=inputs[None], use_cache=False).last_hidden_state[0, -1:]
            logits.append(self.oracle.lm_head(output[0]))
            if step < steps:
                position = torch.tensor([row + step])
                inputs = torch.cat([inputs, self.project(tokens[position + 1], output, position)])
        return torch.stack(logits)


def _layers_of(family, **changes):
    model = tiny_model(family, seed=1, **changes)
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):  # the engines give these the config's epsilon
            module.variance_epsilon = model.config.rms_norm_eps
    weights = tensors_of(model)
    return model, {name: w for name, w in weights.items() if not re.search("embed_tokens|lm_head", name)}


def save_eagle(folder, target, oracle, quantization, layers, dense, **sizes):
    model, weights = _layers_of("mistral", num_hidden_layers=layers, first_k_dense_replace=dense, **sizes)
    hidden = model.config.hidden_size
    weights["eagle_linear.weight"] = torch.randn(hidden, 2 * hidden) / hidden**0.5
    save_file(write_mistral(folder, model.config, weights, quantization), folder / "consolidated.safetensors")
    return Drafter(target, str(folder), oracle, model, {"fc": weights["eagle_linear.weight"]})


def add_mtp(target, oracle, family, quantization, **sizes):
    """Writes the file that the target's index names for its MTP layer."""
    sizes |= {"mlp_layer_types": ["sparse"]} if family == "glm-flash" else {}
    model, weights = _layers_of(family, num_hidden_layers=1, first_k_dense_replace=0, **sizes)
    hidden = model.config.hidden_size
    own = {name: torch.rand(hidden) + 0.5 for name in ("enorm", "hnorm")}
    weights["model.layers.0.shared_head.norm.weight"] = weights.pop("model.norm.weight")
    weights |= {f"model.layers.0.{name}.weight": weight for name, weight in own.items()}
    own["fc"] = weights["model.layers.0.eh_proj.weight"] = torch.randn(hidden, 2 * hidden) / hidden**0.5
    stored = {"model.layers.8.embed_tokens.weight": oracle.get_input_embeddings().weight.detach().bfloat16()}
    for name, weight in weights.items():
        parts, meant = stored_as(name, weight.clone(), None if "eh_proj" in name else quantization)
        stored |= {name.replace("layers.0", "layers.8") + suffix: part for suffix, part in parts.items()}
        weight.copy_(meant)
    save_file(stored, target / "mtp.safetensors")
    index = target / "model.safetensors.index.json"
    places = json.loads(index.read_text())["weight_map"] if index.exists() else {}
    if not places:
        shutil.move(target / "model.safetensors", target / "model-1.safetensors")
        places = dict.fromkeys(load_file(target / "model-1.safetensors"), "model-1.safetensors")
    index.write_text(json.dumps({"weight_map": places | dict.fromkeys(stored, "mtp.safetensors")}))
    return Drafter(target, "mtp", oracle, model, own)


EAGLES = {
    "eagle-experts-fp8": ("tensor", 1, 0),
    "eagle-dense": ("bfloat16", 1, 1),
    "eagle-deep": ("block", 3, 1),
}
MTPS = {
    "mtp-v3-fp8": "deepseek-v3.1",
    "mtp-v3.2": "deepseek-v3.2",
    "mtp-glm-5": "glm-5",
    "mtp-flash": "glm-4.7-flash",
}
DRAFTERS = [*EAGLES, *MTPS]


@once
def mistral_target(tmp_path_factory, quantization="block"):
    model = confident(tiny_model("mistral"), MISTRAL_END)
    return save_mistral_target(tmp_path_factory.mktemp("mistral"), model, quantization), model


@once
def drafter(tmp_path_factory, name):
    """Tests share it: copy before changing."""
    folder = tmp_path_factory.mktemp("drafter")
    if name in EAGLES:
        return save_eagle(folder, *mistral_target(tmp_path_factory), *EAGLES[name])
    release = RELEASES[MTPS[name]]
    return add_mtp(*save_release(folder, MTPS[name], confident), release.family, release.quantization)
