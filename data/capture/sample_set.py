"""The samples that a capture is asked for."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from eagle3_mla.data.capture.backends.interface import group_by_tokens
from eagle3_mla.data.features.size import FeatureSize
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.prefixes import shared_images, sharing_order
from eagle3_mla.data.stores.sample_keys import Keys, KeyTable, concat_keys, keys_of
from eagle3_mla.data.stores.tokens import SPLITS, Sample, Samples, Split
from eagle3_mla.model.target.config import TargetConfig


@dataclass(frozen=True)
class SampleSet:
    """Some samples of a token store. Each array has an entry for each of them."""

    source: Mapping[Split, Samples]
    splits: np.ndarray  # indices into `SPLITS`
    indices: np.ndarray  # within the split
    keys: Keys
    lengths: np.ndarray
    labels: np.ndarray
    shared: np.ndarray  # the first tokens that are those of the sample before; see `in_sharing_order`

    @classmethod
    def of(cls, store: FeatureStore | None, source: Mapping[Split, Samples]) -> "SampleSet":
        parts = source.values()
        return cls(
            source,
            np.repeat([SPLITS.index(split) for split in source], [len(part) for part in parts]),
            np.concatenate([np.arange(len(part)) for part in parts]),
            concat_keys(store.keys_of(part) if store else keys_of(part) for part in parts),
            np.concatenate([part.lengths for part in parts]),
            np.concatenate([part.labels for part in parts]),
            np.zeros(sum(map(len, parts)), np.int64),
        )

    @classmethod
    def of_indices(cls, split: Split, samples: Samples, keys: Keys, indices: np.ndarray) -> "SampleSet":
        """Return some samples of one split. `keys` are those of all its samples."""
        splits = np.full(len(indices), SPLITS.index(split))
        columns = (keys[indices], samples.lengths[indices], samples.labels[indices])
        return cls({split: samples}, splits, indices, *columns, np.zeros(len(indices), np.int64))

    def __len__(self) -> int:
        return len(self.keys)

    def __getitem__(self, index: int) -> Sample:
        return self.source[SPLITS[self.splits[index]]][self.indices[index]]

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    def subset(self, chosen: np.ndarray) -> "SampleSet":
        columns = (self.splits, self.indices, self.keys, self.lengths, self.labels, self.shared)
        return SampleSet(self.source, *(column[chosen] for column in columns))

    def in_sharing_order(self, config: TargetConfig) -> "SampleSet":
        """Return the samples in sharing order within each split, since no shard mixes the splits."""
        if not config.shares_prefixes:
            return self
        places = []
        shared = []
        for split in range(len(SPLITS)):
            part = self.subset(members := np.flatnonzero(self.splits == split))
            order, lengths = sharing_order(part.__getitem__, len(part))
            places.append(members[order])
            shared.append(lengths)
        return replace(self.subset(np.concatenate(places)), shared=np.concatenate(shared))

    def tokens_saved(self, shard_tokens: int) -> int:
        """Return the tokens that sharing saves.

        A shard's first sample saves none, since a shard must be readable alone.
        """
        return int(self._stored_prefixes(shard_tokens).sum())

    def _stored_prefixes(self, shard_tokens: int) -> np.ndarray:
        """Return `shared` as it will be in the shards."""
        shared = self.shared.copy()
        if shared.any():
            shared[
                [shard.start for shard in group_by_tokens((self.lengths - shared).tolist(), shard_tokens)]
            ] = 0
        return shared

    def stored_bytes(self, size: FeatureSize, shard_tokens: int) -> float:
        shared = self._stored_prefixes(shard_tokens)
        vectors = 0
        for split, samples in self.source.items():
            members = self.splits == SPLITS.index(split)
            indices = self.indices[members]
            vectors += int(
                (samples.image_tokens[indices] - shared_images(samples, indices, shared[members])).sum()
            )
        return size.total(self.tokens, int(self.labels.sum()), int(shared.sum()), vectors)

    def distinct(self) -> "SampleSet":
        return self.subset(KeyTable(self.keys).find(self.keys) == np.arange(len(self)))

    def missing_from(self, store: FeatureStore) -> "SampleSet":
        """Return the samples that the store lacks. A sample that comes twice is listed once."""
        return self.subset(store.index.find(self.keys) < 0).distinct()
