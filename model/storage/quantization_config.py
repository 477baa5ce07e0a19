"""Which format a `quantization_config` describes, in the words of each publisher's library."""

import fnmatch
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.quantization import (
    BlockFp8,
    Fp4,
    ModuleFormats,
    MxFp8,
    PackedInt4,
    Quantization,
    ScaledFp8,
    routed_experts_of,
)

MODELOPT_FILE = "hf_quant_config.json"  # some ModelOpt releases describe their format only here
_FP4_FORMATS = ("nvfp4-pack-quantized", "mxfp4-pack-quantized")
_COMPRESSED_FORMATS = (
    "mixed-precision",
    "float-quantized",
    "mxfp8-quantized",
    "pack-quantized",
    *_FP4_FORMATS,
)
_MIXED = "MIXED_PRECISION"


def from_modelopt_file(content: Mapping[str, Any]) -> dict[str, Any] | None:
    """Return the file as a `quantization_config`, or None if it quantises only an engine's cache."""
    section = content.get("quantization", content)
    return {**section, "quant_method": "modelopt"} if section.get("quant_algo") else None


def needs_modelopt_file(config: Mapping[str, Any] | None) -> bool:
    """Return whether a `quantization_config` is absent, or leaves the list of its formats to that file."""
    return not config or (config.get("quant_algo") == _MIXED and not config.get("quantized_layers"))


def parse_quantization(config: Mapping[str, Any] | None) -> Quantization | ModuleFormats | None:
    """Return the format that the `quantization_config` of a model's config.json describes."""
    if not config:
        return None
    readers = {
        "fp8": _fp8,
        "compressed-tensors": _compressed,
        "quark": _quark_fp4,
        **dict.fromkeys(
            ("modelopt", "modelopt_fp4", "modelopt_fp8", "modelopt_mxfp8", "modelopt_mixed"), _modelopt
        ),
    }
    method = config.get("quant_method")
    reader = readers.get(str(method))
    if reader and (quantization := reader(config)):
        return quantization
    kind = " ".join(str(part) for part in (method, config.get("format"), config.get("quant_algo")) if part)
    raise _unknown(kind or "unnamed")


def _unknown(kind: str) -> UserError:
    return UserError(
        f"its quantisation ({kind}) is none of FP8, MXFP8, NVFP4, MXFP4 and compressed-tensors INT4 in "
        "symmetric groups"
    )


def _fp8(config: Mapping[str, Any]) -> BlockFp8 | None:
    if config.get("fmt", "e4m3") != "e4m3":
        return None
    if not config.get("weight_block_size"):
        return ScaledFp8()
    rows, columns = config["weight_block_size"]
    return BlockFp8((int(rows), int(columns)))


def _modelopt(config: Mapping[str, Any]) -> Fp4 | ModuleFormats | None:
    if config.get("quant_algo") == _MIXED:
        return _modelopt_mixed(config.get("quantized_layers") or {})
    quantization = _modelopt_format(config)
    excluded = config.get("exclude_modules") or config.get("ignore") or ()
    patterns = list(map(fnmatch.translate, excluded))
    if isinstance(quantization, Fp4):
        return replace(quantization, modules=_modules(patterns))
    exclusion = "|".join(["(?!)", *patterns])
    return ModuleFormats(frozenset(), ((exclusion, None), ("", quantization))) if quantization else None


def _modelopt_mixed(layers: Mapping[str, Mapping[str, Any]]) -> ModuleFormats | None:
    named: dict[str, Quantization] = {}
    for module, entry in layers.items():
        quantization = _modelopt_format(entry)
        if quantization is None:
            raise _unknown(f"modelopt {_MIXED}, with {json.dumps(entry)} for {module}")
        named[module] = quantization
        # As in the engines, an entry for any part of a layer's routed experts also stands for the others.
        named.setdefault(routed_experts_of(module), quantization)
    return ModuleFormats(frozenset(named.items())) if named else None


def _modelopt_format(entry: Mapping[str, Any]) -> Quantization | None:
    """Return the format that a whole config names, or an entry of its `quantized_layers`."""
    algorithm = str(entry.get("quant_algo")).upper()
    group_size = entry.get("group_size")
    if entry.get("weight_scale_encoding"):
        return None
    if algorithm in ("NVFP4", "W4A16_NVFP4") and group_size in (None, 16):
        return Fp4((1, 16), ("", "_scale", "_scale_2"))
    if algorithm in ("FP8_PB_WO", "FP8_BLOCK_SCALES") and group_size in (None, 0, 128):
        return ScaledFp8((128, 128))
    if algorithm in ("FP8", "FP8_PER_CHANNEL_PER_TOKEN"):
        return ScaledFp8()
    return MxFp8() if algorithm == "MXFP8" and group_size in (None, 32) else None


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


def _compressed(config: Mapping[str, Any]) -> Quantization | ModuleFormats | None:
    if config.get("format") not in _COMPRESSED_FORMATS or config.get("transform_config"):
        return None
    groups = [group for group in config["config_groups"].values() if group.get("weights")]
    targets: dict[str, Quantization] = {}
    formats = set()
    for group in groups:
        quantization = _group_format(group, group.get("format") or config["format"])
        if quantization is None:
            return None
        formats.add(quantization)
        targets |= dict.fromkeys(group.get("targets") or ["Linear"], quantization)
    ignored = config.get("ignore") or ()
    # The identity of a target tells these two cases apart, so stored runs depend on this condition.
    if len(formats) > 1 or config["format"] in ("mixed-precision", "mxfp8-quantized"):
        return _compressed_mixed(targets, ignored) if formats else None
    only = next(iter(formats), None)
    if isinstance(only, Fp4):
        return replace(only, modules=_modules(map(_as_pattern, ignored), map(_as_pattern, targets)))
    return only


def _compressed_mixed(targets: Mapping[str, Quantization], ignored: Sequence[str]) -> ModuleFormats:
    """Return each module's format.

    What is ignored comes first, then a full name, then a regular expression, and last the class.
    """
    exclusions = [_checked(_as_pattern(entry)) for entry in ignored if entry.startswith("re:")]
    named: dict[str, Quantization | None] = {
        target: quantization
        for target, quantization in targets.items()
        if not (_is_pattern(target) or any(re.match(pattern, target) for pattern in exclusions))
    }
    named |= {entry: None for entry in ignored if not _is_pattern(entry)}
    patterns = sorted(filter(_is_pattern, targets), key=lambda target: target == "Linear")
    by_pattern: list[tuple[str, Quantization | None]] = [(pattern, None) for pattern in exclusions]
    by_pattern += [(_checked(_as_pattern(target)), targets[target]) for target in patterns]
    return ModuleFormats(frozenset(named.items()), tuple(by_pattern))


def _group_format(group: Mapping[str, Any], packing: str) -> Quantization | None:
    """Return the format of one of the `config_groups`. Without a `packing` of its own, its weights tell."""
    weights = group["weights"]
    size = _int4_group_size(group)
    found = {
        "float-quantized": _fp8_scheme(weights),
        "mxfp8-quantized": MxFp8() if _is_float(weights, 8, 32) else None,
        "pack-quantized": PackedInt4((1, size)) if size else None,
        _FP4_FORMATS[0]: Fp4((1, 16), ("_packed", "_scale", "_global_scale"))
        if _is_float(weights, 4, 16)
        else None,
        _FP4_FORMATS[1]: Fp4((1, 32), ("_packed", "_scale")) if _is_float(weights, 4, 32) else None,
    }
    if packing == "mixed-precision":
        return next(filter(None, found.values()), None)
    return found.get(packing)


def _is_float(weights: Mapping[str, Any], bits: int, group_size: int) -> bool:
    wanted = {"num_bits": bits, "type": "float", "symmetric": True, "group_size": group_size}
    return not _is_reordered(weights) and all(
        weights.get(key, value) == value for key, value in wanted.items()
    )


def _is_pattern(entry: str) -> bool:
    return entry == "Linear" or entry.startswith("re:")


def _as_pattern(entry: str) -> str:
    """Return a regular expression for an entry.

    compressed-tensors names modules by class, by a regular expression or in full.
    """
    return "" if entry == "Linear" else entry[3:] if entry.startswith("re:") else rf"{re.escape(entry)}\Z"


def _modules(excluded: Iterable[str], included: Iterable[str] = ("",)) -> str:
    """Return one regular expression for the modules that are quantised.

    A name may have Kimi's prefix or not.
    """
    patterns = (
        "|".join(f"(?:{pattern})" for pattern in group).replace(r"language_model\.", "")
        for group in (["(?!)", *excluded], included)
    )
    return _checked("(?!{})(?:{})".format(*patterns))


def _checked(pattern: str) -> str:
    try:
        return re.compile(pattern).pattern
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
    """Return the group size of symmetric, weight-only INT4, and 0 for any other scheme."""
    weights = group["weights"]
    wanted = {"num_bits": 4, "type": "int", "symmetric": True, "strategy": "group"}
    differs = any(weights.get(key, value) != value for key, value in wanted.items())
    if differs or _is_reordered(weights) or group.get("input_activations"):
        return 0
    return max(int(weights.get("group_size") or 0), 0)
