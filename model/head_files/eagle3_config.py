"""An EAGLE-3 head's config.json, as the engines and other trainers spell it."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, get_args

import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import dtype_name
from eagle3_mla.model.head_files.eagle3_layer_ids import (
    IDS,
    VERSION_KEY,
    eagle_section,
    nested_ids,
    trained_layers,
)
from eagle3_mla.model.heads.config import (
    HeadConfig,
    portable_scaling,
)
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.layers.rope import RopeConfig, Yarn
from eagle3_mla.model.storage.config_limits import check_limits
from eagle3_mla.model.storage.model_files import reading_config
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe.target import AuxState

ARCHITECTURE = "Eagle3DeepseekV2ForCausalLM"
ALIAS = "Eagle3DeepseekV3ForCausalLM"
MODEL_TYPE = "kimi_k2"  # vLLM rewrites a deepseek_v3 draft into an MTP model
FORMAT_VERSION = 1
AUX_STATE = "eagle3_mla_aux_state"  # no engine reads it: the serve command carries it
_NEMO_NAMES = ("LlamaEagle3DraftModel", "DeepseekV3Eagle3DraftModel")
# What the engines assume for an absent key: they read the file with transformers' DeepseekV3Config.
ENGINE_DEFAULTS: Mapping[str, Any] = {
    "num_hidden_layers": 61,
    "intermediate_size": 18432,
    "num_attention_heads": 128,
    "num_key_value_heads": 128,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "rms_norm_eps": 1e-6,
    "max_position_embeddings": 4096,
}
# The only value that is implemented, for settings that some heads have.
_ONLY = {"hidden_act": "silu", "norm_before_residual": False, "logit_scale": 1, "parallel_drafting": False}
_ONLY_NESTED = {
    "use_aux_hidden_state": True,
    "use_input_layernorm_in_first_layer": True,
    "use_last_layernorm": True,
    "use_mtp_layernorm": False,
}


def head_to_json(config: HeadConfig, dtype: torch.dtype) -> dict[str, Any]:
    return {
        "architectures": [ARCHITECTURE],
        "model_type": MODEL_TYPE,
        VERSION_KEY: FORMAT_VERSION,
        "num_hidden_layers": 1,
        **common_json(config, dtype),
        "rope_theta": config.rope.theta,
        "rope_scaling": yarn_to_json(config.rope.scaling) if isinstance(config.rope.scaling, Yarn) else None,
        IDS: list(config.aux_layers),
        "eagle_config": {
            "use_aux_hidden_state": True,
            IDS: nested_ids(config),
            "return_hidden_post_norm": config.norm_output,  # TensorRT-LLM's older name for norm_output
        },
        "fc_norm": config.fc_norm,
        "norm_output": config.norm_output,
    }


def common_json(config: HeadConfig, dtype: torch.dtype) -> dict[str, Any]:
    """Return the keys that block heads have too."""
    shape = config.attention
    return {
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
        **({AUX_STATE: config.aux_state} if config.aux_state else {}),
    }


def yarn_to_json(yarn: Yarn) -> dict[str, Any]:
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
    """Return the head as its trainer meant it. The meaning of the layer ids depends on the target."""
    head = describe_head(config, target, name)
    if reasons := _unimplemented(config, head):
        raise UserError(f"The head {name} cannot be run or trained here: {'; '.join(reasons)}.")
    return head


def describe_head(config: Mapping[str, Any], target: TargetConfig, name: str) -> HeadConfig:
    """Read the config as `head_from_json` does, but ignore the settings that are not implemented."""
    with reading_head_config(name):
        given = {**ENGINE_DEFAULTS, **config}
        head = parse_common(given, target, ())
        return replace(
            head,
            aux_layers=trained_layers(given, target),
            fc_norm=bool(given.get("fc_norm") or given.get("use_aux_norm")),
            norm_output=bool(given.get("norm_output") or eagle_section(given).get("return_hidden_post_norm")),
        )


@contextmanager
def reading_head_config(name: str) -> Iterator[None]:
    with reading_config(f"config.json of the head {name}"):
        try:
            yield
        except UserError as error:
            raise UserError(f"The head {name} cannot be used: {error}.") from error


def positive_integer(config: Mapping[str, Any], key: str) -> int:
    if type(config[key]) is not int or config[key] < 1:
        raise ValueError(f"{key} is {config[key]!r}, not a positive integer")
    return config[key]


def parse_common(given: Mapping[str, Any], target: TargetConfig, aux_layers: tuple[int, ...]) -> HeadConfig:
    """Parse the sizes and RoPE, which block heads spell in the same way."""
    if given.get(VERSION_KEY, 1) > FORMAT_VERSION:
        raise UserError(f"its format has version {given[VERSION_KEY]}; upgrade eagle3-mla")
    check_limits(given)
    config = {**ENGINE_DEFAULTS, **given}
    size = partial(positive_integer, config)
    size("num_hidden_layers")
    if config.get("target_hidden_size") is not None:
        size("target_hidden_size")
    if config.get(AUX_STATE) not in (None, *get_args(AuxState)):
        raise ValueError(f"{AUX_STATE} is {config[AUX_STATE]!r}, not {' or '.join(get_args(AuxState))}")
    return HeadConfig(
        hidden_size=size("hidden_size"),
        intermediate_size=size("intermediate_size"),
        attention=MLAShape(
            heads=size("num_attention_heads"),
            q_lora_rank=None if config["q_lora_rank"] is None else size("q_lora_rank"),
            kv_lora_rank=size("kv_lora_rank"),
            nope_width=size("qk_nope_head_dim"),
            rope_width=size("qk_rope_head_dim"),
            value_width=size("v_head_dim"),
        ),
        rope=_rope(config),
        rms_norm_eps=float(config["rms_norm_eps"]),
        max_positions=max(size("max_position_embeddings"), target.max_positions),  # SGLang's minimum
        vocab_size=size("vocab_size"),
        draft_vocab_size=size("vocab_size" if config.get("draft_vocab_size") is None else "draft_vocab_size"),
        aux_layers=aux_layers,
        fc_norm=False,
        norm_output=True,
        mla_target=isinstance(target.attention, MLAShape),
        aux_state=config.get(AUX_STATE),
    )


def architecture(config: Mapping[str, Any]) -> str:
    names = config.get("architectures") or ""
    return str(names[0] if isinstance(names, list) else names)


def is_eagle3_mla(config: Mapping[str, Any]) -> bool:
    """Return whether this is an EAGLE-3 head: by the engines' names, or another name with MLA sizes."""
    name = architecture(config)
    return name in (ARCHITECTURE, ALIAS) or ("eagle" in name.lower() and bool(config.get("kv_lora_rank")))


def from_nemo(config: Mapping[str, Any]) -> bool:
    """Return whether NeMo wrote the config.

    NeMo Automodel writes a copy of the target's config, with settings that its head never reads.
    """
    return architecture(config) in _NEMO_NAMES


def head_layers(config: Mapping[str, Any]) -> int:
    return 1 if from_nemo(config) else config.get("num_hidden_layers", 1)


def uses_neox_rope(config: Mapping[str, Any]) -> bool:
    """Return whether the weights were trained with Llama's rotary pairing."""
    return config.get("rope_interleave") is False and not from_nemo(config)


def rope_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def has_other_scaling(config: Mapping[str, Any]) -> bool:
    """Return whether RoPE has a scaling other than YaRN. The engines would run it as YaRN."""
    scaling = rope_section(config).get("rope_type") or rope_section(config).get("type")
    return scaling not in (None, "default", "yarn", "deepseek_yarn")


def _rope(config: Mapping[str, Any]) -> RopeConfig:
    rope = (
        RopeConfig(RopeConfig.theta_of(config))
        if has_other_scaling(config)
        else RopeConfig.from_config(config)
    )
    if not 1 < rope.theta < float("inf"):
        raise ValueError(f"rope_theta is {rope.theta}")
    yarn = rope.scaling
    if not isinstance(yarn, Yarn):
        return rope
    positive = (yarn.factor, yarn.original_length, yarn.beta_fast, yarn.beta_slow)
    if min(positive) <= 0 or min(yarn.mscale, yarn.mscale_all_dim) < 0:
        raise ValueError(f"the YaRN settings are {dict(rope_section(config))}")
    return replace(rope, scaling=unscaled(yarn)) if from_nemo(config) else rope


def unscaled(yarn: Yarn) -> Yarn:
    """Return YaRN's frequencies without its change to the attention scale, which is how NeMo trains."""
    return replace(yarn, mscale=0.0, mscale_all_dim=0.0, attention_factor=None, truncate=True)


def ignored_settings(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return settings that change ModelOpt's head in training, and that no MLA head follows in serving."""
    nested = eagle_section(config)
    return {key: nested[key] for key, only in _ONLY_NESTED.items() if nested.get(key) not in (None, only)}


def _unimplemented(config: Mapping[str, Any], head: HeadConfig) -> list[str]:
    settings = [(key, config.get(key), only) for key, only in _ONLY.items()]
    settings += [(key, value, _ONLY_NESTED[key]) for key, value in ignored_settings(config).items()]
    return other_settings(config, head, [*settings, ("num_hidden_layers", head_layers(config), 1)])


def other_settings(
    config: Mapping[str, Any], head: HeadConfig, settings: Iterable[tuple[str, Any, Any]]
) -> list[str]:
    """Return what is not implemented of a head's RoPE and `settings`: (key, value, implemented value)."""
    scaling = head.rope.scaling
    reasons = [
        f"its {key} is {value}, and only {only} is implemented"
        for key, value, only in settings
        if value not in (None, only)
    ]
    if has_other_scaling(config) or scaling != portable_scaling(scaling):
        reasons.append("its RoPE scaling is not the plain YaRN that the engines agree on")
    return reasons
