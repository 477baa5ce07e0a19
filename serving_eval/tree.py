"""A draft tree in SGLang's terms, for programs that compare the two."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.serving_eval.speculation.tree import Tree


@dataclass(frozen=True)
class SglangTree:
    """A tree in the terms of SGLang and sglang-jax. All are [rows, nodes], with -1 for none."""

    positions: Tensor
    retrieve_index: Tensor
    retrieve_next_token: Tensor  # the first child
    retrieve_next_sibling: Tensor
    mask: Tensor  # flat: for each row and node, the row's cached tokens and then the nodes


def to_sglang(tree: Tree, lengths: Tensor) -> SglangTree:
    """Convert a tree. `lengths` counts each row's tokens before the root."""
    rows, count = tree.tokens.shape
    nodes = torch.arange(count, device=lengths.device)
    later = nodes > nodes[:, None]

    def first_later_child(of: Tensor) -> Tensor:
        matches = later & (tree.parents[:, None] == of[..., None])
        return torch.where(matches.any(-1), matches.int().argmax(-1), -1)

    masks = [
        F.pad(ancestors, (length, 0), value=True).flatten()
        for ancestors, length in zip(tree.ancestors, lengths.tolist(), strict=True)
    ]
    return SglangTree(
        positions=lengths[:, None] + tree.depths,
        retrieve_index=torch.arange(rows * count, device=lengths.device).view(rows, count),
        retrieve_next_token=first_later_child(nodes.expand(rows, -1)),
        retrieve_next_sibling=first_later_child(tree.parents.where(nodes > 0, -1)),
        mask=torch.cat(masks),
    )
