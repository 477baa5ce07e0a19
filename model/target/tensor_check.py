"""Comparing a target's tensors with what will be read, from its index and its shards' headers alone."""

import functools
import re
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.config_json import TOWER_TENSORS
from eagle3_mla.model.storage.hub_requests import HubOffline
from eagle3_mla.model.storage.safetensors_file import WEIGHT_TYPES
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.tensor_names import runtime_shapes

_REQUESTS = 16  # for headers, in flight at once
_MAX_NAMED = 4
# Scales of activations and of an engine's cache, notes of shapes, and tables that are computed anyway.
_HARMLESS = re.compile(
    r"\.(input|input_global|[qkv]|kv|prob|output)_(scale|zero_point)$"
    r"|\.(weight_shape|qscale_act|inv_freq)$|\.\w+_fake_quantizer\."
)
# A tower is checked when there are images. An unused indexer is that of a layer that shares another's.
_OTHER_PARTS = (*TOWER_TENSORS, "lm_head.weight")
_OUTPUT_BIAS = "lm_head.bias"
_UNUSED_INDEXER = ".self_attn.indexer."
_LAYER = re.compile(r"model\.layers\.(\d+)\.")


class _HeaderUnavailable(Exception):
    """The Hub is out of reach, so only the tensor's name can be compared."""


def check_tensors(weights: ModelWeights, whole: bool = True) -> None:
    """Refuse weights that would fail, or be misread, after their download.

    Unless `whole`, only the three tensors that training reads are compared.
    """
    wanted = weights.shared_shapes() | (runtime_shapes(weights.config) if whole else {})
    headers = _Headers(weights)
    faults = []
    uncompared = 0
    headers.fetch(weights.language_files() if whole else [])
    for name, shape in wanted.items():
        try:
            weights.assemble(name, shape, headers.tensor)
        except UserError as error:
            faults.append(str(error))
        except _HeaderUnavailable:
            uncompared += 1
    faults = list(dict.fromkeys(faults))  # a missing shard is named once
    if faults:
        lines = faults[:_MAX_NAMED]
        if len(faults) > _MAX_NAMED:
            lines.append(f"{len(faults) - _MAX_NAMED:,} more tensors do not match.")
        raise UserError("\n".join(lines))
    if _OUTPUT_BIAS in weights.file_of:
        raise UserError(
            f"{weights.files.name} has {_OUTPUT_BIAS}, and its logits would be rebuilt without it."
        )
    unread = check_unread(weights) if whole else []
    if uncompared:
        warn(f"The Hub is out of reach, so {uncompared:,} tensors of {weights.files.name} were not compared.")
    if unread:
        warn(
            f"{weights.files.name} has {len(unread):,} tensor(s) outside its layers that are not read, "
            f"such as {weights.native_name(unread[0])}."
        )


def check_unread(weights: ModelWeights) -> list[str]:
    """Refuse a tensor that our runtime would skip in a module or layer that it runs. Return any others."""
    wanted = weights.shared_shapes() | runtime_shapes(weights.config)
    unread = list(_unread(weights, wanted))
    modules = {name.rpartition(".")[0] for name in wanted}
    if inside := [name for name in unread if _LAYER.match(name) or name.rpartition(".")[0] in modules]:
        raise UserError(
            f"{weights.files.name} has {len(inside):,} tensor(s) that its config does not explain, such as "
            f"{weights.native_name(inside[0])}. Its states would be computed without them. Capture with "
            "capture.backend=vllm or sglang, or remove them from a copy if the model does not use them."
        )
    return unread


def _unread(weights: ModelWeights, wanted: Mapping[str, torch.Size]) -> Iterator[str]:
    read = {stored for name in wanted for stored in weights.stored_names(name)}
    for name in sorted(weights.file_of.keys() - read):
        layer = _LAYER.match(name)
        is_mtp = layer and int(layer[1]) >= weights.config.layers
        if not (is_mtp or name.startswith(_OTHER_PARTS) or _UNUSED_INDEXER in name or _HARMLESS.search(name)):
            yield name


class _Headers:
    """Tensors on the meta device, as the headers describe them."""

    def __init__(self, weights: ModelWeights) -> None:
        self._weights = weights
        self._entries: dict[str, Mapping[str, Mapping[str, Any]] | None] = {}
        self._offline = False

    def _header(self, file: str) -> Mapping[str, Mapping[str, Any]] | None:
        try:
            return self._weights.header(file)
        except HubOffline:
            self._offline = True
            return None

    def fetch(self, files: list[str]) -> None:
        """Fetch these headers, several at a time. Any other is fetched when it is needed."""
        with ThreadPoolExecutor(_REQUESTS) as threads:
            self._entries = dict(zip(files, threads.map(self._header, files), strict=True))

    def tensor(self, name: str) -> Tensor:
        weights = self._weights
        file, stored_name = weights.place(name)
        if file not in self._entries:
            self._entries[file] = self._header(file)
        if (entries := self._entries[file]) is None:
            missing = UserError(f"The weight file {file} of {weights.files.name} is missing.")
            raise _HeaderUnavailable if self._offline else missing
        if stored_name not in entries:
            raise UserError(f"{file} of {weights.files.name} has no tensor {stored_name}.")
        kind = entries[stored_name]["dtype"]
        shape = entries[stored_name]["shape"]
        if kind not in WEIGHT_TYPES:
            raise UserError(f"{stored_name} of {weights.files.name} has the type {kind}, which is not read.")
        return _meta(WEIGHT_TYPES[kind], tuple(shape))


@functools.cache
def _meta(dtype: torch.dtype, shape: tuple[int, ...]) -> Tensor:
    return torch.empty(shape, dtype=dtype, device="meta")
