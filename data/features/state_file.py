"""Reading and writing rows of a safetensors file of states, straight from and into their memory.

A mapped file that is cut short, or whose disk fails, kills its reader with a bus error. A plain read raises
an error, and the samples can be captured again. The safetensors library maps every file that it opens, and
its `pread` back end reads a whole tensor for each slice. It also writes only whole tensors.
"""

import itertools
import json
import math
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from eagle3_mla.model.storage.safetensors_file import STORED_TYPES

_TYPES = STORED_TYPES | {"BOOL": torch.bool, "I64": torch.int64, "U64": torch.uint64}
_TYPE_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_BLOCK = 1 << 20  # bytes that are moved at once, and are then still in the processor's cache for a checksum

Bytes = NDArray[np.uint8]


def bytes_of(tensor: Tensor) -> Bytes:
    """Return the memory of a contiguous tensor on the host."""
    return tensor.view(-1).view(torch.uint8).numpy() if tensor.numel() else np.empty(0, np.uint8)


class BrokenFile(Exception):
    """Its header does not fit its bytes, or the disk does not give them."""


class StateFile:
    """It stays readable if it is deleted while open. A file that cannot be opened raises `OSError`."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("rb")
        weakref.finalize(self, self._file.close)
        self.size = os.fstat(self._file.fileno()).st_size
        self.shapes: dict[str, list[int]] = {}
        self._places: dict[str, tuple[int, torch.dtype]] = {}
        try:
            self.notes: dict[str, str] = self._read_header()
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise BrokenFile from error

    def read(self, name: str, rows: slice = slice(None)) -> Tensor:
        """Return consecutive rows of a tensor."""
        wanted = range(self.shapes[name][0])[rows]
        tensor = self.empty(name, len(wanted))
        self._fill(self._places[name][0] + wanted.start * self._row_bytes(name), bytes_of(tensor))
        return tensor

    def empty(self, name: str, rows: int) -> Tensor:
        """Return memory for that many rows of a tensor."""
        return torch.empty(rows, *self.shapes[name][1:], dtype=self._places[name][1], device="cpu")

    def scatter(self, name: str, rows: slice, destinations: Sequence[tuple[int, Tensor]]) -> Iterator[Bytes]:
        """Read consecutive rows, and yield all their bytes in blocks, each valid until the next.

        A destination gets the rows from its number on, counted within `rows`. Destinations may overlap.
        """
        row_bytes = self._row_bytes(name)
        origin = self._places[name][0] + rows.start * row_bytes
        size = (rows.stop - rows.start) * row_bytes
        views = [(first * row_bytes, bytes_of(tensor)) for first, tensor in destinations]
        if any(tensor.nbytes != len(tensor) * row_bytes for _, tensor in destinations):
            raise BrokenFile
        edges = {edge for start, view in views for edge in (start, start + len(view))}
        unwanted = np.empty(min(_BLOCK, size), np.uint8)
        for low, high in itertools.pairwise(sorted({*range(0, size, _BLOCK), *edges, size})):
            covering = [view[low - at : high - at] for at, view in views if at <= low < at + len(view)]
            block, *copies = covering or [unwanted[: high - low]]
            self._fill(origin + low, block)
            for copy in copies:
                copy[:] = block
            yield block

    def _row_bytes(self, name: str) -> int:
        return math.prod(self.shapes[name][1:]) * self._places[name][1].itemsize

    def _fill(self, place: int, memory: Bytes) -> None:
        try:
            self._file.seek(place)
            found = self._file.readinto(memory.data)
        except OSError as error:
            raise BrokenFile from error
        if found != len(memory):
            raise BrokenFile

    def _read_header(self) -> dict[str, str]:
        """The tensors must fill the rest of the file, one after the other. Returns the metadata."""
        place = start = 8 + int.from_bytes(self._file.read(8), "little")
        if start > self.size:
            raise BrokenFile
        entries = json.loads(self._file.read(start - 8))
        notes = dict(entries.pop("__metadata__", None) or {})
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            dtype, shape = _TYPES[entry["dtype"]], entry["shape"]
            end = place + math.prod(shape) * dtype.itemsize
            if entry["data_offsets"] != [place - start, end - start]:
                raise BrokenFile
            self._places[name], self.shapes[name], place = (place, dtype), shape, end
        if place != self.size:
            raise BrokenFile
        return notes


class StateWriter:
    """Writes a file whose tensors come in parts, which are never joined in memory."""

    def __init__(
        self, file: BinaryIO, parts: Mapping[str, Sequence[Tensor]], notes: Mapping[str, str]
    ) -> None:
        """Write the header. Only the shapes and types of the `parts` are read here."""
        self._file = file
        header: dict[str, object] = {"__metadata__": dict(notes)}
        offsets = {}
        end = 0
        for name in sorted(parts, key=lambda name: (-parts[name][0].itemsize, name)):  # so each is aligned
            first = parts[name][0]
            offsets[name] = end
            end += sum(part.nbytes for part in parts[name])
            header[name] = {
                "dtype": _TYPE_NAMES[first.dtype],
                "shape": [sum(map(len, parts[name])), *first.shape[1:]],
                "data_offsets": [offsets[name], end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        file.write(len(text).to_bytes(8, "little") + text)
        self._places = {name: file.tell() + offset for name, offset in offsets.items()}

    def append(self, name: str, part: Tensor) -> Iterator[Bytes]:
        """Write the next part of a tensor, and yield its bytes in blocks."""
        memory = bytes_of(part.contiguous())
        self._file.seek(self._places[name])
        self._places[name] += len(memory)
        for start in range(0, len(memory), _BLOCK):
            block = memory[start : start + _BLOCK]
            self._file.write(block.data)
            yield block
