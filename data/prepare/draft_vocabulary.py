"""Choosing the tokens that a head can draft."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from eagle3_mla.data.stores.tokens import Samples
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.tokenizer import Tokenizer

DEFAULT_SIZE = 32000
# A head publishes its vocabulary. A token of fewer conversations than this may be somebody's name or secret.
MIN_CONVERSATIONS = 5
_BLOCK = 1 << 22  # tokens counted at a time
_ALWAYS_KEPT = ("think", "tool", "function", "arg_", "observation", "dsml")


def draft_vocabulary_size(setting: int | str, vocab_size: int) -> int:
    """Return `draft.vocab_size` as a number, at most the size of the target's vocabulary."""
    if isinstance(setting, int):
        return min(setting, vocab_size)
    return vocab_size if setting == "full" else min(DEFAULT_SIZE, vocab_size)


def count_tokens(samples: Samples, vocab_size: int) -> NDArray[np.int64]:
    """Return how often each token is supervised."""
    samples.verify()
    counts = np.zeros(vocab_size, np.int64)
    for start in range(0, len(samples.tokens), _BLOCK):
        tokens = samples.tokens[start : start + _BLOCK]
        _check_ids(tokens, vocab_size)
        counts += np.bincount(tokens[samples.mask[start : start + _BLOCK]], minlength=vocab_size)
    return counts


def count_conversations(samples: Samples, vocab_size: int) -> NDArray[np.int64]:
    """Return how many conversations supervise each token, to choose a vocabulary by.

    A token of only a few conversations counts as unseen. So the choice is the same with it and without it,
    and no conversation can add weight by repeating a token.
    """
    samples.verify()
    tokens = np.asarray(samples.tokens)
    mask = np.asarray(samples.mask)
    _check_ids(tokens, vocab_size)
    ends = np.cumsum(samples.lengths)
    order = np.argsort(samples.conversations, kind="stable")
    counts = np.zeros(vocab_size, np.int64)
    counted_for = np.full(vocab_size, -1)  # the last conversation that had each token
    columns = (samples.conversations, ends - samples.lengths, ends)
    for conversation, start, stop in zip(*(column[order].tolist() for column in columns), strict=True):
        supervised = tokens[start:stop][mask[start:stop]]
        new = supervised[counted_for[supervised] != conversation]
        counts[new] += 1  # once, however often a token is listed
        counted_for[new] = conversation
    counts[counts < MIN_CONVERSATIONS] = 0
    return counts


def _check_ids(tokens: NDArray[np.int32], vocab_size: int) -> None:
    if (highest := tokens.max(initial=0)) >= vocab_size:
        raise UserError(
            f"The data has the token id {highest}, but the target has only {vocab_size} tokens. "
            "Its tokenizer does not belong to it."
        )


def protected_tokens(tokenizer: Tokenizer, stop_tokens: Iterable[int]) -> list[int]:
    """Return the stop, think and tool tokens. The data may hold few, but every such reply needs them."""
    added = {str(token).lower(): index for index, token in tokenizer.added_tokens_decoder.items()}
    markers = [index for text, index in added.items() if any(word in text for word in _ALWAYS_KEPT)]
    return sorted({*stop_tokens, *markers})


def choose_vocabulary(
    counts: NDArray[np.int64], size: int, protected: Iterable[int] = ()
) -> NDArray[np.int64]:
    """Return target ids in ascending order: the protected, the most counted, then the lowest ids.

    `counts` are those of `count_conversations`. A tokenizer's lowest ids are its most common tokens.
    """
    kept = [token for token in protected if token < len(counts)]
    if size < len(kept):
        raise UserError(
            f"draft.vocab_size is {size}, but the target has {len(kept)} stop, think and tool tokens that "
            "must stay. Raise it."
        )
    priority = counts.copy()
    priority[kept] = counts.max() + 1
    return np.sort(np.argsort(-priority, kind="stable")[:size])


def coverage(counts: NDArray[np.int64], vocabulary: NDArray[np.int64]) -> float:
    """Return the share of the counted tokens that lie in the vocabulary."""
    return float(counts[vocabulary].sum() / max(counts.sum(), 1))
