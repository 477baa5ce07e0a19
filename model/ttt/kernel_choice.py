"""Choosing the attention kernel of a run."""

import importlib.util

import torch
from torch import Tensor

from eagle3_mla.console import warn
from eagle3_mla.errors import UserError
from eagle3_mla.model.kernels.mergeable_attention import (
    CpuFlashKernel,
    CudaEfficientKernel,
    CudaFlashKernel,
    FlashAttnKernel,
    Kernel,
    MatmulKernel,
)
from eagle3_mla.model.layers.mla import MLAShape
from eagle3_mla.model.ttt.attention import kernel_inputs, ttt_attention
from eagle3_mla.model.ttt.pack import RowRange


def choose_kernel(name: str, shape: MLAShape, device: torch.device, dtype: torch.dtype) -> Kernel:
    """The first kernel of the back end `name` that agrees with plain matrix products on a small input."""
    candidates: list[type[Kernel]] = []
    flash = device.type == "cuda" and dtype != torch.float32
    if name == "flash_attn" and not flash:
        raise UserError("train.attention is flash_attn, which needs a GPU and bfloat16. Set it to auto.")
    if name == "flash_attn" or (name == "auto" and flash and importlib.util.find_spec("flash_attn")):
        candidates.append(FlashAttnKernel)
    if name in ("auto", "torch"):
        candidates += [CudaFlashKernel] if flash else []
        candidates.append(CudaEfficientKernel if device.type == "cuda" else CpuFlashKernel)
    for candidate in candidates:
        try:
            kernel = candidate()
            error = kernel_error(kernel, shape, device, dtype)
            if error < (1e-3 if dtype == torch.float32 else 3e-2):
                return kernel
            fault = f"differs from plain attention by {error:.1%}"
        except (RuntimeError, TypeError, UserError) as failure:
            fault = f"failed: {str(failure).partition(chr(10))[0]}"
        if name == "flash_attn":
            raise UserError(f"train.attention is flash_attn, but it {fault}. Set it to torch.")
        warn(f"{candidate.name} {fault}. A slower attention kernel takes over.")
    return MatmulKernel()


@torch.enable_grad()
def kernel_error(kernel: Kernel, shape: MLAShape, device: torch.device, dtype: torch.dtype) -> float:
    """The largest relative error of the output and the gradients, against float32 matrix products."""
    runs = [RowRange(0, 0, 5), RowRange(0, 41, 70), RowRange(111, 120, 1)]
    rows, tokens = 76, 121
    generator = torch.Generator().manual_seed(0)
    sizes = [(rows, shape.key_width), (tokens, shape.key_width), (tokens, shape.value_width)]
    sizes += [(rows, shape.key_width), (rows, shape.value_width), (rows, shape.value_width)]
    drawn = [torch.randn(count, 2, width, generator=generator).to(device, dtype) for count, width in sizes]

    def results(kernel: Kernel, dtype: torch.dtype) -> list[Tensor]:
        q, k, v, own_k, own_v, grad = (tensor.to(dtype, copy=True).requires_grad_() for tensor in drawn)
        first = kernel_inputs(kernel, k, v)
        out = ttt_attention(
            kernel, runs, shape.key_width**-0.5, q, first, [(own_k, own_v)], shape.value_width
        )
        return [out.detach(), *torch.autograd.grad(out, (q, k, v, own_k, own_v), grad)]

    pairs = zip(results(kernel, dtype), results(MatmulKernel(), torch.float32), strict=True)
    return float(torch.stack([(found - wanted).norm() / wanted.norm() for found, wanted in pairs]).max())
