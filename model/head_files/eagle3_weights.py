"""A head's stored tensors under our names, whoever wrote them, and the shapes that they should have."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import DTYPES, dtype_name
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import EMBEDDING, stored_shapes
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.storage.tensor_files import TensorFiles

_NEMO_PREFIX = "model."


@dataclass(frozen=True)
class HeadWeights:
    parameters: Mapping[str, Tensor]
    embedding: Tensor | None
    d2t: Tensor | None
    t2d: Tensor | None
    prefixed: bool  # the stored names begin with `model.`

    @classmethod
    def read(cls, files: ModelFiles) -> "HeadWeights":
        source = TensorFiles.of(files)
        stored = [
            (name, file.mapped(name)) for file in map(source.open, source.names) for name in file.entries
        ]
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
    """Return whether the tensors are equal but for the rounding of the copy's dtype."""
    return torch.equal(copy, original.to(copy.dtype))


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
    """Return the shapes that the config implies.

    Several `layers`, or another `target_width`, make a head that we can check but not run.
    """
    shapes = stored_shapes(config)
    first = {name.removeprefix("layers.0."): shape for name, shape in shapes.items() if "layers.0." in name}
    hidden = config.hidden_size
    width = target_width or config.hidden_size
    shapes["fc.weight"] = (hidden, width * len(config.aux_layers))
    shapes |= {name: (width,) for name in shapes if name.startswith("fc_norm.")}
    for name, shape in first.items():
        reads_input = name.split(".")[-2] in ("q_proj", "q_a_proj", "kv_a_proj_with_mqa")
        for layer in range(1, layers):  # only the first layer reads the embedding too
            shapes[f"layers.{layer}.{name}"] = (shape[0], hidden) if reads_input else shape
    return Shapes(shapes)
