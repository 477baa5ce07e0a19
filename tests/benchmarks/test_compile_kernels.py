"""`make compile-kernels`, in a process of its own: the other tests have Triton's interpreter switched on."""

import os
import subprocess
import sys

import pytest

from benchmarks.gpu_check import ROOT

pytest.importorskip("triton")

PLANTED = """
import json, torch, triton, triton.language as tl
from benchmarks.cost.compile_kernels import Compiled, compile_call, unreached, variant_key
from eagle3_mla.model.kernels.triton.launch import KernelCall, Work

@triton.jit
def product(A, OUT, K: tl.constexpr, WIDTH: tl.constexpr):
    place = tl.arange(0, WIDTH)[:, None] * 64 + tl.arange(0, 64)[None, :]
    total = tl.zeros([WIDTH, WIDTH], tl.float32)
    for start in range(K):
        a = tl.load(A + start * 64 * WIDTH + place)
        total = tl.dot(a, tl.trans(a), total)
    tl.store(OUT + tl.arange(0, WIDTH), tl.sum(total, 1))

def call(width, stages):
    tensors = [torch.empty(16, device="meta", dtype=dtype) for dtype in (torch.bfloat16, torch.float32)]
    return KernelCall(product, (1,), tuple(tensors), {"K": 64, "WIDTH": width, "num_stages": stages}, Work())

assert compile_call(call(64, 2), 89, "").fault is None
assert "shared memory, and there are 101,376" in compile_call(call(64, 16), 89, "").fault
assert compile_call(call(64, 16), 80, "").fault is None
assert "does not compile" in compile_call(call(48, 2), 89, "").fault
assert variant_key(call(64, 2)) == variant_key(call(64, 2)) != variant_key(call(64, 3))

missed = unreached([Compiled("muon._symmetric_product", 90, "")])
assert "norm._forward" in missed and not missed & {"muon._symmetric_product", "launch.dot"}
"""


def python(*arguments):
    environment = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)


def test_an_oversized_tile_a_compile_error_and_an_unreached_kernel_are_found(tmp_path):
    (script := tmp_path / "planted.py").write_text(PLANTED)
    done = python(script)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("only", "status"), [("rotary", 0), ("no such kernel", 1)])
def test_the_command_compiles_what_a_recipe_launches(only, status):
    options = ["--architectures", 80, "--dtypes", "bfloat16", "--only", only]
    done = python("-m", "benchmarks.cost.compile_kernels", "quickstart", *options)
    assert done.returncode == status, done.stderr
    assert ("│ rotary._rotate" in done.stdout) == (status == 0)
