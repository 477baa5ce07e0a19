"""First weights under which a long context takes little attention from the recent one.

The fitted attention heads match content alone. So thousands of earlier tokens would outweigh a row's own
token and the matches near it, and training would spend its first steps on undoing that. Here the slow pairs
of RoPE get a constant query and key. Each lowers the scores beyond the distance at which it has turned, and
together they weigh a far key by a power of its distance. The slowest pair, which hardly turns, brings the
score of near keys back to zero. A good match can still win from far back.
"""

import math

import torch
from torch import Tensor

from eagle3_mla.model.heads.base import Head
from eagle3_mla.train.first_weights.algebra import NormedInputs, true_float32, whitening
from eagle3_mla.train.first_weights.regression import common_tokens

_NEAR = 300  # keys up to about this distance keep their weight
_POWER = 1.5  # above 1, all far keys together weigh no more than a fixed number of near ones
# Half a turn away, a pair lowers a score by twice its height. Where YaRN's frequencies jump, as Kimi-K2's do,
# one pair would otherwise hide the keys from 1,000 to 3,000 positions back even from an exact match.
_MAX_HEIGHT = 2.0
_QUERY_CONSTANT = 4.0  # beside numbers with an RMS of 1, so that the first updates do not drown it
_OWN_GAIN = 1.3  # on the scores of the heads that carry a row's own token, which compete with those keys
_RIDGE = 1e-3
_LEAST_FIT = 0.8  # the share of a constant that the embeddings must explain


def recency_heights(head: Head, context: int) -> Tensor:
    """Return the amplitude of each RoPE pair's cosine in a score. All are 0 if no pair is slow enough."""
    frequencies = head.rope.pair_frequencies
    is_used = (frequencies * _NEAR <= 1) & (frequencies * context >= 1) & (frequencies[-1] * context < 1)
    heights = torch.where(is_used, _POWER * (frequencies / frequencies.roll(-1)).log(), 0)
    heights = heights.clamp(max=_MAX_HEIGHT)
    heights[-1] = -heights.sum()
    return heights


def pair_sizes(head: Head, heights: Tensor) -> Tensor:
    """Return the length that each RoPE pair needs, in the query and in the key, for cosines of `heights`."""
    return (heights.abs() / head.layer().self_attn.scale).sqrt() / head.rope.magnitude


@torch.no_grad()
@true_float32()
def prefer_recent_keys(
    head: Head, token_counts: Tensor, code_width: int, context: int, device: torch.device
) -> None:
    """Change a head that `start_copying` has fitted, for contexts of up to `context` tokens.

    The query's latent begins with `code_width` numbers about the token, and the constant replaces the last.
    Nothing changes if RoPE has no pair that is slow enough, or if the embeddings give no constant.
    """
    attention = head.layer().self_attn
    shape = head.config.attention
    heights = recency_heights(head, context)
    if not heights.any():
        return
    inputs = NormedInputs(head, device)
    tokens = common_tokens(inputs, token_counts, inputs.embedded)
    # The projections have no bias, so the constant is fitted on the embedding, which every TTT step reads.
    whiten = whitening(tokens.covariance, tokens.mean, _RIDGE)
    to_constant = whiten.T @ (whiten @ tokens.mean)
    explained = float(to_constant @ tokens.mean)
    if explained < _LEAST_FIT:
        return
    to_constant = to_constant.cpu() / explained
    hidden = head.config.hidden_size
    code = attention.q_a_proj.weight[:code_width, :hidden].to(device)
    size = math.sqrt(((code @ tokens.covariance * code).sum(1) + (code @ tokens.mean) ** 2).mean())

    pairs = heights.nonzero()[:, 0]
    heights = heights[pairs]
    sizes = pair_sizes(head, heights)

    slot = code_width - 1
    attention.q_a_proj.weight[slot].zero_()[:hidden] = size * _QUERY_CONSTANT * to_constant
    keys = attention.kv_a_proj_with_mqa.weight[shape.kv_lora_rank :].unflatten(0, (-1, 2))
    keys[pairs] = 0
    keys[pairs, 0, :hidden] = sizes[:, None] * to_constant

    queries = attention.q_b_proj.weight.unflatten(0, (shape.heads, -1))
    queries[: math.ceil(code_width / shape.value_width), : shape.nope_width] *= _OWN_GAIN
    queries[..., slot] = 0
    rank = queries.shape[-1]
    normed = _QUERY_CONSTANT * math.sqrt(rank / (rank - 1 + _QUERY_CONSTANT**2))
    rotary = queries[:, shape.nope_width :].unflatten(1, (-1, 2))
    rotary[:, pairs] = 0
    rotary[:, pairs, 0, slot] = sizes * heights.sign() / normed
