"""SiTU: SwiGLU with a soft limit on each of its two factors."""

from dataclasses import dataclass

from torch import Tensor

from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import TRITON, Operation, RandomInputs, Trial, in_triton


@dataclass(frozen=True)
class Situ:
    gate_limit: float
    up_limit: float

    def __call__(self, gate: Tensor, up: Tensor) -> Tensor:
        """Apply the activation. `gate` and `up` may be halves of one tensor."""
        return choose(SITU, gate, width=gate.shape[-1])(gate, up, self.gate_limit, self.up_limit)


def _plain(gate: Tensor, up: Tensor, gate_limit: float, up_limit: float) -> Tensor:
    upcast = gate.float()
    limited = (upcast / gate_limit).tanh_().mul_(upcast.sigmoid()).mul_((up.float() / up_limit).tanh_())
    return limited.mul_(gate_limit * up_limit).to(gate.dtype)


def _trial(rand: RandomInputs, width: int) -> Trial:
    gate, up = rand(rand.rows, 2 * width).mul_(4).chunk(2, 1)
    return lambda version: [version(gate, up, 4.0, 25.0)]


SITU = Operation("SiTU", _plain, {TRITON: in_triton("k3.elementwise", "situ")}, _trial)
