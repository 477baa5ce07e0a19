"""The params.json of an EAGLE head. `storage/mistral.py` reads it, as it reads a target's."""

from typing import Any

from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.layers.rope import QueryScaling, Yarn


def eagle_params(config: HeadConfig) -> dict[str, Any]:
    shape = config.attention
    yarn = config.rope.scaling
    experts = config.experts
    query_scaling = config.rope.query_scaling or QueryScaling(
        0.0, config.max_positions
    )  # the engines demand one
    params: dict[str, Any] = {
        "dim": config.hidden_size,
        "n_layers": config.layers,
        "hidden_dim": config.intermediate_size,
        "n_heads": shape.heads,
        "n_kv_heads": shape.heads,
        "head_dim": shape.key_width,
        "q_lora_rank": shape.q_lora_rank,
        "kv_lora_rank": shape.kv_lora_rank,
        "qk_nope_head_dim": shape.nope_width,
        "qk_rope_head_dim": shape.rope_width,
        "v_head_dim": shape.value_width,
        "norm_eps": config.rms_norm_eps,
        "vocab_size": config.vocab_size,
        "tied_embeddings": False,
        "max_position_embeddings": config.max_positions,
        "max_seq_len": config.max_positions,  # SGLang refuses a head with a shorter one than its target's
        "rope_theta": config.rope.theta,
        "llama_4_scaling": {
            "beta": query_scaling.beta,
            "original_max_position_embeddings": query_scaling.length,
        },
    }
    if isinstance(yarn, Yarn):
        params["yarn"] = {
            "factor": yarn.factor,
            "original_max_position_embeddings": yarn.original_length,
            "beta": yarn.beta_fast,
            "alpha": yarn.beta_slow,
            "apply_scale": yarn.mscale_all_dim > 0,
        }
    if experts:
        params["moe"] = {
            "num_experts": experts.routed,
            "num_experts_per_tok": experts.active,
            "num_shared_experts": experts.shared,
            "expert_hidden_dim": experts.width,
            "first_k_dense_replace": experts.first_layer,
            "route_every_n": 1,
            "routed_scale": experts.scale,
            "num_expert_groups": experts.groups,
            "num_expert_groups_per_tok": experts.active_groups,
        }
    return params
