"""Whether a feature store is a recipe's, and whether `--overwrite` may replace it. Nothing here writes."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from eagle3_mla.data.capture.backends.interface import Job
from eagle3_mla.data.capture.checks import Inspector
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FEATURES, FeatureStore
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.machine import rank_device
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.schema import RunFolder
from eagle3_mla.staleness import CURRENT, PENDING, Status


def features_status(
    recipe: Recipe, target: ModelWeights, aux_layers: Sequence[int], has_images: bool = False
) -> Status:
    """Compare the store with the recipe. One that only lacks samples is current, since it grows.

    A conflict on a store that other runs use is refused here, because no option may settle it.
    The vision tower counts only for a run that `has_images`.
    """
    folder = recipe.features_dir
    has_shards = any(folder.glob("*.safetensors"))
    if not (FEATURES.path(folder).exists() or (has_shards and FEATURES.is_lost(folder))):
        if has_shards:
            raise UserError(
                f"{folder} holds safetensors files but no feature store. Choose another capture.dir."
            )
        return PENDING
    store = FeatureStore(folder)
    changes = settings_changes(store.settings, recipe, target, aux_layers)
    if has_images and target.tower and store.tower_weights and store.has_other_tower(target.tower.digests()):
        changes.append("the weights of the vision tower differ")
    if changes:
        problem = f"The features in {folder} were made with other settings: {'; '.join(changes)}."
        both = sorted({*store.settings.aux_layers, *aux_layers})
        advice = ""
        if (
            both not in (list(aux_layers), list(store.settings.aux_layers))
            and both[-1] < target.config.layers
        ):
            advice = f" With 'capture.aux_layers={both}', new features would serve heads of both kinds."
        _require_unshared(store, recipe, problem, advice)
        if not has_shards and not any(folder.glob("window-*")):  # as after a capture that failed at once
            return PENDING
        return Status(
            conflict=f"{problem} Set output_dir or capture.dir to another folder, or pass --overwrite to "
            f"replace them.{advice}"
        )
    if refusal := Inspector(Job(recipe, target, store.settings, rank_device())).recorded_refusal():
        _require_unshared(store, recipe, refusal)
        return Status(conflict=f"{refusal} Otherwise pass --overwrite to capture again.")
    return CURRENT


def settings_changes(
    stored: FeatureSettings,
    recipe: Recipe,
    target: ModelWeights,
    aux_layers: Sequence[int],
    compare_weights: bool = True,
) -> list[str]:
    """Return a phrase for each setting in which the recipe differs from a store."""
    weights = None if compare_weights else stored.target_weights
    requested = FeatureSettings.of(recipe, target, aux_layers, rank_device(), weights)
    return requested.identity(recipe).changes_since(stored.identity(recipe))


def _require_unshared(store: FeatureStore, recipe: Recipe, problem: str, advice: str = "") -> None:
    if damaged := store.selections.damaged():
        raise UserError(
            f"{problem} {damaged[0]} is damaged, and may name another run that uses them, so --overwrite "
            f"does not replace them. Set capture.dir to another folder.{advice} If no other run uses them, "
            f"`eagle3-mla verify {store.folder} --repair` deletes that file."
        )
    runs = (_other_run(store, selection, recipe) for selection in store.current_selections())
    if others := sorted(set(filter(None, runs))):
        raise UserError(
            f"{problem} They are also the features of {', '.join(others)}, so --overwrite does not replace "
            f"them. Set capture.dir to another folder.{advice} If the other runs are gone for good, "
            f"`eagle3-mla store prune {store.folder} --keep RUN` leaves the store to one run."
        )


def _other_run(store: FeatureStore, selection: Selection, recipe: Recipe) -> str | None:
    """Name the run of a selection, unless it is the recipe's or does not use this store.

    A run whose folder is absent still counts: it may have moved, or be on another machine.
    """
    run = recipe.run_dir.resolve()
    owner = store.selections.owner
    if selection.run is None:
        if owner and (owner == run or RunFolder(owner).tokens_dir.exists()):
            return None if owner == run else str(owner)
        with suppress(UserError):
            if TokenStore(recipe.tokens_dir).digests == selection.digests:
                return None
        return "the run that made the store"
    if selection.run in (run, recipe.pilot_dir.resolve()):  # a pilot's features are its run's
        return None
    if owner == run and _uses_the_original(selection.run, store.folder):
        return None
    return str(selection.run)


def _uses_the_original(run: Path, copy: Path) -> bool:
    """Return whether `run` is on record with a third run's own store, of which this is a copy or a move."""
    with suppress(UserError):
        origin = find_origin(str(run))
        if origin and origin.features:
            used = origin.features.resolve()
            return used == RunFolder(used.parent).features_dir and used.parent not in (
                run,
                copy.resolve().parent,
            )
    return False
