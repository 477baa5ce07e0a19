"""Dynamic draft trees, as in EAGLE-2 and SGLang, for a whole batch at once."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.layers.attention_scope import Ragged
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


@dataclass(frozen=True)
class Candidates:
    """Every drafted token, numbered as in SGLang: k from the first step, then k * k from each later one."""

    tokens: Tensor  # [rows, candidates]
    scores: Tensor  # [rows, candidates]: the log-probability of the whole path
    parent_list: Tensor  # [rows, k * (depth - 1) + 1]: entry c // k is the parent of c; the root is -1


@dataclass(frozen=True)
class Tree:
    """A draft tree.

    Node 0 is the root, the last verified token. A parent always comes before its children.
    """

    tokens: Tensor  # [rows, nodes]
    parents: Tensor  # [rows, nodes]; the root is its own parent
    ancestors: Tensor  # [rows, nodes, nodes]: the nodes that each attends to, itself included
    depths: Tensor  # [rows, nodes]


def rerank(candidates: Candidates, count: int) -> Tensor:
    """Return the best `count` candidates in flat order: SGLang's `selected_index`.

    A child of probability 1 has its parent's score. The stable sort then keeps the parent first.
    """
    return candidates.scores.sort(descending=True, stable=True).indices[:, :count].sort().values


def build_tree(root: Tensor, candidates: Candidates, shape: TreeShape) -> Tree:
    selected = rerank(candidates, shape.tokens - 1)
    flat_parents = candidates.parent_list.gather(1, selected // shape.topk)
    parents = F.pad(torch.searchsorted(selected, flat_parents, right=True), (1, 0))
    nodes = torch.arange(shape.tokens, device=root.device)
    ancestor = nodes.expand_as(parents)
    ancestors = ancestor[..., None] == nodes
    for _ in range(shape.depth):
        ancestor = parents.gather(1, ancestor)
        ancestors = ancestors | (ancestor[..., None] == nodes)
    tokens = torch.cat([root[:, None], candidates.tokens.gather(1, selected)], 1)
    return Tree(tokens, parents, ancestors, ancestors.sum(-1) - 1)


def most_confident(scores: Tensor, active: Tensor, drafts: int) -> Ragged:
    """Select every chain's root, and the `drafts` best drafts of the `active` rows' chains together.

    `scores` [rows, depth] never rise along a chain, so the stable sort keeps a beginning of each. Whether a
    draft is kept then does not depend on the tokens after it, which keeps sampling exact.
    """
    ranks = F.pad(
        scores.nan_to_num(-torch.inf).cummin(1).values.where(active[:, None], -torch.inf), (1, 0), value=1
    )
    places = ranks.flatten().sort(descending=True, stable=True).indices[: len(scores) + drafts]
    return Ragged.of(places, *ranks.shape)


def accept(tree: Tree, choices: Tensor, depth: int) -> tuple[Tensor, Tensor]:
    """Follow the target's `choices` [rows, nodes] from the root for as long as the tree has them.

    Returns the accepted node at each depth, [rows, depth + 1] padded with 0, and the path's length, [rows].
    Every token gained is one that the target chose by itself, so sampling is lossless whatever the head
    drafts and however its vocabulary is pruned.
    """
    wrong = (tree.tokens != choices.gather(1, tree.parents)) & (tree.depths > 0)
    on_path = ~(tree.ancestors & wrong[:, None]).any(-1)  # siblings' tokens differ, so this is one path
    nodes = torch.arange(tree.tokens.shape[1], device=choices.device)
    path = choices.new_zeros(len(choices), depth + 1).scatter_add(1, tree.depths, nodes * on_path)
    return path, on_path.sum(1)
