"""Plain and speculative decoding are timed in the same mode."""

from eagle3_mla.cli import api
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from tests.fixtures.trained_pair import trained_pair


def test_if_one_side_loses_its_graphs_both_are_timed_eagerly(tiny_target, monkeypatch):
    def failing(play):
        raise RuntimeError("cannot record")

    def best(decoder, eager, compile=False):
        recorder = (lambda play: play) if isinstance(decoder, SpeculativeDecoder) else failing
        return CudaGraphRounds(decoder, None if eager else recorder)

    monkeypatch.setattr(CudaGraphRounds, "best", best)
    pair = trained_pair(tiny_target("llama"))
    report = api.evaluate(pair.head_folder, target=pair.folder, limit=1, turns=1, timed=1, max_new_tokens=4)
    assert report.conditions.mode == "eager" and report.speedup(report.heads[0])
