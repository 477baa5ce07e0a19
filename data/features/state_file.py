"""Reading and writing rows of a safetensors file of states, straight from and into their memory.

The safetensors library reads and writes only whole tensors.
"""

import itertools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import BinaryIO

import numpy as np
import torch
from torch import Tensor

from eagle3_mla.model.storage.safetensors_file import TYPES, BrokenFile, Bytes, SafetensorsFile, bytes_of

_TYPE_NAMES = {dtype: name for name, dtype in TYPES.items()}
# The bytes that are moved at once. They are then still in the processor's cache for a checksum, and with
# smaller blocks the reading threads spend their time handing each other the GIL.
_BLOCK = 1 << 22


def empty_rows(file: SafetensorsFile, name: str, rows: int) -> Tensor:
    """Return memory for that many rows of a tensor."""
    return torch.empty(rows, *file.shape(name)[1:], dtype=file.dtype(name), device="cpu")


def scatter(
    file: SafetensorsFile, name: str, rows: slice, destinations: Sequence[tuple[int, Tensor]]
) -> Iterator[Bytes]:
    """Read consecutive rows of a tensor, and yield all their bytes in blocks, each valid until the next.

    A destination gets the rows from its number on, counted within `rows`. Destinations may overlap.
    """
    row_bytes = math.prod(file.shape(name)[1:]) * file.dtype(name).itemsize
    origin = file.extent(name).start + rows.start * row_bytes
    size = (rows.stop - rows.start) * row_bytes
    views = [(first * row_bytes, bytes_of(tensor)) for first, tensor in destinations]
    if any(tensor.nbytes != len(tensor) * row_bytes for _, tensor in destinations):
        raise BrokenFile(file.path, f"its {name} has rows of another size")
    edges = {edge for start, view in views for edge in (start, start + len(view))}
    discarded = np.empty(min(_BLOCK, size), np.uint8)
    for low, high in itertools.pairwise(sorted({*range(0, size, _BLOCK), *edges, size})):
        covering = [view[low - at : high - at] for at, view in views if at <= low < at + len(view)]
        block, *copies = covering or [discarded[: high - low]]
        file.fill(origin + low, block)
        for copy in copies:
            copy[:] = block
        yield block


class StateWriter:
    """A writer of a file whose tensors come in parts, which are never joined in memory."""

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
