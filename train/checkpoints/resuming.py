"""Whether the checkpoints in `output_dir` are this run's, and which one it goes on from."""

from dataclasses import asdict, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from eagle3_mla.console import say
from eagle3_mla.data.capture.stage import layers_to_store
from eagle3_mla.data.migrations.checkpoints import migrate_settings, upgrade_checkpoint
from eagle3_mla.data.stores.feature_identity import config_digest, weight_digests
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import starting_checksum
from eagle3_mla.model.storage.checksums.checkpoint import STARTING_HEAD
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.draft import DraftSettings
from eagle3_mla.recipe.loading import source_of
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.staleness import CURRENT, PENDING, Digests, Identity, Status
from eagle3_mla.train.checkpoints.store import Checkpoints, damage, lost_best, read_manifest
from eagle3_mla.train.first_weights.head import head_config, starting_head
from eagle3_mla.train.step.feed import feed_identity

# Settings of `train` that change how a run is computed or watched. All others change what it learns.
FREE_SETTINGS = {
    *("dtype", "pack_tokens", "pack_rows", "recompute", "attention", "compile"),
    *("save_every", "keep_checkpoints", "eval_every", "eval_samples", "export_dtype"),
    *("max_skipped_steps", "tracking"),
}


def run_checkpoints(recipe: Recipe, tokens: TokenStore, target: ModelWeights) -> Checkpoints:
    identity = _identity(recipe, tokens.digests, target)
    return Checkpoints(recipe.checkpoints_dir, asdict(identity), recipe.train.keep_checkpoints)


class EarlierCheckpoints:
    """The checkpoints that a launch finds. Only `settle` changes any."""

    def __init__(self, recipe: Recipe, target: ModelWeights) -> None:
        self.recipe = recipe
        self.target = target
        self.store = Checkpoints(recipe.checkpoints_dir)
        self._damage = {path: damage(path) for path in self.store.all()}
        self._latest = max((path for path, fault in self._damage.items() if not fault), default=None)

    def status(self, tokens: Digests | None) -> Status:
        """Compare the checkpoints with the recipe, and with `tokens` if known. A finished run is current."""
        folder = self.store.folder
        if not self._damage:
            return PENDING
        if self._latest is None:
            listed = "; ".join(f"{path.name}: {fault}" for path, fault in self._damage.items())
            return Status(
                conflict=f"Every checkpoint in {folder} is damaged ({listed}). Restore one from a copy, or "
                "pass --overwrite to train afresh."
            )
        stored = Identity(**read_manifest(self._latest)["meaning"])
        given = replace(self._identity, tokens=tokens)
        defaults = _learning_settings(DraftSettings(), TrainSettings())
        recorded = source_of(self.recipe)[1].schema  # the defaults that the run began with
        defaults |= {key: value for key, value in recorded.items() if key in defaults}
        settings = migrate_settings(stored.settings, defaults, given.settings)
        if STARTING_HEAD in stored.settings and STARTING_HEAD in given.settings:  # it may have been moved
            settings["draft.init_from"] = given.settings["draft.init_from"]
        if not (changes := given.changes_since(replace(stored, settings=settings))):
            return CURRENT if self.finished else PENDING
        return Status(
            conflict=f"The checkpoints in {folder} belong to another run: {'; '.join(changes)}. Undo that "
            "to resume. To go on from their weights, set another output_dir and "
            f"draft.init_from={self._latest}. To delete them and train afresh, pass --overwrite."
        )

    @cached_property
    def _identity(self) -> Identity:
        return _identity(self.recipe, None, self.target)

    @property
    def finished(self) -> bool:
        return self._latest is not None and self.store.progress(self._latest).finished

    def require_deletable(self) -> None:
        start = self.recipe.draft.init_from
        if start and Path(start).expanduser().resolve().is_relative_to(self.store.folder.resolve()):
            raise UserError(
                f"--overwrite would delete {start}, which draft.init_from starts from. "
                "Set another output_dir."
            )

    def settle(self, tokens: Digests, has_head: bool) -> None:
        """Delete them if they conflict, or else quarantine the damaged ones. The rest are this run's.

        Steps after the latest valid one are trained again. An earlier one is lost, which matters if it was
        the best and the run does not yet have its head.
        """
        if self.status(tokens).conflict:
            self.store.delete_all()
            say(f"Deleted the checkpoints in {self.store.folder}.")
            return
        lost = None
        for path, fault in sorted(self._damage.items(), reverse=True):
            if fault:
                is_earlier = self._latest is not None and path < self._latest
                if is_earlier and not has_head and self.store.may_be_best(path):
                    lost = lost_best(path, fault)
                self.store.quarantine(path, fault)
        if lost:
            raise lost
        if not self.finished:
            for path in self.store.all():
                upgrade_checkpoint(path)


def _identity(recipe: Recipe, tokens: Digests | None, target: ModelWeights) -> Identity:
    """Return what the run's checkpoints are made from.

    The features are identified by what they are made from, so that no capture is needed to compare.
    """
    settings: dict[str, Any] = {
        "seed": recipe.seed,
        "target.dtype": recipe.target.dtype,
        "target.latent_norm_eps": recipe.target.latent_norm_eps,
        "target.aux_state": target.config.aux_state,
        "capture.dtype": recipe.capture.dtype,
        "capture.fp8_aux": recipe.capture.fp8_aux,
    }
    settings |= _learning_settings(recipe.draft, recipe.train) | feed_identity(recipe)
    if checksum := starting_checksum(starting_head(recipe.draft), target):
        settings[STARTING_HEAD] = checksum
    # Layers that the head does not read take room, and so shorten the windows.
    if recipe.capture.windows_shape_batches:
        read = head_config(recipe, target).aux_layers
        if len(stored := layers_to_store(recipe, target, read)) > len(read):
            settings["the count of stored aux layers"] = len(stored)
    return Identity(settings, tokens, config_digest(target), weight_digests(target))


def _learning_settings(draft: DraftSettings, train: TrainSettings) -> dict[str, Any]:
    sections = {
        "draft": draft.model_dump(mode="json"),
        "train": train.model_dump(mode="json", exclude=FREE_SETTINGS),
    }
    return {f"{name}.{key}": value for name, section in sections.items() for key, value in section.items()}
