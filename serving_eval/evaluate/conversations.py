"""Which samples of an evaluation belong to one conversation, and so are not independent."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from eagle3_mla.data.stores.tokens import Sample

Prompt = bytes  # the token ids before a reply


def prompt_of(ids: ArrayLike) -> Prompt:
    return np.asarray(ids, np.int32).tobytes()


def prompts_in(sample: Sample) -> list[Prompt]:
    starts = np.flatnonzero(sample.mask[1:] & ~sample.mask[:-1]) + 1
    return [prompt_of(sample.tokens[:start]) for start in starts]


def conversations(evaluated: Sequence[Sequence[Prompt]], known: Sequence[int] = ()) -> list[int]:
    """Number the conversations. Two samples share one if one's first prompt begins with the other's.

    They also share one if they have the same number in `known`. `prepare` finds such conversations where no
    prompt continues another, as in a log with a sliding history, or with the time in its system prompt.
    """
    numbers = list(range(len(evaluated)))
    opening = None
    number = 0
    for prompt, index in sorted((prompts[0], index) for index, prompts in enumerate(evaluated) if prompts):
        if opening is None or not prompt.startswith(opening):
            opening = prompt
            number = index
        numbers[index] = number

    def root(index: int) -> int:
        while numbers[index] != index:
            numbers[index] = numbers[numbers[index]]
            index = numbers[index]
        return index

    first_samples: dict[int, int] = {}
    for index, conversation in enumerate(known):
        joined = root(first_samples.setdefault(conversation, index))
        numbers[root(index)] = joined
    return list(map(root, range(len(numbers))))
