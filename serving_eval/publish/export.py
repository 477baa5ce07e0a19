"""The work of `eagle3-mla export`: rewrite a checkpoint or anyone's head as a folder for the engines.

The file formats, and each engine's spelling of the config, are in `model/head_files/`. A run writes its own
`head/` in `train/checkpoints/best_head.py`.
"""

import itertools
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch

from eagle3_mla.atomic import atomic_folder
from eagle3_mla.console import say
from eagle3_mla.data.prepare.draft_vocabulary import (
    choose_vocabulary,
    count_conversations,
    count_tokens,
    coverage,
    protected_tokens,
)
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import DTYPES, dtype_name
from eagle3_mla.model.head_files.corrections import Correction
from eagle3_mla.model.head_files.d2t import MapKind
from eagle3_mla.model.head_files.eagle3_config import uses_neox_rope
from eagle3_mla.model.head_files.eagle_and_mtp import is_targets_own
from eagle3_mla.model.head_files.folder import (
    FILES,
    check_writable,
    file_names,
    head_contents,
    load_head,
    read_head_config,
    write_head_files,
)
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.kinds import KINDS, kind_of
from eagle3_mla.model.heads.vocabulary import with_vocabulary
from eagle3_mla.model.storage.checksums.checkpoint import trained_tokens
from eagle3_mla.model.storage.checksums.head import (
    HEAD_FILES,
    EditedConfig,
    head_checksum,
    verify_head,
    was_written_with,
)
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.tokenizer import load_tokenizer, stop_tokens
from eagle3_mla.model.target_fingerprint import recorded_fingerprint
from eagle3_mla.model.target_spec import TargetSpec
from eagle3_mla.recipe.draft import EngineName
from eagle3_mla.recipe.run_record import ORIGIN, Origin, Review, absolute, find_origin, has_lost_record
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.serving_eval.compare.history import held_out_lengths
from eagle3_mla.serving_eval.report.capture_problem import recorded_capture_problem


@dataclass(frozen=True)
class Pruning:
    """A request to cut the draft vocabulary down to `size` tokens."""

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
    """Load the head at `source`, repair and prune it as the `settings` ask, and write it to `folder`."""
    _check_destination(source, folder, settings.overwrite)
    edited = _edited_config(source)
    spec = TargetSpec.of_head(source, target)
    weights = spec.open()
    check_writable(read_head_config(source, weights), weights, settings.engine)
    head = load_head(source, weights, d2t=settings.d2t, experts_dtype=settings.dtype)
    repairs = tuple(settings.correction.options())
    if edited and not (repairs or _restores_config(source, head, weights)):
        raise UserError(
            f"{edited} was edited after the weights were written, and an export would vouch for that. Undo "
            "the edit. If the head was trained otherwise than its config says, use the repair options, such "
            "as --rope-theta; `eagle3-mla check` finds them."
        )
    head = _remaining_correction(settings.correction, source, head).apply(head, weights.config)
    if settings.pruning:
        head = _prune(head, weights, settings.pruning)
    _require_finite(head, settings.dtype, source)

    origin = _origin_of_export(source, target)
    trained_for = None if is_targets_own(source) else recorded_fingerprint(source)
    with atomic_folder(folder, HEAD_FILES) as scratch:
        write_head_files(head, scratch, settings.dtype, weights, settings.engine, trained_for)
        review = origin.review or Review(recorded_capture_problem(source))
        is_same_head = not (repairs or settings.pruning or settings.d2t != "auto")
        if is_same_head and review.digest and review.digest == head_checksum(source):
            # The review names its head by a checksum. It holds for the same head in other files too.
            review = replace(review, digest=head_checksum(scratch))
        all_repairs = origin.repairs + repairs
        replace(origin, target=absolute(spec.source), review=review, repairs=all_repairs).write(scratch)
    return head


def _remaining_correction(correction: Correction, source: str, head: Head) -> Correction:
    """Drop a RoPE pairing that the source's config states too, since loading has applied it already."""
    if not kind_of(head.config).takes_corrections:
        return correction
    config_says_halves = uses_neox_rope(ModelFiles(source).json("config.json"))
    return replace(correction, halves=None) if correction.halves == config_says_halves else correction


def _require_finite(head: Head, dtype: torch.dtype, source: str) -> None:
    for name, weight in head.state_dict().items():
        if not weight.to(dtype).isfinite().all():
            raise UserError(
                f"{name} of {source} is not finite in {dtype_name(dtype)}. Export another "
                "checkpoint, or choose a wider --dtype."
            )


def _origin_of_export(source: str, target: str) -> Origin:
    """Return the source's origin, with a copy of its run's token digests and held-out lengths.

    They are copied now because the run's folder may change or be deleted.
    """
    folder = Path(source).expanduser().resolve()
    if has_lost_record(folder):
        reason = "Its run's record is gone. The run's command writes it again; then export the head again."
        return Origin(target, review=Review(reason=reason))
    origin = find_origin(source) or Origin(target)
    if origin.run:
        run = RunFolder(origin.run.resolve())
        if folder == run.head_dir or folder.parent == run.checkpoints_dir:
            tokens = next(iter(trained_tokens(run.checkpoints_dir)), None)
            return replace(origin, tokens=tokens, held_out_lengths=held_out_lengths(run.path))
    return origin


def _edited_config(source: str) -> Path | None:
    """Return the head's config file if it fails its checksum outside a run. Any other damage raises."""
    try:
        if not is_targets_own(source):
            verify_head(source)
    except EditedConfig as edited:
        return edited.path
    return None


def _restores_config(source: str, head: Head, target: ModelWeights) -> bool:
    """Return whether an edit changed only the spelling, so that an export has the original config again."""
    files = FILES[head.config.kind]
    for engine, dtype in itertools.product(files.spellings, DTYPES.values()):
        if engine and files.engine_obstacle(head.config, engine):
            continue
        config, _ = head_contents(head, dtype, target, engine)
        if was_written_with(source, config):
            return True
    return False


def _check_destination(source: str, folder: Path, overwrite: bool) -> None:
    """Refuse a folder that holds anything but an earlier export, since an export replaces it."""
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


def _prune(head: Head, weights: ModelWeights, pruning: Pruning) -> Head:
    if not kind_of(head.config).own_output_head:
        raise UserError(
            f"Engines give {kind_of(head.config).a_head} the target's output head, so it has none to prune."
        )
    config = head.config
    name = weights.files.source
    own = head.vocabulary.numpy()
    tokenizer = load_tokenizer(name, pruning.trust_remote_code)
    protected = np.flatnonzero(np.isin(own, protected_tokens(tokenizer, stop_tokens(name, tokenizer))))
    if not len(protected) <= pruning.size <= config.draft_vocab_size:
        raise UserError(
            f"--vocab-size is {pruning.size}, but must lie between the {len(protected)} stop, think and tool "
            f"tokens and the head's {config.draft_vocab_size}. To add tokens, fine-tune with "
            "draft.new_vocabulary."
        )
    samples = TokenStore(pruning.tokens)["train"]
    conversations = count_conversations(samples, config.vocab_size)
    kept = own[choose_vocabulary(conversations[own], pruning.size, protected.tolist())]
    counts = count_tokens(samples, config.vocab_size)
    say(
        f"Vocabulary: {len(kept):,} of {len(own):,} tokens; coverage of the supervised training tokens "
        f"{coverage(counts, kept):.1%}, before {coverage(counts, own):.1%}."
    )
    return with_vocabulary(head, torch.from_numpy(kept), weights.shared_tensors().lm_head)
