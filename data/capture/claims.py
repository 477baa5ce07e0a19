"""How processes divide the samples that a store lacks, be they ranks of one run or different runs.

A process claims some samples by listing their keys in a file, and holds a lock beside it while it captures
them. A claim whose lock is free belongs to a process that has died, and its samples are free again.
"""

import math
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from eagle3_mla.data.capture.backends.interface import group_by_tokens
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.locks import is_locked, lock, locks_folder
from eagle3_mla.data.stores.sample_keys import Keys, KeyTable, concat_keys
from eagle3_mla.data.stores.shard_file import remove_partial_files, shard_name
from eagle3_mla.manifest import read_json, write_json

Group = list[np.ndarray]  # shards to write, each as indices among the missing samples
_POLL_SECONDS = 0.05


class Claims:
    """One process's claims on the missing samples.

    `keys`, `lengths` and `splits` describe the distinct samples that `store.index` lacks.
    Each has its `shared` tokens in common with the one before.
    """

    def __init__(
        self,
        store: FeatureStore,
        keys: Keys,
        lengths: np.ndarray,
        splits: np.ndarray,
        shard_tokens: int,
        shared: np.ndarray,
    ) -> None:
        self._shared = shared
        self._store = store
        self._keys = keys
        self._lengths = lengths - self._shared
        self._splits = splits
        self._shard_tokens = shard_tokens
        self._table = KeyTable(keys)
        self._missing = store.index.find(keys) < 0
        self._waiting = np.flatnonzero(self._missing)  # finished samples are cleared from its front
        self._cleaned_up = False

    def groups(
        self, tokens_per_call: int, ranks: int, while_waiting: Callable[[], None] = lambda: None
    ) -> Generator[Group, None, None]:
        """Yield groups of shards to write. A group is this process's until it asks for the next.

        The generator ends only when the store has every sample, whichever process wrote it. While others
        hold all that is missing, it calls `while_waiting` again and again: they may need this process.
        """
        folder = self._store.folder
        share = int(self._lengths.sum()) / ranks
        # Cut this rank's share into groups of equal size, as few as the back end's limit allows.
        goal = share / math.ceil(share / tokens_per_call) if tokens_per_call and share else 0
        while True:
            with ExitStack() as held:
                with lock(folder):
                    self._store.upgrade()
                    claimed, other_claim = self._scan_claims()
                    free = self._first_free(claimed, tokens_per_call + self._shard_tokens)
                    if group := self._take_group(free, goal, tokens_per_call):
                        self._claim(group, held)
                if group:
                    yield group
                    continue
            if other_claim is None:
                return
            while is_locked(other_claim.with_suffix(".lock")):  # until its owner finishes or dies
                while_waiting()
                time.sleep(_POLL_SECONDS)
            with lock(folder):  # probing a lock that is just being removed creates its file again
                if not other_claim.exists():
                    _remove_claim(other_claim)

    def _scan_claims(self) -> tuple[np.ndarray, Path | None]:
        """Return the samples that others have claimed, and a live claim on some that are still missing."""
        store = self._store
        claims = {}
        has_dead = False
        for path in locks_folder(store.folder).glob("claim-*.json"):
            if is_locked(path.with_suffix(".lock")):
                claims[path] = read_json(path)
            else:
                _remove_claim(path)
                has_dead = True
        if has_dead or not self._cleaned_up:
            remove_partial_files(store.folder, {name for shards in claims.values() for name in shards})
            self._cleaned_up = True
        if has_dead:  # it may have finished a shard and not listed it
            store.refresh()
            store.index.file.append(store.index.unlisted)
            self._missing &= store.index.find(self._keys) < 0
        written = concat_keys(shard.keys for shard in store.index.file.read_new_entries())
        self._missing[self._indices_of(written)] = False

        claimed = [np.empty(0, int)]
        other_claim = None
        for path, shards in claims.items():
            claimed.append(
                self._indices_of(concat_keys(np.array(keys, np.uint64) for keys in shards.values()))
            )
            if self._missing[claimed[-1]].any():
                other_claim = path
        return np.concatenate(claimed), other_claim

    def _first_free(self, claimed: np.ndarray, tokens: int) -> np.ndarray:
        """Return the first unclaimed missing samples, with more than `tokens` if there are so many.

        It looks only as far as it must, so a claim takes no longer in a large capture than in a small one.
        """
        count = 64
        while True:
            front = self._waiting[:count]
            missing = front[self._missing[front]]
            free = missing[~np.isin(missing, claimed)]
            if len(front) == len(self._waiting) or self._lengths[free].sum() > tokens:
                self._waiting = self._waiting[len(front) - len(missing) :]
                self._waiting[: len(missing)] = missing
                return free
            count *= 2

    def _indices_of(self, keys: Keys) -> np.ndarray:
        indices = self._table.find(keys)
        return indices[indices >= 0]

    def _take_group(self, free: np.ndarray, goal: float, max_tokens: int) -> Group:
        """Return the first shards of the free samples: about `goal` tokens, and at least one shard."""
        group: Group = []
        tokens = 0
        max_tokens -= int(self._shared[free[:1]].sum())  # the first sample is run whole
        for shard in self._shards(free):
            size = int(self._lengths[shard].sum())
            if group and (tokens >= goal or tokens + size > max_tokens):
                break
            group.append(shard)
            tokens += size
        return group

    def _shards(self, indices: np.ndarray) -> Iterator[np.ndarray]:
        """Yield the samples of each shard. No shard mixes the splits, so that evaluation reads few files."""
        for part in np.split(indices, np.flatnonzero(np.diff(self._splits[indices])) + 1):
            for rows in group_by_tokens(self._lengths[part].tolist(), self._shard_tokens):
                yield part[rows.start : rows.stop]

    def _claim(self, group: Group, held: ExitStack) -> None:
        folder = self._store.folder
        path = locks_folder(folder) / f"claim-{uuid.uuid4().hex}.json"
        held.enter_context(lock(folder, path.stem))
        write_json(path, {shard_name(self._keys[shard]): self._keys[shard].tolist() for shard in group})

        def release() -> None:
            with lock(folder):  # so that a scan never finds half a claim
                _remove_claim(path)

        held.callback(release)


def _remove_claim(claim: Path) -> None:
    claim.unlink(missing_ok=True)
    claim.with_suffix(".lock").unlink(missing_ok=True)
