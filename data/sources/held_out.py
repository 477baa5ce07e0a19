"""Which conversations are held out: a share of all of them, and enough of every source for a verdict."""

from collections.abc import Iterable
from enum import IntEnum

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.conversations.grouping import Conversations, Numbers

# Twice what a verdict on a source needs, since an earlier head may have trained on some of them.
MIN_HELD_OUT_CONVERSATIONS = 16
_MIN_SOURCE_CONVERSATIONS = 32  # a quarter of a smaller source would prove nothing
_LARGE_ROWS = 10


class Use(IntEnum):
    """What becomes of a row."""

    TRAIN = 0
    HELD_OUT = 1
    UNUSABLE = 2
    SURPLUS = 3  # replay beyond its share
    IN_EVALUATION_SET = 4
    REPLACED = 5  # held out, in a run that evaluates on data.eval_path
    TRAINED_ON = 6  # held out, with no reply that training lacks
    EVALUATED = 7  # for training, with no reply that the evaluation set lacks
    OVER_BUDGET = 8  # held out, and more than is kept of its conversation
    COPY = 9


def within_share(keys: NDArray[np.uint64], share: float) -> NDArray[np.bool_]:
    return keys.astype(np.float64) / 2.0**64 < share if share < 1 else np.ones(len(keys), bool)


def held_out_conversations(
    conversations: Conversations, share: float, sources: Iterable[Numbers]
) -> NDArray[np.bool_]:
    """For each conversation, return whether it is held out.

    Each of `sources` lists the conversations of a source that must have enough. It gets those with the lowest
    keys, as a larger share would give it, so the choice is the same in every run on that source.
    """
    keys = conversations.keys
    sizes = np.bincount(conversations.of_row, minlength=len(keys))
    # Holding out a conversation that has most of the rows would turn the split upside down.
    may_be_held_out = (sizes < _LARGE_ROWS) | (2 * sizes <= sizes.sum()) | (share >= 0.5)
    held_out = within_share(keys, share) & may_be_held_out
    for listed in sources if share else ():
        candidates = np.unique(listed[may_be_held_out[listed]])
        if len(candidates) >= _MIN_SOURCE_CONVERSATIONS:
            wanted = min(MIN_HELD_OUT_CONVERSATIONS, len(candidates) // 4)
            held_out[candidates[np.argsort(keys[candidates], kind="stable")[:wanted]]] = True
    return held_out
