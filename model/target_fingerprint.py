"""What a head records of the target that it was trained for, and how another target differs from that.

A fingerprint samples the first values of tensors from all over the model, so it reads next to nothing.
Quantization leaves the norms, the router and the output head as they are, and training does not. So the
tensors that are floating-point on both sides tell another quantization from another model.
"""

import json
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import fingerprint
from eagle3_mla.model.storage.checksums.head import TARGET_KEY, head_metadata
from eagle3_mla.model.target.checkpoint import LM_HEAD, NORM, ModelWeights
from eagle3_mla.model.target.identity import identity
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.run_record import find_origin

_TENSORS = 128  # about this many are sampled
_VALUES = 8  # of a floating-point tensor
_QUANTIZED_BYTES = 256
_ROUNDING = {"rtol": 2**-7, "atol": 1e-6}  # covers a copy in bfloat16 or float16
_NOT_ARCHITECTURE = ("quantization", "unsupported", "max_positions")


@dataclass(frozen=True)
class TargetDifference:
    what: str  # it holds no path, so it may be published
    is_other_model: bool  # and not merely another quantization

    def __str__(self) -> str:
        if self.is_other_model:
            return f"This is not the target that the head was trained for: {self.what}."
        return f"This target is {self.what} of the one that the head was trained for."


def target_fingerprint(target: ModelWeights) -> str:
    """Return the fingerprint as JSON, from the weight files that are on this disk."""
    names = sorted(name for name in _names_on_disk(target) if name.endswith((".weight", ".weight_packed")))
    names = [name for name in names if ".experts." not in name or ".experts.0." in name]
    chosen = {*names[:: len(names) // _TENSORS + 1], *({NORM, LM_HEAD} & {*names})}
    tensors = {name: _sample(target.tensor(name)) for name in sorted(chosen)}
    return json.dumps({**_config_digests(target), "tensors": tensors}, separators=(",", ":"))


def recorded_fingerprint(head: str | Path) -> str | None:
    """Return the fingerprint in a head's weights, or else that of its run's target, if that is at hand."""
    if recorded := head_metadata(head).get(TARGET_KEY):
        return recorded
    if find_origin(str(head)):  # a checkpoint, or a head of an earlier release
        with suppress(UserError):
            return target_fingerprint(TargetSpec.of_head(head).open(config_only=True))
    return None


def target_difference(head: str | Path, target: ModelWeights) -> TargetDifference | None:
    """Return how `target` differs from the one that the head was trained for, if that is on record."""
    if (text := recorded_fingerprint(head)) is None:
        return None
    try:
        return fingerprint_difference(text, target)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UserError(f"The record of its target in the head {head} is damaged. Fetch it again.") from error


def fingerprint_difference(text: str, target: ModelWeights) -> TargetDifference | None:
    """Return how `target` differs from the one with this fingerprint."""
    recorded = json.loads(text)
    digests = _config_digests(target)
    same_format = recorded["quantization"] == digests["quantization"]
    on_disk = _names_on_disk(target)
    compared = []
    for name, before in recorded["tensors"].items():
        now = _sample(target.tensor(name)) if name in on_disk else None
        if isinstance(before, list) and isinstance(now, list):
            is_equal = len(before) == len(now) and np.allclose(before, now, equal_nan=True, **_ROUNDING)
            compared.append((name, is_equal))
        elif isinstance(before, str) and isinstance(now, str) and same_format:
            compared.append((name, before == now))
    if changed := [name for name, is_equal in compared if not is_equal]:
        what = f"{len(changed)} of {len(compared)} sampled tensors have other values, such as {changed[0]}"
        return TargetDifference(what, is_other_model=True)
    if recorded["config"] != digests["config"]:
        return TargetDifference("its config describes another architecture or RoPE", is_other_model=True)
    return None if same_format else TargetDifference("another quantization", is_other_model=False)


def _config_digests(target: ModelWeights) -> dict[str, str]:
    settings = {key: value for key, value in identity(target.config).items() if key not in _NOT_ARCHITECTURE}
    text_config = target.json.get("text_config") or {}
    given = text_config.get("quantization_config") or target.json.get("quantization_config")
    quantization = [given, target.config.quantization and target.config.quantization.name]
    return {"config": fingerprint(settings), "quantization": fingerprint(quantization)}


def _names_on_disk(target: ModelWeights) -> set[str]:
    if not target.has_listing:
        return set()
    files = {file for file in target.language_files() if target.files.on_disk(file)}
    return {name for name, file in target.file_of.items() if file in files}


def _sample(tensor: Tensor) -> list[float] | str:
    """Return a floating-point tensor's first values, or a digest of a quantized one's first bytes."""
    if tensor.is_floating_point() and tensor.element_size() > 1:
        return [float(f"{value:.4g}") for value in tensor.flatten()[:_VALUES].tolist()]
    return fingerprint(tensor.flatten().view(torch.uint8)[:_QUANTIZED_BYTES].tolist())
