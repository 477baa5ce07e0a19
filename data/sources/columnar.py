"""Rows from Parquet and Arrow files. Their sizes are found before they are expanded."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import (
    MAX_ROW_CHARACTERS,
    MAX_ROW_WITH_IMAGES,
    size_without_images,
    too_large,
)
from eagle3_mla.data.sources.limits import SkipBudget
from eagle3_mla.data.sources.opening import open_bytes
from eagle3_mla.errors import UserError

PARQUET_START = b"PAR1"
ARROW_FILE_START = b"ARRO"
ARROW_STREAM_START = b"\xff\xff\xff\xff"
# A group of rows is decompressed before any row can be measured. A large one may expand only so many times.
LARGE_GROUP_BYTES = 256_000_000
_MAX_EXPANSION = 1000
_BYTES_PER_VALUE = 8  # in memory, however few a run of equal values takes in the file
_BATCH_ROWS = 256
_ARROW_FILE_HEADER = 8  # bytes before its stream
_CODEC_STARTS = (0xFD2FB528, 0x184D2204)  # of a zstd and of an LZ4 frame


def read_columnar(path: Path, start: bytes) -> Iterator[tuple[int, dict[str, Any] | BadRow]]:
    """Read Parquet or Arrow, told apart by the file's first bytes. Rows are numbered from 1."""
    import pyarrow

    budget = SkipBudget(path)
    with open_bytes(path) as file:
        try:
            if start == PARQUET_START:
                batches = _parquet_batches(file, path)
            else:
                batches = _arrow_batches(file, path, start == ARROW_FILE_START)
            yield from enumerate((row for piece in _pieces(batches) for row in _rows(piece, budget)), 1)
        except (pyarrow.ArrowException, ValueError, OverflowError) as error:
            raise UserError(f"Cannot read {path}: it is damaged or cut short ({error}).") from error


def _parquet_batches(file: IO[bytes], path: Path) -> Iterator[Any]:
    import pyarrow.parquet

    metadata = pyarrow.parquet.read_metadata(file)
    for number in range(metadata.num_row_groups):
        group = metadata.row_group(number)
        columns = [group.column(index) for index in range(group.num_columns)]
        listed = sum(max(column.num_values - group.num_rows, 0) for column in columns)
        size = sum(column.total_uncompressed_size for column in columns) + _BYTES_PER_VALUE * listed
        _check_expansion(size, sum(column.total_compressed_size for column in columns), path)
        # A text that many rows have is stored once. It stays so until the rows are known to fit.
        texts = [
            c.path_in_schema for c in columns if c.physical_type == "BYTE_ARRAY" and c.has_dictionary_page
        ]
        reader = pyarrow.parquet.ParquetFile(
            file, metadata=metadata, read_dictionary=texts, buffer_size=1 << 20
        )
        # This encoding stores only what a text adds to the one before, so each may be as long as all.
        longest = sum(c.total_uncompressed_size for c in columns if "DELTA_BYTE_ARRAY" in c.encodings)
        row_size = size // max(group.num_rows, 1) + longest + 1
        rows = min(max(MAX_ROW_CHARACTERS // row_size, 1), _BATCH_ROWS)
        yield from reader.iter_batches(rows, row_groups=[number])


def _arrow_batches(file: IO[bytes], path: Path, has_footer: bool) -> Iterator[Any]:
    import pyarrow

    with open_bytes(path) as again:
        again.read(_ARROW_FILE_HEADER if has_footer else 0)
        _check_compressed_batches(again, path)
    if not has_footer:
        return iter(pyarrow.ipc.open_stream(file))
    reader = pyarrow.ipc.open_file(file)
    return map(reader.get_batch, range(reader.num_record_batches))


def _check_compressed_batches(stream: IO[bytes], path: Path) -> None:
    """Refuse compressed batches that expand too far.

    A compressed buffer begins with its full size and then its codec's mark, at a multiple of 8 bytes.
    """
    import pyarrow

    messages = pyarrow.ipc.MessageReader.open_stream(stream)
    while True:
        try:
            message = messages.read_next_message()
        except (StopIteration, pyarrow.ArrowInvalid):  # the reader of the rows reports damage
            return
        if not message.body:
            continue
        words = np.frombuffer(message.body, "<i8", len(message.body) // 8)
        is_size = np.isin(words[1:] & 0xFFFFFFFF, _CODEC_STARTS)
        if not is_size[:1].any() and not (words[:1] == -1).any():  # -1 marks a buffer that was left as it is
            return  # a file's batches are all compressed, or none is
        _check_expansion(sum(words[:-1][is_size].tolist()), len(message.body), path)


def _check_expansion(size: int, stored: int, path: Path) -> None:
    if size > max(LARGE_GROUP_BYTES, _MAX_EXPANSION * stored):
        raise UserError(
            f"{path} has a group of rows that expands from {stored:,} to {size:,} bytes. One of more than "
            f"{LARGE_GROUP_BYTES:,} bytes may expand {_MAX_EXPANSION:,} times, and a row may hold "
            f"{MAX_ROW_CHARACTERS:,} characters. Take out the oversized rows, or write smaller groups."
        )


def _pieces(batches: Iterable[Any]) -> Iterator[Any]:
    for batch in batches:
        batch.validate(full=True)  # Arrow's functions trust the offsets that a damaged file gives
        for start in range(0, len(batch), _BATCH_ROWS):
            yield batch.slice(start, _BATCH_ROWS)


def _rows(batch: Any, budget: SkipBudget) -> Iterator[dict[str, Any] | BadRow]:
    size = sum(map(_size, batch.columns))
    if size <= MAX_ROW_CHARACTERS:
        budget.keep(size)
        yield from map(_without_nulls, batch.to_pylist())
    elif len(batch) == 1 and size <= MAX_ROW_WITH_IMAGES and (row := _if_mostly_images(batch)):
        budget.keep(size)
        yield row
    elif len(batch) == 1:
        budget.skip(size)
        yield too_large()
    else:
        yield from _rows(batch.slice(0, len(batch) // 2), budget)
        yield from _rows(batch.slice(len(batch) // 2), budget)


def _if_mostly_images(batch: Any) -> dict[str, Any] | None:
    """Return the batch's one row, if it fits without its bytes and its base64 images."""
    if sum(_size(column, _size_without_images) for column in batch.columns) > MAX_ROW_CHARACTERS:
        return None
    return dict(_without_nulls(batch.to_pylist()[0]))


def _size(array: Any, of_values: Callable[[Any], int] | None = None) -> int:
    """Return the characters and other values in an array. Past a row's limit, it may stop counting."""
    import pyarrow
    from pyarrow import compute, types

    if not len(array) or len(array) > MAX_ROW_CHARACTERS:
        return len(array)
    if isinstance(array, pyarrow.ExtensionArray):
        return _size(array.storage, of_values)
    if types.is_struct(array.type):
        return max(sum(_size(field, of_values) for field in array.flatten()), len(array))
    if isinstance(array, pyarrow.ListArray | pyarrow.LargeListArray):  # or a map
        return _size(array.values[array.offsets[0].as_py() : array.offsets[-1].as_py()], of_values)
    if hasattr(array, "flatten"):  # the other kinds of list
        return _size(array.flatten(), of_values)
    if of_values:
        return of_values(array)
    is_coded = types.is_dictionary(array.type)
    lengths = _lengths(array.dictionary if is_coded else array)
    if lengths is None:
        return len(array)
    return max(compute.sum(lengths.take(array.indices) if is_coded else lengths).as_py() or 0, len(array))


def _size_without_images(array: Any) -> int:
    kind = str(array.type)
    if "string" not in kind:
        return len(array)
    return sum(max(size_without_images(text or ""), 1) for text in array.to_pylist())


def _lengths(array: Any) -> Any:
    """Return the length of each text, or None for an array of something else."""
    import pyarrow
    from pyarrow import compute

    kind = str(array.type).removeprefix("large_")
    if kind in ("string_view", "binary_view"):  # a view has four words, and its length in bytes is the first
        views = np.frombuffer(array.buffers()[1], "<i4", 4 * (array.offset + len(array)))
        return pyarrow.array(views[4 * array.offset :: 4])
    if kind == "string":
        return compute.utf8_length(array)
    return compute.binary_length(array) if "binary" in kind else None


def _without_nulls(value: Any) -> Any:
    """Drop null entries.

    Arrow gives every object the keys of all the others, as nulls, which a template would print.
    """
    if isinstance(value, dict):
        return {key: _without_nulls(entry) for key, entry in value.items() if entry is not None}
    return [_without_nulls(entry) for entry in value] if isinstance(value, list) else value
