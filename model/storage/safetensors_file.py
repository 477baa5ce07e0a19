"""One safetensors file of a target."""

import hashlib
import json
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from eagle3_mla.errors import UserError

_SAMPLED_TENSORS, _SAMPLED_BYTES = 512, 1024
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
_pinning = ContextVar("pinning", default=False)


@contextmanager
def reading_into_pinned_memory() -> Iterator[None]:
    """For this thread's `WeightFile.read`. A GPU copies from pinned memory about eight times as fast."""
    before = _pinning.set(True)
    try:
        yield
    finally:
        _pinning.reset(before)


class WeightFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            safe_open(path, "np")  # checks the header against the file's size
            with path.open("rb") as file:
                (size,) = struct.unpack("<Q", file.read(8))
                self.entries = json.loads(file.read(size))
        except (SafetensorError, OSError) as error:
            raise UserError(f"{path} is damaged or cut short ({error}). Fetch it again.") from error
        self.entries.pop("__metadata__", None)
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
        content = torch.empty(end - start, dtype=torch.uint8, device="cpu", pin_memory=_pinning.get())
        try:
            with self.path.open("rb") as file:
                file.seek(self._start + start)
                count = file.readinto(content.numpy().data)
        except OSError as error:
            raise UserError(f"Cannot read {self.path}: {error.strerror}. Fetch it again.") from error
        if count != len(content):
            raise UserError(f"{self.path} is cut short. Fetch it again.")
        return content.view(STORED_TYPES[entry["dtype"]]).view(entry["shape"])

    def digest(self) -> str:
        """Reads the start of up to a few hundred tensors: hashing a whole Kimi would take many minutes."""
        digest, names = hashlib.sha256(), sorted(self.entries)
        with self.path.open("rb", buffering=0) as file:
            for name in names[:: len(names) // _SAMPLED_TENSORS + 1]:
                start, end = self.entries[name]["data_offsets"]
                file.seek(self._start + start)
                digest.update(name.encode() + file.read(min(end - start, _SAMPLED_BYTES)))
        return digest.hexdigest()[:16]
