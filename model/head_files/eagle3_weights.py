"""A head's stored tensors under our names, whoever wrote them, and the shapes that they should have."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import DTYPES, dtype_name
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import EMBEDDING, stored_shapes
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.model_files import ModelFiles

WEIGHTS = "model.safetensors"
_NEMO_PREFIX = "model."


class DamagedWeights(UserError):
    """The weight files are absent, or no engine could read them either."""


@dataclass(frozen=True)
class HeadWeights:
    parameters: Mapping[str, Tensor]
    embedding: Tensor | None
    d2t: Tensor | None
    t2d: Tensor | None
    prefixed: bool  # the stored names begin with `model.`

    @classmethod
    def read(cls, files: ModelFiles) -> "HeadWeights":
        stored = [item for file in weight_files(files) for item in _load(files.require(file)).items()]
        tensors: dict[str, Tensor] = {}
        for spelling, tensor in stored:
            name = spelling.removeprefix(_NEMO_PREFIX).replace("midlayer.", "layers.0.", 1)
            if name in tensors:
                raise UserError(f"The head {files.name} holds {name} twice, once as {spelling}.")
            if name.endswith(".weight") and tensor.dtype not in DTYPES.values():
                raise UserError(
                    f"{spelling} of the head {files.name} is {dtype_name(tensor.dtype)}. Quantised heads are "
                    f"not read: use one in {' or '.join(DTYPES)}."
                )
            tensors[name] = tensor
        embedding, d2t, t2d = (tensors.pop(name, None) for name in (EMBEDDING, "d2t", "t2d"))
        return cls(tensors, embedding, d2t, t2d, any(name.startswith(_NEMO_PREFIX) for name, _ in stored))

    @property
    def map_length(self) -> int | None:
        return None if self.d2t is None else self.d2t.numel()

    def has_other_embedding(self, embedding: Tensor) -> bool:
        return self.embedding is not None and not is_copy(self.embedding, embedding)


def is_copy(copy: Tensor, original: Tensor) -> bool:
    """Equal but for the rounding of the copy's dtype."""
    return torch.equal(copy, original.to(copy.dtype))


def config_file(files: ModelFiles) -> str:
    return mistral.PARAMS if not files.find("config.json") and files.find(mistral.PARAMS) else "config.json"


def single_weight_file(files: ModelFiles) -> str:
    """The name that the weights have if they are not in shards."""
    return mistral.WEIGHTS if config_file(files) == mistral.PARAMS else WEIGHTS


def weight_files(files: ModelFiles) -> list[str]:
    single = single_weight_file(files)
    if files.find(single):
        return [single]
    shards = files.optional_json(f"{single}.index.json").get("weight_map")
    if not shards or not isinstance(shards, dict):
        if files.on_disk("pytorch_model.bin"):
            raise UserError(f"The head {files.name} is a pickle, which is not read. Save it as {WEIGHTS}.")
        raise DamagedWeights(f"The head {files.name} has neither {single} nor {single}.index.json.")
    names = sorted(set(map(str, shards.values())))
    if any(Path(name).name != name for name in names):
        raise UserError(f"The {single}.index.json of the head {files.name} names files outside its folder.")
    return names


def _load(path: Path) -> dict[str, Tensor]:
    try:
        return load_file(path)
    except (SafetensorError, OSError) as error:
        raise DamagedWeights(f"{path} is damaged or cut short ({error}).") from error


@dataclass(frozen=True)
class Mismatch:
    """One phrase for each tensor that is not as it should be."""

    missing: list[str]
    unknown: list[str]
    misshapen: list[str]

    def phrases(self) -> list[str]:
        return self.missing + self.unknown + self.misshapen


@dataclass(frozen=True)
class Shapes:
    wanted: Mapping[str, tuple[int, ...]]

    def compare(self, found: Mapping[str, Tensor]) -> Mismatch:
        return Mismatch(
            missing=[f"{name} is missing" for name in self.wanted if name not in found],
            unknown=[f"{name} is not part of such a head" for name in found if name not in self.wanted],
            misshapen=[
                f"{name} has the shape {list(found[name].shape)}, not {list(shape)}"
                for name, shape in self.wanted.items()
                if name in found and found[name].shape != shape
            ],
        )


def weight_shapes(config: HeadConfig, layers: int = 1, target_width: int | None = None) -> Shapes:
    """The last two describe heads that engines serve and that we only check."""
    shapes = stored_shapes(config)
    first = {name.removeprefix("layers.0."): shape for name, shape in shapes.items() if "layers.0." in name}
    hidden, width = config.hidden_size, target_width or config.hidden_size
    shapes["fc.weight"] = (hidden, width * len(config.aux_layers))
    shapes |= {name: (width,) for name in shapes if name.startswith("fc_norm.")}
    for name, shape in first.items():
        reads_input = name.split(".")[-2] in ("q_proj", "q_a_proj", "kv_a_proj_with_mqa")
        for layer in range(1, layers):  # only the first layer reads the embedding too
            shapes[f"layers.{layer}.{name}"] = (shape[0], hidden) if reads_input else shape
    return Shapes(shapes)
