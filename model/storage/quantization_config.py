"""Which format a `quantization_config` describes, in the words of each publisher's library."""

import fnmatch
import re
from collections.abc import Iterable, Mapping
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.quantization import BlockFp8, Fp4, PackedInt4, Quantization, ScaledFp8

MODELOPT_FILE = "hf_quant_config.json"  # some ModelOpt releases describe their format only here
_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")


def from_modelopt_file(content: Mapping[str, Any]) -> dict[str, Any] | None:
    """The file as a `quantization_config`. None if it quantises nothing but an engine's cache."""
    section = content.get("quantization", content)
    return {**section, "quant_method": "modelopt"} if section.get("quant_algo") else None


def parse_quantization(config: Mapping[str, Any] | None) -> Quantization | None:
    """`config` is the `quantization_config` of a model's config.json."""
    if not config:
        return None
    method = config.get("quant_method")
    if method == "fp8" and config.get("weight_block_size") and config.get("fmt", "e4m3") == "e4m3":
        rows, columns = config["weight_block_size"]
        return BlockFp8((int(rows), int(columns)))
    if method == "fp8" and config.get("fmt", "e4m3") == "e4m3":
        return ScaledFp8()
    if method == "compressed-tensors" and config.get("format") == "float-quantized":
        schemes = {_fp8_scheme(group["weights"]) for group in config["config_groups"].values()}
        if len(schemes) == 1 and None not in schemes and not config.get("transform_config"):
            return schemes.pop()
    if method == "compressed-tensors" and config.get("format") == "pack-quantized":
        sizes = {_int4_group_size(group) for group in config["config_groups"].values()}
        if len(sizes) == 1 and 0 not in sizes and not config.get("transform_config"):
            return PackedInt4((1, sizes.pop()))
    fp4_readers = {"compressed-tensors": _compressed_fp4, "modelopt": _modelopt_fp4, "quark": _quark_fp4}
    if (reader := fp4_readers.get(str(method).removesuffix("_fp4"))) and (fp4 := reader(config)):
        return fp4
    kind = " ".join(str(part) for part in (method, config.get("format"), config.get("quant_algo")) if part)
    raise UserError(
        f"its quantisation ({kind or 'unnamed'}) is none of FP8, NVFP4, MXFP4 and compressed-tensors INT4 "
        "in symmetric groups"
    )


def _modelopt_fp4(config: Mapping[str, Any]) -> Fp4 | None:
    if config.get("quant_algo") not in ("NVFP4", "W4A16_NVFP4") or config.get("group_size") not in (None, 16):
        return None
    excluded = config.get("exclude_modules") or config.get("ignore") or ()
    return Fp4((1, 16), ("", "_scale", "_scale_2"), _modules(map(fnmatch.translate, excluded)))


def _quark_fp4(config: Mapping[str, Any]) -> Fp4 | None:
    weights = (config.get("global_quant_config") or {}).get("weight")
    wanted = {"dtype": "fp4", "group_size": 32, "scale_format": "e8m0"}
    if not isinstance(weights, dict) or any(weights.get(key) != value for key, value in wanted.items()):
        return None
    if config.get("layer_quant_config") or config.get("layer_type_quant_config"):
        return None
    if any(step.get("name") in ("rotation", "quarot") for step in config.get("algo_config") or ()):
        return None  # an engine would have to rotate the activations
    return Fp4((1, 32), ("", "_scale"), _modules(map(fnmatch.translate, config.get("exclude") or ())))


def _compressed_fp4(config: Mapping[str, Any]) -> Fp4 | None:
    if config.get("format") not in _FP4_FORMATS or config.get("transform_config"):
        return None
    groups, nvidia = list(config["config_groups"].values()), config["format"] == _FP4_FORMATS[0]
    size = 16 if nvidia else 32
    wanted = {"num_bits": 4, "type": "float", "symmetric": True, "group_size": size}
    for weights in (group["weights"] for group in groups):
        if _is_reordered(weights) or any(weights.get(key, value) != value for key, value in wanted.items()):
            return None
    targets = [target for group in groups for target in group.get("targets") or ["Linear"]]
    modules = _modules(map(_as_pattern, config.get("ignore") or ()), map(_as_pattern, targets))
    return Fp4((1, size), ("_packed", "_scale", *["_global_scale"] * nvidia), modules)


def _as_pattern(entry: str) -> str:
    """compressed-tensors names modules by class, by a regular expression or in full."""
    return "" if entry == "Linear" else entry[3:] if entry.startswith("re:") else rf"{re.escape(entry)}\Z"


def _modules(excluded: Iterable[str], included: Iterable[str] = ("",)) -> str:
    """One regular expression for the modules that are quantised. A name may have Kimi's prefix or not."""
    patterns = (
        "|".join(f"(?:{pattern})" for pattern in group).replace(r"language_model\.", "")
        for group in (["(?!)", *excluded], included)
    )
    try:
        return re.compile("(?!{})(?:{})".format(*patterns)).pattern
    except re.error as error:
        raise ValueError(f"a pattern of its quantisation is no regular expression ({error})") from error


def _is_reordered(weights: Mapping[str, Any]) -> bool:
    return weights.get("actorder") in (True, "group", "dynamic")


def _fp8_scheme(weights: Mapping[str, Any]) -> ScaledFp8 | None:
    if (weights.get("num_bits"), weights.get("type"), weights.get("symmetric", True)) != (8, "float", True):
        return None
    if weights.get("strategy") == "block":
        rows, columns = weights["block_structure"]
        return ScaledFp8((int(rows), int(columns)))
    return ScaledFp8() if weights.get("strategy") in ("tensor", "channel") else None


def _int4_group_size(group: Mapping[str, Any]) -> int:
    """The size of the groups of symmetric, weight-only INT4. 0 for any other scheme."""
    weights = group["weights"]
    wanted = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    differs = any(weights.get(key, value) != value for key, value in wanted.items())
    if differs or _is_reordered(weights) or group.get("input_activations"):
        return 0
    return max(int(weights["group_size"]), 0)
