"""A small file that expands past a limit is refused after little of it is read, and in little memory."""

import gzip
import itertools
import json
import tracemalloc

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.conversations.values import MAX_ROW_CHARACTERS
from eagle3_mla.data.sources import columnar, json_rows, limits
from eagle3_mla.data.sources.records import read_records
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import RowFormat

ROW = b'{"prompt": "Q", "completion": "A"}\n'


def rows(path):
    return [record.raw for record in read_records(path, RowFormat())]


@pytest.mark.parametrize(
    ("name", "start", "filler", "message"),
    [
        *((name, start, b"\n", "blank lines") for name, start in [("a.jsonl", ROW), ("a.txt", b"Q")]),
        ("a.jsonl", b"", b"{}\n", "nearly none holds a conversation"),
        ("a.jsonl", b"", ROW + b"{}\n" * 5000, "nearly none holds a conversation"),
        ("a.jsonl", ROW + ROW, b"x", "rows past the limit"),
        ("a.jsonl", b"", ROW + b"\n" * 2000, "blank lines"),
        ("a.json", b"[" + ROW, b" ", "characters of blanks"),
        ("a.json", b"[" + ROW, b",{}", "nearly none holds a conversation"),
        ("a.json", b"[" + ROW, b",null", "nearly none holds a conversation"),
        ("a.csv", b"prompt,completion\n", b",\n", "blank lines"),
        ("a.csv", b"prompt,completion\n", b"prompt,completion\n", "blank lines"),
        ("a.csv", b"prompt,completion\n", b"x\n", "nearly none holds a conversation"),
        ("a.csv", b"prompt,completion\n", b'"' + b"x" * 10000 + b'\n",', "is too large"),
    ],
    ids=lambda value: repr(value[:16]),
)
def test_a_gigabyte_of_nothing_is_refused(tmp_path, monkeypatch, name, start, filler, message):
    monkeypatch.setattr(limits, "MAX_SKIPPED_CHARACTERS", 2_000_000)
    monkeypatch.setattr(limits, "MAX_UNUSABLE_ROWS", 2_000)
    megabyte = gzip.compress(filler * (10**6 // len(filler)))
    (path := tmp_path / f"{name}.gz").write_bytes(gzip.compress(start) + megabyte * 1000)
    with pytest.raises(UserError, match=message):
        for _ in itertools.islice(read_records(path, RowFormat()), 10_000):
            pass


def test_blank_lines_and_bad_rows_among_good_ones_stop_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_SKIPPED_CHARACTERS", 10_000)
    monkeypatch.setattr(limits, "MAX_UNUSABLE_ROWS", 2_000)
    (path := tmp_path / "a.jsonl").write_bytes((ROW + b"\n\n\n{}\n") * 4000)
    assert len(rows(path)) == 8000


def write(table, path):
    if path.suffix == ".parquet":  # without its schema, the file's texts are plain strings to a reader
        pyarrow.parquet.write_table(
            table, path, compression="zstd", store_schema=False, dictionary_pagesize_limit=1 << 30
        )
    else:
        new = pyarrow.ipc.new_file if path.suffix == ".feather" else pyarrow.ipc.new_stream
        with new(path, table.schema, options=pyarrow.ipc.IpcWriteOptions(compression="zstd")) as writer:
            writer.write_table(table)
    return path


@pytest.mark.parametrize("suffix", [".parquet", ".arrow"])
def test_one_text_that_many_rows_share_is_measured_before_it_is_copied(tmp_path, suffix):
    def texts(indices):
        return pyarrow.DictionaryArray.from_arrays(indices, ["Q", "x" * (MAX_ROW_CHARACTERS + 1)])

    found = rows(write(pyarrow.table({"prompt": texts([0, 1, 0])}), tmp_path / f"a{suffix}"))
    assert [row.reason if isinstance(row, BadRow) else row for row in found] == [
        {"prompt": "Q"},
        "too large",
        {"prompt": "Q"},
    ]
    nested = pyarrow.ListArray.from_arrays(
        [0, 5000], pyarrow.StructArray.from_arrays([texts([1] * 5000)], ["content"])
    )
    for column in (texts([1] * 5000), nested):  # 80 GB each
        with pytest.raises(UserError, match="rows past the limit"):
            rows(write(pyarrow.table({"messages": column}), tmp_path / f"b{suffix}"))


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".feather"])
def test_a_group_that_expands_too_far_is_not_decompressed(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(columnar, "LARGE_GROUP_BYTES", 10**6)
    zeros = pyarrow.ListArray.from_arrays([0, 10**6], np.zeros(10**6, np.int64))
    for column in (zeros, ["x" * 4 * 10**6]):
        with pytest.raises(UserError, match="a group of rows that expands"):
            rows(write(pyarrow.table({"input_ids": column}), tmp_path / f"a{suffix}"))


def test_parquet_whose_dictionary_overflows_is_read_whole(tmp_path):
    given = [
        {"messages": [{"content": f"{row} {turn}" * 9} for turn in range(row % 3)]} for row in range(3000)
    ]
    options = {"dictionary_pagesize_limit": 2000, "data_page_size": 2000, "row_group_size": 1700}
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(given), tmp_path / "a.parquet", **options)
    assert rows(tmp_path / "a.parquet") == given


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.parquet"])
@pytest.mark.parametrize(
    ("text", "images", "fits"), [(900, 2900, True), (1100, 2000, False), (100, 4100, False), (0, 0, True)]
)
def test_images_may_make_a_row_larger_than_text_may(tmp_path, monkeypatch, name, text, images, fits):
    for module in (json_rows, columnar):
        monkeypatch.setattr(module, "MAX_ROW_CHARACTERS", 1000)
        monkeypatch.setattr(module, "MAX_ROW_WITH_IMAGES", 4000)
    given = [{"images": ["iVBORw0KGgo" + "A" * (images // 2)] * 2, "prompt": "x" * text}]
    given.append({"images": [], "prompt": "Q"})
    path = tmp_path / name
    if name == "a.parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(given), path)
    else:
        path.write_text(json.dumps(given) if name == "a.json" else "\n".join(map(json.dumps, given)))
    if name == "a.json" and not fits:
        with pytest.raises(UserError, match="line 1 is too large"):
            rows(path)
        return
    first, second = (json.loads(row) if isinstance(row, str) else row for row in rows(path))
    assert second == given[1]
    assert first == given[0] if fits else first.reason == "too large"


def test_only_a_few_rows_are_in_memory_at_once(tmp_path):
    (path := tmp_path / "a.jsonl").write_text(f"{json.dumps({'prompt': 'x' * 500_000})}\n" * 60)
    tracemalloc.start()
    count = sum(1 for _ in read_records(path, RowFormat()))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert count == 60 and peak < 20 * 500_000
