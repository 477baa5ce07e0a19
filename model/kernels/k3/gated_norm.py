"""The RMS norm of each head's result, times the sigmoid of a gate."""

import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Norm `x` and gate it. `x` and `gate` are [..., width], and `weight` is float32."""
    return choose(GATED_NORM, x, width=x.shape[-1])(x, gate, weight, eps)


def _plain(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    return F.rms_norm(x.float(), weight.shape, weight, eps).mul_(gate.float().sigmoid()).to(x.dtype)


def _trial(rand: RandomInputs, width: int) -> Trial:
    x = rand(rand.rows, 32, width)
    gate = rand(rand.rows, 32, width)
    weight = rand(width).float()
    return lambda version: [version(x, gate, weight, 0.1)]


GATED_NORM = Operation("gated norm", _plain, {TRITON: in_triton("k3.elementwise", "gated_norm")}, _trial)
