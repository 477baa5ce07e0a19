"""Matrix products with weights: on a CPU through its faster library, and in mixed-precision training.

PyTorch sends float32 products to MKL. oneDNN is over twice as fast on AMD processors, and on any x86
processor it multiplies a few rows by weights packed in advance for little more than the price of one.
"""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from eagle3_mla.model.devices import cpu_field
from eagle3_mla.model.kernels.choice.chooser import choose
from eagle3_mla.model.kernels.choice.operation import Operation, RandomInputs, Trial

HAS_ONEDNN = torch.backends.mkldnn.is_available() and cpu_field("vendor_id") != ""
MKL_IS_SLOW = HAS_ONEDNN and cpu_field("vendor_id") == "AuthenticAMD"
SMALL_WEIGHT = 1 << 16  # below this many elements, oneDNN's set-up costs more than it saves


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """Return `x @ weight.T`, for a weight of any strides."""
    if (
        MKL_IS_SLOW
        and x.is_cpu
        and x.dtype == weight.dtype == torch.float32
        and weight.numel() >= SMALL_WEIGHT
        and not torch.is_autocast_enabled("cpu")
        and not torch.compiler.is_compiling()
    ):
        return _OneDnnLinear.apply(x, weight)
    return F.linear(x, weight)


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


class _OneDnnLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        dense = weight.is_contiguous() or weight.T.is_contiguous()
        return onednn_linear(x, weight if dense else weight.contiguous())

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = linear(grad, weight.T) if ctx.needs_input_grad[0] else None
        grad_weight = weight_gradient(grad, x) if ctx.needs_input_grad[1] else None
        return grad_x, grad_weight


def weight_gradient(grad: Tensor, x: Tensor) -> Tensor:
    """Return `grad.T @ x`, summed over all leading dimensions."""
    grad = grad.reshape(-1, grad.shape[-1])
    x = x.reshape(-1, x.shape[-1])
    if _is_computed_transposed(grad, outputs=grad.shape[1], inputs=x.shape[1]):
        return linear(x.T, grad.T).T
    return linear(grad.T, x.T)


def zero_weight_gradient(weight: Tensor) -> Tensor:
    """Return a total for `gradient_adder`, with the strides that make its products fastest."""
    if _is_computed_transposed(weight, *weight.shape):
        return weight.new_zeros(weight.T.shape).T
    return torch.zeros_like(weight)


def _is_computed_transposed(like: Tensor, outputs: int, inputs: int) -> bool:
    # oneDNN copies its left operand if that is transposed, so on a CPU the narrower one goes there.
    return like.is_cpu and inputs < outputs


def add_product(total: Tensor, a: Tensor, b: Tensor, alpha: float = 1.0) -> Tensor:
    """Compute total += alpha * a @ b, for a float32 `total`.

    A GPU adds a 16-bit product before it is rounded.
    """
    if total.is_cuda and a.dtype != total.dtype:
        return torch.addmm(total, a, b, out_dtype=total.dtype, alpha=alpha, out=total)
    return total.addmm_(a.to(total.dtype), b.to(total.dtype), alpha=alpha)


def compute_dtype(weight: Tensor) -> torch.dtype:
    """Return what a product with `weight` is computed in: autocast's type, or else its own."""
    device = weight.device.type
    mixed = device != "meta" and torch.is_autocast_enabled(device)
    return torch.get_autocast_dtype(device) if mixed else weight.dtype


def keep_compute_copy(weight: Tensor, dtype: torch.dtype) -> None:
    """Cast a float32 weight once for all packs of an optimizer step. A trained one must have a `grad`."""
    vars(weight)["compute_copy"] = weight.detach().to(dtype)


def compute_copy(weight: Tensor) -> Tensor | None:
    """Return the weight's copy from `keep_compute_copy`.

    Under `torch.compile` autocast does the cast instead.
    """
    return None if torch.compiler.is_compiling() else getattr(weight, "compute_copy", None)


def mixed_linear(x: Tensor, weight: Tensor) -> Tensor:
    """Run `linear` with the weight's compute copy, if it has one.

    The product adds into its float32 gradient.
    """
    copy = compute_copy(weight)
    return linear(x, weight) if copy is None else _MixedLinear.apply(x.to(copy.dtype), weight, copy)


def in_compute_type(weight: Tensor) -> Tensor:
    """Return the compute copy for any other use. Each use's gradient is added to the weight's in float32."""
    copy = compute_copy(weight)
    return weight if copy is None else _ComputeCopy.apply(weight, copy)


def gradient_adder(weight: Tensor, sampled: bool = False) -> Callable[[Tensor, Tensor, Tensor], Tensor]:
    """Return a function of (total, grad, x) that adds `weight_gradient(grad, x)` to a float32 `total`."""
    # A sampled vocabulary has other rows in every step, and a power of two stands for them.
    outputs = 1 << len(weight).bit_length() if sampled else len(weight)
    inputs = weight.shape[1]
    return choose(WEIGHT_GRADIENT, weight, outputs=outputs, inputs=inputs)


class _MixedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, copy: Tensor) -> Tensor:
        ctx.copy = copy
        ctx.total = weight.grad
        if weight.requires_grad:
            ctx.save_for_backward(x)
            ctx.add = gradient_adder(copy)
        return linear(x, copy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, None, None]:
        if ctx.needs_input_grad[1]:
            ctx.add(ctx.total, grad, *ctx.saved_tensors)
        return grad @ ctx.copy if ctx.needs_input_grad[0] else None, None, None


class _ComputeCopy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weight: Tensor, copy: Tensor) -> Tensor:
        ctx.total = weight.grad
        return copy.view_as(copy)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, None]:
        ctx.total.add_(grad)
        return None, None


def _multiply_then_add(total: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    # The product is made with the strides of `total`: adding across other strides is several times slower.
    grad = grad.flatten(0, -2)
    x = x.flatten(0, -2)
    return total.add_(linear(grad.T, x.T) if total.is_contiguous() else linear(x.T, grad.T).T)


def _accumulate_in_product(total: Tensor, grad: Tensor, x: Tensor) -> Tensor:
    return add_product(total, grad.flatten(0, -2).T, x.flatten(0, -2))


def _trial(rand: RandomInputs, outputs: int, inputs: int) -> Trial:
    outputs = min(outputs, (1 << 27) // inputs)  # a whole vocabulary's would not fit beside the activations
    grad = rand(rand.rows, outputs)
    x = rand(rand.rows, inputs)
    total = rand(outputs, inputs, dtype=torch.float32).mul_(rand.rows**0.5 / 2)

    def run(add: Callable[[Tensor, Tensor, Tensor], Tensor]) -> list[Tensor]:
        result = total.clone()
        add(result, grad, x)
        return [result]

    return run


WEIGHT_GRADIENT = Operation(
    "weight gradient", _multiply_then_add, {"addmm": lambda: _accumulate_in_product}, _trial
)
