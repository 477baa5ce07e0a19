"""One safetensors file: of a target, of a head, or of stored states.

A mapped file that is cut short, or whose disk fails, kills its reader with a bus error, where a plain read
raises an error. The safetensors library maps every file that it opens, and its `pread` back end reads a whole
tensor for each slice. It also parses the header at each opening, which `mapped` would pay for every tensor.
"""

import hashlib
import json
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from xxhash import xxh3_64

from eagle3_mla.errors import Damaged, UserError, raise_if_limit
from eagle3_mla.manifest import fingerprint

_SAMPLED_TENSORS = 512
_SAMPLED_BYTES = 1024
_BLOCK = 1 << 22
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
WEIGHT_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "U8": torch.uint8,
}
TYPES = WEIGHT_TYPES | {"BOOL": torch.bool, "I64": torch.int64, "U64": torch.uint64}

Bytes = NDArray[np.uint8]


class BrokenFile(Damaged):
    """A file's header does not fit its bytes, or the disk does not give them."""

    def __init__(self, path: Path, cause: object) -> None:
        super().__init__(path, f"is damaged or cut short ({cause})", "Fetch it again.")


def bytes_of(tensor: Tensor) -> Bytes:
    """Return the memory of a contiguous tensor on the host."""
    return tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


class Extent(Protocol):
    """The stored bytes of one tensor."""

    @property
    def size(self) -> int: ...

    def read_into(self, out: Tensor, skip: int) -> None:
        """Fill `out` with the bytes that follow the first `skip`."""


@dataclass(frozen=True, slots=True)
class FileExtent:
    file: "SafetensorsFile"
    start: int
    size: int

    def read_into(self, out: Tensor, skip: int) -> None:
        self.file.fill(self.start + skip, out.numpy())


def _into_new_memory(extent: Extent) -> Tensor:
    content = torch.empty(extent.size, dtype=torch.uint8, device="cpu")
    extent.read_into(content, 0)
    return content


_get_bytes: ContextVar[Callable[[Extent], Tensor]] = ContextVar("get_bytes", default=_into_new_memory)


@contextmanager
def reading_with(get_bytes: Callable[[Extent], Tensor]) -> Iterator[None]:
    """Let this thread's `read_tensor` take its bytes from `get_bytes`, which may have them on any device."""
    before = _get_bytes.set(get_bytes)
    try:
        yield
    finally:
        _get_bytes.reset(before)


def read_tensor(extent: Extent, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    content = _get_bytes.get()(extent)
    return content.view(dtype).view(shape) if extent.size else content.new_empty(tuple(shape), dtype=dtype)


class SafetensorsFile:
    """A file whose header has been checked. `entries` has each tensor's `dtype`, `shape` and `data_offsets`.

    With `keep_open`, it stays readable if it is deleted. Otherwise each read opens it again, since a target
    may have more files than a process can keep open. Several threads may read at once.
    """

    def __init__(self, path: Path, keep_open: bool = False) -> None:
        self.path = path
        self._kept: int | None = None
        with self._descriptor() as descriptor:
            self.size = os.fstat(descriptor).st_size
            if keep_open:
                self._kept = os.dup(descriptor)
                weakref.finalize(self, os.close, self._kept)
        self._start = 8 + int.from_bytes(self._bytes(0, 8), "little")
        if self._start > min(self.size, _MAX_HEADER_BYTES):
            raise BrokenFile(path, "its header is too long")
        try:
            self.entries: dict[str, Any] = json.loads(self._bytes(8, self._start - 8))
            self.metadata: dict[str, str] = dict(self.entries.pop("__metadata__", None) or {})
            self._check_entries()
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise BrokenFile(path, "its header is not valid") from error

    def extent(self, name: str) -> FileExtent:
        start, end = self.entries[name]["data_offsets"]
        return FileExtent(self, self._start + start, end - start)

    def shape(self, name: str) -> list[int]:
        return list(self.entries[name]["shape"])

    def dtype(self, name: str) -> torch.dtype:
        if (kind := self.entries[name]["dtype"]) not in TYPES:
            raise UserError(f"{name} in {self.path} has the type {kind}, which is not read.")
        return TYPES[kind]

    def mapped(self, name: str) -> Tensor:
        """Return the tensor memory-mapped, so that only the parts that are used are read from the disk."""
        dtype = self.dtype(name)
        extent = self.extent(name)
        if not extent.size:
            return self.read(name)
        try:
            whole = torch.UntypedStorage.from_file(str(self.path), shared=False, nbytes=self.size)
        except RuntimeError as error:
            raise_if_limit(error)
            raise BrokenFile(self.path, error) from error
        storage = whole[extent.start : extent.start + extent.size]
        content = torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage)
        if extent.start % dtype.itemsize:  # the format does not require tensors to be aligned
            content = content.clone()
        return content.view(dtype).view(self.shape(name))

    def read(self, name: str) -> Tensor:
        """Return a copy of the tensor. This waits for the disk, and other threads run meanwhile."""
        return read_tensor(self.extent(name), self.dtype(name), self.shape(name))

    def fill(self, place: int, memory: Bytes) -> None:
        """Fill `memory` with the file's bytes from `place` on."""
        left = memory.data
        with self._descriptor() as descriptor:
            while left and (count := os.preadv(descriptor, [left], place)):  # one call reads at most 2 GB
                left = left[count:]
                place += count
        if left:
            raise BrokenFile(self.path, "it ends too early")

    def checksum(self) -> str:
        """Return a checksum of every tensor's name, type, shape and bytes."""
        parts = []
        with self.path.open("rb") as file:
            for name, entry in sorted(self.entries.items(), key=lambda item: item[1]["data_offsets"]):
                extent = self.extent(name)
                digest = xxh3_64()
                file.seek(extent.start)
                for done in range(0, extent.size, _BLOCK):
                    digest.update(file.read(min(_BLOCK, extent.size - done)))
                parts.append([name, entry["dtype"], entry["shape"], digest.hexdigest()])
        return fingerprint(sorted(parts))

    def sampled_digest(self) -> str:
        """Return a digest of the first bytes of up to a few hundred tensors."""
        digest = hashlib.sha256()
        names = sorted(self.entries)
        for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
            extent = self.extent(name)
            digest.update(name.encode() + self._bytes(extent.start, min(extent.size, _SAMPLED_BYTES)))
        return digest.hexdigest()[:16]

    def replace_metadata(self, metadata: Mapping[str, str]) -> None:
        """Replace the metadata in place, by values of the same lengths and with its keys sorted."""
        header = json.dumps(
            {"__metadata__": dict(sorted(metadata.items())), **self.entries}, separators=(",", ":")
        )
        assert len(header) <= self._start - 8
        with self.path.open("rb+") as file:
            file.seek(8)
            file.write(header.encode().ljust(self._start - 8))

    def _bytes(self, place: int, size: int) -> bytes:
        memory = np.empty(size, np.uint8)
        self.fill(place, memory)
        return memory.tobytes()

    @contextmanager
    def _descriptor(self) -> Iterator[int]:
        try:
            if self._kept is None:
                with self.path.open("rb", buffering=0) as file:
                    yield file.fileno()
            else:
                yield self._kept
        except OSError as error:
            raise_if_limit(error)
            if self._kept is None and not isinstance(error, FileNotFoundError):  # it may well be intact
                raise UserError(f"Cannot read {self.path}: {error.strerror}.") from error
            raise BrokenFile(self.path, error.strerror) from error

    def _check_entries(self) -> None:
        """Require the tensors to fill the rest of the file, one after the other."""
        place = 0
        for entry in sorted(self.entries.values(), key=lambda entry: entry["data_offsets"]):
            start, end = entry["data_offsets"]
            shape = entry["shape"]
            dtype = TYPES.get(entry["dtype"])  # a target may hold tensors of other types, which are not read
            if start != place or not all(
                type(number) is int and number >= 0 for number in (start, end, *shape)
            ):
                raise ValueError(entry)
            if end < start or (dtype and end - start != math.prod(shape) * dtype.itemsize):
                raise ValueError(entry)
            place = end
        if self._start + place != self.size:
            raise BrokenFile(self.path, "its size is not the one in its header")
