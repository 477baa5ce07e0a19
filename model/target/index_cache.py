"""The settings of DeepSeek sparse attention, and IndexCache's choice of the layers that run an indexer."""

from collections.abc import Mapping
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.layers.sparse_mla import IndexConfig

_SCHEDULE_KEYS = ("indexer_types", "index_topk_pattern", "index_topk_freq")
_LETTERS = {"F": "F", "full": "F", "S": "S", "shared": "S"}


def parse_index_config(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> IndexConfig:
    if overrides:
        config = {**{key: value for key, value in config.items() if key not in _SCHEDULE_KEYS}, **overrides}
    return IndexConfig(
        heads=int(config["index_n_heads"]),
        width=int(config["index_head_dim"]),
        top_k=int(config["index_topk"]),
        interleaved=bool(config.get("indexer_rope_interleave", config["model_type"] == "glm_moe_dsa")),
        pattern=_pattern(config),
    )


def _pattern(config: Mapping[str, Any]) -> str:
    layers = int(config["num_hidden_layers"])
    if given := config.get("indexer_types") or config.get("index_topk_pattern"):
        pattern = "".join(_LETTERS.get(entry, "?") for entry in given)
    else:
        every = max(config.get("index_topk_freq") or 1, 1)
        offset = config.get("index_skip_topk_offset", 2)
        pattern = "".join("S" if max(layer - offset + 1, 0) % every else "F" for layer in range(layers))
    if len(pattern) != layers or "?" in pattern or not pattern.startswith("F"):
        raise UserError(
            f"its index_topk_pattern is {pattern}, but needs an F or an S for each of its {layers} layers, "
            "with an F first"
        )
    return pattern
