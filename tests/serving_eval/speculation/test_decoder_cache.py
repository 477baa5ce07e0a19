import pytest
import torch

from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.serving_eval.speculation import decoder_cache
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.trained_pair import trained_pair

CHAIN = TreeShape.of(3)


@pytest.fixture
def recordings(monkeypatch):
    recorded = []

    def best(decoder):
        return CudaGraphRounds(decoder, lambda play: recorded.append(play) or play)

    monkeypatch.setattr(CudaGraphRounds, "best", best)
    return recorded


def test_other_prompts_and_seeds_replay_the_same_graph_and_answer_as_a_new_decoder(tiny_target, recordings):
    pair = trained_pair(tiny_target("llama"))
    decoders = decoder_cache.DecoderCache(pair.target, pair.head, ())
    for seed, request in enumerate(pair.requests()[::-2]):
        sampling = Sampling(0.5, seed=seed)
        (fresh,) = generate_all(pair.speculative(CHAIN, sampling=sampling), [request])
        with torch.inference_mode(seed == 0):
            assert decoders.answer(request, CHAIN, sampling).tokens == fresh.tokens
    assert len(recordings) == 1


def test_only_the_latest_settings_are_kept_and_a_longer_request_gets_a_longer_cache(
    tiny_target, recordings, monkeypatch
):
    monkeypatch.setattr(decoder_cache, "MAX_DECODERS", 2)
    monkeypatch.setattr(decoder_cache, "MIN_CACHE_TOKENS", 8)
    pair = trained_pair(tiny_target("llama"))
    decoders, counts = decoder_cache.DecoderCache(pair.target, pair.head, ()), []
    for depth, length in ((1, 3), (2, 3), (1, 3), (3, 3), (1, 3), (2, 3), (2, 20), (2, 3), (1, 3)):
        decoders.answer(Request(range(length), 2), TreeShape.of(depth), Sampling())
        counts.append(len(recordings))
    assert counts == [1, 2, 2, 3, 3, 4, 5, 5, 5]
