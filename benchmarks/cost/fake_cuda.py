"""Running CUDA code paths with no GPU, on tensors that have a shape and no values.

PyTorch's own `FakeTensorMode` cannot differentiate or index a CUDA tensor in a build without CUDA. So
the tensors here live on the meta device, and tell Python that they are on `cuda:0`. What PyTorch decides
by device in C++ is done here instead: autocast, and the fused kernels of RMS norm and attention.
Host tensors stay real. Reading a device tensor gives zeros, except that counts are spread evenly.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from benchmarks.cost.trace import Launch, Trace, bytes_of, count, tensors_in

aten = torch.ops.aten
CUDA, META = torch.device("cuda", 0), torch.device("meta")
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
_LARGE = 1 << 20  # elements of a host tensor whose values are not worth computing
_NOTHING: tuple[Trace | None, int] = (None, 0)
_is_meta = torch._C.TensorBase.is_meta.__get__


class _Thread(threading.local):
    in_kernel = False  # PyTorch's shape functions are running, and must see the meta device
    is_background = False
    stream: "_Stream | None" = None


_thread = _Thread()


class FakeGpu:
    """The state of the device. `fake_cuda` makes one."""

    def __init__(self) -> None:
        self.live_bytes, self._trace = 0, Trace()
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pinned: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._shapes: dict[Any, Any] = {}
        self._lock, self.main_stream = threading.Lock(), _Stream()
        self.autocast_weights: dict[int, tuple[Tensor, Tensor]] = {}

    def trace(self, work: Callable[[], object]) -> Trace:
        self._trace = trace = Trace(peak_bytes=self.live_bytes)
        work()
        self._trace = Trace()
        return trace

    def trace_layer(self, streams: Iterator[Tensor]) -> Trace:
        """The one layer of a streamed pass: without the embedding, but with what was read ahead meanwhile."""
        before, layer = self.trace(lambda: next(streams)), self.trace(lambda: list(streams))
        layer.launches += [launch for launch in before.launches if launch.stream == "background"]
        return layer

    def record(self, launch: Launch) -> None:
        stream = self.current_stream()
        if stream is not self.main_stream:
            launch = replace(launch, stream="background" if _thread.is_background else "side")
        with self._lock:
            trace, (awaited_in, awaited) = self._trace, stream.awaited
            stream.latest, stream.awaited = (trace, len(trace.launches)), _NOTHING
            trace.launches.append(replace(launch, after=awaited) if awaited_in is trace else launch)

    def current_stream(self, device: object = None) -> "_Stream":
        return _thread.stream or self.main_stream

    def pin(self, tensor: Tensor) -> Tensor:
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._pinned

    def run(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """An ATen operation."""
        inputs = list(tensors_in(args, list(kwargs.values())))
        if kwargs.get("device") != META and not any(map(_is_meta, inputs)):
            return _on_host(operation, args, kwargs)
        if operation is aten._local_scalar_dense.default:
            self._transfer(value := self._read(args[0]), args[0], non_blocking=False)
            return value.item()
        if operation is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            source, dtype = args[0], kwargs.get("dtype") or args[0].dtype
            result = torch.empty_like(source, device=META, dtype=dtype)
            result = self._read(source, dtype) if _is_meta(source) else result
            self._transfer(result, source, kwargs.get("non_blocking", False))
        elif operation is aten.copy_.default and _is_meta(args[0]) != _is_meta(args[1]):
            self._transfer(result := args[0], args[1], any(args[2:]) or kwargs.get("non_blocking", False))
        else:
            result = self._result(operation, args, kwargs)
            named = dict(zip((item.name for item in operation._schema.arguments), args, strict=False))
            if launch := count(operation, named | kwargs, result):
                self.record(launch)
        for tensor in filter(_is_meta, tensors_in(result)):
            if not any(tensor.untyped_storage() is one.untyped_storage() for one in inputs):
                self._allocate(tensor.untyped_storage())
        return result

    def _result(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name, schema = operation.overloadpacket.__name__, operation._schema
        if name == "bincount":
            counts = args[0].new_empty(kwargs.get("minlength") or args[2], dtype=torch.long)
            self._counts[counts.untyped_storage()] = args[0].numel()
            return counts
        if operation.is_view or torch.Tag.inplace_view in operation.tags or name == "_unsafe_view":
            return operation(*args, **kwargs)
        if not schema.returns:
            return None
        if schema.is_mutable and len(schema.returns) == 1:
            return kwargs.get("out", args[0])
        # Most shape functions are written in Python, and a streamed layer repeats a few thousands of times.
        key = (operation, _signature(args), _signature(list(kwargs.items())))
        if key in self._shapes:
            size, stride, dtype = self._shapes[key]
            return torch.empty_strided(size, stride, dtype=dtype, device=META)
        result = operation(*args, **kwargs)
        if isinstance(result, Tensor):
            self._shapes[key] = result.shape, result.stride(), result.dtype
        return result

    def _read(self, tensor: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if (total := self._counts.get(tensor.untyped_storage())) is not None:
            return torch.diff(torch.arange(len(tensor) + 1) * total // len(tensor))
        make = torch.empty if tensor.numel() > _LARGE else torch.zeros
        return make(tensor.shape, dtype=dtype or tensor.dtype)

    def _transfer(self, destination: Tensor, source: Tensor, non_blocking: bool) -> None:
        name, host = ("to the host", destination) if _is_meta(source) else ("to the GPU", source)
        kind = "pinned copy" if self.is_pinned(host) else "pageable copy"
        # CUDA stages up to 64 KB from pageable memory without waiting for the device.
        is_asynchronous = non_blocking and (self.is_pinned(host) or (host is source and host.nbytes <= 65536))
        self.record(Launch(name, kind, bytes_of(host), blocks_host=not is_asynchronous))

    def _allocate(self, storage: Any) -> None:
        if storage not in self._storages:
            self._storages.add(storage)
            self.live_bytes += storage.nbytes()
            self._trace.peak_bytes = max(self._trace.peak_bytes, self.live_bytes)
            weakref.finalize(storage, self._free, storage.nbytes())

    def _free(self, size: int) -> None:
        self.live_bytes -= size


def _on_host(operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Large copies and random fills are left out, so that gigabytes of features are never touched."""
    name = operation.overloadpacket.__name__
    if name in ("copy_", "mul_") and args[0].numel() > _LARGE:
        return args[0]
    if name in ("randn", "randint") and torch.Size(args[-1]).numel() > _LARGE:
        return torch.empty(args[-1], dtype=kwargs.get("dtype"))
    if name in ("_to_copy", "mul") and args[0].numel() > _LARGE and args[0].is_floating_point():
        return torch.empty_like(args[0], dtype=kwargs.get("dtype"))
    return operation(*args, **kwargs)


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype
    return tuple(map(_signature, value)) if isinstance(value, (list, tuple)) else (type(value), value)


class _Kernels(TorchDispatchMode):
    def __init__(self, gpu: FakeGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_dispatch__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        _thread.in_kernel = True
        try:
            with torch._C.DisableTorchFunction():
                return self.gpu.run(func, args, kwargs or {})
        finally:
            _thread.in_kernel = False


class _Functions(TorchFunctionMode):
    """Sends what is meant for CUDA to the meta device, and stands in for CUDA's side of PyTorch's C++."""

    def __init__(self, gpu: FakeGpu) -> None:
        super().__init__()
        self.gpu = gpu

    def __torch_function__(self, func: Any, types: Any, args: tuple = (), kwargs: Any = None) -> Any:
        name, gpu = getattr(func, "__name__", ""), self.gpu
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
        if not any(map(_is_meta, tensors_in(args))):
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
    """CUDA has one kernel forward, and two backward: for the input and for the weight."""

    @staticmethod
    def forward(ctx: Any, gpu: FakeGpu, x: Tensor, weight: Tensor) -> Tensor:
        x = x.contiguous()
        ctx.gpu = gpu
        ctx.save_for_backward(x, weight)
        gpu.record(Launch("rms_norm", "other", 2 * bytes_of(x)))
        return torch.empty_like(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        grad, grads = grad.contiguous(), []
        for tensor, wanted in zip(ctx.saved_tensors, ctx.needs_input_grad[1:], strict=True):
            grads.append(torch.empty_like(tensor) if wanted else None)
            if wanted:
                ctx.gpu.record(Launch("rms_norm_backward", "other", bytes_of(grad, grad, tensor)))
        return None, *grads


def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Tensor | None = None, **options: Any
) -> Tensor:
    causal, scale = options.get("is_causal", False), options.get("scale")
    if attn_mask is None and query.itemsize == 2:
        return aten._scaled_dot_product_flash_attention(query, key, value, 0.0, causal, scale=scale)[0]
    return aten._scaled_dot_product_efficient_attention(
        query, key, value, attn_mask, True, 0.0, causal, scale=scale
    )[0]


class _Stream:
    """It knows its latest launch, and the one that its next must wait for, each as (trace, place)."""

    device = CUDA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.latest = self.awaited = _NOTHING

    def wait_stream(self, other: "_Stream | _Event") -> None:
        if other.latest[0] is not self.awaited[0] or other.latest[1] > self.awaited[1]:
            self.awaited = other.latest

    wait_event = wait_stream

    def record_event(self, event: "_Event | None" = None) -> "_Event":
        event = event or _Event()
        event.latest = self.latest
        return event

    def synchronize(self) -> None:
        pass


class _Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.latest = _NOTHING

    def record(self, stream: _Stream | None = None) -> None:
        (stream or torch.cuda.current_stream()).record_event(self)

    def wait(self, stream: _Stream | None = None) -> None:
        (stream or torch.cuda.current_stream()).wait_event(self)

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


@contextmanager
def _on_stream(stream: _Stream | None) -> Iterator[None]:
    before, _thread.stream = _thread.stream, stream or _thread.stream
    try:
        yield
    finally:
        _thread.stream = before


def _pretending(name: str, on_gpu: Any) -> property:
    real = getattr(torch._C.TensorBase, name).__get__

    def read(tensor: Tensor) -> Any:
        with torch._C.DisableTorchFunction():
            return on_gpu if _is_meta(tensor) and not _thread.in_kernel else real(tensor)

    return property(read)


@contextmanager
def fake_cuda(architecture: int = 90, memory: float = 80e9) -> Iterator[FakeGpu]:
    """Inside this block, and in the threads that it starts, there seems to be one GPU."""
    gpu, (major, minor) = FakeGpu(), divmod(architecture, 10)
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
    cuda |= {"Stream": _Stream, "Event": _Event, "stream": _on_stream, "current_stream": gpu.current_stream}
    run_thread, run_backward = threading.Thread.run, torch.autograd._engine_run_backward
    generator = torch.Generator

    def thread(self: threading.Thread) -> None:
        _thread.is_background = True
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
