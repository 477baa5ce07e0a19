"""The attention of a TTT step in an MTP layer with an indexer, once a sample outgrows its `top_k`.

A row's candidates are those of `attention.py`, and it attends to the `top_k` that the indexer scores
best. No fused kernel takes such a choice, so scores are computed in chunks, and again in the backward pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from eagle3_mla.model.layers.sparse_mla import SCORES_AT_ONCE, SparseMLA, index_scores
from eagle3_mla.model.ttt.attention import Keys
from eagle3_mla.model.ttt.pack import RowRange


def exceeds_top_k(top_k: int, ranges: Sequence[RowRange], own: Sequence[Keys]) -> bool:
    return max(part.start + part.count - part.sample_start for part in ranges) + len(own) > top_k


def sparse_ttt_attention(
    attention: SparseMLA,
    ranges: Sequence[RowRange],
    queries: Tensor,
    index_queries: tuple[Tensor, Tensor],
    first: Keys,
    own: Sequence[Keys],
) -> Tensor:
    """`index_queries` holds the indexer's queries and their weights."""
    shape, results, row = attention.shape, [], 0
    keys, values = first.keys[..., : shape.key_width], first.values[..., : shape.value_width]
    with torch.autocast(queries.device.type, enabled=False):
        for part in ranges:
            end = part.start + part.count
            size = max(SCORES_AT_ONCE // (shape.heads * (end - part.sample_start)), 1)
            for start in range(part.start, end, size):
                stop = min(start + size, end)
                rows, seen = slice(row, row + stop - start), slice(part.sample_start, stop)
                mine = [Keys(*(tensor[rows] for tensor in step)) for step in own]
                asked = (index_queries[0][rows], index_queries[1][rows])
                unselected = _unselected(attention.index.top_k, *asked, first.index_keys[seen], mine)
                inputs = (attention.scale, unselected, queries[rows], keys[seen], values[seen], mine)
                results.append(checkpoint(_attend, *inputs, use_reentrant=False))
                row = rows.stop
    return torch.cat(results)


@torch.no_grad()
def _unselected(top_k: int, queries: Tensor, weights: Tensor, keys: Tensor, own: Sequence[Keys]) -> Tensor:
    """True for each key that a row may not see: [rows, the step-0 keys and then its own].

    The rows are the last of the tokens that `keys` covers.
    """
    earlier = index_scores(queries[None], weights[None], keys[None])[0]
    earlier += torch.full_like(earlier, -torch.inf).triu_(len(keys) - len(queries) + 1)
    later = [index_scores(queries[:, None], weights[:, None], step.index_keys[:, None])[:, 0] for step in own]
    scores = torch.cat([earlier, *later], 1)
    best = scores.topk(min(top_k, scores.shape[1]), sorted=False).indices
    return torch.ones_like(scores, dtype=torch.bool).scatter_(1, best, False) | scores.isneginf()


def _attend(
    scale: float, unselected: Tensor, queries: Tensor, keys: Tensor, values: Tensor, own: Sequence[Keys]
) -> Tensor:
    earlier = torch.einsum("qhd,khd->qhk", queries, keys).float()
    later = [(queries.float() * step.keys).sum(-1, keepdim=True) for step in own]
    scores = (torch.cat([earlier, *later], -1) * scale).masked_fill(unselected[:, None], -torch.inf)
    shares = scores.softmax(-1).to(values.dtype)
    attended = torch.einsum("qhk,khd->qhd", shares[..., : len(keys)], values)
    for column, step in enumerate(own, len(keys)):
        attended = attended + shares[..., column, None] * step.values
    return attended
