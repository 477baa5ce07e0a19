"""Reading a target's config without transformers, which does not know every `model_type` here."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from eagle3_mla.errors import UserError
from eagle3_mla.model.layers.experts import ExpertsConfig
from eagle3_mla.model.layers.grouped_attention import GroupedShape
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.rope import RopeConfig
from eagle3_mla.model.storage.config_json import (
    LANGUAGE_TYPES,
    MLA_TYPES,
    RUNTIME_TYPES,
    SPARSE_TYPES,
    image_token,
    refuse_untrainable,
)
from eagle3_mla.model.storage.config_limits import check_expert_count
from eagle3_mla.model.storage.model_files import reading_config
from eagle3_mla.model.storage.quantization import Quantization
from eagle3_mla.model.storage.quantization_config import parse_quantization
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.families.lookup import family_class, family_of
from eagle3_mla.model.target.index_cache import parse_index_config

_Part = TypeVar("_Part")


def parse_target_config(
    config: Mapping[str, Any], name: str, overrides: Mapping[str, Any] | None = None
) -> TargetConfig:
    """Parse a target's config. `overrides` are IndexCache settings that replace the config's."""
    refuse_untrainable(config, name)
    model_type = config.get("model_type")
    with reading_config(f"config of the target {name} (model_type {model_type})"):
        try:
            parsed = _parse(_language_config(config), overrides or {})
            _check_sizes(parsed)
            return replace(parsed, image_token=image_token(config))
        except UserError as error:
            raise UserError(f"The target {name} is not supported: {error}.") from error
        except KeyError as error:
            if model_type in (None, *LANGUAGE_TYPES, *RUNTIME_TYPES):
                raise
            raise UserError(
                f"The target {name} is not supported: its model_type, {model_type}, is not known here, and "
                f"its config has no {error.args[0]} from which to size a head."
            ) from error


def _language_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the language model's settings.

    Releases with a vision tower nest them. The quantisation may stand on either level.
    """
    nested = config.get("text_config")
    if not nested:
        return config
    model_type = LANGUAGE_TYPES.get(config["model_type"], config["model_type"])
    if model_type == "llama":  # idefics3 may wrap another language model
        model_type = nested.get("model_type", model_type)
    quantization = nested.get("quantization_config") or config.get("quantization_config")
    nested = family_class(model_type).as_deepseek(nested)
    return {**nested, "model_type": model_type, "quantization_config": quantization}


def _parse(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> TargetConfig:
    model_type = config["model_type"]
    sparse = model_type in SPARSE_TYPES
    mla = model_type in MLA_TYPES
    eps = float(config.get("rms_norm_eps", 1e-6))
    if overrides and not sparse:
        raise UserError(f"it has no sparse attention for {', '.join(overrides)} to apply to")
    lacking = _unsupported_settings(config)

    def attempt(parse: Callable[[], _Part], fallback: _Part) -> _Part:
        try:
            return parse()
        except UserError as error:
            lacking.append(str(error))
            return fallback

    quantization = attempt(lambda: parse_quantization(config.get("quantization_config")), None)
    parsed = TargetConfig(
        model_type=model_type,
        vocab_size=int(config["vocab_size"]),
        hidden_size=int(config["hidden_size"]),
        intermediate_size=int(config["intermediate_size"]),
        layers=int(config["num_hidden_layers"]),
        rms_norm_eps=eps,
        latent_norm_eps=eps,
        max_positions=int(config["max_position_embeddings"]),
        tied_embeddings=bool(config.get("tie_word_embeddings", False)),
        attention=_mla_shape(config) if mla or config.get("kv_lora_rank") else _grouped_shape(config),
        rope=attempt(lambda: RopeConfig.from_config(config), RopeConfig(RopeConfig.theta_of(config))),
        rope_interleaved=mla and bool(config.get("rope_interleave", True)),
        experts=attempt(lambda: _experts(config), None) if mla and config.get("n_routed_experts") else None,
        index=parse_index_config(config, overrides) if sparse else None,
        quantization=quantization,
        unsupported="; ".join(lacking),
    )
    return family_class(model_type)(parsed).parse(config)


def _check_sizes(config: TargetConfig) -> None:
    """Refuse sizes from which no model can be built."""
    attention = config.attention
    sizes = {
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "num_hidden_layers": config.layers,
        "max_position_embeddings": config.max_positions,
        "num_attention_heads": attention.heads,
    }
    if isinstance(attention, GroupedShape) and not config.unsupported:
        sizes |= {"num_key_value_heads": attention.groups, "head_dim": attention.width}
    if isinstance(attention, MLAShape) and not config.unsupported:
        sizes |= {
            "q_lora_rank": 1 if attention.q_lora_rank is None else attention.q_lora_rank,
            "kv_lora_rank": attention.kv_lora_rank,
            "qk_nope_head_dim": attention.nope_width,
            "qk_rope_head_dim": attention.rope_width,
            "v_head_dim": attention.value_width,
        }
    if config.rope.scaling:
        sizes["original_max_position_embeddings"] = config.rope.scaling.original_length
    if index := config.index:
        sizes |= {"index_n_heads": index.heads, "index_head_dim": index.width, "index_topk": index.top_k}
    sizes |= family_of(config).sizes()
    if isinstance(config.quantization, Quantization):
        sizes["the size of a quantised block"] = min(config.quantization.block)
    for key, value in sizes.items():
        if type(value) is not int or value < 1:
            raise ValueError(f"{key} is {value!r}, not a positive integer")
    if config.experts:
        _check_experts(config.experts)
        check_expert_count(config.layers, config.experts.routed)


def _check_experts(experts: ExpertsConfig) -> None:
    if min(experts.routed, experts.width) < 1 or min(experts.shared, experts.first_layer) < 0:
        raise ValueError("a count or the width of its experts is negative or 0")
    if not 1 <= experts.active_groups <= experts.groups or experts.routed % experts.groups:
        raise ValueError(
            f"{experts.routed} experts cannot form {experts.groups} groups (n_group), of which "
            f"{experts.active_groups} are chosen (topk_group)"
        )
    reachable = experts.routed // experts.groups * experts.active_groups
    if not 1 <= experts.active <= reachable:
        raise ValueError(
            f"num_experts_per_tok is {experts.active}, and a token can reach {reachable} experts"
        )


def _unsupported_settings(config: Mapping[str, Any]) -> list[str]:
    if config["model_type"] not in RUNTIME_TYPES:
        known = ", ".join(sorted((*RUNTIME_TYPES, *LANGUAGE_TYPES)))
        return [f"its model_type is {config['model_type']}, and the supported ones are {known}"]
    activation = family_class(config["model_type"]).activation
    only = {"hidden_act": activation, "attention_bias": False, "mlp_bias": False, "moe_layer_freq": 1}
    return [
        f"its {key} is {config[key]}, and only {value} is implemented"
        for key, value in only.items()
        if config.get(key) not in (None, value)
    ]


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
    if _dense_layers(config) >= config["num_hidden_layers"]:
        return None
    v2 = config["model_type"] == "deepseek_v2"
    method = config.get("topk_method") or ("greedy" if v2 else "noaux_tc")
    scoring = config.get("scoring_func") or ("softmax" if v2 else "sigmoid")
    if method not in ("greedy", "group_limited_greedy", "noaux_tc") or scoring not in ("softmax", "sigmoid"):
        raise UserError(f"its routing ({method}, {scoring}) is not implemented")
    grouped = method != "greedy"
    return ExpertsConfig(
        first_layer=_dense_layers(config),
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


def _dense_layers(config: Mapping[str, Any]) -> int:
    kinds = config.get("mlp_layer_types")
    if not kinds:
        return int(config["first_k_dense_replace"])
    if "dense" in kinds[kinds.count("dense") :]:
        raise UserError("its mlp_layer_types has a dense layer after a sparse one")
    return int(kinds.count("dense"))
