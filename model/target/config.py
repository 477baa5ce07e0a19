"""A target's config.json, read without transformers: it does not know every `model_type` here."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.cache import CacheShape
from eagle3_mla.model.files import ModelFiles
from eagle3_mla.model.mla import MLAShape
from eagle3_mla.model.rope import RopeConfig

_DEEPSEEK_TYPES = ("deepseek_v2", "deepseek_v3", "kimi_k2")
_LLAMA_TYPES = ("llama",)


@dataclass(frozen=True)
class GroupedShape:
    """Llama's attention: each group of query heads shares a key and a value."""

    heads: int
    groups: int
    width: int

    @property
    def rope_width(self) -> int:
        return self.width

    @property
    def cache(self) -> CacheShape:
        return CacheShape(2, self.groups, self.width)


@dataclass(frozen=True)
class ExpertsConfig:
    first_layer: int  # the layers before it are dense
    routed: int
    active: int
    shared: int
    width: int
    groups: int
    active_groups: int
    sigmoid: bool  # else the scores are a softmax
    biased: bool  # a correction bias takes part in the choice, and a group scores by its best two
    normalize: bool
    scale: float


@dataclass(frozen=True)
class TargetConfig:
    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    layers: int
    rms_norm_eps: float
    max_positions: int
    tied_embeddings: bool
    attention: MLAShape | GroupedShape
    rope: RopeConfig
    rope_interleaved: bool
    experts: ExpertsConfig | None


def read_target_config(model: str) -> TargetConfig:
    return parse_target_config(ModelFiles(model).json("config.json"), model)


def parse_target_config(config: Mapping[str, Any], name: str) -> TargetConfig:
    try:
        return _parse(config)
    except KeyError as error:
        raise UserError(f"The config.json of the target {name} has no {error.args[0]}.") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"The config.json of the target {name} has a wrong value: {error}.") from error
    except UserError as error:
        raise UserError(f"The target {name} is not supported: {error}.") from error


def _parse(config: Mapping[str, Any]) -> TargetConfig:
    model_type = config["model_type"]
    if model_type not in _DEEPSEEK_TYPES + _LLAMA_TYPES:
        known = ", ".join(_DEEPSEEK_TYPES + _LLAMA_TYPES)
        raise UserError(f"its model_type is {model_type}, and the supported ones are {known}")
    only = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1}
    for key, value in only.items():
        if config.get(key) not in (None, value):
            raise UserError(f"its {key} is {config[key]}, and only {value} is implemented")
    if config.get("quantization_config"):
        raise UserError("its weights are quantised")
    mla = model_type in _DEEPSEEK_TYPES
    return TargetConfig(
        model_type=model_type,
        vocab_size=int(config["vocab_size"]),
        hidden_size=int(config["hidden_size"]),
        intermediate_size=int(config["intermediate_size"]),
        layers=int(config["num_hidden_layers"]),
        rms_norm_eps=float(config.get("rms_norm_eps", 1e-6)),
        max_positions=int(config["max_position_embeddings"]),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        attention=_mla_shape(config) if mla else _grouped_shape(config),
        rope=RopeConfig.from_config(config),
        rope_interleaved=mla and bool(config.get("rope_interleave", True)),
        experts=_experts(config) if mla and config.get("n_routed_experts") else None,
    )


def _mla_shape(config: Mapping[str, Any]) -> MLAShape:
    return MLAShape(
        heads=int(config["num_attention_heads"]),
        q_lora_rank=config["q_lora_rank"],
        kv_lora_rank=int(config["kv_lora_rank"]),
        nope_width=int(config["qk_nope_head_dim"]),
        rope_width=int(config["qk_rope_head_dim"]),
        value_width=int(config["v_head_dim"]),
    )


def _grouped_shape(config: Mapping[str, Any]) -> GroupedShape:
    heads = int(config["num_attention_heads"])
    width = config.get("head_dim") or config["hidden_size"] // heads
    return GroupedShape(heads, config.get("num_key_value_heads") or heads, width)


def _experts(config: Mapping[str, Any]) -> ExpertsConfig | None:
    if config["first_k_dense_replace"] >= config["num_hidden_layers"]:
        return None
    v2 = config["model_type"] == "deepseek_v2"
    method = config.get("topk_method") or ("greedy" if v2 else "noaux_tc")
    scoring = config.get("scoring_func") or ("softmax" if v2 else "sigmoid")
    if method not in ("greedy", "group_limited_greedy", "noaux_tc") or scoring not in ("softmax", "sigmoid"):
        raise UserError(f"its routing ({method}, {scoring}) is not implemented")
    grouped = method != "greedy"
    return ExpertsConfig(
        first_layer=int(config["first_k_dense_replace"]),
        routed=int(config["n_routed_experts"]),
        active=int(config["num_experts_per_tok"]),
        shared=int(config.get("n_shared_experts") or 0),
        width=int(config["moe_intermediate_size"]),
        groups=int(config.get("n_group") or 1) if grouped else 1,
        active_groups=int(config.get("topk_group") or 1) if grouped else 1,
        sigmoid=scoring == "sigmoid",
        biased=method == "noaux_tc",
        normalize=bool(config.get("norm_topk_prob", not v2)),
        scale=float(config.get("routed_scaling_factor", 1.0)),
    )
