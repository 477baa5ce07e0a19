"""What the reader and writer of each kind of head provides."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from eagle3_mla.model.head_files.d2t import MapKind
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.tensor_files import WEIGHTS
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.draft import EngineName


@dataclass(frozen=True)
class LoadOptions:
    dtype: torch.dtype
    experts_dtype: torch.dtype
    d2t: MapKind
    quiet: bool  # no warning about a doubtful config or embedding


@dataclass(frozen=True)
class HeadFiles(ABC):
    """The files of the head `name`, a folder or Hub name, read for use beside `target`."""

    name: str
    target: ModelWeights
    config_file: ClassVar[str] = "config.json"
    weights_file: ClassVar[str] = WEIGHTS
    spellings: ClassVar[tuple[EngineName | None, ...]] = (None,)  # the engines whose files may differ

    @classmethod
    @abstractmethod
    def recognises(cls, files: ModelFiles) -> bool:
        """Return whether the config in `files` is that of a head of this kind."""

    @property
    @abstractmethod
    def config(self) -> HeadConfig: ...

    @abstractmethod
    def load(self, options: LoadOptions) -> Head: ...

    @classmethod
    @abstractmethod
    def contents(
        cls, head: Head, dtype: torch.dtype, target: ModelWeights | None, engine: EngineName | None = None
    ) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """Return the config and the tensors to write: an export, or without a `target` a training checkpoint.

        `engine` matters only for a kind that the engines spell differently.
        """

    @classmethod
    def engine_obstacle(cls, config: HeadConfig, engine: EngineName) -> str | None:
        """Return why this head cannot be written for `engine`."""
        return None

    @classmethod
    def export_obstacle(cls, target: ModelWeights) -> str | None:
        """Return why no head of this kind can be exported for `target`."""
        return None
