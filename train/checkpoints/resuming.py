"""Whether the checkpoints in `output_dir` are this run's, and which one it goes on from."""

from pathlib import Path
from typing import Any

from eagle3_mla.atomic import remove_folder
from eagle3_mla.console import say
from eagle3_mla.data.stores.feature_identity import config_digest, weight_digests, weights_differ
from eagle3_mla.data.stores.tokens import SPLITS, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import differences
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.draft import DraftSettings
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.checkpoints.store import CHECKPOINT, Checkpoints, damage
from eagle3_mla.train.step.feed import feed_identity

# Settings of `train` that change how a run is computed or watched. All others change what it learns.
FREE_SETTINGS = {
    *("dtype", "pack_tokens", "pack_rows", "recompute", "attention", "compile"),
    *("save_every", "keep_checkpoints", "eval_every", "eval_samples", "export_dtype"),
    *("max_skipped_steps", "tracking"),
}


def run_checkpoints(recipe: Recipe, tokens: TokenStore, target: ModelWeights) -> Checkpoints:
    """The features are identified by what they are made from, so that no capture is needed to compare."""
    settings = {
        "seed": recipe.seed,
        "target.dtype": recipe.target.dtype,
        "capture.dtype": recipe.capture.dtype,
        "capture.fp8_aux": recipe.capture.fp8_aux,
    }
    settings |= _learning_settings(recipe.draft, recipe.train) | feed_identity(recipe)
    identity = {
        "settings": settings,
        "tokens": {split: tokens[split].digest for split in SPLITS},
        "target_config": config_digest(target),
        "target_weights": weight_digests(target),
    }
    return Checkpoints(recipe.checkpoints_dir, identity, recipe.train.keep_checkpoints)


def _learning_settings(draft: DraftSettings, train: TrainSettings) -> dict[str, Any]:
    sections = {
        "draft": draft.model_dump(mode="json"),
        "train": train.model_dump(mode="json", exclude=FREE_SETTINGS),
    }
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}


def settle_checkpoints(recipe: Recipe, checkpoints: Checkpoints, overwrite: bool) -> None:
    """Afterwards every checkpoint in the folder is sound and this run's. A refusal changes nothing."""
    faults = {path: damage(path) for path in checkpoints.all()}
    sound = [path for path, fault in faults.items() if not fault]
    refusal = None
    if faults and not sound:
        listed = "; ".join(f"{path.name}: {fault}" for path, fault in faults.items())
        refusal = (
            f"Every checkpoint in {checkpoints.folder} is damaged ({listed}). Restore one from a copy, or "
            "pass --overwrite to train afresh."
        )
    elif sound and (changes := _changes(CHECKPOINT.read(sound[-1])["meaning"], checkpoints.identity)):
        refusal = (
            f"The checkpoints in {checkpoints.folder} belong to another run: {'; '.join(changes)}. Undo that "
            "to resume. To go on from their weights, set another output_dir and "
            f"draft.init_from={sound[-1]}. To delete them and train afresh, pass --overwrite."
        )

    if refusal and not overwrite:
        raise UserError(refusal)
    if refusal:
        _delete(recipe, checkpoints)
        return
    for path, fault in faults.items():
        if fault:
            checkpoints.set_aside(path, fault)


def _changes(stored: dict[str, Any], wanted: dict[str, Any]) -> list[str]:
    # A checkpoint that is older than a setting counts as having its default.
    defaults = _learning_settings(DraftSettings(), TrainSettings())
    changes = differences(defaults | stored["settings"], wanted["settings"])
    if stored["tokens"] != wanted["tokens"]:
        changes.append("the tokens differ (data, seed, tokenizer or chat template)")
    if stored["target_config"] != wanted["target_config"]:
        changes.append("the config of target.model differs")
    elif weights_differ(stored["target_weights"], wanted["target_weights"]):
        changes.append("the weights of target.model differ")
    return changes


def _delete(recipe: Recipe, checkpoints: Checkpoints) -> None:
    start = recipe.draft.init_from
    if start and Path(start).expanduser().resolve().is_relative_to(checkpoints.folder.resolve()):
        raise UserError(
            f"--overwrite would delete {start}, which draft.init_from starts from. Set another output_dir."
        )
    remove_folder(checkpoints.folder.resolve())
    checkpoints.folder.resolve().mkdir()  # it may be the end of a link to another disk
    say(f"Deleted the checkpoints in {checkpoints.folder}.")
