"""The ranks of a node, here as threads with real sockets and gloo, sharing the reading of weights."""

import socket
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
import torch

from benchmarks.generated_target import FORMATS, write_target
from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch
from eagle3_mla.model.storage.safetensors_file import FileExtent
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.streaming import node as node_module
from eagle3_mla.model.target.streaming import weight_pass
from eagle3_mla.model.target.streaming.node import Node, join_node
from eagle3_mla.model.target.streaming.prefetch import Prefetcher
from eagle3_mla.model.target.streaming.weight_cache import WeightCache
from eagle3_mla.model.target.streaming.weight_pass import WeightSource, serve_passes
from tests.fixtures.node_ranks import TINY, count_reads, times_read

CPU = torch.device("cpu")


def on_ranks(size, work):
    """Return what `work(node)` returned or raised on each rank."""
    pairs = [socket.socketpair() for _ in range(size - 1)]
    nodes = [Node(0, size, [first for first, _ in pairs])]
    nodes += [Node(rank, size, [other]) for rank, (_, other) in enumerate(pairs, 1)]
    with ThreadPoolExecutor(size) as threads:
        try:
            futures = [threads.submit(work, node) for node in nodes]
            return [future.exception(60) or future.result() for future in futures]
        finally:
            for node in nodes:
                node.leave()


def target_in(folder, name="INT4", **changes):
    write_target(folder, TINY | FORMATS[name] | changes)
    return ModelWeights(str(folder))


def content(weights):
    tensors = (tensor for weight in weights.values() for tensor in weight.tensors)
    return [(each.dtype, each.shape, each.flatten().view(torch.uint8).numpy().tobytes()) for each in tensors]


def from_the_files(weights):
    return [content(read()) for block in weight_pass._blocks(weights) for read in block]


def through_a_queue(weights, node, kept=None, budget=50_000, count=19):
    queue = Prefetcher(weight_pass._blocks(weights), budget, CPU, node, kept or WeightCache())
    with closing(queue), node.leaving_on_error():
        return [content(queue.pop()) for _ in range(count)]


@pytest.mark.parametrize("name", FORMATS)
def test_every_rank_gets_every_weight_and_each_byte_is_read_once(tmp_path, monkeypatch, name):
    weights = target_in(tmp_path / "target", name)
    wanted, reads = from_the_files(weights), count_reads(monkeypatch.setattr)
    monkeypatch.setattr(weight_pass, "experts_per_block", lambda size: 3)
    found = on_ranks(3, lambda node: through_a_queue(weights, node, budget=40_000 * node.rank))
    assert found == [wanted] * 3
    assert times_read(reads, weights) == {1}


def test_the_node_keeps_one_copy_and_reads_it_no_more(tmp_path, monkeypatch):
    weights = target_in(tmp_path / "target")
    wanted, reads = from_the_files(weights), count_reads(monkeypatch.setattr)

    def twice(node):
        kept = WeightCache()
        kept.resize(1e9, 1)
        assert [through_a_queue(weights, node, kept) for _ in range(2)] == [wanted] * 2
        return kept.size

    sizes = on_ranks(2, twice)
    assert times_read(reads, weights) == {1}
    assert sizes == pytest.approx([sum(size for _, _, size in reads) / 2] * 2, rel=0.1)


def test_ranks_make_different_numbers_of_passes_and_the_others_serve_them(tmp_path, monkeypatch):
    weights = target_in(tmp_path / "target")
    wanted, reads = from_the_files(weights), count_reads(monkeypatch.setattr)

    def passes(node):
        if node.rank == 2:
            serve_passes(node, weights, CPU, until_done=False)
        for _ in range([3, 0, 1][node.rank]):
            with WeightSource(node).open(weights, 50_000, CPU) as queue:
                assert [content(queue.pop()) for _ in wanted] == wanted
        serve_passes(node, weights, CPU, until_done=True)
        return node.is_shared

    assert on_ranks(3, passes) == [True] * 3
    assert times_read(reads, weights) == {3}


@pytest.mark.parametrize("leaver", [0, 2])
def test_when_a_rank_leaves_within_a_pass_the_others_read_its_parts(tmp_path, leaver):
    weights = target_in(tmp_path / "target")

    def work(node):
        if node.rank != leaver:
            return through_a_queue(weights, node, budget=0)
        with WeightSource(node).open(weights, 0, CPU) as queue:
            queue.pop()
            raise KeyboardInterrupt

    def after_the_vote(node):
        if node.rank != leaver:
            node.gather(0)
        return work(node)

    found = on_ranks(3, after_the_vote)
    assert isinstance(found.pop(leaver), KeyboardInterrupt)
    assert found == [from_the_files(weights)] * 2


def test_a_read_that_fails_on_one_rank_is_its_error_and_spoils_no_others_weights(tmp_path, monkeypatch):
    folder = tmp_path / "target"
    targets = [target_in(folder), ModelWeights(str(folder))]
    wanted, read_into = from_the_files(targets[0]), FileExtent.read_into
    unreadable = targets[1]._stored.open("layer-2.safetensors")

    def failing(extent, out, skip):
        if extent.file is unreadable:
            raise UserError("the disk is gone")
        read_into(extent, out, skip)

    monkeypatch.setattr(FileExtent, "read_into", failing)
    found, error = on_ranks(2, lambda node: through_a_queue(targets[node.rank], node))
    assert (found, str(error)) == (wanted, "the disk is gone")


def test_ranks_with_different_weights_exchange_none(tmp_path, capsys):
    targets = [target_in(tmp_path / name, name) for name in ("BF16", "block FP8")]
    found = on_ranks(2, lambda node: through_a_queue(targets[node.rank], node))
    assert found == list(map(from_the_files, targets))
    assert "have different weights" in capsys.readouterr().err


def test_leaving_wakes_this_ranks_own_thread_that_waits_for_a_slow_rank():
    left = threading.Event()

    def work(node):
        if node.rank:
            assert left.wait(30)
            return node.gather("late")
        threading.Timer(0.1, node.leave).start()
        values = node.gather("early")
        left.set()
        return values

    assert on_ranks(2, work) == [["early"], ["late"]]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_nobody_joins_goes_on_alone_and_says_so(monkeypatch, capsys, rank):
    monkeypatch.setattr(node_module, "JOIN_SECONDS", 0.05)
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", uuid.uuid4().hex)
    node = join_node.__wrapped__(Launch(rank, rank, 2, 2, "ddp", True))
    assert (node.size, node.gather("value")) == (1, ["value"])
    assert "did not meet" in capsys.readouterr().err
