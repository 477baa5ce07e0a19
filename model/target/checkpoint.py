"""The config and weights of a target, or of a head stored like one, read a tensor at a time."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.config_json import config_json
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.quantization import ScaledFp8, StoredWeight
from eagle3_mla.model.storage.safetensors_file import WeightFile
from eagle3_mla.model.storage.tensor_files import TensorFiles
from eagle3_mla.model.target.config import TargetConfig, parse_target_config
from eagle3_mla.recipe import Recipe

_LANGUAGE_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)language_model\.")
_EMBEDDING, _NORM, _LM_HEAD = "model.embed_tokens.weight", "model.norm.weight", "lm_head.weight"


@dataclass(frozen=True)
class SharedTensors:
    """The three tensors that training reads, as the target stores them."""

    embedding: Tensor
    norm: Tensor
    lm_head: Tensor


class ModelWeights:
    """Tensors go by the names of a plain language model, whatever prefix the files give them."""

    def __init__(
        self, model: str, overrides: Mapping[str, Any] | None = None, config_only: bool = False
    ) -> None:
        """`overrides` are IndexCache settings that replace the config's."""
        self.files = ModelFiles(model)
        self.json, self._overridden = config_json(self.files), bool(overrides)
        self.config: TargetConfig = parse_target_config(self.json, model, overrides)
        self._native = self.config.model_type == mistral.TYPE
        self._stored = TensorFiles(self.files, self._native)
        self._digests: dict[str, str] = {}
        if not config_only:
            self.require_weights()

    def require_weights(self) -> None:
        """Refuse a model that has no safetensors files, or an unreadable index."""
        _ = self._places

    @property
    def has_listing(self) -> bool:
        """Whether the tensors' names can be had without a download of weights."""
        return bool(self.files.find(self._stored.index) or self.files.on_disk(self._stored.single))

    @cached_property
    def file_of(self) -> dict[str, str]:
        return {name: file for name, (file, _) in self._places.items()}

    @cached_property
    def _places(self) -> dict[str, tuple[str, str]]:
        """Each tensor's file, and its name there."""
        plain = mistral.plain_name if self._native else partial(_LANGUAGE_PREFIX.sub, "")
        return {plain(name): (file, name) for name, file in self._stored.file_of.items()}

    def engine_overrides(self) -> dict[str, Any]:
        """The config overrides that give an engine the recipe's IndexCache pattern.

        `indexer_types` is overridden too where the config has it, because engines read that first.
        """
        if not (self.config.index and self._overridden):
            return {}
        pattern, types = self.config.index.pattern, self.config.index.types
        # GLM-5's config class fills the key in where the file lacks it.
        listed = "indexer_types" in self.json or self.config.model_type == "glm_moe_dsa"
        return {"index_topk_pattern": pattern, **({"indexer_types": types} if listed else {})}

    def spelling(self, name: str) -> str:
        """A tensor's name in the files."""
        return mistral.native_name(name) if self._native else name

    def tensor(self, name: str) -> Tensor:
        """A tensor as it is stored, memory-mapped."""
        file, stored_name = self._find(name)
        return file.mapped(stored_name)

    def weight(self, name: str, shape: torch.Size) -> StoredWeight:
        """Read a weight from the disk, with its scales if it is quantised. This is thread-safe."""
        quantization = self.config.quantization
        if quantization and self.is_quantized(name):
            values, scales = (self._read(name + suffix) for suffix in quantization.suffixes)
            if quantization == ScaledFp8() and scales.numel() == 1:
                scales = scales.expand(shape[0], 1)
            weight = StoredWeight(values, scales, quantization)
        else:
            weight = StoredWeight(self._plain(name, self._read(name)))
        if not weight.fits(shape):
            stored = " and ".join(f"{list(tensor.shape)} in {tensor.dtype}" for tensor in weight.tensors)
            raise UserError(
                f"{self.files.name} stores {name} as {stored}, but its config implies {list(shape)}."
            )
        return weight

    def shared_tensors(self) -> SharedTensors:
        shape = torch.Size([self.config.vocab_size, self.config.hidden_size])
        embedding = self._shared_tensor(_EMBEDDING, shape)
        # In other architectures a config may leave out that the two are tied.
        tied = self.config.tied_embeddings or (self.config.unsupported and _LM_HEAD not in self.file_of)
        lm_head = embedding if tied else self._shared_tensor(_LM_HEAD, shape)
        return SharedTensors(embedding, self._shared_tensor(_NORM, shape[1:]), lm_head)

    def fetch_all(self) -> None:
        """Download the language model's weight files, and name one that is missing or damaged."""
        self.files.fetch(self._language_files())
        for file in self._language_files():
            self._stored.open(file)

    def share_to_download(self) -> float:
        """The share of the weight files that is not on this disk. It does not ask the Hub."""
        if self.files.folder:
            return 0.0
        files = self._known_files()
        return sum(self.files.on_disk(file) is None for file in files) / len(files)

    def download_size(self) -> int | None:
        """The bytes that `fetch_all` would download, or None if the Hub cannot tell."""
        if self.files.folder:
            return 0
        return self.files.download_size(self._known_files()) if self.has_listing else None

    def digests(self) -> dict[str, str]:
        """A digest of each weight file that is on this disk. It tells models apart without their paths."""
        for file in self._language_files():
            if file not in self._digests and self.files.on_disk(file):
                self._digests[file] = self._stored.open(file).digest()
        return dict(sorted(self._digests.items()))

    def _known_files(self) -> list[str]:
        """`_language_files`, without downloading a single weight file just to list its tensors."""
        return self._language_files() if self.files.on_disk(self._stored.index) else [self._stored.single]

    def _language_files(self) -> list[str]:
        """The weight files, without those that hold only a vision tower or an MTP layer."""
        skipped = ("vision_tower.", "mm_projector.", *mistral.VISION, f"model.layers.{self.config.layers}.")
        return sorted({file for name, file in self.file_of.items() if not name.startswith(skipped)})

    def _shared_tensor(self, name: str, shape: torch.Size) -> Tensor:
        if self.is_quantized(name):
            return self.weight(name, shape).write_to(torch.empty(shape, dtype=torch.bfloat16))
        tensor = self._plain(name, self.tensor(name))
        if tensor.shape != shape:
            raise UserError(
                f"{self.files.name} stores {name} as {list(tensor.shape)}, "
                f"but its config implies {list(shape)}."
            )
        return tensor

    def is_quantized(self, name: str) -> bool:
        quantization = self.config.quantization
        return quantization is not None and name + quantization.suffixes[1] in self._places

    def _plain(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UserError(
                f"{self.files.name} stores {name} in {tensor.dtype}, but has no scales for it or no "
                "quantization_config that describes them."
            )
        return tensor

    def _read(self, name: str) -> Tensor:
        file, stored_name = self._find(name)
        return file.read(stored_name)

    def _find(self, name: str) -> tuple[WeightFile, str]:
        if name not in self._places:
            raise UserError(
                f"{self.files.name} has no tensor {self.spelling(name)}, which its config implies."
            )
        file, stored_name = self._places[name]
        if stored_name not in self._stored.open(file).entries:
            raise UserError(f"{file} of {self.files.name} has no tensor {stored_name}.")
        return self._stored.open(file), stored_name


def open_target(recipe: Recipe, config_only: bool = False) -> ModelWeights:
    """The recipe's target, with the IndexCache settings that it will be served with."""
    return ModelWeights(recipe.target.model, recipe.target.config_overrides, config_only)
