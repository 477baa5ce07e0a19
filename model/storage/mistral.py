"""Mistral's native format, in DeepSeek's terms: its params.json and its tensor names."""

import re
from collections.abc import Mapping
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.model_files import reading_config

TYPE = "mistral_large_3"  # params.json has no model_type, so this one is ours
PARAMS = "params.json"
WEIGHTS = "consolidated.safetensors"
TEKKEN = "tekken.json"
VISION = ("vision_encoder.", "vision_language_adapter.", "patch_merger.", "pre_mm_projector_norm.")

# In each table, Mistral's word comes first.
_SIZES = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_layers": "num_hidden_layers",
    "n_heads": "num_attention_heads",
    "norm_eps": "rms_norm_eps",
}
_SAME = ("vocab_size", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
_EXPERTS = {
    "num_experts": "n_routed_experts",
    "num_experts_per_tok": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "expert_hidden_dim": "moe_intermediate_size",
    "first_k_dense_replace": "first_k_dense_replace",
    "route_every_n": "moe_layer_freq",
    "routed_scale": "routed_scaling_factor",
    "num_expert_groups": "n_group",
    "num_expert_groups_per_tok": "topk_group",
}
# Settings of later Mistral models, which change what a layer computes.
_UNSUPPORTED = ("sliding_window", "dsa", "index_topk", "kv_sharing_source_layers")
_OUTSIDE_LAYERS = {
    "tok_embeddings": "model.embed_tokens",
    "norm": "model.norm",
    "output": "lm_head",
    "eagle_linear": "model.fc",
}
_IN_LAYER = {
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attention.wq_a": "self_attn.q_a_proj",
    "attention.q_a_norm": "self_attn.q_a_layernorm",
    "attention.wq_b": "self_attn.q_b_proj",
    "attention.wkv_a_with_mqa": "self_attn.kv_a_proj_with_mqa",
    "attention.kv_a_norm": "self_attn.kv_a_layernorm",
    "attention.wkv_b": "self_attn.kv_b_proj",
    "attention.wo": "self_attn.o_proj",
    "gate": "mlp.gate",
}
_BLOCKS = {"feed_forward": "mlp", "shared_experts": "mlp.shared_experts", "experts.#": "mlp.experts.#"}
_MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_IN_LAYER |= {f"{a}.{w}": f"{b}.{name}" for a, b in _BLOCKS.items() for w, name in _MATRICES.items()}
_PLAIN = _OUTSIDE_LAYERS | {
    f"layers.#.{theirs}": f"model.layers.#.{ours}" for theirs, ours in _IN_LAYER.items()
}
_NATIVE = {ours: theirs for theirs, ours in _PLAIN.items()}
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")


def plain_name(native: str) -> str:
    return _translate(native, _PLAIN).replace(".qscale_weight", ".weight_scale")


def native_name(plain: str) -> str:
    return _translate(plain, _NATIVE)


def _translate(name: str, table: Mapping[str, str]) -> str:
    """Translate a tensor's name. A name that the table lacks stays as it is."""
    module, _, suffix = name.rpartition(".")
    found = table.get(_NUMBER.sub("#", module))
    return f"{found.replace('#', '{}').format(*_NUMBER.findall(module))}.{suffix}" if found else name


def params_as_config(params: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not params.get("kv_lora_rank"):
        raise UserError(f"{name} has no MLA. Of models in Mistral's native format, only those are read.")
    with reading_config(f"{PARAMS} of {name}"):
        return _as_config(params)


def _as_config(params: Mapping[str, Any]) -> dict[str, Any]:
    experts = params.get("moe") or {}
    unsupported = [key for key in _UNSUPPORTED if params.get(key)]
    unsupported += ["moe.use_load_balancing_bias"] if experts.get("use_load_balancing_bias") else []
    unsupported += ["moe.renorm_strategy"] if experts.get("renorm_strategy", "WEIGHTS") != "WEIGHTS" else []
    if unsupported:
        raise ValueError(f"{' and '.join(unsupported)} is set, which Mistral Large 3 does not have")
    return {
        **{ours: params[theirs] for theirs, ours in _SIZES.items()},
        **{key: params[key] for key in _SAME},
        "first_k_dense_replace": 0,
        **{ours: experts[theirs] for theirs, ours in _EXPERTS.items() if theirs in experts},
        "model_type": TYPE,
        "hidden_act": params.get("activation"),
        "tie_word_embeddings": params.get("tied_embeddings", False),
        "max_position_embeddings": params.get("max_position_embeddings") or 128_000,  # vLLM's default
        "rope_theta": params["rope_theta"],
        "rope_scaling": _yarn(params["yarn"]) if params.get("yarn") else None,
        "llama_4_scaling": params.get("llama_4_scaling"),
        "scoring_func": "softmax",
        "topk_method": "group_limited_greedy",
        "norm_topk_prob": True,
        "quantization_config": _quantization(params),
        **({"vision_config": params["vision_encoder"]} if params.get("vision_encoder") else {}),
    }


def _yarn(given: Mapping[str, Any]) -> dict[str, Any]:
    mscale = float(bool(given.get("apply_scale", True)))
    return {
        "type": "yarn",
        "factor": given["factor"],
        "original_max_position_embeddings": given["original_max_position_embeddings"],
        "beta_fast": given.get("beta"),
        "beta_slow": given.get("alpha"),
        "mscale": mscale,
        "mscale_all_dim": mscale,
    }


def _quantization(params: Mapping[str, Any]) -> Mapping[str, Any] | None:
    given = params.get("quantization") or params.get("quantization_config")
    if not given:
        return None
    method = "fp8" if given.get("qformat_weight") == "fp8_e4m3" else given.get("quant_method", "")
    return {**given, "quant_method": method.replace("_", "-") or given.get("qformat_weight")}
