"""Stored, rolling and online training give the same batches."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from safetensors.torch import load_file

from eagle3_mla.data.capture.backends.resident import Resident
from eagle3_mla.data.capture.stage import capture
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.train.step.feed import Feed, feed_identity
from tests.fixtures.small_recipes import AUX, LENGTHS, random_tokens, small_recipe

BUDGET = 90_000  # all the features take about 145,000 bytes
ROLLING = {"capture.mode": "rolling", "capture.disk_gb": BUDGET / 1e9}
ONLINE = {"capture.mode": "online"}


@pytest.fixture
def new_feed(tiny_target, tmp_path):
    tokens, target = random_tokens(tmp_path), tiny_target()
    head = derive_head_config(ModelWeights(target).config, aux_layers=AUX)

    def new(settings, name="run", rank=0, ranks=1):
        recipe = small_recipe(
            target, tmp_path / name, {"train.batch_labels": 40, "train.epochs": 2, **settings}
        )
        return Feed(recipe, tokens, capture(recipe, tokens, AUX), head, rank, ranks)

    return new


@pytest.fixture
def captured(monkeypatch):
    """The length of every sample that the target runs on, which tells the samples apart."""
    lengths, run = [], Resident.run
    monkeypatch.setattr(
        Resident, "run", lambda *call: lengths.extend(len(s.tokens) for s in call[1]) or run(*call)
    )
    return lengths


def everything(feed):
    return list(feed.batches(range(feed.total_steps)))


def assert_same_batches(batches, others, tolerance=1e-4):
    def tensors(batch):
        return [pack.tensors for pack in batch.packs]

    def places(batch):
        return [(pack.ranges, pack.anchors) for pack in batch.packs]

    assert batches
    for batch, other in zip(batches, others, strict=True):
        torch.testing.assert_close(tensors(batch), tensors(other), atol=tolerance, rtol=tolerance)
        assert torch.equal(batch.scales, other.scales) and places(batch) == places(other)


@pytest.mark.parametrize(
    "settings",
    [
        ONLINE,
        ROLLING,
        ROLLING | {"capture.backend": "streamed"},
        ROLLING | {"capture.backend": "transformers"},
    ],
)
def test_every_mode_gives_the_batches_of_stored_training(new_feed, settings):
    assert_same_batches(everything(new_feed(settings)), everything(new_feed({}, "stored")))


def test_online_training_writes_only_the_held_out_features(new_feed, tmp_path):
    feed = new_feed(ONLINE)
    everything(feed)
    assert [len(load_file(path)["lengths"]) for path in tmp_path.rglob("*.safetensors")] == [2]


def test_rolling_stays_within_its_budget_and_ends_with_the_held_out_features_alone(new_feed, tmp_path):
    feed, used = new_feed(ROLLING), []
    for _ in feed.batches(range(feed.total_steps)):
        used.append(sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")))
    assert BUDGET / 2 < max(used) <= BUDGET
    assert [len(load_file(path)["lengths"]) for path in tmp_path.rglob("*.safetensors")] == [2]


def test_each_pass_trains_on_the_whole_window_and_captures_nothing(new_feed, captured):
    feed = new_feed(ROLLING | {"capture.passes": 3, "train.epochs": 1})
    assert sum(batch.labels for batch in everything(feed)) == 3 * sum(length - 5 for length in LENGTHS)
    assert Counter(captured) == Counter([*LENGTHS, 14, 21])
    window = feed.windows.at(0)
    order = [span.sample for step in window.steps for span in feed.windows.spans(step)]
    passes = [order[start:][: len(window.samples)] for start in range(0, len(order), len(window.samples))]
    assert [sorted(samples) for samples in passes] == [window.samples.tolist()] * 3
    assert passes[0] != passes[1]


@pytest.mark.parametrize("window_lost", [False, True])
def test_a_resumed_rolling_run_gets_the_same_batches(new_feed, tmp_path, captured, window_lost):
    settings = ROLLING | {"capture.passes": 2}
    expected = everything(new_feed(settings, "unbroken"))
    feed = new_feed(settings)
    stop = feed.windows.at(0).steps.stop + 1  # inside the second window
    assert_same_batches(list(feed.batches(range(stop))), expected[:stop], 0)
    if window_lost:
        for path in (tmp_path / "run").rglob("window-*/*.safetensors"):
            path.unlink()
    captured.clear()
    resumed = new_feed(settings).batches(range(stop, feed.total_steps))
    first = next(resumed)
    assert bool(captured) == window_lost
    assert_same_batches([first, *resumed], expected[stop:], 0)


def test_the_target_runs_only_while_the_head_has_made_room(new_feed, captured):
    feed, inside = new_feed(ROLLING), []
    captured.clear()

    @contextmanager
    def make_room():
        before = len(captured)
        yield
        inside.append(len(captured) - before)
        assert feed.supply._backend is None  # the target has left before the head comes back

    list(feed.batches(range(feed.total_steps), make_room))
    assert len(inside) >= 4
    assert sum(inside) == len(captured) == 2 * len(LENGTHS) - 1  # both epochs share a window


def test_two_ranks_capture_each_window_once_between_them(new_feed, captured, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    expected = [everything(new_feed({}, "stored", rank, 2)) for rank in range(2)]
    feeds, gradient_exchange = [new_feed(ROLLING, "run", rank, 2) for rank in range(2)], threading.Barrier(2)
    captured.clear()

    def train(feed):
        return [(batch, gradient_exchange.wait(60))[0] for batch in feed.batches(range(feed.total_steps))]

    with ThreadPoolExecutor(2) as ranks:
        for batches, wanted in zip(ranks.map(train, feeds), expected, strict=True):
            assert_same_batches(batches, wanted)
    assert Counter(captured) == Counter(LENGTHS * 2) - Counter([70])  # two epochs, which share a window


def test_a_budget_that_holds_no_step_is_refused_before_any_capture(new_feed, captured):
    with pytest.raises(UserError, match=r"disk_gb=3e-05 is too small: the held-out features take"):
        new_feed(ROLLING | {"capture.disk_gb": 3e-5})
    assert not captured


def test_the_window_has_a_meaning_only_with_several_passes(tmp_path):
    def identity(settings):
        return feed_identity(small_recipe("target", tmp_path, settings))

    assert identity(ROLLING) == identity(ONLINE) == identity({})
    twice = ROLLING | {"capture.passes": 2}
    assert identity(ROLLING) != identity(twice) != identity(twice | {"capture.disk_gb": 1})
