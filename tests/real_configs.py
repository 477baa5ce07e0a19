"""The dimensions of the real targets, in their publishers' config layouts."""

import json

from benchmarks.generated_target import FP8, INT4


def _yarn(factor, mscale=1.0, beta_fast=32):
    lengths = {"factor": factor, "original_max_position_embeddings": 4096}
    return {
        "type": "yarn",
        **lengths,
        "beta_fast": beta_fast,
        "beta_slow": 1,
        "mscale": mscale,
        "mscale_all_dim": mscale,
    }


_V3 = {
    "model_type": "deepseek_v3",
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "first_k_dense_replace": 3,
    "num_attention_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "n_routed_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "moe_intermediate_size": 2048,
    "n_group": 8,
    "topk_group": 4,
    "max_position_embeddings": 163840,
    "rope_theta": 10000,
    "rope_scaling": _yarn(40),
}
_ONE_GROUP = {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 1}
_FP8 = {"quantization_config": FP8}
_V2 = _V3 | {
    "model_type": "deepseek_v2",
    "vocab_size": 102400,
    "hidden_size": 5120,
    "intermediate_size": 12288,
    "num_hidden_layers": 60,
    "first_k_dense_replace": 1,
    "n_routed_experts": 160,
    "num_experts_per_tok": 6,
    "n_shared_experts": 2,
    "moe_intermediate_size": 1536,
    "topk_method": "group_limited_greedy",
    "topk_group": 3,
    "rope_scaling": _yarn(40, 0.707),
}
_LITE = _V2 | {
    **_ONE_GROUP,
    "hidden_size": 2048,
    "intermediate_size": 10944,
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "q_lora_rank": None,
    "n_routed_experts": 64,
    "moe_intermediate_size": 1408,
    "topk_method": "greedy",
}
_MOONLIGHT = _LITE | {
    "model_type": "deepseek_v3",
    "vocab_size": 163840,
    "intermediate_size": 11264,
    "topk_method": "noaux_tc",
    "max_position_embeddings": 8192,
    "rope_theta": 50000,
    "rope_scaling": None,
}
_KIMI = _V3 | {
    **_ONE_GROUP,
    "model_type": "kimi_k2",
    "vocab_size": 163840,
    "num_attention_heads": 64,
    "n_routed_experts": 384,
    "max_position_embeddings": 262144,
    "rope_theta": 50000,
}
_K25 = {
    "model_type": "kimi_k25",
    "text_config": _KIMI | {"rope_scaling": _yarn(64), "quantization_config": INT4},
}
_GLM = {key: value for key, value in _V3.items() if not key.startswith("rope_")} | {
    **_ONE_GROUP,
    "vocab_size": 154880,
    "qk_nope_head_dim": 192,
    "v_head_dim": 256,
    "max_position_embeddings": 202752,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1000000},
}
_FLASH = _GLM | {
    "model_type": "glm4_moe_lite",
    "hidden_size": 2048,
    "intermediate_size": 10240,
    "num_hidden_layers": 47,
    "num_attention_heads": 20,
    "q_lora_rank": 768,
    "n_routed_experts": 64,
    "num_experts_per_tok": 4,
    "moe_intermediate_size": 1536,
}
_INDEXER = {"index_topk": 2048, "index_head_dim": 128, "index_n_heads": 64}
_GLM5 = _GLM | {
    **_INDEXER,
    "model_type": "glm_moe_dsa",
    "hidden_size": 6144,
    "intermediate_size": 12288,
    "num_hidden_layers": 78,
    "first_k_dense_replace": 3,
    "num_attention_heads": 64,
    "q_lora_rank": 2048,
    "index_n_heads": 32,
    "indexer_rope_interleave": True,
}

# By recipe: the config, and the parameter count in billions that its publisher gives.
REAL = {
    "deepseek-v2": (_V2, 236),
    "deepseek-v2-lite": (_LITE, 15.7),
    "deepseek-v3": (_V3 | _FP8, 671),
    "deepseek-r1": (_V3 | _FP8, 671),
    "deepseek-v3.1": (_V3 | _FP8, 671),
    "deepseek-v3.2": (_V3 | _FP8 | _INDEXER | {"model_type": "deepseek_v32"}, 671),
    "kimi-k2": (
        _KIMI | _FP8 | {"rope_scaling": _yarn(32, beta_fast=1), "max_position_embeddings": 131072},
        1000,
    ),
    "kimi-k2-thinking": (_KIMI | {"rope_scaling": _yarn(64, beta_fast=1), "quantization_config": INT4}, 1000),
    "kimi-k2.5": (_K25, 1000),
    "kimi-k2.5-cluster": (_K25, 1000),
    "moonlight": (_MOONLIGHT, 16),
    "glm-4.7-flash": (_FLASH, 30),
    "glm-5": (_GLM5 | _FP8, 744),
}


_MISTRAL = {
    **{
        key: _V3[key]
        for key in ("q_lora_rank", "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    },
    "dim": 7168,
    "n_layers": 61,
    "hidden_dim": 16384,
    "n_heads": 128,
    "norm_eps": 1e-6,
    "vocab_size": 131072,
    "max_position_embeddings": 294912,
    "rope_theta": 10000,
    "yarn": {
        "factor": 36,
        "original_max_position_embeddings": 8192,
        "beta": 32,
        "alpha": 1,
        "apply_scale": False,
    },
    "llama_4_scaling": {"beta": 0.1, "original_max_position_embeddings": 8192},
    "quantization": {"qformat_weight": "fp8_e4m3"},
    "moe": {
        "num_experts": 128,
        "num_experts_per_tok": 4,
        "num_shared_experts": 1,
        "expert_hidden_dim": 4096,
        "first_k_dense_replace": 3,
    },
}
MISTRAL_EAGLE = _MISTRAL | {"n_layers": 1, "moe": _MISTRAL["moe"] | {"first_k_dense_replace": 0}}
# The recipes for the other kinds of head.
OTHER_KINDS = {
    "mistral-large-3-eagle": (_MISTRAL, 673),
    "deepseek-v3-mtp": (_V3 | _FP8 | {"num_nextn_predict_layers": 1}, 671),
}


def config_folder(folder, recipe):
    """A target of which nothing but the config is there."""
    folder.mkdir(parents=True, exist_ok=True)
    config = (REAL | OTHER_KINDS)[recipe][0]
    (folder / ("params.json" if "dim" in config else "config.json")).write_text(json.dumps(config))
    return folder
