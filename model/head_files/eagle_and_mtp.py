"""The files of the heads that read the final state: EAGLE heads and MTP layers.

Each is stored as its publisher stores a model, so the reader of targets opens it, quantised or not.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import dtype_name
from eagle3_mla.model.head_files.eagle3_config import FORMAT_VERSION
from eagle3_mla.model.head_files.eagle3_layer_ids import VERSION_KEY
from eagle3_mla.model.head_files.eagle_params import eagle_params
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig, final_state_config
from eagle3_mla.model.heads.kinds import LM_HEAD, assemble, stored_shapes
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.quantization import BlockFp8
from eagle3_mla.model.target.checkpoint import ModelWeights, SharedTensors
from eagle3_mla.model.target.config import parse_target_config
from eagle3_mla.model.target.loading import parameter_dtype
from eagle3_mla.recipe.draft import HeadKind

TARGETS_OWN = "mtp"  # in place of a head's name
_MTP_MODULES = {"fc": "eh_proj", "norm": "shared_head.norm"}
# A copy of the target's tables, which the engines pass over, and what they compute for themselves.
_NOT_READ = re.compile(
    r"(embed_tokens|lm_head|shared_head\.head)\.|_scale(_inv)?$|\.weight_shape$|\.qscale_act$|\.inv_freq$"
)
# Code that the folder does not ship, and a way of drafting that is not trained.
_NOT_COPIED = ("auto_map", "index_share_for_mtp_iteration", "quantization_config", "dtype")


def is_targets_own(head: str | Path) -> bool:
    return head == TARGETS_OWN and not Path(TARGETS_OWN, "config.json").is_file()


@dataclass(frozen=True)
class EagleOrMtpFiles:
    config: HeadConfig
    source: ModelWeights

    @classmethod
    def open(cls, kind: HeadKind, head: str | Path, target: ModelWeights) -> "EagleOrMtpFiles":
        """Reads no weight."""
        source = target if is_targets_own(head) else ModelWeights(str(head), config_only=True)
        name, given, model = source.files.name, source.json, source.config
        version = (source.files.json(mistral.PARAMS) if kind == "eagle" else given).get(VERSION_KEY, 1)
        if type(version) is not int or version > FORMAT_VERSION:
            raise UserError(f"The format of the head {name} has version {version!r}. Upgrade eagle3-mla.")
        if kind == "mtp":
            count = given.get("num_nextn_predict_layers") or 0
            if count != 1:
                raise UserError(
                    f"{name} has {count or 'no'} MTP layers, and one is needed: DeepSeek-V3 and later, "
                    "and GLM, have it. An EAGLE-3 head can be trained for any target."
                )
            if source is target and target.has_listing and not ships_mtp(target):
                raise UserError(f"The config of {name} names an MTP layer, but its weights hold none.")
            # SGLang's own export calls the layer 0 of 1.
            given = {k: v for k, v in given.items() if k not in _NOT_COPIED}
            given["num_hidden_layers"] = target.config.layers
            model = replace(parse_target_config(given, name), unsupported=model.unsupported)
        if model.unsupported or not model.rope_interleaved:
            reason = model.unsupported or "it is no MLA layer with DeepSeek's rotary pairing"
            raise UserError(f"The head {name} cannot be run or trained here: {reason}.")
        config = final_state_config(kind, model, target.config)
        return cls(replace(config, target_json=json.dumps(given) if kind == "mtp" else ""), source)

    @cached_property
    def prefix(self) -> str:
        """What the names of the head's tensors begin with."""
        if self.config.kind == "eagle":
            return "model."
        first = "model.layers.0."
        return first if f"{first}eh_proj.weight" in self.source.file_of else _prefix(self.config)

    def faults(self) -> list[str]:
        """Tensors that are missing, unknown, misshapen or unreadable. Reads them all."""
        wanted = _pieces(self.config, _shapes(self.config), self.prefix)
        found = self._unknown(wanted)
        for name, piece in wanted.items():
            try:
                self.source.weight(name, piece.shape)
            except UserError as error:
                found.append(str(error).rstrip("."))
        return list(dict.fromkeys(found))

    def load(self, shared: SharedTensors, dtype: torch.dtype, experts_dtype: torch.dtype) -> Head:
        weights = {
            name: torch.empty(
                wanted.shape, dtype=parameter_dtype(name, experts_dtype if wanted.ndim == 3 else dtype)
            )
            for name, wanted in _shapes(self.config).items()
        }
        pieces = _pieces(self.config, weights, self.prefix)
        if unknown := self._unknown(pieces):
            raise UserError(f"The head {self.source.files.name} cannot be used: {'; '.join(unknown[:5])}.")
        for name, piece in pieces.items():
            self.source.weight(name, piece.shape).write_to(piece)
        weights[LM_HEAD] = shared.lm_head.to(dtype)
        return assemble(self.config, weights, shared.embedding, torch.arange(self.config.vocab_size))

    def _unknown(self, wanted: Mapping[str, Tensor]) -> list[str]:
        own = [
            name
            for name in self.source.file_of
            if self.config.kind == "eagle" or name.startswith(self.prefix)
        ]
        return [
            f"{self.source.spelling(name)} is not part of such a head"
            for name in own
            if name.removesuffix("_packed") not in wanted and not _NOT_READ.search(name)
        ]


def contents(
    head: Head, dtype: torch.dtype, target: ModelWeights | None
) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The config and the tensors of a folder. Without a `target`, frozen experts keep their narrow type."""
    config, weights = head.config, {k: v for k, v in head.state_dict().items() if k != LM_HEAD}
    tensors = {}
    for name, piece in _pieces(config, weights, _prefix(config)).items():
        kept = piece.dtype if target is None or "correction_bias" in name else dtype
        # Pieces of one tensor may share its memory: they do not overlap.
        tensors[name] = piece.detach().to("cpu", kept).contiguous()
    version = {VERSION_KEY: FORMAT_VERSION}
    if config.kind == "eagle":
        return eagle_params(config) | version, {mistral.native_name(k): v for k, v in tensors.items()}
    given = json.loads(config.target_json) | version | {"torch_dtype": dtype_name(dtype)}
    if target:
        given |= _store_like(target, tensors, _prefix(config))
    return given, tensors


def ships_mtp(target: ModelWeights) -> bool:
    """Fine-tuned and quantised copies of a model often keep the config's entry and drop the layer."""
    return f"model.layers.{target.config.layers}.eh_proj.weight" in target.file_of


def check_writable(config: HeadConfig, target: ModelWeights) -> None:
    """An MTP layer is exported in the format of the target's own."""
    quantization = target.config.quantization
    if config.kind != "mtp" or not quantization:
        return
    static = target.json["quantization_config"].get("activation_scheme") == "static"
    if type(quantization) is not BlockFp8 or static:
        raise UserError(
            f"An MTP layer is exported in its target's weight format, and this {quantization.name} is not "
            "written. Use the publisher's block FP8 or BF16 release of the target."
        )
    if target.has_listing and not ships_mtp(target):
        raise UserError(
            f"{target.files.name} is quantised and lacks its MTP layer, so nothing says which of the layer's "
            "tensors an engine expects in FP8. Use a release that has the layer."
        )


def _store_like(target: ModelWeights, tensors: dict[str, Tensor], prefix: str) -> dict[str, Any]:
    """Make the layer a replacement of the target's own. Returns the keys that the config needs for that.

    vLLM builds an MTP layer with the target's quantisation, whatever the layer's own config says.
    """
    quantization, given = target.config.quantization, target.json.get("quantization_config") or {}
    for name in list(tensors):
        if isinstance(quantization, BlockFp8) and target.is_quantized(name):
            packed = quantization.pack(tensors[name], given.get("scale_fmt") == "ue8m0")
            tensors.update(zip((name + suffix for suffix in quantization.suffixes), packed, strict=True))
    shared = target.shared_tensors()
    tensors[f"{prefix}embed_tokens.weight"] = shared.embedding.clone()
    tensors[f"{prefix}shared_head.head.weight"] = shared.lm_head.clone()
    return {"quantization_config": given} if given else {}


def _prefix(config: HeadConfig) -> str:
    return "model." if config.kind == "eagle" else f"model.layers.{config.aux_layers[0]}."


def _shapes(config: HeadConfig) -> dict[str, Tensor]:
    shapes = stored_shapes(config)
    return {name: torch.empty(shape, device="meta") for name, shape in shapes.items() if name != LM_HEAD}


def _pieces(config: HeadConfig, weights: Mapping[str, Tensor], prefix: str) -> dict[str, Tensor]:
    """Views of the head's `weights`, under the names of a plain language model."""
    pieces = {}
    for name, weight in weights.items():
        if config.kind == "mtp":
            module, _, rest = name.removeprefix("layers.0.").partition(".")
            name = f"{_MTP_MODULES.get(module, module)}.{rest}"
        if weight.ndim < 3:
            pieces[prefix + name] = weight
            continue
        experts, _, stacked = name.rpartition(".")
        parts = stacked.removesuffix("_proj").split("_")  # gate and up, or down
        for number, expert in enumerate(weight):
            for part, piece in zip(parts, expert.chunk(len(parts)), strict=True):
                pieces[f"{prefix}{experts}.{number}.{part}_proj.weight"] = piece
    return pieces
