"""A head's config.json: the one place that knows how the engines spell things."""

from collections.abc import Mapping
from typing import Any

import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import dtype_name
from eagle3_mla.model.head_config import HeadConfig, default_aux_layers
from eagle3_mla.model.mla import MLAShape
from eagle3_mla.model.rope import RopeConfig, Yarn
from eagle3_mla.model.target.config import TargetConfig

ARCHITECTURE = "Eagle3DeepseekV2ForCausalLM"
FORMAT_VERSION = 1
_VERSION_KEY = "eagle3_mla_format_version"
_IDS = "eagle_aux_hidden_state_layer_ids"


def head_to_json(config: HeadConfig, dtype: torch.dtype) -> dict[str, Any]:
    shape = config.attention
    # vLLM reads the top-level ids and SGLang the nested ones, to which it adds 1 on a Llama-style target.
    nested = [layer if config.mla_target else layer - 1 for layer in config.aux_layers]
    return {
        "architectures": [ARCHITECTURE],
        "model_type": "kimi_k2",  # vLLM rewrites a deepseek_v3 draft into an MTP model
        _VERSION_KEY: FORMAT_VERSION,
        "num_hidden_layers": 1,
        "hidden_size": config.hidden_size,
        "intermediate_size": config.intermediate_size,
        "hidden_act": "silu",
        "num_attention_heads": shape.heads,
        "num_key_value_heads": shape.heads,
        "q_lora_rank": shape.q_lora_rank,
        "kv_lora_rank": shape.kv_lora_rank,
        "qk_nope_head_dim": shape.nope_width,
        "qk_rope_head_dim": shape.rope_width,
        "v_head_dim": shape.value_width,
        "vocab_size": config.vocab_size,
        "draft_vocab_size": config.draft_vocab_size,
        "rms_norm_eps": config.rms_norm_eps,
        "tie_word_embeddings": False,
        "torch_dtype": dtype_name(dtype),
        "max_position_embeddings": config.max_positions,
        "rope_theta": config.rope.theta,
        "rope_scaling": _yarn_to_json(config.rope.scaling) if isinstance(config.rope.scaling, Yarn) else None,
        _IDS: list(config.aux_layers),
        "eagle_config": {"use_aux_hidden_state": True, _IDS: nested},
        "fc_norm": config.fc_norm,
        "norm_output": config.norm_output,
    }


def _yarn_to_json(yarn: Yarn) -> dict[str, Any]:
    return {
        "type": "yarn",
        "factor": yarn.factor,
        "original_max_position_embeddings": yarn.original_length,
        "beta_fast": yarn.beta_fast,
        "beta_slow": yarn.beta_slow,
        "mscale": yarn.mscale,
        "mscale_all_dim": yarn.mscale_all_dim,
    }


def head_from_json(config: Mapping[str, Any], target: TargetConfig, name: str) -> HeadConfig:
    """The meaning of the layer ids, and their default, depend on the target."""
    try:
        return _parse(config, target)
    except KeyError as error:
        raise UserError(f"The config.json of the head {name} has no {error.args[0]}.") from error
    except (TypeError, ValueError, AttributeError) as error:
        raise UserError(f"The config.json of the head {name} has a wrong value: {error}.") from error
    except UserError as error:
        raise UserError(f"The head {name} cannot be used: {error}.") from error


def _parse(config: Mapping[str, Any], target: TargetConfig) -> HeadConfig:
    if config.get("architectures") != [ARCHITECTURE]:
        raise UserError(f"its architecture is {config.get('architectures')}, not {ARCHITECTURE}")
    if config.get(_VERSION_KEY, 1) > FORMAT_VERSION:
        raise UserError(f"its format has version {config[_VERSION_KEY]}; upgrade eagle3-mla")
    for key, value in {"num_hidden_layers": 1, "norm_before_residual": False, "hidden_act": "silu"}.items():
        if config.get(key) not in (None, value):
            raise UserError(f"its {key} is {config[key]}, and only {value} is implemented")
    mla_target = isinstance(target.attention, MLAShape)
    return HeadConfig(
        hidden_size=int(config["hidden_size"]),
        intermediate_size=int(config["intermediate_size"]),
        attention=MLAShape(
            heads=int(config["num_attention_heads"]),
            q_lora_rank=int(config["q_lora_rank"]),
            kv_lora_rank=int(config["kv_lora_rank"]),
            nope_width=int(config["qk_nope_head_dim"]),
            rope_width=int(config["qk_rope_head_dim"]),
            value_width=int(config["v_head_dim"]),
        ),
        rope=RopeConfig.from_config(config),
        rms_norm_eps=float(config["rms_norm_eps"]),
        max_positions=int(config["max_position_embeddings"]),
        vocab_size=int(config["vocab_size"]),
        draft_vocab_size=int(config.get("draft_vocab_size") or config["vocab_size"]),
        aux_layers=_aux_layers(config, mla_target) or default_aux_layers(target.layers),
        fc_norm=bool(config.get("fc_norm")),
        norm_output=bool(config.get("norm_output")),
        mla_target=mla_target,
    )


def _aux_layers(config: Mapping[str, Any], mla_target: bool) -> tuple[int, ...]:
    if config.get(_IDS):
        return tuple(sorted(map(int, config[_IDS])))
    nested = sorted(map(int, (config.get("eagle_config") or {}).get(_IDS) or []))
    shift = not mla_target or nested[:1] == [1]  # SGLang's rule
    return tuple(layer + shift for layer in nested)
