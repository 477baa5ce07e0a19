"""A CUDA graph's rules, enforced on the CPU: a round is traced once, and only the trace is replayed."""

import dataclasses
import itertools

import pytest
import torch

from eagle3_mla.model.decoding import graphs
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.serving_eval.evaluate.round_time import time_round
from eagle3_mla.serving_eval.speculation.decoder import load_head_beside
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.block_heads import trained_block_pair
from tests.fixtures.traced_rounds import outcome, trace
from tests.fixtures.trained_pair import trained_pair


@pytest.mark.parametrize(
    ("family", "shape", "sampling"),
    [
        ("v3", TreeShape(3, 3, 8), Sampling(0.1, top_p=0.9, top_k=20)),
        ("llama", TreeShape.of(3), Sampling()),
        ("llama", TreeShape.of(2), Sampling(0.5, top_p=0.9, sample_drafts=True)),
        ("llama", None, Sampling(0.5, top_p=0.9)),
    ],
)
def test_a_round_recorded_once_and_replayed_equals_the_eager_one(tiny_target, family, shape, sampling):
    pair, recordings = trained_pair(tiny_target(family)), []

    def decoder():
        return pair.speculative(shape, 2, sampling=sampling) if shape else pair.plain(2, sampling=sampling)

    def recorder(play):
        recordings.append(trace(play))
        return recordings[-1]

    rounds = CudaGraphRounds(decoder(), recorder)
    assert outcome(rounds.decoder, pair.requests(), rounds) == outcome(decoder(), pair.requests())
    assert rounds.recorder is recorder
    assert 1 <= len(recordings) <= 2  # one for each number of rows


BLOCK_ROUNDS = [
    ("dspark", TreeShape.of(3, verified=1), Sampling(0.5, sample_drafts=True)),
    ("dflash2-window", TreeShape.of(3), Sampling()),
]


@pytest.mark.parametrize(("variant", "shape", "sampling"), BLOCK_ROUNDS)
def test_so_does_a_block_heads(tiny_target, variant, shape, sampling):
    pair = trained_block_pair(tiny_target(), variant)
    rounds, requests = CudaGraphRounds(pair.speculative(shape, sampling=sampling), trace), pair.requests()[:2]
    assert outcome(rounds.decoder, requests, rounds) == outcome(
        pair.speculative(shape, sampling=sampling), requests
    )
    assert rounds.recorder is trace


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("variant", "shape", "sampling"), BLOCK_ROUNDS)
def test_cuda_graphs_replay_a_block_heads_round(tiny_target, variant, shape, sampling, dtype):
    pair = trained_block_pair(tiny_target(), variant)
    target = load_target(checkpoint := ModelWeights(str(pair.folder)), dtype, [torch.device("cuda", 0)])
    pair = dataclasses.replace(
        pair, target=target, head=load_head_beside(pair.head_folder, checkpoint, target)
    )
    rounds = CudaGraphRounds.best(pair.speculative(shape, 4, sampling=sampling))
    unrecorded = CudaGraphRounds(pair.speculative(shape, 4, sampling=sampling), lambda play: play)
    found = outcome(rounds.decoder, pair.requests(), rounds)
    assert rounds.mode == "CUDA graphs" and found == outcome(unrecorded.decoder, pair.requests(), unrecorded)


@torch.no_grad()
def test_the_rules_catch_a_round_that_reads_the_host(tiny_target):
    decoder = trained_pair(
        tiny_target("v3")
    ).plain()  # not told to be graph-safe, it counts each expert's tokens
    with pytest.raises(AssertionError, match="host"):
        trace(lambda: decoder.round(1, 8))


def test_rounds_are_recorded_for_each_bucket_of_rows_and_context(tiny_target, monkeypatch):
    monkeypatch.setattr(graphs, "MIN_CONTEXT", 16)
    pair, sizes = trained_pair(tiny_target("v3")), []
    rounds = CudaGraphRounds(
        pair.speculative(TreeShape(3, 2, 6), 6), lambda play: sizes.append(play.args) or play
    )
    requests = [dataclasses.replace(r, max_new_tokens=24 - 4 * i) for i, r in enumerate(pair.requests())]
    replies = generate_all(rounds.decoder, requests, rounds)
    assert [reply.tokens for reply in replies] == [
        answer[: 24 - 4 * i] for i, answer in enumerate(pair.answers)
    ]
    assert len(sizes) == len(set(sizes))
    assert {rows for rows, _ in sizes} <= {1, 2, 3, 4, 6}
    assert len({context for _, context in sizes}) > 1 and {context for _, context in sizes} <= {
        16,
        24,
        32,
        48,
        64,
    }


def test_a_wrong_recording_is_noticed_and_not_used(tiny_target, capsys):
    pair = trained_pair(tiny_target("llama"))
    rounds = CudaGraphRounds(pair.speculative(TreeShape.of(3)), lambda play: lambda: play() + 1)
    assert generate_all(rounds.decoder, pair.requests()[:1], rounds)[0].tokens == pair.answers[0]
    assert "run eagerly" in capsys.readouterr().err
    assert rounds.mode == "eager"


def test_a_recorder_may_run_the_round_any_number_of_times(tiny_target, monkeypatch):
    monkeypatch.setattr(graphs, "MIN_CONTEXT", 1)  # so that the buckets are tight
    pair = trained_pair(tiny_target("llama"))

    def recorder(play):
        for _ in range(12):
            play()
        assert rounds.decoder.length.max() < play.args[1], "the row has left its bucket"
        return play

    rounds = CudaGraphRounds(pair.plain(), recorder)
    assert generate_all(rounds.decoder, pair.requests()[:1], rounds)[0].tokens == pair.answers[0]
    assert rounds.recorder is recorder


def test_after_a_failed_recording_the_earlier_ones_are_not_replayed(tiny_target):
    def recorder(play):
        if play.args[0] == 2:
            raise RuntimeError("the capture was invalidated")
        return lambda: play()

    decoder = trained_pair(tiny_target("llama")).plain(2)
    rounds = CudaGraphRounds(decoder, recorder)
    rounds.compile = True  # only compiled rounds still use buckets after a failure
    replay = rounds(1, 8)
    assert rounds(1, 8) is replay
    rounds(2, 8)
    assert rounds.recorder is None and rounds(1, 8) is not replay


def test_a_recorder_never_gets_the_stream_of_one_that_is_still_alive(monkeypatch):
    pool = itertools.cycle(range(32))
    monkeypatch.setattr(torch.cuda, "Stream", lambda: next(pool))
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", lambda: None)
    kept = graphs.CudaGraphs()
    assert all(graphs.CudaGraphs()._stream != kept._stream for _ in range(70))


@pytest.mark.slow
def test_a_compiled_round_equals_the_eager_one(tiny_target):
    pair, shape = trained_pair(tiny_target("v3")), TreeShape(3, 2, 6)
    rounds = CudaGraphRounds.best(pair.speculative(shape), compile=True)
    assert outcome(rounds.decoder, pair.requests(), rounds) == outcome(
        pair.speculative(shape), pair.requests()
    )


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(("family", "sampling"), [("v3", Sampling()), ("llama", Sampling(0.1, top_p=0.9))])
def test_cuda_graphs_replay_what_the_eager_round_computes(tiny_target, family, sampling, dtype):
    pair = trained_pair(tiny_target(family))
    checkpoint = ModelWeights(str(pair.folder))
    target = load_target(checkpoint, dtype, [torch.device("cuda", 0)])
    pair = dataclasses.replace(
        pair, target=target, head=load_head_beside(pair.head_folder, checkpoint, target)
    )
    rounds = CudaGraphRounds.best(pair.speculative(TreeShape(3, 3, 8), 4, sampling=sampling))
    unrecorded = CudaGraphRounds(
        pair.speculative(TreeShape(3, 3, 8), 4, sampling=sampling), lambda play: play
    )
    found = outcome(rounds.decoder, pair.requests(), rounds)
    assert rounds.mode == "CUDA graphs"
    assert found == outcome(unrecorded.decoder, pair.requests(), unrecorded)
    assert dtype != "float32" or sampling.temperature or [tokens for tokens, _ in found] == pair.answers
    time = time_round(rounds.decoder, 50)
    assert time.verify > time.draft > 0


@pytest.mark.gpu
def test_a_target_on_two_real_devices_decodes_the_same(tiny_target):
    pair = trained_pair(tiny_target("v3"))
    checkpoint = ModelWeights(str(pair.folder))
    target = load_target(checkpoint, "float32", [torch.device("cuda", 0), torch.device("cpu")])
    pair = dataclasses.replace(
        pair, target=target, head=load_head_beside(pair.head_folder, checkpoint, target)
    )
    assert [
        tokens for tokens, _ in outcome(pair.speculative(TreeShape(3, 3, 8), 2), pair.requests())
    ] == pair.answers
