"""Parts of a token store's training split, each of whole conversations and each inside the next."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import get_args

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.conversations.grouping import Numbers, factorize
from eagle3_mla.data.prepare.splitting import sums_before
from eagle3_mla.data.stores.tokens import SPLITS, Label, Split, TokenStore, write_tokens


@dataclass(frozen=True)
class Pool:
    """The tokens that parts are taken from: all of a recipe's, or as many as have been regenerated."""

    tokens: TokenStore
    seed: int
    # For each split and source, how many of the recipe's rows one of these stands for.
    scales: Mapping[Split, NDArray[np.float64]]

    @classmethod
    def whole(cls, tokens: TokenStore, seed: int) -> "Pool":
        return cls(tokens, seed, dict.fromkeys(SPLITS, np.ones(len(tokens.source_names))))

    @property
    def whole_labels(self) -> float:
        """The supervised tokens that the recipe trains on."""
        samples = self.tokens["train"]
        return float(samples.labels @ self.scales["train"][samples.sources])

    def labels_of(self, part: Numbers) -> int:
        return int(self.tokens["train"].labels[part].sum())

    def part(self, labels: float) -> Numbers:
        """Return the training samples of the first conversations that have this many supervised tokens.

        It has at least one conversation, and at most all.
        """
        places, ends = self._order
        return np.flatnonzero(places <= np.searchsorted(ends, labels))

    @cached_property
    def _order(self) -> tuple[Numbers, Numbers]:
        """The place of each sample's conversation in a random order, and the labels up to each place.

        The sources are spread evenly over the order, so that every part has the recipe's mix.
        """
        samples = self.tokens["train"]
        numbers = factorize(samples.conversations)
        numbers = np.random.default_rng(self.seed).permutation(numbers.max() + 1)[numbers]
        labels = np.bincount(numbers, samples.labels).astype(np.int64)
        sources = samples.sources[np.unique(numbers, return_index=True)[1]]
        middles = sums_before(sources, labels) + labels / 2
        order = np.argsort(middles / np.maximum(np.bincount(sources, labels), 1)[sources], kind="stable")
        return np.argsort(order)[numbers], np.cumsum(labels[order])

    def write(self, folder: Path, chosen: Mapping[Split, Numbers]) -> TokenStore:
        """Write a token store of the chosen samples."""
        tokens = self.tokens
        with write_tokens(folder) as writer:
            writer.source_names = tokens.source_names
            for split, indices in chosen.items():
                samples = tokens[split]
                for index in indices.tolist():
                    writer.add(split, samples[index], samples.sources[index])
                writer.record_conversations(split, samples.conversations[indices])
                for label in get_args(Label):
                    names = tokens.details.get(label, [])
                    writer.record_names(split, label, names, samples.name_ids(label)[indices])
        return TokenStore(folder)
