"""Compile every Triton kernel at the widths of every shipped recipe, for GPUs that are not here.

    make compile-kernels
    python -m benchmarks.cost.compile_kernels [RECIPE ...] [--architectures 90] [--dtypes bfloat16] [--jobs N]

Nothing runs. It fails if a kernel does not compile, if one needs more shared or tensor memory than the
architecture has, or, unless recipes or kernels are named, if some kernel was never reached. It compiles with
the Triton that it imports; the make target runs it with each version that a supported PyTorch brings.
Triton caches what it compiles.
"""

import argparse
import importlib
import multiprocessing
import pkgutil
import re
import subprocess
import sys
from collections.abc import Hashable, Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from tempfile import NamedTemporaryFile
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
from rich.table import Table
from torch import Tensor
from triton.backends.compiler import GPUTarget

from benchmarks.cost.fake_cuda import SHARED_BYTES
from benchmarks.cost.modelled import Untried, kernel_name
from benchmarks.cost.recipe_launches import Widths, launches
from benchmarks.real_configs import SHIPPED
from eagle3_mla.console import say, show
from eagle3_mla.model.kernels import triton as our_kernels
from eagle3_mla.model.kernels.triton.launch import KernelCall

TENSOR_COLUMNS = 512  # of Blackwell's tensor memory. Kernels for earlier architectures use none


@dataclass(frozen=True)
class Compiled:
    kernel: str
    architecture: int
    variant: str  # its types and compile-time constants, and the first recipe that needs it
    shared_bytes: int = 0
    tensor_columns: int = 0
    spills: int = 0  # see `spills_in_loops`
    error: str = ""

    @property
    def fault(self) -> str | None:
        most = SHARED_BYTES[self.architecture]
        if self.shared_bytes > most:
            return f"needs {self.shared_bytes:,} bytes of shared memory, and there are {most:,}"
        if self.tensor_columns > TENSOR_COLUMNS:
            return f"needs {self.tensor_columns} columns of tensor memory, and there are {TENSOR_COLUMNS}"
        return f"does not compile: {self.error}" if self.error else None


def variant_key(call: KernelCall) -> Hashable:
    """Return the key of a launch's variant. Launches with one key are compiled once.

    Triton makes a constant of an integer that is 1, which can break a kernel. It also specialises on
    divisibility by 16, which is left out here: that would multiply the variants by the ways to count rows.
    """

    def kind(value: Any) -> Hashable:
        if isinstance(value, tuple):
            return tuple(map(kind, value))
        return value.dtype if isinstance(value, Tensor) else (type(value), value == 1)

    return call.kernel, kind(call.arguments), tuple(sorted(call.options.items()))


@contextmanager
def _compiling_for(architecture: int) -> Iterator[None]:
    """Make Triton compile for this architecture.

    Triton keeps a compiler for each device, so the architecture stands in as the device's number.
    """
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    with mock.patch.object(triton.runtime.driver, "_active", driver):
        yield


def compile_call(call: KernelCall, architecture: int, recipe: str) -> Compiled:
    types = dict.fromkeys(str(tensor.dtype).removeprefix("torch.") for tensor in call.tensors)
    constants = (f"{name}={value}" for name, value in call.options.items())
    result = partial(
        Compiled, kernel_name(call.kernel), architecture, f"{recipe}: {' '.join([*types, *constants])}"
    )
    try:
        with _compiling_for(architecture):
            kernel = call.kernel.run(*call.arguments, grid=call.grid, warmup=True, **call.options)
    except Exception as error:  # each stage of the compiler has errors of its own
        return result(error=f"{type(error).__name__}: {' '.join(str(error).split())[-300:]}")
    return result(
        kernel.metadata.shared, kernel.metadata.tmem_size or 0, spills_in_loops(kernel.asm["cubin"])
    )


def spills_in_loops(cubin: bytes) -> int:
    """Count the loads and stores of spilled registers that lie inside a loop."""
    with NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, file.name]
        dump = partial(subprocess.run, capture_output=True, text=True, check=True)
        if " STACK:0 " in dump([*command, "-res-usage"]).stdout:
            return 0
        listing = dump([*command, "-sass"]).stdout
    code = {int(address, 16): text for address, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", listing)}
    # Behind the last exit lie the waits for barriers, which jump back into the code and are no loops of it.
    end = max(address for address, text in code.items() if "EXIT" in text)
    loops = [
        range(int(jump[1], 16), address)
        for address, text in code.items()
        if address < end and (jump := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text))
    ]
    spills = (address for address, text in code.items() if re.search(r"\b(LDL|STL)\b", text))
    return sum(any(address in loop for loop in loops) for address in spills)


def compile_recipes(recipes: Sequence[str], only: str, architecture: int, dtype: str) -> list[Compiled]:
    """Compile the kernels of the recipes. `only` is a part of the names of the kernels that are wanted."""
    done: dict[Hashable, Compiled] = {}
    chooser = Untried("triton")
    for widths, recipe in {Widths.of(recipe): recipe for recipe in recipes}.items():
        for call in launches(widths, getattr(torch, dtype), architecture, chooser):
            if only in kernel_name(call.kernel) and (key := variant_key(call)) not in done:
                compiled = compile_call(call, architecture, recipe)
                done[key] = compiled
                if compiled.fault:
                    say(f"FAULT, sm_{architecture}: {compiled.kernel} ({compiled.variant}) {compiled.fault}")
        say(f"sm_{architecture}, {dtype}, {recipe}: {len(done)} variants so far")
    return list(done.values())


def unreached(compiled: Iterable[Compiled]) -> set[str]:
    """Return the `@triton.jit` functions that were not compiled, neither as a kernel nor as a part of one."""
    functions = {}
    for module in pkgutil.walk_packages(our_kernels.__path__, f"{our_kernels.__name__}."):
        members = vars(importlib.import_module(module.name)).values()
        functions |= {kernel_name(one): one for one in members if isinstance(one, triton.JITFunction)}
    waiting = {one.kernel for one in compiled} & functions.keys()
    while waiting:
        source = functions.pop(waiting.pop()).fn
        called = (source.__globals__.get(name) for name in source.__code__.co_names)
        waiting |= {
            kernel_name(one) for one in called if isinstance(one, triton.JITFunction)
        } & functions.keys()
    return set(functions)


def summary(compiled: Sequence[Compiled]) -> Table:
    architectures = sorted({one.architecture for one in compiled})
    table = Table(
        "Kernel",
        *(f"sm_{a} ({SHARED_BYTES[a] >> 10} KiB)" for a in architectures),
        caption="Variants; then the most shared KiB, columns of tensor memory, and spills in loops",
    )

    def cell(kernel: str, architecture: int) -> str:
        variants = [one for one in compiled if (one.kernel, one.architecture) == (kernel, architecture)]
        if not variants:
            return "0"
        shared = max(one.shared_bytes for one in variants) / 1024
        columns = max(one.tensor_columns for one in variants)
        return f"{len(variants)}; {shared:.0f}, {columns}, {max(one.spills for one in variants)}"

    for kernel in sorted({one.kernel for one in compiled}):
        table.add_row(kernel, *(cell(kernel, architecture) for architecture in architectures))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("recipes", nargs="*", metavar="RECIPE", help="default: all that are shipped")
    parser.add_argument(
        "--architectures", nargs="+", type=int, choices=list(SHARED_BYTES), default=list(SHARED_BYTES)
    )
    parser.add_argument(
        "--dtypes", nargs="+", choices=["bfloat16", "float32"], default=["bfloat16", "float32"]
    )
    parser.add_argument(
        "--jobs", type=int, default=1, help="processes; at most one for an architecture and type"
    )
    parser.add_argument("--only", default="", metavar="TEXT", help="the kernels with this in their names")
    args = parser.parse_args()
    if unknown := set(args.recipes) - set(SHIPPED):
        parser.error(f"there is no shipped recipe {unknown.pop()}")
    if triton.knobs.runtime.interpret:
        parser.error("TRITON_INTERPRET is set, under which nothing is compiled")
    work = [(architecture, dtype) for dtype in args.dtypes for architecture in args.architectures]
    with ProcessPoolExecutor(args.jobs, multiprocessing.get_context("spawn")) as pool:
        parts = pool.map(
            partial(compile_recipes, args.recipes or list(SHIPPED), args.only), *zip(*work, strict=True)
        )
        compiled = [one for part in parts for one in part]
    show(summary(compiled))
    faults = sum(one.fault is not None for one in compiled)
    missed = sorted(unreached(compiled))
    say(
        f"Triton {triton.__version__}: {len(compiled)} variants, {faults} faults. "
        f"Never reached: {', '.join(missed) or 'none'}."
    )
    sys.exit(1 if faults or not compiled or (missed and not args.recipes and not args.only) else 0)


if __name__ == "__main__":
    main()
