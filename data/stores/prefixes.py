"""Which samples begin alike. The states of their common prefix are computed and stored once.

In *sharing order* a sample has more in common with the one before it than with any earlier one. So one number
for each sample says all that it shares, and only the latest sample has to be remembered.
"""

import functools
import itertools
from collections.abc import Callable, Iterable

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from eagle3_mla.data.stores.tokens import Sample, Samples
from eagle3_mla.model.vision.image import image_positions

MIN_SHARED_TOKENS = 128  # a shorter prefix, such as a template's header, is not worth its bookkeeping
_BLOCK = 64  # samples are sorted by a hash of each block of this many tokens
_HASH_FACTORS = np.random.default_rng(0).integers(1 << 32, size=_BLOCK, dtype=np.uint32) | 1


def common_length(one: NDArray[np.int32], other: NDArray[np.int32]) -> int:
    """Return the length of two sequences' common prefix, or 0 if it is too short to share."""
    length = min(len(one), len(other))
    differ = one[:length] != other[:length]
    length = int(differ.argmax()) if differ.any() else length
    return length if length >= MIN_SHARED_TOKENS else 0


def shared_lengths(samples: Iterable[Sample]) -> list[int]:
    """Return how many first tokens each sample shares with the one before.

    Supervised tokens are always its own.
    A sample lends nothing after its last label, where recorded states are zeros.
    """
    shared = []
    before = np.empty(0, np.int32)
    for sample in samples:
        shared.append(common_length(before, sample.tokens[: sample.mask.argmax()]))
        before = sample.tokens[: sample.label_positions.max(initial=0) + 1]
    return shared


def shared_images(
    samples: Samples, indices: NDArray[np.int64], shared: NDArray[np.int64]
) -> NDArray[np.int64]:
    """Return the image positions among the first `shared` tokens of these samples. No text is read."""
    counts = np.zeros(len(indices), np.int64)
    for place in np.flatnonzero((shared > 0) & (samples.image_tokens[indices] > 0)):
        counts[place] = image_positions(samples[indices[place]].tokens[: shared[place]])
    return counts


def sharing_order(
    sample_at: Callable[[int], Sample], count: int
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the indices up to `count` in sharing order, and their `shared_lengths`.

    Samples that share nothing keep their order.
    """
    starts = (
        xxh3_64_intdigest(sample_at(index).tokens[:MIN_SHARED_TOKENS].tobytes()) for index in range(count)
    )
    _, firsts, group, sizes = np.unique(
        np.fromiter(starts, np.uint64, count), return_index=True, return_inverse=True, return_counts=True
    )
    order = np.argsort(firsts[group], kind="stable")
    shared = np.zeros(count, np.int64)
    bounds = np.cumsum([0, *sizes[np.argsort(firsts)]]).tolist()
    for start, stop in itertools.pairwise(bounds):
        if stop - start > 1:
            related = sorted(order[start:stop].tolist(), key=lambda index: _sort_key(sample_at(index)))
            order[start:stop] = related
            shared[start:stop] = shared_lengths(map(sample_at, related))
    return (order, shared) if shared.any() else (np.arange(count), shared)


def _sort_key(sample: Sample) -> bytes:
    """Return a sort key of a 64th of the tokens' size, so that the keys of a whole data set fit in memory."""
    blocks = sample.tokens[: len(sample.tokens) // _BLOCK * _BLOCK].reshape(-1, _BLOCK)
    return (blocks.astype(np.uint32) @ _HASH_FACTORS).tobytes()


@functools.lru_cache(2)
def sharing_of_split(samples: Samples) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    return sharing_order(samples.__getitem__, len(samples))
