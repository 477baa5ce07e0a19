"""silu(gate) * up in one pass, forward and backward."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from eagle3_mla.model.kernels.triton.launch import as_rows, launch


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return _SwiGLU.apply(gate, up)


class _SwiGLU(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        out = gate.new_empty(gate.shape)
        _launch(gate, up, None, out, None)
        ctx.save_for_backward(gate, up)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        grads = gate.new_empty(gate.shape), up.new_empty(up.shape)
        _launch(gate, up, grad.contiguous(), *grads)
        return grads


def _launch(gate: Tensor, up: Tensor, grad: Tensor | None, out: Tensor, grad_up: Tensor | None) -> None:
    gate = as_rows(gate)
    up = as_rows(up)
    rows, width = gate.shape
    grid = triton.cdiv(rows, 8), triton.cdiv(width, 512)
    tensors = gate, up, grad, out, grad_up
    launch(
        _swiglu,
        grid,
        *tensors,
        gate.stride(0),
        up.stride(0),
        rows,
        WIDTH=width,
        ROWS=8,
        BLOCK=512,
        num_warps=8,
    )


@triton.jit(do_not_specialize=["rows"])
def _swiglu(
    GATE: tl.tensor, UP: tl.tensor, GRAD: tl.tensor, OUT: tl.tensor, GRAD_UP: tl.tensor,
    gate_stride: tl.tensor, up_stride: tl.tensor, rows: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Compute silu(gate) * up. With a `GRAD` it is the backward pass, and `OUT` takes the gate's gradient."""
    row = (tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS))[:, None]
    column = (tl.program_id(1) * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (row < rows) & (column < WIDTH)
    place = row * WIDTH + column
    gate = tl.load(GATE + row * gate_stride + column, inside, 0.0).to(tl.float32)
    up = tl.load(UP + row * up_stride + column, inside, 0.0).to(tl.float32)
    sigmoid = tl.sigmoid(gate)
    if GRAD is None:
        out = gate * sigmoid * up
    else:
        grad = tl.load(GRAD + place, inside, 0.0).to(tl.float32)
        tl.store(GRAD_UP + place, (grad * gate * sigmoid).to(GRAD_UP.dtype.element_ty), inside)
        out = grad * up * sigmoid * (1 + gate * (1 - sigmoid))
    tl.store(OUT + place, out.to(OUT.dtype.element_ty), inside)
