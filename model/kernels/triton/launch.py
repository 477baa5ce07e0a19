"""The one way in which a Triton kernel is started, so that a cost model or a compiler can stand in for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal

import torch
import triton
import triton.language as tl
from torch import Tensor

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
_OPTIONS = {"enable_fp_fusion": True}  # fused multiply-adds, which Triton 3.10 no longer has by default


@dataclass(frozen=True)
class Work:
    """What a launch does, for `make bench-model`."""

    kind: Literal["product", "attention", "other"] = "other"
    flops: float = 0.0
    bytes: float | None = None  # read and written. Default: each tensor among the arguments, once


@dataclass(frozen=True)
class KernelCall:
    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    options: dict[str, Any]  # compile-time constants, `num_warps` and `num_stages`
    work: Work

    @property
    def tensors(self) -> list[Tensor]:
        flat = (item for one in self.arguments for item in (one if isinstance(one, tuple) else (one,)))
        return [item for item in flat if isinstance(item, Tensor)]

    def run(self) -> None:
        device = self.tensors[0].device
        # Triton launches on the current GPU, whichever the tensors are on.
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            self.kernel[self.grid](*self.arguments, **self.options)


_handler: Callable[[KernelCall], None] = KernelCall.run


def launch(
    kernel: Any, grid: tuple[int, ...], *arguments: Any, work: Work | None = None, **options: Any
) -> None:
    if all(grid):
        _handler(KernelCall(kernel, grid, arguments, options | _OPTIONS, work or Work()))


@contextmanager
def intercepted(handler: Callable[[KernelCall], None]) -> Iterator[None]:
    """Hand each launch to `handler`, which may run it or not."""
    global _handler
    before = _handler
    _handler = handler
    try:
        yield
    finally:
        _handler = before


def shared_memory(device: torch.device) -> int:
    """Return the bytes that one block may take. The interpreter is given an H100's."""
    if device.type != "cuda":
        return 232_448
    properties: Any = torch.cuda.get_device_properties(device)  # its stub lacks this attribute
    return int(properties.shared_memory_per_block_optin)


def as_rows(tensor: Tensor) -> Tensor:
    """Return a matrix [rows, width] with neighbouring columns, as a view where that is possible.

    Rows may have any stride.
    """
    rows = tensor.flatten(0, -2) if tensor.ndim > 1 else tensor[None]
    return rows if rows.stride(1) == 1 else rows.contiguous()


def row_tile(width: int, numbers: int = 4096) -> dict[str, Any]:
    """Return the options of a kernel that holds whole rows. Narrow ones share a block of about `numbers`."""
    block = triton.next_power_of_2(width)
    rows = max(numbers // block, 1)
    return {"WIDTH": width, "BLOCK": block, "ROWS": rows, "num_warps": min(max(rows * block // 512, 4), 16)}


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Return total + a @ b in float32. Float32 inputs are not rounded to TF32, as in PyTorch."""
    if INTERPRETED:  # NumPy has no bfloat16, and the interpreter would multiply the bits as integers
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    return tl.dot(a, b, total, input_precision="ieee")
