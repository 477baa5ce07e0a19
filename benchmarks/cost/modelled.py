"""Today's code on the fake GPU, with its kernels chosen without trials and its Triton launches counted."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from benchmarks.cost.fake_cuda import fake_cuda
from benchmarks.cost.fake_gpu import FakeGpu
from benchmarks.cost.trace import Launch, Trace, bytes_of
from eagle3_mla.model.kernels.choice.chooser import Chooser, choosing_with
from eagle3_mla.model.kernels.choice.operation import PLAIN, TRITON, Case
from eagle3_mla.model.kernels.triton.launch import KernelCall, intercepted
from eagle3_mla.recipe.section import KernelSetting


class Untried(Chooser):
    """A chooser that takes our Triton kernel if there is one, or else the first candidate.

    `cases` lists the cases that it has met.
    """

    def __init__(self, setting: KernelSetting) -> None:
        super().__init__(setting)
        self.cases: list[Case] = []

    def decide(self, case: Case, forced: str | None) -> str:
        self.cases.append(case)
        # flash-linear-attention asks the CUDA driver as it is imported.
        candidates = [name for name in case.operation.candidates if name != "fla"]
        return forced or (TRITON if TRITON in candidates else next(iter(candidates), PLAIN))


def kernel_name(kernel: Any) -> str:
    return f"{kernel.fn.__module__.rpartition('.')[2]}.{kernel.fn.__name__}"


@contextmanager
def modelled_gpu(
    chooser: Chooser, architecture: int = 90, observe: Callable[[KernelCall], None] = lambda call: None
) -> Iterator[FakeGpu]:
    def record(call: KernelCall) -> None:
        observe(call)
        work = call.work
        name = f"Triton {kernel_name(call.kernel)}"
        moved = bytes_of(call.tensors) if work.bytes is None else work.bytes
        gpu.record(Launch(name, work.kind, moved, work.flops, call.tensors[0].dtype == torch.float32))

    with fake_cuda(architecture) as gpu, choosing_with(chooser), intercepted(record):
        yield gpu


def warm_trace(gpu: FakeGpu, *works: Callable[[], object]) -> Iterator[Trace]:
    """Trace the second run of each work."""
    for work in works:
        work()
    return map(gpu.trace, works)
