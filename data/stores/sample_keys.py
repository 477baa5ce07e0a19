"""The keys by which samples are found, whatever run, split or place they have."""

import itertools
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from eagle3_mla.data.stores.tokens import Sample

# [samples, 2]: a hash of the tokens, and one of the tokens with the mask, which decides the labels.
Keys = NDArray[np.uint64]
ANY_MASK = 0  # in place of the second hash, for a skipped sample whose mask is not known


def keys_of(samples: Iterable[Sample]) -> Keys:
    return np.fromiter(itertools.chain.from_iterable(map(_key, samples)), np.uint64).reshape(-1, 2)


def concat_keys(keys: Iterable[Keys]) -> Keys:
    return np.concatenate([np.empty((0, 2), np.uint64), *keys])


def same_tokens(keys: Keys, others: Keys) -> NDArray[np.bool_]:
    """Return, for each of `keys`, whether one of `others` has its tokens."""
    return np.isin(keys[:, 0], others[:, 0])


def _key(sample: Sample) -> tuple[int, int]:
    tokens = sample.tokens.astype("<i4", copy=False).tobytes()
    return xxh3_64_intdigest(tokens), xxh3_64_intdigest(tokens + sample.mask.tobytes())


class KeyTable:
    """A table that looks up many keys at once, by binary search on the hash of the tokens."""

    def __init__(self, keys: Keys) -> None:
        self._order = np.argsort(keys[:, 0], kind="stable")
        self._tokens = keys[self._order, 0]
        self._masks = keys[self._order, 1]

    def find(self, keys: Keys) -> NDArray[np.int64]:
        """Return the index of each key's first occurrence in the table, or -1."""
        found = np.full(len(keys), -1)
        pending = np.argsort(keys[:, 0])  # searching in order is several times faster
        at = np.searchsorted(self._tokens, keys[pending, 0])
        while len(pending):  # a further round for samples whose tokens are there with another mask
            inside = at < len(self._tokens)
            pending = pending[inside]
            at = at[inside]
            same = self._tokens[at] == keys[pending, 0]
            pending = pending[same]
            at = at[same]
            hit = (self._masks[at] == keys[pending, 1]) | (self._masks[at] == ANY_MASK)
            found[pending[hit]] = self._order[at[hit]]
            pending = pending[~hit]
            at = at[~hit] + 1
        return found
