"""Whether stored replies can be the target's own, which an acceptance length on stored text assumes.

A token's excess is its negative log-likelihood under the target, less the mean for a token that the target
samples there. At temperature 1 that mean is the entropy. The target's own text has a mean excess of 0 at the
temperature that it was written at, and less at any higher one, or if top-p cut the tail.

These mean excesses, in nats, set the margin. The target is SmolLM2-135M, and the standard errors are at most
0.12. A request that names no temperature is judged at 1.

    Replies                                           At their temperature    At 1
    The target's own, greedy                          0.00 to 0.03            -0.75 to -0.70
    Its own, sampled at 0.3, 0.6, 1 and 1.3           -0.11 to 0.01
    Its own at 0, 0.3 and 1, read by INT4 weights     -0.01 to 0.22
    Its greedy ones, read by SmolLM2-360M             0.29                    -0.38
    Scripted from templates, and logged at 0.3        1.23 to 1.68            0.13 to 0.39

On the scripted replies, a head's estimate was 2.77, and decoding gave 1.16. For the 360M, the two were within
0.05. Passing proves nothing: so small a target might have sampled the scripted replies at temperature 1.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np
import torch

from eagle3_mla.data.features.sample import Features, FeatureSource
from eagle3_mla.model.kernels.linear import linear
from eagle3_mla.model.ttt.teacher import Teacher

_MARGIN = 0.5  # nats a token
_STANDARD_ERRORS = 3
_MAX_EXCESS = 8  # so that a few tokens that a template or a grammar forced cannot decide
_SAMPLES = 64  # of each source
_LABELS = 64  # of each sample: 42 MB of logits at Kimi's vocabulary size
_GREEDY = 1e-3  # stands for the temperature 0


def foreign_sources(
    teacher: Teacher, features: FeatureSource, sources: Mapping[int, str], temperature: float
) -> list[str]:
    """Return the sources whose replies the target did not write at `temperature` or below.

    `sources` gives the data source of each sample to judge.
    """
    samples = defaultdict(list)
    for index, source in sources.items():
        samples[source].append(index)
    return [name for name in sorted(samples) if _is_foreign(teacher, features, samples[name], temperature)]


def _is_foreign(
    teacher: Teacher, features: FeatureSource, samples: Sequence[int], temperature: float
) -> bool:
    excesses = []
    weights = []  # a measured label stands for this many, since acceptance counts every label
    for place in _spread(len(samples), _SAMPLES):
        item = features[samples[place]]
        if len(item.final):
            found = _excess(teacher, item, temperature)
            excesses.append(found)
            weights.append(np.full(len(found), len(item.final) / len(found)))
    if not excesses:
        return False
    excess = np.concatenate(excesses).clip(max=_MAX_EXCESS)
    shares = np.concatenate(weights) / sum(map(np.sum, weights))
    mean = shares @ excess
    error = np.linalg.norm(shares * (excess - mean))  # in the target's own text, excesses are uncorrelated
    return bool(mean > max(_MARGIN, _STANDARD_ERRORS * error))


@torch.no_grad()
def _excess(teacher: Teacher, item: Features, temperature: float) -> np.ndarray:
    """Return the excess at some of the sample's labels."""
    rows = _spread(len(item.final), _LABELS)
    final = item.final[rows].to(teacher.inside)
    text = torch.from_numpy(item.sample.tokens[item.sample.label_positions[rows] + 1]).to(final.device).long()
    logits = final.new_empty(len(final), len(teacher.inside) + len(teacher.outside), dtype=torch.float32)
    for ids, table in teacher.parts():
        logits[:, ids] = linear(final, table).float()
    expected = ((logits / max(temperature, _GREEDY)).softmax(-1) * logits).sum(-1)
    return (expected - logits.gather(-1, text[:, None])[:, 0]).cpu().numpy()


def _spread(count: int, most: int) -> np.ndarray:
    """Return at most `most` evenly spread indices below `count`."""
    taken = min(count, most)
    return (2 * np.arange(taken) + 1) * count // (2 * taken)
