"""From a checkpoint or anyone's head to the folder that the engines read as it was trained."""

from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from eagle3_mla.atomic import atomic_folder
from eagle3_mla.console import say
from eagle3_mla.data.prepare.draft_vocabulary import (
    choose_vocabulary,
    count_tokens,
    coverage,
    protected_tokens,
)
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import dtype_name
from eagle3_mla.model.head_files.corrections import Correction
from eagle3_mla.model.head_files.d2t import MapKind
from eagle3_mla.model.head_files.eagle3_config import pairs_halves
from eagle3_mla.model.head_files.folder import (
    check_writable,
    file_names,
    load_head,
    read_head_config,
    require_sound,
    write_head_files,
)
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.kinds import KINDS, kind_of
from eagle3_mla.model.heads.vocabulary import with_vocabulary
from eagle3_mla.model.storage.checksums.head import HEAD_FILES
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.draft import EngineName
from eagle3_mla.recipe.run_record import ORIGIN, Origin, absolute, find_origin


@dataclass(frozen=True)
class Pruning:
    size: int
    tokens: Path  # a token store, whose most frequent supervised tokens stay
    trust_remote_code: bool = False


@dataclass(frozen=True)
class ExportSettings:
    dtype: torch.dtype = torch.bfloat16
    pruning: Pruning | None = None
    correction: Correction = field(default_factory=Correction)
    d2t: MapKind = "auto"
    overwrite: bool = False
    engine: EngineName | None = None


def export_head(source: str, target: str, folder: Path, settings: ExportSettings) -> Head:
    _check_destination(source, folder, settings.overwrite)
    require_sound(source, quiet=True)
    spec = TargetSpec.of_head(source, target)
    weights = spec.open()
    check_writable(read_head_config(source, weights), weights, settings.engine)
    head = load_head(source, weights, d2t=settings.d2t, experts_dtype=settings.dtype)
    correction = settings.correction
    if kind_of(head.config).takes_corrections and correction.halves == pairs_halves(
        ModelFiles(source).json("config.json")
    ):
        correction = replace(correction, halves=None)  # the config says so already, and loading applied it
    head = correction.apply(head, weights.config)
    if settings.pruning:
        head = _pruned(head, weights, settings.pruning)
    for name, weight in head.state_dict().items():
        if not weight.to(settings.dtype).isfinite().all():
            raise UserError(
                f"{name} of {source} is not finite in {dtype_name(settings.dtype)}. Export another "
                "checkpoint, or choose a wider --dtype."
            )
    origin = replace(find_origin(source) or Origin(target), target=absolute(spec.source))
    with atomic_folder(folder, HEAD_FILES) as scratch:
        write_head_files(head, scratch, settings.dtype, weights, settings.engine)
        origin.write(scratch)
    return head


def _check_destination(source: str, folder: Path, overwrite: bool) -> None:
    """An export replaces its folder, so that must hold nothing but an earlier export."""
    if folder.resolve() == Path(source).expanduser().resolve():
        raise UserError(f"{folder} is the head that is being exported. Choose another --out.")
    if folder.exists() and not folder.is_dir():
        raise UserError(f"{folder} is a file. Choose another --out.")
    present = {path.name for path in folder.glob("*")}
    if not present and folder.resolve() == Path.cwd():
        raise UserError("An export needs a folder of its own, not the current one. Choose another --out.")
    exports = [{*file_names(kind), ORIGIN.path(folder).name} for kind in KINDS.values()]
    if present and present not in exports:
        raise UserError(f"{folder} is not empty, and not an earlier export. Choose another --out.")
    if present and not overwrite:
        raise UserError(f"{folder} holds an earlier export. Pass --overwrite, or choose another --out.")


def _pruned(head: Head, weights: ModelWeights, pruning: Pruning) -> Head:
    if not kind_of(head.config).own_output_head:
        raise UserError(
            f"Engines give {kind_of(head.config).a_head} the target's output head, so it has none to prune."
        )
    config, name, own = head.config, weights.files.source, head.vocabulary.numpy()
    tokenizer = load_tokenizer(name, pruning.trust_remote_code)
    protected = np.flatnonzero(np.isin(own, protected_tokens(tokenizer, stop_tokens(name, tokenizer))))
    if not len(protected) <= pruning.size <= config.draft_vocab_size:
        raise UserError(
            f"--vocab-size is {pruning.size}, but must lie between the {len(protected)} stop, think and tool "
            f"tokens and the head's {config.draft_vocab_size}. To add tokens, fine-tune with "
            "draft.new_vocabulary."
        )
    counts = count_tokens(TokenStore(pruning.tokens)["train"], config.vocab_size)
    kept = own[choose_vocabulary(counts[own], pruning.size, protected.tolist())]
    say(
        f"Vocabulary: {len(kept):,} of {len(own):,} tokens; coverage of the supervised training tokens "
        f"{coverage(counts, kept):.1%}, before {coverage(counts, own):.1%}."
    )
    return with_vocabulary(head, torch.from_numpy(kept), weights.shared_tensors().lm_head)
