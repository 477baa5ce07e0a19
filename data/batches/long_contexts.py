"""Long contexts, simulated on short samples.

Some conversations of a step get gaps in their positions. The tokens after the gaps also attend to
*distractors*: a few excerpts of the step's other conversations, which stand for all the text that the gaps
leave out. So the head learns to find its own context far back, and to ignore a mass of unrelated keys.

The draws depend on the seed, the step and its samples alone. So neither packing nor the number of ranks
changes the gradient, and a resumed run needs only its step number.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from eagle3_mla.data.features.states import Rows
from eagle3_mla.data.stores.prefixes import common_length, sharing_order
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.config import TargetConfig
from eagle3_mla.recipe import Recipe

MAX_DISTRACTORS = 512  # the most tokens that a step takes from its other conversations
_EXCERPT = 32  # the tokens of one excerpt
_QUOTE = 8  # an excerpt that has this many consecutive tokens of a reply is no distractor
_HASH_FACTORS = np.random.default_rng(0).integers(1 << 63, size=_QUOTE, dtype=np.uint64) | np.uint64(1)


@dataclass(frozen=True)
class Gaps:
    """The gaps of one sample: from the row `cuts[i]` on, its positions are `sizes[i]` greater."""

    cuts: tuple[int, ...] = ()
    sizes: tuple[int, ...] = ()

    def positions(self, rows: int) -> np.ndarray:
        positions = np.arange(rows)
        for cut, size in zip(self.cuts, self.sizes, strict=True):
            positions[cut:] += size
        return positions

    def sees_distractors(self, rows: int) -> np.ndarray:
        """Return whether each row attends to the distractors. Those after the last gap do."""
        return np.arange(rows) >= max(self.cuts, default=rows)

    def common_rows(self, other: "Gaps", rows: int) -> int:
        """Return how many of two samples' first `rows` are sure to have the same positions."""
        return rows if self == other else min(rows, *self.cuts, *other.cuts)


@dataclass(frozen=True)
class Excerpt:
    """Consecutive rows of another conversation, which serve as distractors."""

    rows: Rows
    position: int  # of its first row

    @property
    def positions(self) -> np.ndarray:
        return self.position + np.arange(len(self.rows))


@dataclass(frozen=True)
class Stretch:
    """What one optimizer step simulates. The gaps of a sample that has any add up to `length` positions."""

    length: int = 0
    gaps: Mapping[int, Gaps] = field(default_factory=dict)  # by sample
    excerpts: Sequence[Excerpt] = ()  # in the order of their positions, which lie below `length`

    def gaps_of(self, sample: int) -> Gaps:
        return self.gaps.get(sample, Gaps())

    @property
    def copies(self) -> float:
        """How many tokens of the gaps each distractor stands for."""
        return self.length / sum(len(each.rows) for each in self.excerpts)

    def with_donors(self, samples: Sequence[int]) -> list[int]:
        """Return these samples once each, and those that their distractors come from."""
        donors = [each.rows.sample for each in self.excerpts] if self.gaps.keys() & samples else []
        return list(dict.fromkeys([*samples, *donors]))

    def without(self, skipped: np.ndarray) -> Self:
        """Drop the excerpts of samples that are `skipped`, whose states are not finite."""
        return replace(self, excerpts=[each for each in self.excerpts if not skipped[each.rows.sample]])


NO_STRETCH = Stretch()


def context_limit(recipe: Recipe, target: TargetConfig) -> int:
    """Return the longest context that the head is trained for."""
    limit = recipe.serving.max_model_len or target.max_positions
    if limit > target.max_positions:
        raise UserError(
            f"serving.max_model_len is {limit:,}, but the target's context has only "
            f"{target.max_positions:,} tokens. Lower it, or leave it out to train for the whole context."
        )
    return limit


@dataclass(frozen=True)
class LongContexts:
    """The sampler of each step's `Stretch`.

    It stretches a `share` of the step's conversations, to at most `limit` positions.
    """

    share: float
    limit: int
    seed: int

    @classmethod
    def of(cls, recipe: Recipe, target: TargetConfig) -> Self:
        return cls(recipe.train.long_contexts, context_limit(recipe, target), recipe.seed)

    def draw(self, step: int, samples: Mapping[int, Sample], conversations: np.ndarray) -> Stretch:
        """Draw the gaps and the distractors of one optimizer step.

        `samples` holds the step's samples by their index in the split, and `conversations` holds the number
        of the conversation at every such index.
        """
        room = self.limit - max(len(sample.tokens) for sample in samples.values())
        if room < 1:
            return NO_STRETCH
        # The last three numbers keep this generator apart from the others that the seed and the step start.
        random = np.random.default_rng([self.seed, step, 2, 0, 0])
        shortest = min(MAX_DISTRACTORS, room)
        length = round(shortest * (room / shortest) ** random.random())  # each doubling is equally likely

        groups = _by_conversation(samples, conversations)
        random.shuffle(groups)
        count = math.floor(self.share * len(groups) + random.random())  # rounded at random, so without bias
        count = min(count, max(len(groups) - 1, 1))  # one is left for the excerpts, if the step has several
        if not count:
            return NO_STRETCH

        shared = _rows_shared_with_others(samples, conversations)
        gaps: dict[int, Gaps] = {}
        for group in groups[:count]:  # equal gaps let a conversation's samples go on sharing their history
            requests = [samples[index] for index in group]
            gaps |= dict.fromkeys(group, _draw_gaps(random, requests, shared[group[0]], length))

        replies = [samples[index].tokens[samples[index].mask] for index in gaps]
        quotes = np.concatenate([_quote_hashes(tokens) for tokens in replies])
        donors = sorted(itertools.chain(*groups[count:]), key=lambda index: len(samples[index].tokens))
        chosen = _choose_excerpts(random, {index: shared[index] for index in donors}, samples, quotes, length)
        return Stretch(length, gaps, _place_excerpts(random, chosen, length))


def _by_conversation(samples: Mapping[int, Sample], conversations: np.ndarray) -> list[list[int]]:
    """Return the indices of each conversation's samples."""
    groups = defaultdict(list)
    for index in sorted(samples):
        groups[int(conversations[index])].append(index)
    return list(groups.values())


def _rows_shared_with_others(samples: Mapping[int, Sample], conversations: np.ndarray) -> dict[int, int]:
    """Return, for each sample, the longest prefix that its conversation shares with another one."""
    indices = sorted(samples)
    order, _ = sharing_order(lambda place: samples[indices[place]], len(indices))
    shared = defaultdict[int, int](int)  # by conversation
    for one, other in itertools.pairwise(indices[place] for place in order):
        if conversations[one] != conversations[other]:
            common = common_length(samples[one].tokens, samples[other].tokens)
            for conversation in conversations[[one, other]].tolist():
                shared[conversation] = max(shared[conversation], common)
    return {index: shared[int(conversations[index])] for index in indices}


def _draw_gaps(random: np.random.Generator, requests: Sequence[Sample], first: int, length: int) -> Gaps:
    """Draw two gaps, of `length` positions together, for the `requests` of one conversation.

    The gaps lie from the row `first` on, so that other conversations can share the rows before it. They lie
    no later than the last trained row of a random request, and outside all replies if there is room.
    """
    request = requests[random.choice(len(requests))]
    last = request.label_positions[-1] - 1  # the row of a label lies one position before it
    places = np.arange(max(min(first, last), 1), max(last, 1) + 1)
    outside_replies = places[~np.isin(places, np.concatenate([each.label_positions for each in requests]))]
    places = outside_replies if len(outside_replies) else places
    size = int(random.integers(length + 1))
    return Gaps(tuple(np.sort(random.choice(places, 2)).tolist()), (size, length - size))


def _choose_excerpts(
    random: np.random.Generator,
    donors: Mapping[int, int],
    samples: Mapping[int, Sample],
    quotes: np.ndarray,
    length: int,
) -> list[Rows]:
    """Choose excerpts from the first few `donors`, since a store reads and verifies whole samples.

    `donors` maps a sample's index to its first row that may be taken. No excerpt has an image, or a run of
    tokens whose hash is among the `quotes`.
    """
    wanted = min(MAX_DISTRACTORS, length) // _EXCERPT
    found: list[Rows] = []
    for index, first in donors.items():
        if len(found) >= wanted:
            break
        sample = samples[index]
        # Row t holds token t + 1. A store may have no states after the last label.
        tokens = sample.tokens[1 : sample.label_positions[-1] + 1]
        starts = np.arange(len(tokens) - _EXCERPT, max(first, 1) - 1, -_EXCERPT)
        texts = tokens[starts[:, None] + np.arange(_EXCERPT)]
        usable = (texts >= 0).all(1) & ~np.isin(_quote_hashes(texts), quotes).any(1)
        found += [Rows(index, start, start + _EXCERPT) for start in starts[usable].tolist()]
    return [found[place] for place in random.permutation(len(found))[:wanted]]


def _place_excerpts(random: np.random.Generator, chosen: Sequence[Rows], length: int) -> list[Excerpt]:
    """Give the excerpts random positions below `length`, in order and without overlap."""
    unused = length - _EXCERPT * len(chosen)
    unused_before = np.sort(random.integers(unused + 1, size=len(chosen)))
    return [Excerpt(rows, int(unused_before[place]) + _EXCERPT * place) for place, rows in enumerate(chosen)]


def _quote_hashes(tokens: np.ndarray) -> np.ndarray:
    """Return a hash of every run of `_QUOTE` tokens along the last axis."""
    if tokens.shape[-1] < _QUOTE:
        return np.empty(0, np.uint64)
    return sliding_window_view(tokens.astype(np.uint64), _QUOTE, -1) @ _HASH_FACTORS
