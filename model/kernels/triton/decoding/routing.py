"""From a router's logits to each token's experts and their weights, in one pass."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.routing import Routing
from eagle3_mla.model.kernels.triton.launch import launch


def top_experts(logits: Tensor, bias: Tensor | None, routing: Routing) -> tuple[Tensor, Tensor]:
    tokens, experts = logits.shape
    shares = logits.new_empty(tokens, routing.active)
    chosen = torch.empty_like(shares, dtype=torch.long)
    groups = routing.groups if routing.active_groups < routing.groups else 1
    launch(
        _top_experts, (tokens,), logits.contiguous(), bias, chosen, shares, routing.scale, GROUPS=groups,
        SIZE=experts // groups, ACTIVE=routing.active, ACTIVE_GROUPS=routing.active_groups,
        SIGMOID=routing.sigmoid, NORMALIZE=routing.normalize, GROUP_BLOCK=triton.next_power_of_2(groups),
        SIZE_BLOCK=triton.next_power_of_2(experts // groups),
        ACTIVE_BLOCK=triton.next_power_of_2(routing.active), num_warps=1,
    )  # fmt: skip
    return chosen, shares


@triton.jit
def _top_experts(
    LOGITS: tl.tensor, BIAS: tl.tensor, CHOSEN: tl.tensor, SHARES: tl.tensor, scale: tl.tensor,
    GROUPS: tl.constexpr, SIZE: tl.constexpr, ACTIVE: tl.constexpr, ACTIVE_GROUPS: tl.constexpr,
    SIGMOID: tl.constexpr, NORMALIZE: tl.constexpr, GROUP_BLOCK: tl.constexpr, SIZE_BLOCK: tl.constexpr,
    ACTIVE_BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Choose each token's experts.

    A program takes one token, whose scores are a tile [groups, experts of a group].
    """
    token = tl.program_id(0)
    never = -float("inf")
    group = tl.arange(0, GROUP_BLOCK)
    member = tl.arange(0, SIZE_BLOCK)[None, :]
    expert = group[:, None] * SIZE + member
    exists = (group[:, None] < GROUPS) & (member < SIZE)
    logits = tl.load(LOGITS + token * (GROUPS * SIZE) + expert, exists, never)
    if SIGMOID:
        scores = tl.sigmoid(logits)
    else:
        scores = tl.exp(logits - tl.max(logits))
        scores /= tl.sum(scores)
    choice_scores = scores
    if BIAS is not None:
        choice_scores += tl.load(BIAS + expert, exists, 0.0).to(tl.float32)
    choice_scores = tl.where(exists, choice_scores, never)
    if GROUPS > 1:
        rating = tl.max(choice_scores, 1)
        if BIAS is not None:
            rating += tl.max(
                tl.where(member == tl.argmax(choice_scores, 1)[:, None], never, choice_scores), 1
            )
        is_level = (rating[None, :] == rating[:, None]) & (group[None, :] < group[:, None])
        rank = tl.sum(((rating[None, :] > rating[:, None]) | is_level).to(tl.int32), 1)
        choice_scores = tl.where(rank[:, None] < ACTIVE_GROUPS, choice_scores, never)

    slot = tl.arange(0, ACTIVE_BLOCK)
    chosen = tl.zeros([ACTIVE_BLOCK], tl.int32)
    shares = tl.zeros([ACTIVE_BLOCK], tl.float32)
    for place in tl.static_range(ACTIVE):
        # If the scores are NaN, none equals the greatest. The last expert keeps the id within the weights.
        best = tl.min(tl.where(exists & (choice_scores == tl.max(choice_scores)), expert, GROUPS * SIZE - 1))
        is_best = exists & (expert == best)
        chosen = tl.where(slot == place, best, chosen)
        shares = tl.where(slot == place, tl.sum(tl.where(is_best, scores, 0.0)), shares)
        choice_scores = tl.where(is_best, never, choice_scores)
    if NORMALIZE:
        shares /= tl.sum(shares) + 1e-20
    tl.store(CHOSEN + token * ACTIVE + slot, chosen, slot < ACTIVE)
    tl.store(SHARES + token * ACTIVE + slot, shares * scale, slot < ACTIVE)
