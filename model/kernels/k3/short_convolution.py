"""A causal convolution of each channel over a few tokens, followed by SiLU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton


def short_convolution(x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    """Convolve each channel causally.

    `x` is [tokens, channels], and `weight` [channels, taps] in float32. Its last tap is the token's own.
    `positions` are the tokens' in their sequences, so that no sequence reads the one before it.
    """
    return choose(SHORT_CONVOLUTION, x, channels=x.shape[1], taps=weight.shape[1])(x, weight, positions)


def _plain(x: Tensor, weight: Tensor, positions: Tensor) -> Tensor:
    total = x * weight[:, -1]
    for back in range(1, weight.shape[1]):
        earlier = torch.where(positions[back:, None] >= back, x[:-back], 0)
        total[back:].addcmul_(earlier, weight[:, -1 - back])
    return F.silu(total, inplace=True).to(x.dtype)


def _trial(rand: RandomInputs, channels: int, taps: int) -> Trial:
    x = rand(rand.rows, channels)
    weight = rand(channels, taps, dtype=torch.float32)
    positions = torch.arange(rand.rows, device=rand.device) % (rand.rows // 3 + 1)
    return lambda version: [version(x, weight, positions)]


SHORT_CONVOLUTION = Operation(
    "short convolution", _plain, {TRITON: in_triton("k3.elementwise", "short_convolution")}, _trial
)
