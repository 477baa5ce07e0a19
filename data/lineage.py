"""What a head has trained on, in its own run and in the runs of the heads that it started from."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.conversations.exchanges import is_trained, keys_in, prompt_key, stored_replies
from eagle3_mla.data.stores.features import FEATURES, FeatureStore
from eagle3_mla.data.stores.run_samples import store_folder, trained_selection
from eagle3_mla.data.stores.sample_keys import Keys, KeyTable, keys_of, same_tokens
from eagle3_mla.data.stores.selections import Selection
from eagle3_mla.data.stores.shard_file import ShardFile
from eagle3_mla.data.stores.tokens import Sample, TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.checksums.checkpoint import trained_tokens
from eagle3_mla.recipe.run_record import Origin, find_origin
from eagle3_mla.recipe.schema import RunFolder


class Lineage:
    """The `runs` that trained a head and the heads that it started from, as far as they are on record."""

    def __init__(self, head: str) -> None:
        self.runs: dict[Path, Origin] = {}  # the latest first, each with the record that names it
        visited: set[Path] = set()
        name: str | None = head
        while name and (origin := find_origin(name)) and origin.run and origin.run.resolve() not in visited:
            visited.add(origin.run.resolve())
            if not origin.untrained:
                self.runs[origin.run] = origin
            name = origin.inputs.get("draft.init_from")

    def runs_since(self, baseline: "Lineage") -> dict[Path, Origin]:
        """Return the head's own run and the earlier ones that the baseline lacks, even if they are gone."""
        common = {run.resolve() for run in baseline.runs}
        own = next(iter(self.runs), None)
        return {run: origin for run, origin in self.runs.items() if run == own or run.resolve() not in common}

    def selections(self, store: FeatureStore) -> dict[Path, tuple[FeatureStore, Selection]]:
        """Return the samples of each run that this store, or else the run's own, has on record."""
        found = {}
        for run, origin in self.runs.items():
            holder = store
            if origin.tokens and not run.is_dir():  # an export, whose run may have moved
                known = store.selections.all()
                selection = next((each for each in known if each.digests == origin.tokens), None)
            else:
                selection = trained_selection(store, run)
            if not selection and (own := store_folder(run)) != run and FEATURES.path(own).exists():
                holder = FeatureStore(own)
                selection = trained_selection(holder, run)
            if selection:
                found[run] = holder, selection
        return found

    def trained_on(self, store: FeatureStore, keys: Keys) -> NDArray[np.bool_] | None:
        """For each of a store's samples, return whether a run trained on its replies. None if unknown."""
        if not self.runs:
            return None
        replies = {key: stored_replies(sample.tokens, sample.mask) for key, sample in _samples(store, keys)}
        wanted = keys_in(itertools.chain.from_iterable(replies.values()))
        trained_keys: set[int] = set()
        found = []
        for run, (holder, selection) in self.selections(store).items():
            found.append(same_tokens(keys, selection.keys("train")))
            samples = _samples(holder, selection.keys("train"), run, selection.run or run)
            trained_keys |= _keys_among((sample for _, sample in samples), wanted)
        if not found:
            return None
        found.append(
            np.array([is_trained(replies.get(tuple(key), ()), trained_keys) for key in keys.tolist()], bool)
        )
        return np.any(found, axis=0)

    def trained_on_prompts(self, prompts: Sequence[bytes]) -> NDArray[np.bool_] | None:
        """For each prompt of int32 tokens, return whether a run trained on a reply to it.

        The result is None if no run's tokens are available.
        """
        keys = list(map(prompt_key, prompts))
        if not (stores := list(filter(None, map(tokens_of, self.runs)))):
            return None
        trained_keys = _keys_among((sample for tokens in stores for sample in tokens["train"]), set(keys))
        return np.array([key in trained_keys for key in keys], bool)


def tokens_of(run: Path) -> TokenStore | None:
    """Return the tokens that a run trained on, unless they are deleted, damaged or replaced by `prepare`."""
    tokens = _present_tokens(run)
    trained = trained_tokens(RunFolder(run).checkpoints_dir)
    return None if tokens and trained and trained[0] != tokens.digests else tokens


def _present_tokens(run: Path) -> TokenStore | None:
    with suppress(UserError):
        tokens = TokenStore(RunFolder(run).tokens_dir)
        tokens.verify()
        return tokens
    return None


def _keys_among(samples: Iterable[Sample], wanted: set[int]) -> set[int]:
    found: set[int] = set()
    for sample in samples:
        found |= keys_in(stored_replies(sample.tokens, sample.mask)) & wanted
    return found


def _samples(store: FeatureStore, keys: Keys, *runs: Path) -> Iterator[tuple[tuple[int, ...], Sample]]:
    """Yield the samples with these keys, as far as they are in the tokens of a run or in the store's shards.

    Without `runs`, it looks in those that use the store.
    """
    missing = np.unique(keys, axis=0)
    for tokens in filter(None, map(_present_tokens, dict.fromkeys(runs) or store.selections.latest())):
        for samples in tokens.splits.values():
            indices = KeyTable(store.keys_of(samples)).find(missing)
            for key, place in zip(missing[indices >= 0].tolist(), indices[indices >= 0], strict=True):
                yield tuple(key), samples[place]
            if not len(missing := missing[indices < 0]):
                return
    table = KeyTable(missing)
    for shard in store.shards:
        if len(rows := np.flatnonzero(table.find(shard.keys) >= 0)):
            texts = []
            with suppress(UserError):  # a reader of its states reports the damage
                texts = ShardFile(store.folder / shard.file, store.stamps).samples()
            for sample in (texts[row] for row in rows if row < len(texts)):
                yield tuple(keys_of([sample])[0].tolist()), sample
