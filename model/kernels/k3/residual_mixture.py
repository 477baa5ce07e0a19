"""The softmax average over earlier blocks of layers that attention residuals read."""

import torch
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton


def residual_mixture(blocks: Tensor, running: Tensor, query: Tensor, eps: float) -> Tensor:
    """Return a new tensor: the average of `blocks` [count, tokens, hidden] and `running` [tokens, hidden].

    The score of each is its product with the float32 `query`, over its root mean square.
    """
    if not len(blocks):
        return running.clone()
    return choose(RESIDUAL_MIXTURE, running, width=running.shape[1])(blocks, running, query, eps)


def _plain(blocks: Tensor, running: Tensor, query: Tensor, eps: float) -> Tensor:
    """Mix the blocks one at a time: all of them in float32 would take more memory than a layer's work."""
    parts = [*blocks, running]
    scores = [
        (upcast @ query) * (upcast.square().mean(1) + eps).rsqrt() for upcast in map(Tensor.float, parts)
    ]
    total = torch.zeros_like(running, dtype=torch.float32)
    for part, share in zip(parts, torch.stack(scores).softmax(0), strict=True):
        total.addcmul_(part, share[:, None])
    return total.to(running.dtype)


def _trial(rand: RandomInputs, width: int) -> Trial:
    blocks = rand(4, rand.rows + 1, width)[:, 1:]
    running = rand(rand.rows, width).mul_(3)
    query = rand(width, dtype=torch.float32) * 2 * width**-0.5
    return lambda version: [version(blocks, running, query, 0.1)]


RESIDUAL_MIXTURE = Operation(
    "residual mixture", _plain, {TRITON: in_triton("k3.residual_mixture", "residual_mixture")}, _trial
)
