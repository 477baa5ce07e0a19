"""A target's safetensors files, read one tensor at a time."""

import hashlib
import json
import struct
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.files import ModelFiles
from eagle3_mla.model.target.config import TargetConfig, parse_target_config

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_SAMPLED_TENSORS, _SAMPLED_BYTES = 512, 1024


@dataclass(frozen=True)
class TargetEnds:
    """The three tensors that training reads, as the target stores them."""

    embedding: Tensor
    norm: Tensor
    lm_head: Tensor


class Checkpoint:
    def __init__(self, model: str) -> None:
        self.files = ModelFiles(model)
        self.config: TargetConfig = parse_target_config(self.files.json("config.json"), model)
        self._open: dict[str, safe_open] = {}
        self.file_of: dict[str, str] = self.files.optional_json(_INDEX).get("weight_map", {})
        if not self.file_of:
            if self.files.find(_SINGLE) is None:
                raise UserError(
                    f"The target {model} has neither {_SINGLE} nor {_INDEX}; pickles are not read."
                )
            self.file_of = dict.fromkeys(self._reader(_SINGLE).keys(), _SINGLE)

    def tensor(self, name: str) -> Tensor:
        if name not in self.file_of:
            raise UserError(f"The target {self.files.name} has no tensor {name}, which its config implies.")
        try:
            return self._reader(self.file_of[name]).get_tensor(name)
        except SafetensorError as error:
            raise UserError(f"{self.file_of[name]} of {self.files.name} has no tensor {name}.") from error

    def ends(self) -> TargetEnds:
        embedding = self.tensor("model.embed_tokens.weight")
        lm_head = embedding if self.config.tied_embeddings else self.tensor("lm_head.weight")
        wanted = (self.config.vocab_size, self.config.hidden_size)
        if embedding.shape != wanted or lm_head.shape != wanted:
            raise UserError(
                f"The embedding and output head of {self.files.name} have the shapes {list(embedding.shape)} "
                f"and {list(lm_head.shape)}, but its config implies {list(wanted)}."
            )
        return TargetEnds(embedding, self.tensor("model.norm.weight"), lm_head)

    def fetch_all(self) -> None:
        """Download every weight file, and name one that is missing or damaged."""
        for file in sorted(set(self.file_of.values())):
            self._reader(file)

    def digests(self) -> dict[str, str]:
        """A digest of each weight file that is on this disk. It tells checkpoints apart without a path."""
        paths = {file: self.files.on_disk(file) for file in sorted(set(self.file_of.values()))}
        return {file: _sampled_digest(path) for file, path in paths.items() if path and self._reader(file)}

    def _reader(self, file: str) -> safe_open:
        if file not in self._open:
            path = self.files.require(file)
            try:
                self._open[file] = safe_open(path, "pt")
            except (SafetensorError, OSError) as error:
                raise UserError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error
        return self._open[file]


def _sampled_digest(path: Path) -> str:
    """Reads the start of up to a few hundred tensors: hashing a whole Kimi would take many minutes."""
    digest = hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        (size,) = struct.unpack("<Q", file.read(8))
        header = json.loads(file.read(size))
        names = sorted(name for name in header if name != "__metadata__")
        for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
            start, end = header[name]["data_offsets"]
            file.seek(8 + size + start)
            digest.update(name.encode() + file.read(min(end - start, _SAMPLED_BYTES)))
    return digest.hexdigest()[:16]
