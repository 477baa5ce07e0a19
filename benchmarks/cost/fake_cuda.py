"""Running CUDA code paths with no GPU, on tensors that have a shape and no values.

PyTorch's own `FakeTensorMode` cannot differentiate or index a CUDA tensor in a build without CUDA. So
the tensors here live on the meta device, and tell Python that they are on `cuda:0`. What PyTorch decides
by device in C++ is done here instead: autocast, and the fused kernels of RMS norm and attention.
"""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.cost.fake_gpu import CUDA, META, Event, FakeGpu, Stream, is_meta, on_stream, this_thread
from benchmarks.cost.trace import Launch, bytes_of, tensors_in

aten = torch.ops.aten
SHARED_BYTES = {80: 166_912, 89: 101_376, 90: 232_448, 100: 232_448}  # most for one block, by architecture

# CUDA's autocast rules, for the functions that a transformer calls.
_IN_LOW_PRECISION = {
    "linear",
    "matmul",
    "mm",
    "bmm",
    "addmm",
    "baddbmm",
    "einsum",
    "scaled_dot_product_attention",
}
_IN_FLOAT32 = {"softmax", "log_softmax", "logsumexp", "sum", "cumsum", "exp", "log", "pow", "rsqrt", "norm"}


class _Kernels(TorchDispatchMode):
    def __init__(self, gpu: FakeGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        this_thread.in_kernel = True
        try:
            with torch._C.DisableTorchFunction():
                return self.gpu.run(func, args, kwargs or {})
        finally:
            this_thread.in_kernel = False


class _Functions(TorchFunctionMode):
    """A mode that sends CUDA's work to the meta device, and stands in for CUDA's side of PyTorch's C++."""

    def __init__(self, gpu: FakeGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        gpu = self.gpu
        if name == "__get__" or func is torch.device:
            return func(*args, **(kwargs or {}))
        if str((kwargs or {}).get("device")) == "meta":  # an outline of a module, which takes no memory
            with _disable_current_modes():
                return func(*args, **kwargs)
        args = tuple(map(_to_meta, args))
        kwargs = {key: _to_meta(value) for key, value in (kwargs or {}).items()}
        if name == "pin_memory":
            return gpu.pin(args[0])
        if name == "is_pinned":
            return gpu.is_pinned(args[0])
        if kwargs.pop("pin_memory", False):
            return gpu.pin(func(*args, **kwargs))
        if name in ("tensor", "as_tensor") and kwargs.get("device") == META:
            return func(*args, **(kwargs | {"device": "cpu"})).to(META)
        if not any(map(is_meta, tensors_in(args))):
            return func(*args, **kwargs)
        if name == "tolist":
            return args[0].cpu().tolist()
        if torch.is_autocast_enabled("cuda"):
            args = self._autocast(name, args, kwargs)
        if name == "rms_norm":
            return _FusedNorm.apply(gpu, args[0], kwargs.get("weight", args[2] if args[2:] else None))
        if name == "scaled_dot_product_attention":
            return _fused_attention(*args, **kwargs)
        return func(*args, **kwargs)

    def _autocast(self, name: str, args: tuple, kwargs: dict[str, Any]) -> tuple:
        if name not in _IN_LOW_PRECISION | _IN_FLOAT32 or kwargs.keys() & {"out", "dtype", "out_dtype"}:
            return args
        dtype = torch.float32 if name in _IN_FLOAT32 else torch.get_autocast_dtype("cuda")

        def cast(value: Any) -> Any:
            if not (isinstance(value, Tensor) and value.is_floating_point() and value.dtype != dtype):
                return value
            if not (value.is_leaf and value.requires_grad):
                return value.to(dtype)
            if id(value) not in self.gpu.autocast_weights:  # kept until the autocast block ends
                self.gpu.autocast_weights[id(value)] = value, value.to(dtype)
            return self.gpu.autocast_weights[id(value)][1]

        return tuple(map(cast, args))


def _to_meta(value: Any) -> Any:
    is_cuda = isinstance(value, (str, torch.device)) and str(value).partition(":")[0] == "cuda"
    return META if is_cuda else value


class _FusedNorm(torch.autograd.Function):
    """The fused norm, as CUDA launches it.

    CUDA has one kernel forward, and two backward: for the input and for the weight.
    """

    @staticmethod
    def forward(ctx: Any, gpu: FakeGpu, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.gpu = gpu
        ctx.save_for_backward(x, weight)
        gpu.record(Launch("rms_norm", "other", 2 * bytes_of(x)))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad.contiguous()
        grads = []
        for tensor, wanted in zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True):
            grads.append(torch.empty_like(tensor) if wanted else None)
            if wanted:
                ctx.gpu.record(Launch("rms_norm_backward", "other", bytes_of(grad, grad, tensor)))
        return None, *grads


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    causal = options.get("is_causal", False)
    scale = options.get("scale")
    if attn_mask is None and query.itemsize == 2:
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scale)[0]
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, True, 0.0, causal, scale=scale
    )[0]


def _pretending(name: str, on_gpu: Any) -> property:
    real = getattr(torch._C.TensorBase, name).__get__

    def read(tensor: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            return on_gpu if is_meta(tensor) and not this_thread.in_kernel else real(tensor)

    return property(read)


@contextmanager
def fake_cuda(architecture: int = 90, memory: float = 80e9) -> Iterator[FakeGpu]:
    """Simulate one GPU inside this block, and in the threads that it starts."""
    gpu = FakeGpu()
    major, minor = divmod(architecture, 10)
    properties = SimpleNamespace(
        name=f"modelled sm_{architecture}",
        major=major,
        minor=minor,
        total_memory=int(memory),
        multi_processor_count=132,
        shared_memory_per_block_optin=SHARED_BYTES[architecture],
    )
    answers = {
        "is_available": True,
        "is_bf16_supported": True,
        "is_current_stream_capturing": False,
        "device_count": 1,
        "current_device": 0,
        "get_device_name": properties.name,
        "get_device_capability": (major, minor),
        "get_device_properties": properties,
        "mem_get_info": (int(memory), int(memory)),
        "default_stream": gpu.main_stream,
        "device": nullcontext(),
        **dict.fromkeys(["set_device", "synchronize", "empty_cache"]),
    }
    cuda = {name: lambda *args, answer=answer, **kwargs: answer for name, answer in answers.items()}
    cuda |= {"Stream": Stream, "Event": Event, "stream": on_stream, "current_stream": gpu.current_stream}
    run_thread = threading.Thread.run
    run_backward = torch.autograd._engine_run_backward
    generator = torch.Generator

    def thread(self: threading.Thread) -> None:
        this_thread.is_background = True
        with _Functions(gpu), _Kernels(gpu):
            run_thread(self)

    def backward(*args: Any, **kwargs: Any) -> Any:
        with _Functions(gpu):  # PyTorch leaves a function mode for the length of the call that it handles
            return run_backward(*args, **kwargs)

    class HostGenerator(generator):
        def __new__(cls, device: object = None) -> Any:
            return generator()

    patches = [
        mock.patch.multiple(torch.cuda, **cuda),
        mock.patch.object(threading.Thread, "run", thread),
        mock.patch.object(torch.autograd, "_engine_run_backward", backward),
        mock.patch.object(torch, "Generator", HostGenerator),
        mock.patch.object(torch, "clear_autocast_cache", gpu.autocast_weights.clear),
        mock.patch.object(Tensor, "record_stream", lambda tensor, stream: None),
        mock.patch.object(Tensor, "device", _pretending("device", CUDA)),
        mock.patch.object(Tensor, "is_cuda", _pretending("is_cuda", True)),
        mock.patch.object(Tensor, "is_meta", _pretending("is_meta", False)),
    ]
    with ExitStack() as stack:
        for context in (*patches, _Functions(gpu), _Kernels(gpu)):
            stack.enter_context(context)
        yield gpu
