"""The drafter of a head, and the shapes that it can draft."""

from collections.abc import Callable, Sequence

from eagle3_mla.errors import UserError
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.serving_eval.speculation.block_drafter import BlockDrafter
from eagle3_mla.serving_eval.speculation.drafter import Drafter
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape

_DRAFTERS: dict[str, Callable[..., Drafter | BlockDrafter]] = {
    "autoregressive": Drafter,
    "block": BlockDrafter,
}


def drafter_for(head: Head, shape: TreeShape, rows: int, slots: int) -> Drafter | BlockDrafter:
    _require_draftable(head.config, shape)
    return _DRAFTERS[method_of(head.config).name](head, shape, rows, slots)


def shape_for(
    heads: Sequence[HeadConfig],
    depth: int | None = None,
    topk: int = 1,
    tokens: int | None = None,
    verified: float | None = None,
) -> TreeShape:
    """Return one shape for all of the `heads`.

    Its default depth is that of their longest block, if any has one.
    """
    if depth is None:
        depth = max(filter(None, (method_of(head).depth for head in heads)), default=TreeShape.of().depth)
    shape = TreeShape.of(depth, topk, tokens, verified)
    for head in heads:
        _require_draftable(head, shape)
    return shape


def _require_draftable(head: HeadConfig, shape: TreeShape) -> None:
    method = method_of(head)
    if shape.topk > 1 and not method.drafts_trees:
        raise UserError(f"--topk is {shape.topk}, but {kind_of(head).a_head} drafts only chains.")
    if shape.verified and not method.has_confidence:
        raise UserError(f"--verify-drafts needs DSpark's confidence head, which this {head.kind} head lacks.")
