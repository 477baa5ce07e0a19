"""The config and weights of a target, or of a head stored like one, read a tensor at a time."""

import copy
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.checksums.weights import weight_file_digests
from eagle3_mla.model.storage.config_json import TOWER_TENSORS, config_json
from eagle3_mla.model.storage.model_files import ModelFiles, reading_config
from eagle3_mla.model.storage.quantization import BlockFp8, Quantization, ScaledFp8, StoredWeight
from eagle3_mla.model.storage.quantization_config import (
    MODELOPT_FILE,
    from_modelopt_file,
    needs_modelopt_file,
)
from eagle3_mla.model.storage.safetensors_file import SafetensorsFile
from eagle3_mla.model.storage.tensor_files import TensorFiles
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.model.target.config_parser import parse_target_config
from eagle3_mla.model.target.families.lookup import family_class
from eagle3_mla.model.target.tensor_names import configured_format
from eagle3_mla.model.vision.processors import processor_of
from eagle3_mla.model.vision.tower import TowerWeights, VisionTower
from eagle3_mla.recipe.target import AuxState

_LANGUAGE_PREFIX = re.compile(r"^language_model\.|(?<=^model\.)(language|text)_model\.")
EMBEDDING = "model.embed_tokens.weight"
NORM = "model.norm.weight"
LM_HEAD = "lm_head.weight"


@dataclass(frozen=True)
class SharedTensors:
    """The three tensors that training reads, as the target stores them."""

    embedding: Tensor
    norm: Tensor
    lm_head: Tensor


class ModelWeights:
    """A model's config and weights.

    Tensors go by the names of a plain language model, whatever prefix the files give them.
    """

    def __init__(
        self,
        model: str,
        overrides: Mapping[str, Any] | None = None,
        config_only: bool = False,
        image_options: Mapping[str, Any] | None = None,
    ) -> None:
        """Open the model. `overrides` are IndexCache settings that replace the config's."""
        self.files = ModelFiles(model)
        self.json = config_json(self.files)
        self._overridden = bool(overrides)
        self.config: TargetConfig = parse_target_config(
            self._with_modelopt_file(), self.files.name, overrides
        )
        self._native = self.config.model_type == mistral.TYPE
        self._stored = TensorFiles(self.files, self._native)
        self._digests: dict[str, str] = {}
        self.processor = processor_of(self.files, self.json, image_options or {})  # without a tokenizer
        self.tower = TowerWeights(self._stored, self.json) if self.processor else None
        if not config_only:
            self.require_weights()

    def _with_modelopt_file(self) -> dict[str, Any]:
        """Return the config, with the quantisation that only a file beside it names.

        The config's own wins.
        """
        nested = self.json.get("text_config")
        nested = nested if isinstance(nested, dict) else {}
        own = nested.get("quantization_config") or self.json.get("quantization_config")
        with reading_config(f"config of {self.files.name}"):
            if not needs_modelopt_file(own):
                return self.json
        with reading_config(f"{MODELOPT_FILE} of {self.files.name}"):
            found = {
                "quantization_config": from_modelopt_file(self.files.optional_json(MODELOPT_FILE)) or own
            }
        return self.json | ({"text_config": nested | found} if nested else found)

    def with_settings(self, latent_norm_eps: float | None, aux_state: AuxState | None) -> "ModelWeights":
        """Return the same files, with those of these settings that are given."""
        name = self.files.name
        config = self.config
        other = copy.copy(self)
        if aux_state and not config.aux_state:
            raise UserError(f"target.aux_state is for Kimi-K3. The states of {name} have one definition.")
        if latent_norm_eps and not isinstance(config.attention, MLAShape):
            raise UserError(f"target.latent_norm_eps is set, and {name} has no MLA.")
        other.config = replace(
            config,
            latent_norm_eps=latent_norm_eps or config.latent_norm_eps,
            aux_state=aux_state or config.aux_state,
        )
        return other

    def vision_tower(self, device: torch.device, dtype: torch.dtype) -> VisionTower | None:
        """Return the target's tower, if it takes images. It costs nothing until it is given one."""
        return (
            VisionTower(self.tower, self.processor, device, dtype) if self.tower and self.processor else None
        )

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
        return {self.plain_name(name): (file, name) for name, file in self._stored.file_of.items()}

    def plain_name(self, stored: str) -> str:
        name = stored if self._native else _LANGUAGE_PREFIX.sub("", stored)
        return family_class(self.config.model_type).plain_name(name)

    def header(self, file: str) -> Mapping[str, Mapping[str, Any]] | None:
        return self._stored.header(file)

    def engine_overrides(self) -> dict[str, Any]:
        """Return the config overrides that give an engine the recipe's IndexCache pattern.

        `indexer_types` is overridden too where the config has it, because engines read that first.
        """
        if not (self.config.index and self._overridden):
            return {}
        pattern = self.config.index.pattern
        types = self.config.index.types
        # GLM-5's config class fills the key in where the file lacks it.
        listed = "indexer_types" in self.json or self.config.model_type == "glm_moe_dsa"
        return {"index_topk_pattern": pattern, **({"indexer_types": types} if listed else {})}

    def native_name(self, name: str) -> str:
        """Return a tensor's name in the files."""
        return family_class(self.config.model_type).native_name(name)

    def tensor(self, name: str) -> Tensor:
        """Return a tensor as it is stored, memory-mapped."""
        file, stored_name = self._find(name)
        return file.mapped(stored_name)

    def weight(self, name: str, shape: torch.Size) -> StoredWeight:
        """Read a weight from the disk, with its scales if it is quantised. This is thread-safe."""
        return self.assemble(name, shape, self._read)

    def assemble(self, name: str, shape: torch.Size, read: Callable[[str], Tensor]) -> StoredWeight:
        """Return a weight from the tensors that `read` gives by name. A wrong shape or type is refused."""
        if quantization := self.format_of(name):
            values, scales, *global_scale = (read(name + suffix) for suffix in quantization.suffixes)
            if isinstance(quantization, ScaledFp8):
                scales = quantization.as_grid(scales, shape[0])
            weight = StoredWeight(values, scales, quantization, *global_scale)
        elif name.endswith(".A_log"):  # Kimi-K3 pads this number for each head to a multiple of 128
            weight = StoredWeight(self._plain(name, read(name)).flatten()[: shape[0]])
        else:
            weight = StoredWeight(self._plain(name, read(name)))
        if not weight.fits(shape):
            stored = " and ".join(f"{list(tensor.shape)} in {tensor.dtype}" for tensor in weight.tensors)
            raise UserError(
                f"{self.files.name} stores {self.native_name(name)} as {stored}, but its config implies "
                f"{list(shape)}{f' in {weight.quantization.name}' if weight.quantization else ''}."
            )
        return weight

    def shared_tensors(self) -> SharedTensors:
        found = {name: self._shared_tensor(name, shape) for name, shape in self.shared_shapes().items()}
        return SharedTensors(found[EMBEDDING], found[NORM], found.get(LM_HEAD, found[EMBEDDING]))

    def shared_shapes(self) -> dict[str, torch.Size]:
        shape = torch.Size([self.config.vocab_size, self.config.hidden_size])
        # In other architectures a config may leave out that the two are tied.
        tied = self.config.tied_embeddings or (self.config.unsupported and LM_HEAD not in self.file_of)
        return {EMBEDDING: shape, **({} if tied else {LM_HEAD: shape}), NORM: shape[1:]}

    def fetch_all(self) -> None:
        """Download the language model's weight files, and name one that is missing or damaged."""
        self.files.fetch(self.language_files())
        for file in self.language_files():
            self._stored.open(file)

    def is_on_disk(self) -> bool:
        return all(map(self.files.on_disk, self.language_files()))

    def share_to_download(self) -> float:
        """Return the share of the weight files that is not on this disk. It does not ask the Hub."""
        if self.files.folder:
            return 0.0
        files = self._known_files()
        return sum(self.files.on_disk(file) is None for file in files) / len(files)

    def download_size(self) -> int | None:
        """Return the bytes that `fetch_all` would download, or None if the Hub cannot tell."""
        if self.files.folder:
            return 0
        return self.files.download_size(self._known_files()) if self.has_listing else None

    def digests(self) -> dict[str, str]:
        """Return a digest of each weight file that is on this disk.

        It tells models apart without their paths.
        """
        if new := [
            file for file in self.language_files() if file not in self._digests and self.files.on_disk(file)
        ]:
            self._digests.update(
                zip(new, weight_file_digests(list(map(self._stored.open, new))), strict=True)
            )
        return dict(sorted(self._digests.items()))

    def _known_files(self) -> list[str]:
        """Return `language_files`, without downloading a single weight file just to list its tensors."""
        return self.language_files() if self.files.on_disk(self._stored.index) else [self._stored.single]

    def language_files(self) -> list[str]:
        """Return the weight files, without those that hold only a vision tower or an MTP layer."""
        skipped = (*TOWER_TENSORS, f"model.layers.{self.config.layers}.")
        return sorted({file for name, file in self.file_of.items() if not name.startswith(skipped)})

    def _shared_tensor(self, name: str, shape: torch.Size) -> Tensor:
        if self.format_of(name):
            return self.weight(name, shape).write_to(torch.empty(shape, dtype=torch.bfloat16))
        tensor = self._plain(name, self.tensor(name))
        if tensor.shape != shape:
            raise UserError(
                f"{self.files.name} stores {name} as {list(tensor.shape)}, "
                f"but its config implies {list(shape)}."
            )
        return tensor

    def format_of(self, name: str) -> Quantization | None:
        """Return the format that the config gives a weight, or None if the files have no scales for it."""
        quantization = configured_format(self.config, name)
        if type(quantization) is ScaledFp8 and name + BlockFp8.suffixes[1] in self._places:
            return BlockFp8(quantization.block)  # a mixed release may keep the publisher's name for scales
        return quantization if quantization and name + quantization.suffixes[1] in self._places else None

    def stored_names(self, name: str) -> list[str]:
        """Return the names of the tensors that `assemble` reads for a weight."""
        quantization = self.format_of(name)
        return [name + suffix for suffix in quantization.suffixes] if quantization else [name]

    def _plain(self, name: str, tensor: Tensor) -> Tensor:
        if not tensor.is_floating_point() or tensor.element_size() < 2:
            raise UserError(
                f"{self.files.name} stores {name} in {tensor.dtype}, but has no scales for it or no "
                "quantization_config that describes them."
            )
        return tensor

    def place(self, name: str) -> tuple[str, str]:
        """Return a tensor's file, and its name there."""
        if name not in self._places:
            raise UserError(
                f"{self.files.name} has no tensor {self.native_name(name)}, which its config implies."
            )
        return self._places[name]

    def _read(self, name: str) -> Tensor:
        file, stored_name = self._find(name)
        return file.read(stored_name)

    def _find(self, name: str) -> tuple[SafetensorsFile, str]:
        file, stored_name = self.place(name)
        if stored_name not in self._stored.open(file).entries:
            raise UserError(f"{file} of {self.files.name} has no tensor {stored_name}.")
        return self._stored.open(file), stored_name
