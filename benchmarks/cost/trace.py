"""What a GPU would be asked to do: each operation's arithmetic and bytes, counted from its shapes.

This module, `fake_gpu` and `fake_cuda` import nothing of the product, so they can trace an older release.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor

Kind = Literal["product", "attention", "other", "pinned copy", "pageable copy"]

_NO_KERNEL = {
    "empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view", "set_",
    "resize_", "record_stream", "is_pinned", "is_same_size", "_has_compatible_shallow_copy_type",
}  # fmt: skip
_ONLY_WRITE = {
    "zeros_like", "ones_like", "full_like", "new_zeros", "new_ones", "new_full", "fill_", "zero_", "normal_",
}  # fmt: skip
_GATHERS = {"index", "index_select", "embedding", "gather"}
# With how often each touches the chosen elements of its destination: an addition reads them first.
_SCATTERS = {"index_add_": 2, "scatter_add_": 2, "index_copy_": 1, "index_put_": 1, "_index_put_impl_": 1}
_PRODUCTS = {"mm": 0, "bmm": 0, "mv": 0, "addmm": 1, "addmm_": 1, "baddbmm": 1, "baddbmm_": 1}  # left operand


@dataclass(frozen=True)
class Launch:
    """One operation on the device. PyTorch may carry it out with more than one kernel."""

    name: str
    kind: Kind
    bytes: float
    flops: float = 0.0
    float32: bool = False  # of a product or an attention: it cannot use the 16-bit tensor cores
    stream: Literal["main", "side", "background"] = "main"  # background: a side stream of another thread
    after: int | None = None  # the place in the trace of a launch on another stream that it waits for
    blocks_host: bool = False  # the host waits for it to end


@dataclass
class Trace:
    launches: list[Launch] = field(default_factory=list)
    peak_bytes: int = 0  # on the device, with what was there before the trace began


def tensors_in(*values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, (list, tuple)):
            yield from tensors_in(*value)


def bytes_of(*values: Any) -> int:
    """Return the bytes that reading a tensor moves. A broadcast dimension is read once."""
    return sum(
        tensor.itemsize * math.prod(n for n, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
        for tensor in tensors_in(*values)
    )


def count(operation: Any, arguments: dict[str, Any], result: Any) -> Launch | None:
    """Return the work of an ATen operation whose `arguments` are given by name.

    It is None if the operation starts no kernel.
    """
    name = operation.overloadpacket.__name__
    values = list(arguments.values())
    if operation.is_view or name in _NO_KERNEL or torch.Tag.inplace_view in operation.tags:
        return None
    if not any(tensor.numel() for tensor in tensors_in(values if result is None else result)):
        return None
    read = bytes_of([value for key, value in arguments.items() if key != "out"])
    moved = read + bytes_of(result)
    if name in _PRODUCTS:
        left = values[_PRODUCTS[name]]
        flops = 2 * result.numel() * left.shape[-1]
        return Launch(name, "product", moved, flops, left.dtype == torch.float32)
    if name == "_grouped_mm":
        return _grouped_product(*values[:2], result)
    if "attention" in name:
        query = arguments["query"]
        return Launch(name, "attention", moved, _attention(name, arguments), query.dtype == torch.float32)
    if name in _ONLY_WRITE:
        moved = bytes_of(result)
    elif name == "copy_":
        moved -= bytes_of(result)
    elif name in _GATHERS:
        moved += bytes_of(result) - bytes_of(values[0])
    elif name in _SCATTERS:
        source = list(tensors_in(values))[-1]
        moved = bytes_of(values[1:]) + _SCATTERS[name] * source.numel() * result.itemsize
    elif result is None:  # a foreach operation or a fused optimizer, which changes its lists in place
        changed = [item.name for item in operation._schema.arguments if item.is_write]
        moved += bytes_of([arguments[key] for key in changed if key in arguments])
    return Launch(name, "other", moved)


def _grouped_product(left: Tensor, right: Tensor, result: Tensor) -> Launch:
    """Return the work of a grouped product.

    With fewer rows than experts, each row is taken to read an expert of its own.
    """
    share = min(len(left) / len(right), 1) if right.ndim == 3 else 1
    moved = bytes_of(left, result) + share * bytes_of(right)
    return Launch("_grouped_mm", "product", moved, 2 * left.numel() * right.shape[-1])


def _attention(name: str, arguments: dict[str, Any]) -> float:
    """Return the work of attention at the kernel's widths, padding included.

    A backward pass has five products.
    """
    query, key, value = (arguments[part] for part in ("query", "key", "value"))
    if not name.startswith("_scaled_dot_product"):
        raise NotImplementedError(f"The cost model does not know the sequence lengths of {name}.")
    pairs = query.shape[:-1].numel() * key.shape[-2] / (2 if arguments.get("is_causal") else 1)
    keys = key.shape[-1]
    values = value.shape[-1]
    return 2 * pairs * (3 * keys + 2 * values if "backward" in name else keys + values)
