"""A GPU that computes nothing: it records launches, memory and the order of its streams.

Its tensors live on the meta device, and host tensors stay real. Reading a device tensor gives zeros,
except that counts are spread evenly. `fake_cuda` makes PyTorch send its work here.
"""

import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from benchmarks.cost.trace import Launch, Trace, bytes_of, count, tensors_in

aten = torch.ops.aten
CUDA = torch.device("cuda", 0)
META = torch.device("meta")
_LARGE = 1 << 20  # elements of a host tensor whose values are not worth computing
_NOTHING: tuple[Trace | None, int] = (None, 0)
is_meta = torch._C.TensorBase.is_meta.__get__


class _Thread(threading.local):
    in_kernel = False  # PyTorch's shape functions are running, and must see the meta device
    is_background = False
    stream: "Stream | None" = None


this_thread = _Thread()


class FakeGpu:
    """The state of the device. `fake_cuda` makes one."""

    def __init__(self) -> None:
        self.live_bytes = 0
        self._trace = Trace()
        self._storages: weakref.WeakSet[Any] = weakref.WeakSet()
        self._pinned: weakref.WeakSet[Any] = weakref.WeakSet()
        self._counts: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._shapes: dict[Any, Any] = {}
        self._lock = threading.Lock()
        self.main_stream = Stream()
        self.autocast_weights: dict[int, tuple[Tensor, Tensor]] = {}

    def trace(self, work: Callable[[], object]) -> Trace:
        trace = Trace(peak_bytes=self.live_bytes)
        self._trace = trace
        work()
        self._trace = Trace()
        return trace

    @contextmanager
    def copying_into(self, part: Trace) -> Iterator[None]:
        """Record the launches inside the block in `part` as well."""
        first = len(self._trace.launches)
        yield
        part.launches += self._trace.launches[first:]

    def trace_layer(self, streams: Iterator[Tensor]) -> Trace:
        """Trace the one layer of a streamed pass, without the embedding but with what was read ahead."""
        before = self.trace(lambda: next(streams))
        layer = self.trace(lambda: list(streams))
        layer.launches += [launch for launch in before.launches if launch.stream == "background"]
        return layer

    def record(self, launch: Launch) -> None:
        stream = self.current_stream()
        if stream is not self.main_stream:
            launch = replace(launch, stream="background" if this_thread.is_background else "side")
        with self._lock:
            trace = self._trace
            awaited_in, awaited = stream.awaited
            stream.latest = (trace, len(trace.launches))
            stream.awaited = _NOTHING
            trace.launches.append(replace(launch, after=awaited) if awaited_in is trace else launch)

    def current_stream(self, device: object = None) -> "Stream":
        return this_thread.stream or self.main_stream

    def pin(self, tensor: Tensor) -> Tensor:
        self._pinned.add(tensor.untyped_storage())
        return tensor

    def is_pinned(self, tensor: Tensor) -> bool:
        return tensor.untyped_storage() in self._pinned

    def run(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Run an ATen operation."""
        inputs = list(tensors_in(args, list(kwargs.values())))
        if kwargs.get("device") != META and not any(map(is_meta, inputs)):
            return _on_host(operation, args, kwargs)
        if operation is aten._local_scalar_dense.default:
            self._transfer(value := self._read(args[0]), args[0], non_blocking=False)
            return value.item()
        if operation is aten._to_copy.default and kwargs.get("device", args[0].device) != args[0].device:
            source = args[0]
            dtype = kwargs.get("dtype") or args[0].dtype
            result = torch.empty_like(source, device=META, dtype=dtype)
            result = self._read(source, dtype) if is_meta(source) else result
            self._transfer(result, source, kwargs.get("non_blocking", False))
        elif operation is aten.copy_.default and is_meta(args[0]) != is_meta(args[1]):
            self._transfer(result := args[0], args[1], any(args[2:]) or kwargs.get("non_blocking", False))
        else:
            result = self._result(operation, args, kwargs)
            named = dict(zip((item.name for item in operation._schema.arguments), args, strict=False))
            if launch := count(operation, named | kwargs, result):
                self.record(launch)
        for tensor in filter(is_meta, tensors_in(result)):
            if not any(tensor.untyped_storage() is one.untyped_storage() for one in inputs):
                self._allocate(tensor.untyped_storage())
        return result

    def _result(self, operation: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = operation.overloadpacket.__name__
        schema = operation._schema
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
        name, host = ("to the host", destination) if is_meta(source) else ("to the GPU", source)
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
    """Run an operation on the host.

    Large copies and random fills are left out, so that gigabytes of features are never touched.
    """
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


class Stream:
    """A simulated CUDA stream.

    It knows its latest launch, and the one that its next must wait for, each as (trace, place).
    """

    device = CUDA

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.latest = _NOTHING
        self.awaited = _NOTHING

    def wait_stream(self, other: "Stream | Event") -> None:
        if other.latest[0] is not self.awaited[0] or other.latest[1] > self.awaited[1]:
            self.awaited = other.latest

    wait_event = wait_stream

    def record_event(self, event: "Event | None" = None) -> "Event":
        event = event or Event()
        event.latest = self.latest
        return event

    def synchronize(self) -> None:
        pass


class Event:
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.latest = _NOTHING

    def record(self, stream: Stream | None = None) -> None:
        (stream or torch.cuda.current_stream()).record_event(self)

    def wait(self, stream: Stream | None = None) -> None:
        (stream or torch.cuda.current_stream()).wait_event(self)

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


@contextmanager
def on_stream(stream: Stream | None) -> Iterator[None]:
    before = this_thread.stream
    this_thread.stream = stream or this_thread.stream
    try:
        yield
    finally:
        this_thread.stream = before
