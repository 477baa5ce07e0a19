"""From a path that a user gives, a store or a run's folder, to one run's samples in a store."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from eagle3_mla.data.conversations.exchanges import is_trained, keys_in, prompt_key, stored_replies
from eagle3_mla.data.stores.features import FEATURES, FeatureStore, StoredFeatures
from eagle3_mla.data.stores.sample_keys import Keys, KeyTable, keys_of, same_tokens
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.tokens import Sample, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json
from eagle3_mla.recipe.run_record import find_origin, runs_behind
from eagle3_mla.recipe.schema import RunFolder


def store_folder(path: Path) -> Path:
    """The store of the run at `path`, or else `path` itself."""
    origin, own = find_origin(str(path)), RunFolder(path).features_dir
    if origin and origin.features and (origin.features.exists() or not own.exists()):
        return path if origin.features == path.resolve() else origin.features
    return own if FEATURES.path(own).exists() else path


def open_features(path: Path, heads: Sequence[str] = ()) -> tuple[FeatureStore, Selection]:
    """The store at `path` or of the run there, with a run's splits selected.

    For a store, that is the run of `heads` if it uses the store, or else the run in whose folder the store
    lies, or else the only run that it knows.
    """
    store = FeatureStore(store_folder(path))
    if store.folder != path:
        if not (selection := run_selection(store, run_of(str(path)) or path)):
            raise UserError(f"{path} has no tokens, and {store.folder} does not know it as a run.")
    else:
        owner = store.selections.owner
        selection = (
            _selection_of_heads(store, heads)
            or (run_selection(store, owner) if owner else None)
            or store.only_selection()
        )
    store.select(selection)
    return store, selection


def run_of(head: str) -> Path | None:
    origin = find_origin(head)
    return origin.run if origin else None


def run_selection(store: FeatureStore, run: Path) -> Selection | None:
    """By the run's tokens. If those are gone, or newer than its last capture, by the store's record."""
    recorded, prepared = store.selections.latest().get(run.resolve()), prepared_selection(store, run)
    if prepared and (not recorded or StoredFeatures(store, prepared.keys("held_out")).present.all()):
        return prepared
    return recorded


def prepared_selection(store: FeatureStore, run: Path) -> Selection | None:
    with suppress(UserError):
        return store.selection_of(run, TokenStore(RunFolder(run).tokens_dir))
    return None


def trained_selection(store: FeatureStore, run: Path) -> Selection | None:
    """What the run's checkpoints were trained on, which `prepare` may have replaced since."""
    for manifest in sorted(RunFolder(run).checkpoints_dir.glob("step-*/manifest.json"), reverse=True):
        with suppress(UserError, KeyError, TypeError):
            digests = read_json(manifest)["meaning"]["tokens"]
            known = [prepared_selection(store, run), *store.selections.all()]
            return next((each for each in known if each and each.digests == digests), None)
    return run_selection(store, run)


def trained_on(store: FeatureStore, head: str, keys: Keys) -> NDArray[np.bool_] | None:
    """For each key, return whether `head` or a head that it started from trained on that sample's replies.

    The result is None if nothing is known of their runs.
    """
    if not (runs := list(runs_behind(head))):
        return None
    replies = {key: stored_replies(sample.tokens, sample.mask) for key, sample in _samples(store, keys)}
    wanted = keys_in(itertools.chain.from_iterable(replies.values()))
    trained_keys: set[int] = set()
    found = []
    for run in runs:
        holder = store
        selection = trained_selection(store, run)
        if not selection and (own := store_folder(run)) != run and FEATURES.path(own).exists():
            holder = FeatureStore(own)
            selection = trained_selection(holder, run)
        if selection:
            found.append(same_tokens(keys, selection.keys("train")))
            samples = _samples(holder, selection.keys("train"), run)
            trained_keys |= _keys_among((sample for _, sample in samples), wanted)
    if not found:
        return None
    found.append(
        np.array([is_trained(replies.get(tuple(key), ()), trained_keys) for key in keys.tolist()], bool)
    )
    return np.any(found, axis=0)


def trained_on_prompts(head: str, prompts: Sequence[bytes]) -> NDArray[np.bool_] | None:
    """For each prompt of int32 tokens, return whether `head` or its start trained on a reply to it.

    The result is None if the tokens of no such run are at hand.
    """
    keys = list(map(prompt_key, prompts))
    if not (stores := list(_token_stores(runs_behind(head)))):
        return None
    trained_keys = _keys_among((sample for tokens in stores for sample in tokens["train"]), set(keys))
    return np.array([key in trained_keys for key in keys], bool)


def _keys_among(samples: Iterable[Sample], wanted: set[int]) -> set[int]:
    found: set[int] = set()
    for sample in samples:
        found |= keys_in(stored_replies(sample.tokens, sample.mask)) & wanted
    return found


def _token_stores(runs: Iterable[Path]) -> Iterator[TokenStore]:
    for run in runs:
        with suppress(UserError):  # they may have been deleted
            tokens = TokenStore(RunFolder(run).tokens_dir)
            tokens.verify()
            yield tokens


def _samples(store: FeatureStore, keys: Keys, *runs: Path) -> Iterator[tuple[tuple[int, ...], Sample]]:
    """Yield the samples with these keys, as far as they are in the tokens of a run or in the store's shards.

    Without `runs`, it looks in those that use the store.
    """
    missing = np.unique(keys, axis=0)
    for tokens in _token_stores(runs or store.selections.latest()):
        for samples in tokens.splits.values():
            places = KeyTable(store.keys_of(samples)).find(missing)
            for key, place in zip(missing[places >= 0].tolist(), places[places >= 0], strict=True):
                yield tuple(key), samples[place]
            if not len(missing := missing[places < 0]):
                return
    table = KeyTable(missing)
    for shard in store.shards:
        if len(rows := np.flatnonzero(table.find(shard.keys) >= 0)):
            texts = _shard_texts(store.folder / shard.file)
            for sample in (texts[row] for row in rows if row < len(texts)):
                yield tuple(keys_of([sample])[0].tolist()), sample


def _shard_texts(path: Path) -> list[Sample]:
    """Return a shard's samples without reading their states. A reader of the states reports damage."""
    with suppress(SafetensorError, OSError), safe_open(path, "np") as file:
        ends = np.cumsum(file.get_tensor("lengths"))[:-1]
        return list(
            map(Sample, np.split(file.get_tensor("tokens"), ends), np.split(file.get_tensor("mask"), ends))
        )
    return []


def _selection_of_heads(store: FeatureStore, heads: Sequence[str]) -> Selection | None:
    """That of the heads' runs which use this store, if they agree."""
    runs = [run for run in map(run_of, heads) if run]
    known = store.selections.latest()
    users = [
        run for run in runs if run.resolve() in known or store_folder(run).resolve() == store.folder.resolve()
    ]
    found = [selection for run in users if (selection := run_selection(store, run))]
    return found[0] if found and all(each.digests == found[0].digests for each in found) else None
