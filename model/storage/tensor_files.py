"""The safetensors files of a target or a head: a single one, or shards and their index."""

from collections.abc import Mapping
from functools import cached_property
from pathlib import PurePath
from typing import Any

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.safetensors_file import SafetensorsFile

WEIGHTS = "model.safetensors"


class DamagedWeights(UserError):
    """The weight files are absent, or no engine could read them either."""


def config_file(files: ModelFiles) -> str:
    """Return "config.json", or "params.json" for a model that comes only in Mistral's native format."""
    return mistral.PARAMS if not files.find("config.json") and files.find(mistral.PARAMS) else "config.json"


class TensorFiles:
    """A model's safetensors files.

    Where a target has an index, it decides which files count, as it does in vLLM.
    """

    def __init__(self, files: ModelFiles, mistral_format: bool) -> None:
        self.files = files
        self.single = mistral.WEIGHTS if mistral_format else WEIGHTS
        self.index = f"{self.single}.index.json"
        self._open: dict[str, SafetensorsFile] = {}

    @classmethod
    def of(cls, files: ModelFiles) -> "TensorFiles":
        """Open a head's files. Heads are written as one file, so an index beside it is from an older head."""
        stored = cls(files, config_file(files) == mistral.PARAMS)
        if files.find(stored.single):
            stored.file_of = dict.fromkeys(stored.open(stored.single).entries, stored.single)
        return stored

    @cached_property
    def file_of(self) -> dict[str, str]:
        """The file of each tensor, by its stored name. No weight is downloaded."""
        listed = self.files.optional_json(self.index).get("weight_map", {})
        name = self.files.name
        if not (isinstance(listed, dict) and all(isinstance(file, str) for file in listed.values())):
            raise DamagedWeights(f"The weight_map in {self.index} of {name} does not map tensors to files.")
        if any(path.is_absolute() or ".." in path.parts for path in map(PurePath, set(listed.values()))):
            raise UserError(f"The {self.index} of {name} names files outside its folder.")
        if listed:
            return listed
        if (header := self.header(self.single)) is not None:
            return dict.fromkeys(header, self.single)
        if self.files.on_disk("pytorch_model.bin"):
            raise UserError(f"{name} is a pickle, and pickles are not read. Save it as {self.single}.")
        raise DamagedWeights(f"{name} has neither {self.single} nor {self.index}; pickles are not read.")

    def header(self, file: str) -> Mapping[str, Mapping[str, Any]] | None:
        """Return each tensor's `dtype` and `shape` without a download, or None if there is no such file."""
        return self.open(file).entries if self.files.on_disk(file) else self.files.remote_header(file)

    @property
    def names(self) -> list[str]:
        return sorted(set(self.file_of.values()))

    def open(self, file: str) -> SafetensorsFile:
        if file not in self._open:
            path = self.files.on_disk(file) or self.files.find(file)
            if path is None:
                raise DamagedWeights(
                    f"The weight file {file} of {self.files.name} is missing. Fetch it again."
                )
            try:
                self._open[file] = SafetensorsFile(path)
            except UserError as error:
                raise DamagedWeights(str(error)) from error
        return self._open[file]
