"""Writing and reading the folder that an engine loads."""

from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from eagle3_mla.atomic import atomic_folder
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import write_json
from eagle3_mla.model.files import ModelFiles
from eagle3_mla.model.head import Head
from eagle3_mla.model.head_config import HeadConfig, check_fit
from eagle3_mla.model.head_json import head_from_json, head_to_json
from eagle3_mla.model.target.checkpoint import Checkpoint
from eagle3_mla.progress import warn

WEIGHTS = "model.safetensors"
_EMBEDDING = "embed_tokens.weight"


def head_tensors(head: Head, dtype: torch.dtype) -> dict[str, Tensor]:
    """The weights and the vocabulary, under the engines' names, without the embedding."""
    tensors = {
        name: weight.to("cpu", dtype, copy=True).contiguous() for name, weight in head.state_dict().items()
    }
    if head.config.pruned:  # vLLM has no parameter for the map of a full vocabulary
        vocabulary = head.vocabulary.cpu()
        tensors["d2t"] = vocabulary - torch.arange(len(vocabulary))  # the engines add the draft id
        tensors["t2d"] = torch.zeros(head.config.vocab_size, dtype=torch.bool).index_fill(0, vocabulary, True)
    return tensors


def write_head_files(head: Head, folder: Path, dtype: torch.dtype, embedding: Tensor | None = None) -> None:
    """Into a folder that exists. Without an `embedding`, whatever loads the head uses the target's."""
    tensors = head_tensors(head, dtype)
    if embedding is not None:
        tensors[_EMBEDDING] = embedding.cpu().contiguous()
    save_file(tensors, folder / WEIGHTS, metadata={"format": "pt"})
    write_json(folder / "config.json", head_to_json(head.config, dtype))


def save_head(head: Head, folder: Path, embedding: Tensor, dtype: torch.dtype = torch.bfloat16) -> None:
    """`embedding` is shipped exactly as the target stores it, so that vLLM shares the target's."""
    with atomic_folder(folder) as scratch:
        write_head_files(head, scratch, dtype, embedding)


def read_head_config(head: str | Path, target: Checkpoint) -> HeadConfig:
    """The config of a head that fits `target`; no weights are read."""
    config = head_from_json(ModelFiles(head).json("config.json"), target.config, str(head))
    check_fit(config, target.config, str(head), target.files.name)
    return config


def load_head(head: str | Path, target: Checkpoint, dtype: torch.dtype = torch.float32) -> Head:
    """On the CPU, with the target's embedding. A missing or unknown tensor is an error."""
    config = read_head_config(head, target)
    path = ModelFiles(head).require(WEIGHTS)
    try:
        tensors = load_file(path)
    except (SafetensorError, OSError) as error:
        raise UserError(f"{path} is damaged or cut short ({error}).") from error
    embedding, shipped = target.ends().embedding, tensors.pop(_EMBEDDING, None)
    if shipped is not None and not torch.equal(shipped, embedding.to(shipped.dtype)):
        warn(
            f"The embedding in {head} is not that of {target.files.name}, so it may have been trained for "
            "another model. The target's embedding is used."
        )
    tensors.pop("t2d", None)
    vocabulary = _read_vocabulary(tensors.pop("d2t", None), config, str(head))
    with torch.device("meta"):
        model = Head(config, embedding, vocabulary)
    _check_shapes(tensors, model.state_dict(), str(head))
    model.load_state_dict(
        {name: tensor.to(dtype, copy=True) for name, tensor in tensors.items()}, assign=True
    )
    return model


def _read_vocabulary(offsets: Tensor | None, config: HeadConfig, name: str) -> Tensor:
    size = config.draft_vocab_size
    if offsets is None and not config.pruned:
        return torch.arange(size)
    if offsets is None or offsets.shape != (size,):
        raise UserError(f"The head {name} drafts {size} tokens and has no d2t tensor of that length.")
    ids = offsets.long() + torch.arange(size)
    if ids.min() < 0 or ids.max() >= config.vocab_size or len(ids.unique()) < size:
        raise UserError(
            f"The d2t of the head {name} does not give distinct target ids. It must hold offsets."
        )
    return ids


def _check_shapes(found: Mapping[str, Tensor], wanted: Mapping[str, Tensor], name: str) -> None:
    faults = [f"{key} is missing" for key in wanted if key not in found]
    faults += [f"{key} is not part of such a head" for key in found if key not in wanted]
    faults += [
        f"{key} has the shape {list(found[key].shape)}, not {list(tensor.shape)}"
        for key, tensor in wanted.items()
        if key in found and found[key].shape != tensor.shape
    ]
    if faults:
        raise UserError(f"The weights of the head {name} do not match its config: {'; '.join(faults)}.")
