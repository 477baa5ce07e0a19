"""From a path that a user gives, a store or a run's folder, to one run's samples in a store."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from eagle3_mla.data.stores.features import FEATURES, FeatureStore, RunFeatures, StoredFeatures
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.checksums.checkpoint import trained_tokens
from eagle3_mla.recipe.run_record import find_origin
from eagle3_mla.recipe.schema import RunFolder


def store_folder(path: Path) -> Path:
    """Return the store of the run at `path`, or else `path` itself."""
    origin = find_origin(str(path))
    own = RunFolder(path).features_dir
    if origin and origin.features and (origin.features.exists() or not own.exists()):
        return path if origin.features == path.resolve() else origin.features
    return own if FEATURES.path(own).exists() else path


def open_features(path: Path, heads: Sequence[str] = ()) -> RunFeatures:
    """Return the features of the run at `path`, or of one run in the store at `path`.

    For a store, that is the run of `heads` if it uses the store, or else the run in whose folder the store
    lies, or else the only run that it knows.
    """
    store = FeatureStore(store_folder(path))
    if store.folder != path:
        if not (selection := run_selection(store, run_of(str(path)) or path)):
            raise UserError(f"{path} has no tokens, and {store.folder} does not know it as a run.")
        return store.view(selection)
    owner = store.selections.owner
    return store.view(
        _selection_of_heads(store, heads)
        or (run_selection(store, owner) if owner else None)
        or store.only_selection()
    )


def run_of(head: str) -> Path | None:
    origin = find_origin(head)
    return origin.run if origin else None


def run_selection(store: FeatureStore, run: Path) -> Selection | None:
    """Return the run's samples: from its tokens if those are captured, and else from the store's record."""
    recorded = store.selections.latest().get(run.resolve())
    prepared = prepared_selection(store, run)
    if prepared and (not recorded or StoredFeatures(store, prepared.keys("held_out")).present.all()):
        return prepared
    return recorded


def prepared_selection(store: FeatureStore, run: Path) -> Selection | None:
    with suppress(UserError):
        return store.selection_of(run, TokenStore(RunFolder(run).tokens_dir))
    return None


def trained_selection(store: FeatureStore, run: Path) -> Selection | None:
    """Return what the run's checkpoints were trained on, which `prepare` may have replaced since."""
    for digests in trained_tokens(RunFolder(run).checkpoints_dir)[:1]:
        known = [prepared_selection(store, run), *store.selections.all()]
        return next((each for each in known if each and each.digests == digests), None)
    return run_selection(store, run)


def _selection_of_heads(store: FeatureStore, heads: Sequence[str]) -> Selection | None:
    """Return the selection of the heads' runs that use this store, if they agree."""
    runs = [run for run in map(run_of, heads) if run]
    known = store.selections.latest()
    users = [
        run for run in runs if run.resolve() in known or store_folder(run).resolve() == store.folder.resolve()
    ]
    found = [selection for run in users if (selection := run_selection(store, run))]
    return found[0] if found and all(each.digests == found[0].digests for each in found) else None
