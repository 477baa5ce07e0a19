"""Writing and reading the folder that an engine loads."""

import shutil
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor

from eagle3_mla.atomic import atomic_folder
from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import write_json
from eagle3_mla.model.head_files import eagle_and_mtp as final_state_files
from eagle3_mla.model.head_files.corrections import Correction
from eagle3_mla.model.head_files.d2t import MapKind, read_vocabulary
from eagle3_mla.model.head_files.eagle3_config import architecture, head_from_json, head_to_json, pairs_halves
from eagle3_mla.model.head_files.eagle3_layer_ids import layers_are_ambiguous
from eagle3_mla.model.head_files.eagle3_weights import WEIGHTS, HeadWeights, config_file, weight_shapes
from eagle3_mla.model.head_files.eagle_and_mtp import EagleOrMtpFiles
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig, check_fit
from eagle3_mla.model.heads.kinds import EMBEDDING, LM_HEAD, assemble
from eagle3_mla.model.storage import mistral
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.draft import HeadKind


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


def file_names(kind: HeadKind) -> tuple[str, str]:
    """Of the config and the weights."""
    return (mistral.PARAMS, mistral.WEIGHTS) if kind == "eagle" else ("config.json", WEIGHTS)


def write_head_files(
    head: Head, folder: Path, dtype: torch.dtype, target: ModelWeights | None = None
) -> None:
    """Into a folder that exists. Without a `target` it is a training checkpoint, which no engine needs."""
    if head.config.kind == "eagle3":
        config, tensors = head_to_json(head.config, dtype), head_tensors(head, dtype)
        if target:  # exactly as the target stores it, so that vLLM shares the target's
            tensors[EMBEDDING] = target.shared_tensors().embedding.contiguous()
    else:
        config, tensors = final_state_files.contents(head, dtype, target)
    config_path, weights_path = (folder / name for name in file_names(head.config.kind))
    save_file(tensors, weights_path, metadata={"format": "pt"})
    write_json(config_path, config)
    # safetensors writes for its owner alone, and an engine often runs as another user.
    shutil.copymode(config_path, weights_path)


def save_head(head: Head, folder: Path, target: ModelWeights, dtype: torch.dtype = torch.bfloat16) -> None:
    with atomic_folder(folder) as scratch:
        write_head_files(head, scratch, dtype, target)


def head_kind(head: str | Path) -> HeadKind:
    if final_state_files.is_targets_own(head):
        return "mtp"
    files = ModelFiles(head)
    if config_file(files) == mistral.PARAMS:
        return "eagle"
    given = files.json("config.json")
    # NeMo's EAGLE-3 heads carry a copy of their target's config, under an architecture of their own.
    return "mtp" if given.get("num_nextn_predict_layers") and "agle" not in architecture(given) else "eagle3"


def _open_fitting(kind: HeadKind, head: str | Path, target: ModelWeights) -> EagleOrMtpFiles:
    stored = EagleOrMtpFiles.open(kind, head, target)
    check_fit(stored.config, target.config, str(head), target.files.name)
    return stored


def read_head_config(head: str | Path, target: ModelWeights) -> HeadConfig:
    """The config of a head that fits `target`. Weights are opened only if it leaves the vocabulary open."""
    if (kind := head_kind(head)) != "eagle3":
        return _open_fitting(kind, head, target).config
    files = ModelFiles(head)
    given = files.json("config.json")
    config = head_from_json(given, target.config, str(head))
    check_fit(config, target.config, str(head), target.files.name)
    if given.get("draft_vocab_size") is None:  # ModelOpt leaves it out, even for a pruned head
        config = replace(config, draft_vocab_size=HeadWeights.read(files).map_length or config.vocab_size)
    return config


def load_head(
    head: str | Path,
    target: ModelWeights,
    dtype: torch.dtype = torch.float32,
    d2t: MapKind = "auto",
    quiet: bool = False,
    experts_dtype: torch.dtype | None = None,
) -> Head:
    """On the CPU, with the target's embedding. A missing or unknown tensor is an error.

    Other trainers' spellings are read as they meant them. Unless `quiet`, a doubt gets a warning.
    """
    if (kind := head_kind(head)) != "eagle3":
        return _open_fitting(kind, head, target).load(target.shared_tensors(), dtype, experts_dtype or dtype)
    files, config, shared = ModelFiles(head), read_head_config(head, target), target.shared_tensors()
    given, stored = files.json("config.json"), HeadWeights.read(files)
    if not quiet and layers_are_ambiguous(given, target.config):
        warn(
            f"vLLM and SGLang read different aux layers from the config of {head}. {list(config.aux_layers)} "
            "is used; `eagle3-mla check` measures which fit the weights."
        )
    if not quiet and stored.has_other_embedding(shared.embedding):
        warn(
            f"The embedding in {head} is not that of {target.files.name}, so it may have been trained for "
            "another model. The target's embedding is used."
        )
    weights = dict(stored.parameters)
    if given.get("draft_vocab_size") is None and not config.pruned:
        weights.setdefault(LM_HEAD, shared.lm_head)  # as in every engine
    if faults := weight_shapes(config).compare(weights).phrases():
        raise UserError(f"The weights of the head {head} do not match its config: {'; '.join(faults)}.")
    try:
        vocabulary, order = read_vocabulary(stored.d2t, stored.t2d, config, d2t).sort()
    except UserError as error:
        raise UserError(f"The head {head} cannot be used: {error} See `eagle3-mla check`.") from error
    weights[LM_HEAD] = weights[LM_HEAD][order]  # a full vocabulary is written without a map, so in order
    weights = {name: weight.to(dtype, copy=True) for name, weight in weights.items()}
    model = assemble(config, weights, shared.embedding, vocabulary)
    return Correction(halves=True).apply(model, target.config) if pairs_halves(given) else model
