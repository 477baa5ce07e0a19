"""SiTU: SwiGLU with a soft limit on each of its two factors."""

from dataclasses import dataclass

from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Draw, Operation, Trial, in_triton


@dataclass(frozen=True)
class Situ:
    gate_limit: float
    up_limit: float

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        """Apply the activation. `gate` and `up` may be halves of one tensor."""
        return choose(SITU, gate, width=gate.shape[-1])(gate, up, self.gate_limit, self.up_limit)


def _plain(gate: Tensor, up: Tensor, gate_limit: float, up_limit: float) -> Tensor:
    wide = gate.float()
    limited = (wide / gate_limit).tanh_().mul_(wide.sigmoid()).mul_((up.float() / up_limit).tanh_())
    return limited.mul_(gate_limit * up_limit).to(gate.dtype)


def _trial(draw: Draw, width: int) -> Trial:
    gate, up = draw(draw.rows, 2 * width).mul_(4).chunk(2, 1)
    return lambda version: [version(gate, up, 4.0, 25.0)]


SITU = Operation("SiTU", _plain, {TRITON: in_triton("k3.elementwise", "situ")}, _trial)
