"""Attention heads that look a fixed number of positions back, whatever the text.

Queries and keys are constants, so that RoPE alone decides the scores. Each fast pair of RoPE adds a cosine
with its peak at the wanted distance, and the slowest pair, which hardly turns, takes the peak down to zero.
Every other distance then scores below zero, even if a key is somewhat larger or smaller than it should be.
"""

import math
from dataclasses import dataclass

import torch

from eagle3_mla.model.heads.block import BlockHead
from eagle3_mla.model.heads.config import HeadConfig

_MARGIN = 6.0  # how much lower the score of the next distance is
_SLOWEST_USED = 0.02  # radians for a position
_VALUE_GAIN = 2.0  # gives the values and `o_proj` similar sizes, so that they learn equally fast


@dataclass(frozen=True)
class CodeWidths:
    """The latent's layout: a constant, `context` numbers of the context's code, `token` of a token's."""

    context: int
    token: int

    @classmethod
    def of(cls, config: HeadConfig) -> "CodeWidths | None":
        """Return the widths, or None if the head is too small."""
        shape = config.attention
        available = min(shape.kv_lora_rank, config.hidden_size)
        token = min(shape.value_width, available // 3)
        context = min(available - token, (shape.heads - 1) * shape.value_width) - 1
        return cls(context, token) if min(context, token) > 0 and shape.rope_width > 2 else None


def look_back(head: BlockHead, widths: CodeWidths) -> int:
    """Wire the first attention heads of the first layer, and return how many values they give together.

    The query's latent must begin with a constant of half its energy, and each number of the rotary key be 1.
    """
    attention = head.layer().self_attn
    shape = head.config.attention
    split = 1 + widths.context
    first = head.block.rows(0)
    context = [slice(at, min(at + shape.value_width, split)) for at in range(0, split, shape.value_width)]
    token = slice(split, split + widths.token)
    # The row of draft k is `first + k` positions after the anchor, and one more after the newest context.
    wanted = [
        fetched
        for distance in range(first, first + head.block.drafts)
        for fetched in ((distance, token), *((distance + 1, part) for part in context))
    ][: min(shape.heads, max(shape.heads // 2, 2 + 2 * len(context)))]

    frequencies = head.rope.frequency_bits.view(torch.float32)[1::2]
    heights = (frequencies >= min(_SLOWEST_USED, float(frequencies[0]))).float()
    heights[-1] = 0
    heights *= _MARGIN / (heights @ (1 - frequencies.cos()))
    heights[-1] = -heights.sum()
    magnitude = head.config.rope.scaling.magnitude if head.config.rope.scaling else 1
    sizes = (heights.abs() / attention.scale).sqrt() / magnitude  # of each pair, in the query and in the key
    keys = attention.kv_a_proj_with_mqa.weight[shape.kv_lora_rank :].unflatten(0, (-1, 2))
    keys *= torch.stack([sizes, 0 * sizes], 1)[..., None]

    queries = attention.q_b_proj.weight.unflatten(0, (shape.heads, -1))[:, shape.nope_width :].zero_()
    values = attention.kv_b_proj.weight.unflatten(0, (shape.heads, -1))[:, shape.nope_width :]
    constant = math.sqrt(queries.shape[-1] / 2)
    for index, (distance, part) in enumerate(wanted):
        turned_back = torch.stack([(distance * frequencies).cos(), -(distance * frequencies).sin()], 1)
        queries[index, :, 0] = (turned_back * (sizes * heights.sign() / constant)[:, None]).flatten()
        values[index].zero_()[: part.stop - part.start, part] = _VALUE_GAIN * torch.eye(
            part.stop - part.start
        )
    return len(wanted) * shape.value_width
