"""Rounds worked out by hand. `test_decoder.py` compares real heads' rounds with the decoder's."""

from types import SimpleNamespace

import numpy as np
import torch

from eagle3_mla.data.batches import offline_acceptance
from tests.fixtures.random_heads import random_features


class FixedTeacher:
    """Its best token at each label is given, as a draft id or as -1 for one outside the draft vocabulary."""

    inside = torch.eye(4)

    def __init__(self, best):
        self.best = torch.tensor(best)

    def __call__(self, final, whole_vocabulary):
        return SimpleNamespace(logits=self.inside[self.best], best_is_inside=self.best >= 0)


class AlwaysDraftsZero:
    head = SimpleNamespace(
        vocabulary=torch.arange(4),
        config=SimpleNamespace(vocab_size=4),
        lm_head=SimpleNamespace(weight=torch.eye(4)),
        draft_logits=lambda logits, *_: logits,
    )

    def __call__(self, pack):
        return torch.eye(4)[0].expand(3, len(pack.final), 4)


def test_a_round_ends_with_its_reply_and_at_a_token_that_the_head_cannot_draft():
    teacher = FixedTeacher([0, 0, 0, -1, 0, 0, 0])  # labels 2 and 3 of one reply, and 7 to 11 of another
    source = random_features(["..xxx..xxxxxx"])
    [rounds] = offline_acceptance.stored_drafts(AlwaysDraftsZero(), teacher, source, [0], depth=3)
    assert (rounds.gains, rounds.positions[rounds.rounds(3).any(1)].tolist()) == ([2, 2, 3], [2, 7, 9])
    assert (rounds.labels, rounds.outside) == (7, 1)


def test_expected_rounds_weigh_every_way_through_a_reply():
    """Three labels and one draft a round, accepted with the chances 0.5 and 0.2. The last has no next."""
    drafts = offline_acceptance.StoredDrafts(0, np.arange(3), np.array([[0.5, 0.2, 0.9], [1, 1, 1]]), 0, 0)
    np.testing.assert_allclose(drafts.rounds(1), [[0.5, 0.5], [0.4, 0.1], [0.9, 0]])
