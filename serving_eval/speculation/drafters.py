"""The drafter of a head, and the shapes that it can draft."""

from collections.abc import Sequence

from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.base import Head
from eagle3_mla.model.heads.block import BlockHead
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.heads.kinds import kind_of
from eagle3_mla.serving_eval.speculation.block_drafter import BlockDrafter
from eagle3_mla.serving_eval.speculation.drafter import Drafter
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape


def drafter_for(head: Head, shape: TreeShape, rows: int, slots: int) -> Drafter | BlockDrafter:
    _require_draftable(head.config, shape)
    if isinstance(head, BlockHead):
        return BlockDrafter(head, shape, rows, slots)
    return Drafter(head, shape, rows, slots)


def shape_for(
    heads: Sequence[HeadConfig],
    depth: int | None = None,
    topk: int = 1,
    tokens: int | None = None,
    verified: float | None = None,
) -> TreeShape:
    """One shape for all of the `heads`. Its default depth is that of their longest block, if any has one."""
    if depth is None:
        depth = max((head.block.drafts for head in heads if head.block), default=TreeShape.of().depth)
    shape = TreeShape.of(depth, topk, tokens, verified)
    for head in heads:
        _require_draftable(head, shape)
    return shape


def has_confidence(head: HeadConfig) -> bool:
    return bool(head.block and head.block.markov and head.block.markov.confidence)


def _require_draftable(head: HeadConfig, shape: TreeShape) -> None:
    if head.block and shape.topk > 1:
        raise UserError(f"--topk is {shape.topk}, but {kind_of(head).a_head} drafts only chains.")
    if shape.verified and not has_confidence(head):
        raise UserError(f"--verify-drafts needs DSpark's confidence head, which this {head.kind} head lacks.")
