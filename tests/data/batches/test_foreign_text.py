"""Telling other text from the target's own, on logits that `torch.multinomial` has sampled."""

import numpy as np
import pytest
import torch

from eagle3_mla.data.batches.foreign_text import foreign_sources
from eagle3_mla.data.features.sample import Features
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.ttt.teacher import Teacher

VOCABULARY = 50
# Its logits are the final states. The draft vocabulary is not the first tokens.
TEACHER = Teacher(torch.eye(VOCABULARY), torch.arange(3, VOCABULARY, 4), torch.float32)


def reply(temperature, labels=100, seed=0, forced=0):
    """The last `forced` tokens are ones that the target rules out."""
    generator = torch.Generator().manual_seed(seed)
    logits = 2.5 * torch.randn(labels, VOCABULARY, generator=generator)
    text = torch.multinomial((logits / (temperature or 1e-6)).softmax(-1), 1, generator=generator)[:, 0]
    logits[torch.arange(labels - forced, labels), text[labels - forced :]] = -40
    tokens = np.array([0, 0, *text.tolist()], np.int32)
    return Features(Sample(tokens, np.arange(len(tokens)) >= 1), torch.empty(0), logits)


def is_foreign(replies, temperature):
    sources = dict.fromkeys(range(len(replies)), "logs")
    return foreign_sources(TEACHER, replies, sources, temperature) == ["logs"]


@pytest.mark.parametrize(
    ("written", "logged", "expected"),
    [(0, 0, False), (0, 1, False), (1, 1, False), (2, 2, False), (2, 1, True), (1.2, 0.3, True)],
)
def test_text_is_foreign_if_it_is_less_likely_than_its_temperature_allows(written, logged, expected):
    assert is_foreign([reply(written, seed=seed) for seed in range(8)], logged) == expected


def test_a_few_unlucky_tokens_prove_nothing():
    assert not any(is_foreign([reply(1, labels=8, seed=seed)], 1) for seed in range(100))


def test_a_forced_token_in_every_short_reply_does_not_decide():
    assert not is_foreign([reply(0, labels=20, seed=seed, forced=1) for seed in range(60)], 0)


def test_a_long_reply_counts_for_all_its_tokens():
    assert is_foreign([reply(3, labels=5000), *(reply(0, labels=64, seed=seed) for seed in range(9))], 1)


def test_each_source_is_judged_alone_and_one_without_labels_is_not():
    replies = [reply(0), reply(3), reply(0, seed=1), reply(3).as_skipped()]
    sources = dict(enumerate(["own", "other", "own", "empty"]))
    assert foreign_sources(TEACHER, replies, sources, 1) == ["other"]
