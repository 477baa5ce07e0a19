"""Rounds worked out by hand. `test_decoder.py` compares real heads' rounds with the decoder's."""

from types import SimpleNamespace

import numpy as np
import torch

from eagle3_mla.data.batches import offline_acceptance
from tests.fixtures.random_heads import random_features


def test_a_round_ends_with_its_reply_and_at_a_token_that_the_head_cannot_draft(monkeypatch):
    best = [0, 0, 0, -1, 0, 0, 0]  # at the labels 2 and 3 of one reply, and 7 to 11 of the next
    hits = np.array([[0] * 7] * 3) == best
    monkeypatch.setattr(offline_acceptance, "_judge", lambda *_: (hits, np.array(best)))
    unroll = SimpleNamespace(head=SimpleNamespace(vocabulary=torch.arange(4)))
    teacher, source = SimpleNamespace(inside=torch.zeros(1)), random_features(["..xxx..xxxxxx"])
    [rounds] = offline_acceptance.stored_drafts(unroll, teacher, source, [0], depth=3)
    assert (rounds.gains, rounds.positions[rounds.rounds(3).any(1)].tolist()) == ([2, 2, 3], [2, 7, 9])
    assert (rounds.labels, rounds.outside) == (7, 1)


def test_expected_rounds_weigh_every_way_through_a_reply():
    """Three labels and one draft a round, accepted with the chances 0.5 and 0.2. The last has no next."""
    drafts = offline_acceptance.StoredDrafts(0, np.arange(3), np.array([[0.5, 0.2, 0.9], [1, 1, 1]]), 0, 0)
    np.testing.assert_allclose(drafts.rounds(1), [[0.5, 0.5], [0.4, 0.1], [0.9, 0]])
