"""Reading rows of a safetensors file of states, without mapping it into memory.

A mapped file that is cut short, or whose disk fails, kills its reader with a bus error. A plain read raises
an error, and the samples can be captured again. The safetensors library maps every file that it opens, and
its `pread` back end reads a whole tensor for each slice.
"""

import json
import math
import os
import weakref
from pathlib import Path

import torch
from torch import Tensor

from eagle3_mla.model.storage.safetensors_file import STORED_TYPES

_TYPES = STORED_TYPES | {"BOOL": torch.bool, "I64": torch.int64, "U64": torch.uint64}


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
        """`rows` are consecutive."""
        (place, dtype), (count, *row_shape) = self._places[name], self.shapes[name]
        wanted, row_bytes = range(count)[rows], math.prod(row_shape) * dtype.itemsize
        tensor = torch.empty(len(wanted), *row_shape, dtype=dtype, device="cpu")
        try:
            self._file.seek(place + wanted.start * row_bytes)
            found = self._file.readinto(tensor.view(-1).view(torch.uint8).numpy().data)
        except OSError as error:
            raise BrokenFile from error
        if found != tensor.nbytes:
            raise BrokenFile
        return tensor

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
