"""The limits on the sizes in a target's or a head's config.

Layers and lists of tensors are built from a config before any weight is read, so a wrong size would hang the
program or use up its memory. Each limit is far above that of any published model.
"""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from eagle3_mla.errors import UserError

_MAX_EXPERTS_IN_ALL = 1 << 19
# The keys that size something, by their limit. A limit also holds for each number in a list.
_KEYS = {
    64: "short_conv_kernel_size conv_kernel_size",
    1 << 10: "num_hidden_layers num_nextn_predict_layers num_target_layers num_aux_hidden_states "
    "attn_res_block_size n_shared_experts num_shared_experts num_experts_per_tok num_experts_per_token",
    1 << 12: "num_attention_heads num_key_value_heads num_heads index_n_heads head_dim index_head_dim "
    "qk_nope_head_dim qk_rope_head_dim v_head_dim block_size weight_block_size block_structure",
    1 << 14: "n_routed_experts num_experts n_group num_expert_group topk_group",
    1 << 17: "hidden_size target_hidden_size routed_expert_hidden_size q_lora_rank kv_lora_rank markov_rank "
    "selector_rank conv_group_size group_size",
    1 << 20: "intermediate_size moe_intermediate_size index_topk",
    1 << 22: "vocab_size draft_vocab_size selector_top_k",
    1 << 28: "max_position_embeddings original_max_position_embeddings sliding_window",
}
LIMITS = {key: limit for limit, keys in _KEYS.items() for key in keys.split()}
_UNREAD_SECTIONS = ("vision_config", "audio_config")


def check_limits(config: Mapping[str, Any]) -> None:
    """Refuse a config in which a size, at any depth, is above its limit."""
    for key, value in _sizes(config):
        if value > LIMITS[key]:
            raise UserError(f"its {key} is {value:,.0f}, and the limit is {LIMITS[key]:,}")


def check_expert_count(layers: int, experts: int) -> None:
    if layers * experts > _MAX_EXPERTS_IN_ALL:
        raise UserError(
            f"its {layers:,} layers have {experts:,} routed experts each, and the limit is "
            f"{_MAX_EXPERTS_IN_ALL:,} in all"
        )


def _sizes(config: Mapping[str, Any]) -> Iterator[tuple[str, float]]:
    """Yield each size that can be taken for a number. Its reader refuses any other value."""
    sections = [config]
    while sections:
        for key, value in sections.pop().items():
            if isinstance(value, Mapping) and key not in _UNREAD_SECTIONS:
                sections.append(value)
            elif key in LIMITS:
                for each in value if isinstance(value, list) else [value]:
                    with suppress(ValueError):
                        yield key, float(str(each))
