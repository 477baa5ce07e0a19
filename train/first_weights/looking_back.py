"""Attention heads that look a fixed number of positions back, whatever the text.

Queries and keys are constants, so that RoPE alone decides the scores. Each fast pair of RoPE adds a cosine
with its peak at the wanted distance, and the slowest pair, which hardly turns, takes the peak down to zero.
Every other distance then scores below zero, even if a key is somewhat larger or smaller than it should be.
"""

import math

import torch

from eagle3_mla.model.heads.block import BlockHead
from eagle3_mla.train.first_weights.block_latents import CodeWidths, fetch
from eagle3_mla.train.first_weights.recency import pair_sizes, recency_heights

_MARGIN = 6.0  # how much lower the score of the next distance is
_SLOWEST_USED = 0.02  # radians for a position


def look_back(head: BlockHead, widths: CodeWidths, context_length: int = 0) -> tuple[int, int]:
    """Wire the first attention heads of the first layer, after `write_latents`.

    Return their number, and the number of drafts that they serve. With a `context_length`, the other
    attention heads prefer recent keys in contexts up to that long, as `recency.py` describes.
    """
    attention = head.layer().self_attn
    shape = head.config.attention
    split = widths.key_part.stop
    context = [slice(at, min(at + shape.value_width, split)) for at in range(0, split, shape.value_width)]
    free = shape.heads - 1 if widths.key else shape.heads
    # Row k is k positions after the anchor, and one more after the newest context.
    wanted = [
        fetched
        for row in range(head.block.drafts)
        for fetched in ((row, widths.token_part), *((row + 1, part) for part in context))
    ][: min(free, max(shape.heads // 2, 2 + 2 * len(context)))]

    frequencies = head.rope.pair_frequencies
    heights = (frequencies >= min(_SLOWEST_USED, float(frequencies[0]))).float()
    heights[-1] = 0
    heights *= _MARGIN / (heights @ (1 - frequencies.cos()))
    heights[-1] = -heights.sum()
    sizes = pair_sizes(head, heights)
    recency = recency_heights(head, context_length)
    key_sizes = torch.where(sizes > 0, sizes, pair_sizes(head, recency))
    keys = attention.kv_a_proj_with_mqa.weight[shape.kv_lora_rank :].unflatten(0, (-1, 2))
    keys *= torch.stack([key_sizes, torch.zeros_like(key_sizes)], 1)[..., None]

    queries = attention.q_b_proj.weight.unflatten(0, (shape.heads, -1))[:, shape.nope_width :].zero_()
    constant = math.sqrt(queries.shape[-1] / 2)
    for index, (distance, part) in enumerate(wanted):
        turned_back = torch.stack([(distance * frequencies).cos(), -(distance * frequencies).sin()], 1)
        queries[index, :, 0] = (turned_back * (sizes * heights.sign() / constant)[:, None]).flatten()
        fetch(attention, index, part)
    others = recency / (key_sizes * constant * attention.scale * head.rope.magnitude**2)
    queries[len(wanted) :, ::2, 0] = others.nan_to_num()
    return len(wanted), math.ceil(len(wanted) / (1 + len(context)))
