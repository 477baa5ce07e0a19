"""The attention of a TTT step in an MTP layer with an indexer, once a sample outgrows its `top_k`.

A row's candidates are those of `ttt_attention`, and it attends to the `top_k` that the indexer scores
best. No fused kernel takes such a choice, so scores are computed in chunks, and again in the backward pass.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from eagle3_mla.model.layers.sparse_mla import SCORES_AT_ONCE, SparseMLA, index_scores
from eagle3_mla.model.ttt.attention import Keys
from eagle3_mla.model.ttt.pack import RowRange


def outgrows(top_k: int, runs: Sequence[RowRange], own: Sequence[Keys]) -> bool:
    return max(run.start + run.count - run.sample_start for run in runs) + len(own) > top_k


def sparse_ttt_attention(
    attention: SparseMLA,
    runs: Sequence[RowRange],
    queries: Tensor,
    asking: tuple[Tensor, Tensor],
    first: Keys,
    own: Sequence[Keys],
) -> Tensor:
    """`asking` holds the indexer's queries and their weights."""
    shape, parts, row = attention.shape, [], 0
    keys, values = first.keys[..., : shape.key_width], first.values[..., : shape.value_width]
    with torch.autocast(queries.device.type, enabled=False):
        for run in runs:
            end = run.start + run.count
            size = max(SCORES_AT_ONCE // (shape.heads * (end - run.sample_start)), 1)
            for start in range(run.start, end, size):
                stop = min(start + size, end)
                rows, seen = slice(row, row + stop - start), slice(run.sample_start, stop)
                mine = [Keys(*(tensor[rows] for tensor in step)) for step in own]
                asked = (asking[0][rows], asking[1][rows])
                hidden = _hidden(attention.index.top_k, *asked, first.index_keys[seen], mine)
                inputs = (attention.scale, hidden, queries[rows], keys[seen], values[seen], mine)
                parts.append(checkpoint(_attend, *inputs, use_reentrant=False))
                row = rows.stop
    return torch.cat(parts)


@torch.no_grad()
def _hidden(top_k: int, queries: Tensor, weights: Tensor, keys: Tensor, own: Sequence[Keys]) -> Tensor:
    """[rows, step-0 keys and then own ones]. The rows are the last of the tokens that `keys` covers."""
    earlier = index_scores(queries[None], weights[None], keys[None])[0]
    earlier += torch.full_like(earlier, -torch.inf).triu_(len(keys) - len(queries) + 1)
    later = [index_scores(queries[:, None], weights[:, None], step.index_keys[:, None])[:, 0] for step in own]
    scores = torch.cat([earlier, *later], 1)
    best = scores.topk(min(top_k, scores.shape[1]), sorted=False).indices
    return torch.ones_like(scores, dtype=torch.bool).scatter_(1, best, False) | scores.isneginf()


def _attend(
    scale: float, hidden: Tensor, queries: Tensor, keys: Tensor, values: Tensor, own: Sequence[Keys]
) -> Tensor:
    earlier = torch.einsum("qhd,khd->qhk", queries, keys).float()
    later = [(queries.float() * step.keys).sum(-1, keepdim=True) for step in own]
    scores = (torch.cat([earlier, *later], -1) * scale).masked_fill(hidden[:, None], -torch.inf)
    shares = scores.softmax(-1).to(values.dtype)
    attended = torch.einsum("qhk,khd->qhd", shares[..., : len(keys)], values)
    for column, step in enumerate(own, len(keys)):
        attended = attended + shares[..., column, None] * step.values
    return attended
