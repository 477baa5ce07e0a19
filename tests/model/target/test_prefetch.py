"""Reading weights ahead, and the order of the CUDA calls that make that safe."""

import threading
from contextlib import closing, contextmanager
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.storage.quantization import BlockFp8, StoredWeight
from eagle3_mla.model.storage.safetensors_file import WeightFile, reading_into_pinned_memory
from eagle3_mla.model.target.streaming import prefetch
from eagle3_mla.model.target.streaming.copy_threads import CopyThreads, readable_on_host
from eagle3_mla.model.target.streaming.prefetch import Prefetcher, in_one_block

CPU, CUDA = torch.device("cpu"), torch.device("cuda", 1)


@pytest.fixture
def submitted(monkeypatch):
    tasks, submit = [], CopyThreads.submit
    monkeypatch.setattr(CopyThreads, "submit", lambda self, task: tasks.append(task) or submit(self, task))
    return tasks


def numbered(sizes):
    return [(partial(int, number), size) for number, size in enumerate(sizes)]


def test_reads_keep_within_the_budget_and_only_a_pop_makes_room(submitted):
    with closing(Prefetcher(numbered([2, 1, 1, 1, 1, 1, 1]), 4, CPU)) as queue:
        assert [queue.peek(place) for place in (2, 0, 1)] == [2, 0, 1]
        assert len(submitted) == 3
        assert (queue.pop(), len(submitted)) == (0, 5)
        assert (queue.pop(), len(submitted)) == (1, 6)
        assert [queue.pop() for _ in range(5)] == [2, 3, 4, 5, 6]


def test_a_read_larger_than_the_budget_still_goes_ahead_by_one(submitted):
    with closing(Prefetcher(numbered([9] * 5), 4, CPU)) as queue:
        assert (queue.pop(), len(submitted)) == (0, 2)
        assert (queue.peek(2), len(submitted)) == (3, 4)


def test_a_failed_read_is_raised_at_its_turn():
    def fail():
        raise UserError("cut short")

    with closing(Prefetcher([*numbered([1]), (fail, 1)], 4, CPU)) as queue:
        assert queue.pop() == 0
        with pytest.raises(UserError, match="cut short"):
            queue.pop()


def test_one_block_holds_aligned_copies_of_tensors_of_any_type_and_size():
    values, scales = torch.randn(3, 5).to(torch.float8_e4m3fn), torch.tensor(2.0).expand(3, 1)
    weights = {"a": StoredWeight(values, scales, BlockFp8((1, 5))), "b": StoredWeight(torch.randn(70))}
    copies, block = in_one_block(weights, CPU)
    starts = [tensor.data_ptr() - block.data_ptr() for copy in copies.values() for tensor in copy.tensors]
    assert (starts, len(block)) == ([0, 256, 512], 1024)
    assert torch.equal(copies["a"].write_to(torch.empty(3, 5)), 2 * values.float())
    assert torch.equal(copies["b"].values, weights["b"].values)


def test_a_gpus_read_waits_for_the_gpu_is_pinned_and_is_handed_over(tiny_target, monkeypatch):
    calls, main, empty = [], threading.current_thread(), torch.empty

    def note(*words):
        calls.append(("caller" if threading.current_thread() is main else "reader", *words))

    @contextmanager
    def on_stream(stream):
        note("enter", stream)
        yield
        note("leave", stream)

    def unpinned(*size, pin_memory, **options):
        note("allocate", pin_memory)
        return empty(*size, **options)

    event = SimpleNamespace(record=partial(note, "record"), synchronize=partial(note, "wait"))
    block = SimpleNamespace(record_stream=partial(note, "hand over"))
    cuda = {
        "current_stream": lambda device: "working",
        "Stream": lambda device: "copying",
        "stream": on_stream,
    }
    for name, stand_in in (
        cuda | {"Event": lambda blocking: event, "set_device": partial(note, "use")}
    ).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(prefetch, "in_one_block", lambda weights, device: (note("copy", device), block))
    read = partial(WeightFile(tiny_target() / "model.safetensors").read, "model.norm.weight")
    monkeypatch.setattr(torch, "empty", unpinned)
    with closing(Prefetcher([(read, 1)], 1, CUDA)) as queue:
        queue.pop()
    with reading_into_pinned_memory():
        read()
    read()
    reader = [("use", 1), ("wait",), ("enter", "copying"), ("allocate", True), ("copy", CUDA)]
    reader += [("hand over", "working"), ("leave", "copying")]
    assert calls == [
        ("caller", "record", "working"),
        *(("reader", *call) for call in reader),
        ("caller", "allocate", True),
        ("caller", "allocate", False),
    ]


@pytest.mark.gpu
def test_copies_wait_for_a_gpu_that_is_far_behind_the_host():
    device = torch.device("cuda", torch.cuda.current_device())
    reads = [(lambda n=n: {"w": StoredWeight(torch.full((1 << 20,), float(n)))}, 1) for n in range(24)]
    seen, copies = torch.zeros(24, 1 << 20, device=device), []
    with closing(Prefetcher(reads, 4, device)) as queue, closing(CopyThreads(device, 2)) as copiers:
        for row in seen:
            weights = queue.pop()
            torch.cuda._sleep(20_000_000)
            row.copy_(weights["w"].values)
            copies.append(copiers.submit(partial(readable_on_host, row)))
        assert [copy.result().unique().tolist() for copy in copies] == [[n] for n in range(24)]
