"""Rounds worked out by hand. `test_decoder.py` compares real heads' rounds with the decoder's."""

from types import SimpleNamespace

import numpy as np
import torch

from eagle3_mla.data.batches import offline_acceptance
from tests.fixtures.random_heads import random_features


def test_a_round_ends_with_its_reply_and_at_a_token_that_the_head_cannot_draft(monkeypatch):
    best = [0, 0, 0, -1, 0, 0, 0]  # at the labels 2 and 3 of one reply, and 7 to 11 of the next
    monkeypatch.setattr(offline_acceptance, "_choices", lambda *_: np.array([[0] * 7] * 3 + [best]))
    unroll = SimpleNamespace(head=SimpleNamespace(vocabulary=torch.arange(4)))
    teacher, source = SimpleNamespace(inside=torch.zeros(1)), random_features(["..xxx..xxxxxx"])
    [rounds] = offline_acceptance.stored_rounds(unroll, teacher, source, [0], depth=3)
    assert (rounds.gains, rounds.contexts) == ([2, 2, 3], [2, 7, 9])
    assert (rounds.labels, rounds.outside) == (7, 1)
