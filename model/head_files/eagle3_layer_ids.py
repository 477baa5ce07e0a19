"""The aux layer ids in a head's config.json: what each engine reads, and what each trainer means."""

from collections.abc import Mapping
from typing import Any

from eagle3_mla.model.heads.config import HeadConfig, default_aux_layers, engine_default_layers
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.target.config import TargetConfig

IDS = "eagle_aux_hidden_state_layer_ids"
VERSION_KEY = "eagle3_mla_format_version"  # only our own heads have it


def eagle_section(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("eagle_config") or {}


def nested_ids(head: HeadConfig) -> list[int]:
    """Return the layer ids for `eagle_config`.

    vLLM reads the top-level ids, and SGLang these, to which it adds 1 on a Llama-style target.
    """
    return [layer if head.mla_target else layer - 1 for layer in head.aux_layers]


def vllm_layers(config: Mapping[str, Any], target: TargetConfig) -> tuple[int, ...]:
    """Return the aux layers that vLLM reads. It uses the nested ids only to size `fc`."""
    ids = _ids(config.get(IDS)) or _ids(eagle_section(config).get("layer_ids"))
    return ids or engine_default_layers(target.layers)


def vllm_layer_count(config: Mapping[str, Any]) -> int:
    return config.get("num_aux_hidden_states") or len(_ids(eagle_section(config).get(IDS))) or 3


def sglang_layers(config: Mapping[str, Any], target: TargetConfig) -> tuple[int, ...]:
    """Return the aux layers that SGLang reads.

    On an MLA target it guesses the numbering from the first id.
    """
    nested = eagle_section(config).get(IDS) or []
    shift = 1 if not isinstance(target.attention, MLAShape) or nested[:1] == [1] else 0
    return tuple(layer + shift for layer in _ids(nested)) or engine_default_layers(target.layers)


def layers_are_ambiguous(config: Mapping[str, Any], target: TargetConfig) -> bool:
    """Return whether another trainer's config names two different sets of layers."""
    both = config.get(IDS) and eagle_section(config).get(IDS) and VERSION_KEY not in config
    return bool(both) and vllm_layers(config, target) != sglang_layers(config, target)


def trained_layers(config: Mapping[str, Any], target: TargetConfig) -> tuple[int, ...]:
    """Return the layers that the head was trained on, judged by how each trainer writes them."""
    section = eagle_section(config)
    default = default_aux_layers(target.layers)
    top = _ids(config.get(IDS)) or _ids(section.get("layer_ids"))
    nested = _ids(section.get(IDS))
    if top and VERSION_KEY in config:
        return top
    # TorchSpec and ModelOpt name a layer by its output. Their list is sometimes copied to the top level.
    if top and not (top == nested and top[0] == 1):
        return top
    if nested and nested != default and "next_layer_regular" in section:  # a key that ModelOpt writes
        return tuple(layer + 1 for layer in nested)
    return sglang_layers(config, target) if nested else default


def _ids(given: Any) -> tuple[int, ...]:
    if given and not (isinstance(given, list) and all(type(layer) is int for layer in given)):
        raise ValueError(f"the aux layer ids are {given!r}, not a list of integers")
    return tuple(sorted(given or ()))
