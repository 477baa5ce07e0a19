"""The error for a target that computes NaN or infinity.

Every argmax over NaN is token 0, for the target and for any head, so all drafts would count as accepted.
"""

import itertools

import torch
from torch import nn

from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import dtype_name

_WIDER_TYPE = "Use bfloat16 or float32: --dtype, `dtype` in Python, or target.dtype in a recipe."


class NotFinite(UserError):
    """The target's states or logits are not finite, so nothing can be measured or generated with it."""

    @classmethod
    def of(cls, target: nn.Module, dtype: torch.dtype) -> "NotFinite":
        """Name the cause. This reads every weight, so call it only once a pass has failed."""
        symptom = f"The target's output is not finite in {dtype_name(dtype)}"
        is_narrow = dtype == torch.float16
        if name := _first_not_finite(target):
            advice = f" If it is only too large for float16: {_WIDER_TYPE}" if is_narrow else ""
            return cls(
                f"{symptom}: its weight {name} holds a NaN or an infinity. Download or convert the target "
                f"again.{advice}"
            )
        if is_narrow:
            return cls(f"{symptom}: its states overflow that type, which ends at 65,504. {_WIDER_TYPE}")
        return cls(
            f"{symptom}. Its weights or their scales may be damaged, or its config may not describe them. "
            "If `--kernels torch` helps, a fused kernel is at fault."
        )

    @classmethod
    def of_stored_states(cls) -> "NotFinite":
        return cls(f"The target's stored states overflow float16, which ends at 65,504. {_WIDER_TYPE}")


def _first_not_finite(model: nn.Module) -> str | None:
    for name, tensor in itertools.chain(model.named_parameters(), model.named_buffers()):
        is_plain = tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel()
        if is_plain and not all(extreme.isfinite() for extreme in tensor.aminmax()):
            return name
    return None
