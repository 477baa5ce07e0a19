"""Our reader of states gives what the safetensors library gives, and raises an error for a broken file."""

from contextlib import suppress

import pytest
import torch
from safetensors.torch import save_file

from eagle3_mla.data.features.state_file import empty_rows, scatter
from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.safetensors_file import BrokenFile, SafetensorsFile

TYPES = "float32", "float16", "bfloat16", "float8_e4m3fn", "int32", "int64", "uint64", "bool"
TENSORS = {name: torch.arange(15).view(5, 3).to(getattr(torch, name)) for name in TYPES}
TENSORS |= {"column": torch.arange(5), "empty": torch.zeros(0, 3)}


@pytest.fixture
def path(tmp_path):
    save_file(TENSORS, tmp_path / "states", {"settings": "stamp"})
    return tmp_path / "states"


@pytest.mark.parametrize("rows", [slice(None), slice(1, 3), slice(2, 2), slice(4, 9), slice(7, 9)])
def test_rows_are_those_that_were_written_even_once_the_file_is_deleted(path, rows):
    file = SafetensorsFile(path, keep_open=True)
    path.unlink()
    assert file.metadata == {"settings": "stamp"}
    for name, tensor in TENSORS.items():
        assert file.read(name).tolist() == tensor.tolist()
        wanted = range(len(tensor))[rows]
        found = empty_rows(file, name, len(wanted))
        list(scatter(file, name, slice(wanted.start, wanted.stop), [(0, found)]))
        assert (found.dtype, found.shape) == (tensor.dtype, tensor[rows].shape)
        assert found.tolist() == tensor[rows].tolist()


@pytest.mark.parametrize("padding", [0, 1, 4])
def test_mapped_tensors_are_those_that_were_written_at_any_alignment_and_leave_the_file_alone(path, padding):
    whole = path.read_bytes()
    size = int.from_bytes(whole[:8], "little")
    header = whole[8 : 8 + size] + b" " * padding
    path.write_bytes(len(header).to_bytes(8, "little") + header + whole[8 + size :])
    file = SafetensorsFile(path)
    for name, tensor in TENSORS.items():
        file.mapped(name).zero_()
        found = file.mapped(name)
        assert (found.dtype, found.shape, found.tolist()) == (tensor.dtype, tensor.shape, tensor.tolist())
        assert found.untyped_storage().nbytes() == tensor.nbytes


def test_a_file_of_any_other_length_is_broken(path):
    whole = path.read_bytes()
    for content in (*(whole[:length] for length in range(0, len(whole), 5)), whole + b"\0"):
        path.write_bytes(content)
        with pytest.raises(BrokenFile):
            SafetensorsFile(path)


def test_a_flipped_bit_in_the_header_never_changes_a_tensor(path):
    whole = path.read_bytes()
    for place in range(8 + int.from_bytes(whole[:8], "little")):
        path.write_bytes(whole[:place] + bytes([whole[place] ^ 1 << place % 8]) + whole[place + 1 :])
        with suppress(UserError):
            file = SafetensorsFile(path)
            for name in file.entries.keys() & TENSORS.keys():
                assert file.read(name).tolist() == TENSORS[name].tolist()


def test_a_file_that_is_cut_short_while_open_is_broken(tmp_path):
    save_file({"states": torch.ones(1 << 20)}, path := tmp_path / "states")
    file = SafetensorsFile(path)
    path.write_bytes(b"")
    with pytest.raises(BrokenFile):
        file.read("states")
    with pytest.raises(BrokenFile):
        file.mapped("states")
