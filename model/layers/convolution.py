"""DFlash2's convolution over the rows of a block, whose taps depend on each row's input."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import (
    TRITON,
    Operation,
    RandomInputs,
    Trial,
    in_triton,
    with_gradients,
)
from eagle3_mla.model.layers.linear import Linear


class BlockConvolution(nn.Module):
    """A pair of convolutions: one goes before attention or a feed-forward block, and one after it."""

    def __init__(self, width: int, taps: int, group_size: int) -> None:
        super().__init__()
        self.base_kernel = nn.Parameter(torch.empty(2, taps, width))
        self.kernel_projection = Linear(width, 2 * taps * (width // group_size))

    @torch.no_grad()
    def start_as_identity(self) -> None:
        self.kernel_projection.weight.zero_()
        self.base_kernel.zero_()[:, 0] = 1

    def before(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return `x` [blocks, rows, width] convolved, and the taps for `after`."""
        first, second = self.kernel_projection(x).unflatten(-1, (*self.base_kernel.shape[:2], -1)).unbind(-3)
        return convolve(x, self.base_kernel[0], first), second

    def after(self, x: Tensor, taps: Tensor | None) -> Tensor:
        assert taps is not None
        return convolve(x, self.base_kernel[1], taps)


def convolve(x: Tensor, base: Tensor, taps: Tensor) -> Tensor:
    """Convolve each block.

    Row j becomes the sum over i of (base[i] + taps[j, i]) * x[j - i], within its block.
    `base` is [taps, width] and `taps` [blocks, rows, taps, groups]: neighbouring channels share a number.
    """
    count, groups = taps.shape[-2:]
    return choose(CONVOLUTION, x, width=x.shape[-1], taps=count, groups=groups)(x, base, taps)


def _plain(x: Tensor, base: Tensor, taps: Tensor) -> Tensor:
    rows = x.shape[1]
    count, groups = taps.shape[-2:]
    padded = F.pad(x, (0, 0, count - 1, 0)).unflatten(-1, (groups, -1))
    terms = (
        (base[back].view(groups, -1) + taps[:, :, back, :, None]) * padded[:, count - 1 - back :][:, :rows]
        for back in range(count)
    )
    return sum(terms, start=next(terms)).flatten(-2).to(x.dtype)


def _trial(rand: RandomInputs, width: int, taps: int, groups: int) -> Trial:
    size = (max(rand.rows // 7, 1), 7)
    inputs = [
        rand(*size, width, grad=True),
        rand(taps, width, dtype=torch.float32, grad=True),
        rand(*size, taps, groups, grad=True),
    ]
    grad = rand(*size, width)
    return lambda version: with_gradients([version(*inputs)], inputs, [grad])


CONVOLUTION = Operation("block convolution", _plain, {TRITON: in_triton("convolution", "convolve")}, _trial)
