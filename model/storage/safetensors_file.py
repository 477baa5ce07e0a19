"""One safetensors file of a target or a head."""

import hashlib
import json
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor
from xxhash import xxh3_64

from eagle3_mla.errors import UserError, raise_if_limit
from eagle3_mla.manifest import fingerprint

_SAMPLED_TENSORS, _SAMPLED_BYTES = 512, 1024
_BLOCK = 1 << 22
STORED_TYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I32": torch.int32,
    "U8": torch.uint8,
}


class Extent(Protocol):
    """The stored bytes of one tensor."""

    @property
    def size(self) -> int: ...

    def read_into(self, out: Tensor, skip: int) -> None:
        """Fill `out` with the bytes that follow the first `skip`."""


@dataclass(frozen=True, slots=True)
class _FileExtent:
    file: "WeightFile"
    start: int
    size: int

    def read_into(self, out: Tensor, skip: int) -> None:
        path = self.file.path
        try:
            with path.open("rb", buffering=0) as file:
                file.seek(self.start + skip)
                left = out.numpy().data
                while left and (count := file.readinto(left)):  # one call reads at most 2 GB
                    left = left[count:]
        except OSError as error:
            raise UserError(f"Cannot read {path}: {error.strerror}. Fetch it again.") from error
        if left:
            raise UserError(f"{path} is cut short. Fetch it again.")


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
    return _get_bytes.get()(extent).view(dtype).view(shape)


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            with path.open("rb") as file:
                safe_open(path, "np")  # checks the header against the file's size
                (size,) = struct.unpack("<Q", file.read(8))
                self.entries = json.loads(file.read(size))
        except (SafetensorError, OSError) as error:
            raise_if_limit(error)
            raise UserError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error
        self.notes: dict[str, str] = self.entries.pop("__metadata__", None) or {}
        self._start = 8 + size

    def mapped(self, name: str) -> Tensor:
        """The tensor, memory-mapped: only the parts of it that are used are read from the disk."""
        return safe_open(self.path, "pt").get_tensor(name)

    def read(self, name: str) -> Tensor:
        """The tensor, copied into memory. It waits for the disk here, and other threads run meanwhile."""
        entry = self.entries[name]
        if entry["dtype"] not in STORED_TYPES:
            raise UserError(f"{name} in {self.path} has the type {entry['dtype']}, which is not read.")
        start, end = entry["data_offsets"]
        extent = _FileExtent(self, self._start + start, end - start)
        return read_tensor(extent, STORED_TYPES[entry["dtype"]], entry["shape"])

    def checksum(self) -> str:
        """Of every tensor's name, type, shape and bytes."""
        parts = []
        with self.path.open("rb") as file:
            for name, entry in sorted(self.entries.items(), key=lambda item: item[1]["data_offsets"]):
                (start, end), digest = entry["data_offsets"], xxh3_64()
                file.seek(self._start + start)
                for place in range(start, end, _BLOCK):
                    digest.update(file.read(min(_BLOCK, end - place)))
                parts.append([name, entry["dtype"], entry["shape"], digest.hexdigest()])
        return fingerprint(sorted(parts))

    def replace_notes(self, notes: Mapping[str, str]) -> None:
        """In place, with values of the same lengths. It sorts the keys, whose order is otherwise random."""
        header = json.dumps(
            {"__metadata__": dict(sorted(notes.items())), **self.entries}, separators=(",", ":")
        )
        assert len(header) <= self._start - 8
        with self.path.open("rb+") as file:
            file.seek(8)
            file.write(header.encode().ljust(self._start - 8))

    def sampled_digest(self) -> str:
        """Of the start of up to a few hundred tensors."""
        digest, names = hashlib.sha256(), sorted(self.entries)
        with self.path.open("rb", buffering=0) as file:
            for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
                start, end = self.entries[name]["data_offsets"]
                file.seek(self._start + start)
                digest.update(name.encode() + file.read(min(end - start, _SAMPLED_BYTES)))
        return digest.hexdigest()[:16]
