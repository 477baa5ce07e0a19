from collections import Counter

import numpy as np
import pytest

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.schedule import PackLimits, Schedule, into_packs, split_among_ranks
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.data.stores.tokens import TokenStore, write_tokens
from tests.fixtures.random_heads import random_features

MASKS = ["..xxxx", "." * 30 + "x" * 50, "..x", ".xxx..xxxxxx..xx", "..xx", "...xxxxxxxx"]


@pytest.fixture
def samples(tmp_path):
    with write_tokens(tmp_path / "tokens") as writer:
        for item in random_features(MASKS):
            writer.add("train", item.sample)
    return TokenStore(tmp_path / "tokens")["train"]


def labels_of(spans):
    return [(span.sample, label) for span in spans for label in range(span.start, span.stop)]


@pytest.mark.parametrize("batch_labels", [1, 20, 1000])
def test_an_epoch_trains_every_label_once_and_no_step_is_empty(samples, batch_labels):
    schedule = Schedule(samples, batch_labels, seed=0)
    count = schedule.steps_per_epoch
    epochs = [
        [labels_of(schedule.spans(epoch * count + step)) for step in range(count)] for epoch in range(2)
    ]
    every = [(sample, label) for sample, labels in enumerate([3, 49, 0, 8, 1, 7]) for label in range(labels)]
    for steps in epochs:
        assert all(steps) and sorted(label for step in steps for label in step) == every
    assert epochs[0] != epochs[1]


def test_ranks_get_equal_work_and_packs_keep_their_limits(samples):
    spans = Schedule(samples, 1000, seed=0).spans(0)
    shares = split_among_ranks(spans, 3)
    assert sorted(len(labels_of(share)) for share in shares) == [22, 23, 23]
    packs = [pack for share in shares for pack in into_packs(share, samples.lengths, PackLimits(20, 10))]
    assert [label for pack in packs for label in labels_of(pack)] == labels_of(spans)
    for pack in packs:
        assert len(labels_of(pack)) <= 10
        assert len(pack) == 1 or sum(samples.lengths[span.sample] for span in pack) <= 20


def test_sampled_spans_are_bounded_and_give_every_label_a_mean_weight_of_one(samples):
    schedule, weights, epochs = Schedule(samples, 1000, seed=0, span_labels=6), Counter(), 3000
    for epoch in range(epochs):
        spans = schedule.spans(epoch)
        assert max(Counter(sample for sample, _ in labels_of(spans)).values()) == 6
        for span in spans:
            weights.update(dict.fromkeys(labels_of([span]), span.weight / epochs))
    assert len(weights) == 68
    assert list(weights.values()) == pytest.approx([1] * 68, abs=0.17)


def test_the_divisor_is_the_weight_that_the_packs_really_carry(samples):
    spans = [Span(1, 20, 26, 2.5), Span(3, 1, 8), Span(4, 0, 1)]
    pack = build_pack(random_features(MASKS), spans, 4)
    assert pack.weights.sum(1).tolist() == [23, 20, 18, 17]
    assert np.array_equal(Schedule(samples, 10, seed=0).label_counts(spans, 4), [23, 20, 18, 17])


def test_the_first_draft_of_a_reply_is_trained_and_nothing_past_its_end():
    pack = build_pack(random_features(["...xxx"]), [Span(0, 0, 2)], 3)
    assert pack.rows.tolist() == [2, 3]  # row 2 is fed the reply's first token and predicts its second
    assert pack.weights.tolist() == [[1, 1], [0, 1], [0, 0]]
