"""Kimi-K3's config keys and tensor names, in DeepSeek's terms."""

import re
from collections.abc import Mapping
from typing import Any

TYPE = "kimi_k3"
# A head rotates its queries and keys although this target does not. It takes the published heads' settings.
HEAD_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 50000.0,
    "factor": 32,
    "original_max_position_embeddings": 32768,
    "mscale": 1.0,
    "mscale_all_dim": 1.0,
}
_KEYS = {
    "num_experts": "n_routed_experts",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
    "num_expert_group": "n_group",
    "moe_router_activation_func": "scoring_func",
    "moe_renormalize": "norm_topk_prob",
}
_MATRICES = {"w1": "gate_proj", "w2": "down_proj", "w3": "up_proj"}
_NATIVE_MATRICES = {ours: theirs for theirs, ours in _MATRICES.items()}
_EXPERT_MATRIX = re.compile(r"(?<=\d\.)(w[123]|gate_proj|up_proj|down_proj)(?=\.)")
_OF_EXPERTS = re.compile(r"\.mlp\.(?=gate\.|experts\.|shared_experts\.|routed_expert_)")


def as_deepseek(text_config: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {_KEYS.get(key, key): value for key, value in text_config.items()}
    return renamed | {"rope_scaling": None, "rope_parameters": HEAD_ROPE}


def plain_name(stored: str) -> str:
    name = stored.replace(".block_sparse_moe.", ".mlp.")
    return _EXPERT_MATRIX.sub(lambda found: _MATRICES.get(found[0], found[0]), name)


def native_name(plain: str) -> str:
    name = _OF_EXPERTS.sub(".block_sparse_moe.", plain)
    return _EXPERT_MATRIX.sub(lambda found: _NATIVE_MATRICES.get(found[0], found[0]), name)
