"""The tokens that are captured more than once when each rank captures its own part of a step.

A rank captures whole samples. So a sample that is split between two ranks is captured by both, and the
samples that a step's distractors come from are captured by every rank that simulates a long context.
"""

import numpy as np

from eagle3_mla.data.batches.long_contexts import MAX_DISTRACTORS
from eagle3_mla.data.sampling.traffic import Traffic

_DRAWN_STEPS = 200
_MAX_DRAWN_SAMPLES = 1000  # of one step. With more, the distractors are a negligible part of it


def repeated_share(
    traffic: Traffic | None, mean_length: float, step_tokens: float, ranks: int, long_contexts: float
) -> float:
    """Return the expected tokens that are captured again, as a share of a step's tokens.

    Without the `traffic`, every sample is taken to have the mean length.
    """
    samples = max(step_tokens / mean_length, 1)
    repeated = (ranks - 1) * (_split_length(traffic) if traffic else mean_length)
    if round(samples) > 1:  # a step's only sample has no distractors
        on_each_rank = (samples + ranks - 1) / ranks
        needs_donors = 1 - (1 - long_contexts) ** on_each_rank
        lacks_a_donor = 1 - on_each_rank / samples
        candidates = min(max(round(samples * (1 - long_contexts)), 1), _MAX_DRAWN_SAMPLES)
        repeated += ranks * needs_donors * lacks_a_donor * _donor_tokens(traffic, mean_length, candidates)
    return float(repeated / step_tokens)


def _split_length(traffic: Traffic) -> float:
    """Return the mean length of a sample that is split. Ranks get equal numbers of labels."""
    return traffic.total(traffic.labels * traffic.lengths) / traffic.total(traffic.labels)


def _donor_tokens(traffic: Traffic | None, mean_length: float, candidates: int) -> float:
    """Return the mean tokens of a step's donors: the shortest `candidates` that hold enough distractors."""
    if traffic:
        chances = traffic.weights / traffic.weights.sum()
        drawn = np.random.default_rng(0).choice(len(chances), (_DRAWN_STEPS, candidates), p=chances)
        drawn = np.take_along_axis(drawn, traffic.lengths[drawn].argsort(1), 1)
        lengths = traffic.lengths[drawn]
        usable = lengths - traffic.common[drawn]
    else:
        lengths = np.full((1, candidates), mean_length)
        usable = lengths
    is_donor = usable.cumsum(1) - usable < MAX_DISTRACTORS
    return float(np.where(is_donor, lengths, 0).sum(1).mean())
