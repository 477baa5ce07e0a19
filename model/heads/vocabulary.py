"""Giving a trained head another draft vocabulary."""

from dataclasses import replace

import torch
from torch import Tensor

from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.kinds import LM_HEAD, assemble

_RIDGE = 1e-3  # relative to the mean eigenvalue


@torch.no_grad()
def with_vocabulary(head: Head, vocabulary: Tensor, target_rows: Tensor) -> Head:
    """Return the head with another vocabulary.

    A token that stays keeps its output row. A new one gets a row derived from the target's.
    """
    rows = head.lm_head.weight
    old_index = torch.full((head.config.vocab_size,), -1)
    old_index[head.vocabulary] = torch.arange(len(rows))
    index = old_index[vocabulary]
    moved = rows[index]
    is_new = index < 0
    if is_new.any():
        wanted = target_rows[vocabulary[is_new]].float()
        moved[is_new] = _in_heads_basis(wanted, target_rows[head.vocabulary].float(), rows.float()).to(rows)
    config = replace(head.config, draft_vocab_size=len(vocabulary))
    return assemble(config, {**head.state_dict(), LM_HEAD: moved}, head.embedding, vocabulary)


def _in_heads_basis(wanted: Tensor, targets: Tensor, heads: Tensor) -> Tensor:
    """Apply to `wanted` the linear map that best turns the target's rows into the head's.

    A trained output head has a basis of its own, in which the target's rows as they are would be noise.
    """
    if torch.equal(targets, heads):
        return wanted
    gram = targets.T @ targets
    gram.diagonal().add_(_RIDGE * gram.diagonal().mean())
    return wanted + wanted @ torch.linalg.solve(gram, targets.T @ (heads - targets))
