"""Reading weights ahead, and the order of the CUDA calls that make that safe."""

import threading
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.quantization import StoredWeight
from eagle3_mla.model.storage.safetensors_file import read_tensor
from eagle3_mla.model.target.streaming import prefetch
from eagle3_mla.model.target.streaming.copy_threads import CopyThreads, readable_on_host
from eagle3_mla.model.target.streaming.node import Node
from eagle3_mla.model.target.streaming.prefetch import Prefetcher
from eagle3_mla.model.target.streaming.weight_cache import WeightCache

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 1)


@dataclass(eq=False)
class Stored:
    """A tensor that stands for one in a file, and counts the bytes that are read of it."""

    tensor: torch.Tensor
    bytes_read: int = 0

    @property
    def size(self):
        return self.tensor.nbytes

    def read_into(self, out, skip):
        self.bytes_read += len(out)
        out.copy_(self.tensor.flatten().view(torch.uint8)[skip : skip + len(out)])

    def __call__(self):
        return {"w": StoredWeight(read_tensor(self, self.tensor.dtype, self.tensor.shape))}


def numbered(sizes):
    """A block for each of the sizes, which are in units of 256 bytes. Each is filled with its number."""
    return [[Stored(torch.full((64 * size,), float(number)))] for number, size in enumerate(sizes)]


def queue_of(blocks, units, device=CPU, kept=None):
    return closing(Prefetcher(blocks, 256 * units, device, Node(), kept or WeightCache()))


def number(weights):
    (value,) = weights["w"].values.unique().tolist()
    return value


@pytest.fixture
def started(monkeypatch):
    blocks, start = [], Prefetcher._start
    monkeypatch.setattr(Prefetcher, "_start", lambda *call: blocks.append(call[1]) or start(*call))
    return blocks


def test_reads_keep_within_the_budget_and_only_a_pop_makes_room(started):
    with queue_of(numbered([2, 1, 1, 1, 1, 1, 1]), 4) as queue:
        assert [number(queue.peek(place)) for place in (2, 0, 1)] == [2, 0, 1]
        assert len(started) == 3
        assert (number(queue.pop()), len(started)) == (0, 5)
        assert (number(queue.pop()), len(started)) == (1, 6)
        assert [number(queue.pop()) for _ in range(5)] == [2, 3, 4, 5, 6]


def test_a_block_makes_room_only_when_its_last_read_is_taken(started):
    first, second, third = numbered([1, 1, 2])
    with queue_of([first + second, third], 3) as queue:
        assert (number(queue.pop()), len(started)) == (0, 1)
        assert (number(queue.pop()), len(started)) == (1, 2)


def test_a_read_larger_than_the_budget_still_goes_ahead_by_one(started):
    with queue_of(numbered([9] * 5), 4) as queue:
        assert (number(queue.pop()), len(started)) == (0, 2)
        assert (number(queue.peek(2)), len(started)) == (3, 4)


def test_weights_that_are_still_held_are_not_overwritten_by_later_ones():
    with queue_of(numbered([1] * 9), 2) as queue:
        held = [queue.pop() for _ in range(9)]
    assert list(map(number, held)) == list(range(9))


def test_a_failed_read_is_raised_at_its_turn():
    def fail(out, skip):
        raise UserError("cut short")

    blocks = numbered([1, 1])
    blocks[1][0].read_into = fail
    with queue_of(blocks, 4) as queue:
        assert number(queue.pop()) == 0
        with pytest.raises(UserError, match="cut short"):
            queue.pop()


def test_one_block_holds_aligned_tensors_of_any_type_and_size_wherever_its_pieces_end(monkeypatch):
    monkeypatch.setattr(prefetch, "PIECE_BYTES", 100)
    tensors = [torch.randn(3, 5).to(torch.float8_e4m3fn), torch.tensor(2.0), torch.randn(70)]
    block = list(map(Stored, tensors))
    with queue_of([block], 4) as queue:
        copies = [queue.pop()["w"].values for _ in tensors]
    assert [copy.data_ptr() - copies[0].data_ptr() for copy in copies] == [0, 256, 512]
    assert [copy.float().tolist() for copy in copies] == [tensor.float().tolist() for tensor in tensors]
    assert [stored.bytes_read for stored in block] == [15, 4, 280]


def pass_over(blocks, kept, units):
    """Return the numbers of the blocks that were read."""
    kept.resize(256 * units, 256 * len(blocks))
    for (stored,) in blocks:
        stored.bytes_read = 0
    with queue_of(blocks, 2, kept=kept) as queue:
        assert [number(queue.pop()) for _ in blocks] == [stored.tensor[0] for (stored,) in blocks]
    return [place for place, (stored,) in enumerate(blocks) if stored.bytes_read]


def test_kept_weights_are_spread_over_the_pass_and_follow_their_limit():
    blocks, kept = numbered([1] * 40), WeightCache()
    assert len(pass_over(blocks, kept, 30)) == 40
    again = pass_over(blocks, kept, 30)
    assert len(again) == 10 and {place // 10 for place in again} == {0, 1, 2, 3}
    assert len(pass_over(blocks, kept, 10)) == 30 and kept.size == 256 * 10
    assert len(pass_over(blocks, kept, 40)) == 30
    assert pass_over(blocks, kept, 40) == []


def test_what_is_kept_of_one_checkpoint_is_never_taken_for_another():
    kept = WeightCache()
    pass_over(numbered([1] * 4), kept, 4)
    other = numbered([1] * 4)[::-1]
    assert len(pass_over(other, kept, 4)) == 4
    assert pass_over(other, kept, 4) == []


@pytest.mark.parametrize("is_kept", [False, True], ids=["read anew", "kept"])
def test_a_gpus_read_waits_for_the_gpu_and_goes_straight_into_pinned_memory(monkeypatch, is_kept):
    calls, main, empty = [], threading.current_thread(), torch.empty

    def note(*words):
        calls.append(("caller" if threading.current_thread() is main else "reader", *words))

    @contextmanager
    def on_stream(stream):
        note("enter", stream)
        yield
        note("leave", stream)

    def on_host(size, dtype, device, pin_memory=False):
        if device != "meta":
            note("allocate", size, "pinned" if pin_memory else device)
        return empty(size, dtype=dtype, device="meta" if device == "meta" else "cpu")

    event = SimpleNamespace(record=partial(note, "record"), synchronize=partial(note, "wait"))
    runtime = SimpleNamespace(
        cudaHostRegister=lambda address, size, flags: note("pin", size),
        cudaHostUnregister=lambda address: note("unpin"),
    )
    cuda = {
        "current_stream": lambda device: "working",
        "Stream": lambda device: "copying",
        "stream": on_stream,
        "Event": lambda blocking: event,
        "set_device": partial(note, "use"),
        "cudart": lambda: runtime,
        "check_error": lambda result: None,
    }
    for name, stand_in in cuda.items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(torch, "empty", on_host)
    monkeypatch.setattr(Prefetcher, "_complete", lambda self, block, layout, loads: loads[0].result())
    kept = WeightCache()
    kept.resize(256 * is_kept, 256)
    with queue_of(numbered([1, 1])[1:], 1, CUDA, kept) as queue:
        queue._exchanger = CopyThreads(CPU, 1)
        assert number(queue.pop()) == 1
    assert ("caller", "unpin") not in calls
    kept.clear()
    memory = ("pin", 256) if is_kept else ("allocate", prefetch.PIECE_BYTES, "pinned")
    reader = [("use", 1), ("wait",), ("enter", "copying"), memory, ("leave", "copying")]
    assert calls == [
        ("caller", "allocate", 256, CUDA),
        ("caller", "record", "working"),
        *(("reader", *call) for call in reader),
        *[("caller", "unpin")] * is_kept,
    ]


@pytest.mark.gpu
@pytest.mark.parametrize("kept_share", [0, 0.5])
def test_copies_wait_for_a_gpu_that_is_far_behind_the_host(kept_share):
    device, kept = torch.device("cuda", torch.cuda.current_device()), WeightCache()
    kept.resize(kept_share * (24 << 22), 24 << 22)
    seen, copies = torch.zeros(24, 1 << 20, device=device), []
    with (
        queue_of(numbered([1 << 14] * 24), 1 << 16, device, kept) as queue,
        closing(CopyThreads(device, 2)) as copiers,
    ):
        for row in seen:
            weights = queue.pop()
            torch.cuda._sleep(20_000_000)
            row.copy_(weights["w"].values)
            copies.append(copiers.submit(partial(readable_on_host, row)))
        assert [copy.result().unique().tolist() for copy in copies] == [[n] for n in range(24)]
