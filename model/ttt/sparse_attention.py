"""The attention of a TTT step in an MTP layer with an indexer, once a sample is longer than its `top_k`.

A row's candidates are the keys that `attention.py` lets it see, and it attends to the `top_k` of them that
the indexer scores best. That choice is a mask [rows, columns]: a row's columns count from its sample's
start, and the last ones stand for its own keys of the later steps. Distractors have a mask of their own. A
distractor takes as many of the `top_k` places as it has copies.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from eagle3_mla.model.kernels.attention import SCORES_AT_ONCE, KeySet
from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import (
    TRITON,
    Operation,
    RandomInputs,
    Trial,
    in_triton,
    with_gradients,
)
from eagle3_mla.model.kernels.mergeable_attention import favor_own_keys
from eagle3_mla.model.layers.sparse_mla import SparseMLA, index_scores
from eagle3_mla.model.ttt.attention import DistractorKeys, Keys, Viewers, key_ranges
from eagle3_mla.model.ttt.pack import RowRange


def exceeds_top_k(
    top_k: int, ranges: Sequence[RowRange], own: Sequence[Keys], distractors: DistractorKeys | None
) -> bool:
    """Return whether some row may have more than `top_k` candidates. If not, dense attention is the same."""
    distractor_places = len(distractors.seen.keys) * distractors.copies if distractors else 0
    return _longest(ranges) + len(own) + distractor_places > top_k


def sparse_ttt_attention(
    attention: SparseMLA,
    ranges: Sequence[RowRange],
    queries: Tensor,
    index_queries: tuple[Tensor, Tensor],
    step_zero_keys: Keys,
    own: Sequence[Keys],
    distractors: DistractorKeys | None,
    setting: str,
) -> Tensor:
    """Attend to the selected keys.

    `index_queries` holds the indexer's queries and their weights. `setting` is `train.attention`.
    """
    heads = attention.shape.heads
    key = attention.shape.key_width
    value = attention.shape.value_width
    version = SPARSE_TTT_ATTENTION.plain
    if setting == "auto":
        version = choose(SPARSE_TTT_ATTENTION, queries, heads=heads, key=key, value=value)
    later = [tensor for step in own for tensor in (step.keys, step.values)]
    with torch.autocast(queries.device.type, enabled=False):
        selected, further = _selected(
            attention.index.top_k, ranges, *index_queries, step_zero_keys, own, distractors
        )
        keys = step_zero_keys.keys[..., :key]  # without any padding
        values = step_zero_keys.values[..., :value]
        return version(ranges, attention.scale, selected, queries, keys, values, later, further)


def _longest(ranges: Sequence[RowRange]) -> int:
    return max(part.start + part.count - part.sample_start for part in ranges)


def _chunks(ranges: Sequence[RowRange], heads: int, distractors: int) -> Iterator[tuple[slice, slice]]:
    """Yield rows whose scores fit in memory together, and their sample's tokens up to the last of them."""
    row = 0
    for part in ranges:
        end = part.start + part.count
        size = max(SCORES_AT_ONCE // (heads * (end - part.sample_start + distractors)), 1)
        for start in range(part.start, end, size):
            stop = min(start + size, end)
            yield slice(row, row + stop - start), slice(part.sample_start, stop)
            row += stop - start


@torch.no_grad()
def _selected(
    top_k: int,
    ranges: Sequence[RowRange],
    queries: Tensor,
    weights: Tensor,
    step_zero_keys: Keys,
    own: Sequence[Keys],
    distractors: DistractorKeys | None,
) -> tuple[Tensor, KeySet | None]:
    """Return the mask of the sample's keys, and the distractors with theirs."""
    longest = _longest(ranges)
    far = len(distractors.seen.keys) if distractors else 0  # the number of distractors
    selected = queries.new_zeros(len(queries), longest + len(own), dtype=torch.bool)
    selected_far = selected.new_zeros(len(queries), far)
    for rows, seen in _chunks(ranges, queries.shape[1], far):
        q = queries[rows]
        w = weights[rows]
        count = seen.stop - seen.start
        earlier = index_scores(q[None], w[None], step_zero_keys.index_keys[None, seen])[0]
        earlier += torch.full_like(earlier, -torch.inf).triu_(count - len(q) + 1)
        parts = [earlier]
        parts += [index_scores(q[:, None], w[:, None], step.index_keys[rows, None])[:, 0] for step in own]
        if distractors:
            of_far = index_scores(q[None], w[None], distractors.seen.index_keys[None])[0]
            parts.append(of_far.where(distractors.viewers.ranges.stop[rows, None] > 0, -torch.inf))
        scores = torch.cat(parts, 1)
        best = scores.topk(min(top_k, scores.shape[1]), sorted=bool(distractors)).indices
        fits = torch.ones_like(best, dtype=torch.bool)
        if distractors:
            places = torch.where(best < count + len(own), 1.0, distractors.copies)
            fits = places.cumsum(1) - places < top_k
        chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, best, fits) & ~scores.isneginf()
        selected[rows, :count], selected[rows, longest:], selected_far[rows] = chosen.split(
            [count, len(own), far], 1
        )
    return selected, distractors.key_set(selected_far) if distractors else None


def _in_chunks(
    ranges: Sequence[RowRange],
    scale: float,
    selected: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    own: Sequence[Tensor],
    further: KeySet | None,
) -> Tensor:
    """Attend chunk by chunk. Each chunk's scores are computed again in the backward pass."""
    results = []
    longest = _longest(ranges)
    for rows, seen in _chunks(ranges, q.shape[1], len(further.keys) if further else 0):
        masks = [selected[rows, : seen.stop - seen.start], selected[rows, longest:]]
        sets = [(k[seen], v[seen], 0.0)]
        if further and further.selected is not None:
            masks.insert(1, further.selected[rows])
            sets.append((further.keys, further.values, further.bias))
        inputs = scale, torch.cat(masks, 1), q[rows], sets, [tensor[rows] for tensor in own]
        results.append(checkpoint(_attend, *inputs, use_reentrant=False))
    return torch.cat(results)


def _attend(
    scale: float, mask: Tensor, q: Tensor, sets: Sequence[tuple[Tensor, Tensor, float]], own: Sequence[Tensor]
) -> Tensor:
    """Attend to `sets` of keys, values and a bias, which all rows share, and to each row's `own` keys."""
    parts = [torch.einsum("qhd,khd->qhk", q, keys).float() * scale + bias for keys, _, bias in sets]
    parts += [(q.float() * keys).sum(-1, keepdim=True) * scale for keys in own[::2]]
    scores = torch.cat(parts, -1).where(mask[:, None], -torch.inf)
    shares = scores.softmax(-1).to(q.dtype).split([part.shape[-1] for part in parts], -1)
    terms = [torch.einsum("qhk,khd->qhd", shares[index], values) for index, (_, values, _) in enumerate(sets)]
    terms += [share * values for share, values in zip(shares[len(sets) :], own[1::2], strict=True)]
    return sum(terms[1:], terms[0])


def _in_triton(
    ranges: Sequence[RowRange],
    scale: float,
    selected: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    own: Sequence[Tensor],
    further: KeySet | None,
) -> Tensor:
    attend = in_triton("attention", "range_attention")()
    sets = [further] if further else []
    return attend(key_ranges(ranges, q.device), scale, q, k, v, own, selected=selected, further=sets)


def _trial(rand: RandomInputs, heads: int, key: int, value: int) -> Trial:
    n = 1 + rand.rows // 8
    ranges = [RowRange(0, 0, n), RowRange(0, 2 * n, n), RowRange(3 * n, 4 * n + 1, n)]
    sizes = [(3 * n, key), (5 * n + 1, key), (5 * n + 1, value), *[(3 * n, key), (3 * n, value)] * 2]
    inputs = [rand(count, heads, width, grad=True) for count, width in sizes]
    q, k, v, *own = inputs
    favor_own_keys(q, own)
    selected = rand(3 * n, 3 * n + 2) > 0
    grad = rand(3 * n, heads, value)
    selected[:n, : 3 * n].tril_()
    selected[n : 2 * n, : 3 * n].tril_(2 * n)
    selected[2 * n :, : 3 * n].tril_(n + 1)
    selected[:, 0] = True  # every row sees some key
    steps = [(selected[:, : 3 * n + step].contiguous(), own[: 2 * step]) for step in range(3)]
    far_k, far_v = (rand(n, heads, width, grad=True) for width in (key, value))
    viewers = Viewers.of(np.arange(3 * n) // n == 1, n, rand.device)
    selected_far = (rand(3 * n, n) > 0) & (viewers.ranges.stop[:, None] > 0)
    further = [None, KeySet(viewers.ranges, far_k, far_v, 1.0, selected_far), None]

    def run(version: Callable[..., Tensor]) -> list[Tensor]:
        outputs = [
            version(ranges, key**-0.5, mask, q, k, v, later, distractors)
            for (mask, later), distractors in zip(steps, further, strict=True)
        ]
        return with_gradients(outputs, [*inputs, far_k, far_v], [grad] * len(steps))

    return run


SPARSE_TTT_ATTENTION: Operation[Callable[..., Tensor]] = Operation(
    "sparse TTT attention", _in_chunks, {TRITON: lambda: _in_triton}, _trial, {4: 1e-3, 2: 3e-2}
)
