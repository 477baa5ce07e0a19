"""Stored, rolling and online training give the same batches."""

from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from benchmarks.ranks import OneOf
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.streamed import StreamedBackend
from eagle3_mla.data.providers import exchange
from eagle3_mla.errors import UserError
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.machine import Machine
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.train.step.feed import feed_identity
from tests.fixtures.agent_traffic import agent_samples, stored_tokens
from tests.fixtures.feeds import ThreadRanks, batches_of, open_feed
from tests.fixtures.small_recipes import AUX, LENGTHS, capture_with, random_tokens, small_recipe

pytestmark = pytest.mark.integration

BUDGET = 90_000  # all the features take about 145,000 bytes
ROLLING = {"capture.mode": "rolling", "capture.disk_gb": BUDGET / 1e9}
ONLINE = {"capture.mode": "online"}
RESIDENT = {"capture.backend": "resident"}
STREAMED = ONLINE | {"capture.backend": "streamed", "capture.window_tokens": 150}


@pytest.fixture
def new_feed(tiny_target, tmp_path):
    plain, target = random_tokens(tmp_path), tiny_target()

    def new(settings, name="run", peers=None, tokens=plain, aux=AUX, **others):
        recipe = small_recipe(
            target, tmp_path / name, {"train.batch_labels": 40, "train.epochs": 2, **settings}
        )
        head = derive_head_config(ModelWeights(target).config, aux_layers=aux)
        return open_feed(recipe, tokens, head, peers, capture_with(recipe, tokens), **others)

    return new


@pytest.fixture
def captured(monkeypatch):
    """The length of every sample that the target runs on, which tells the samples apart."""
    lengths = []
    for backend in (ResidentBackend, StreamedBackend):

        def run(self, samples, advance, real=backend.run):
            lengths.extend(len(sample.tokens) for sample in samples)
            return real(self, samples, advance)

        monkeypatch.setattr(backend, "run", run)
    return lengths


def everything(feed):
    return list(batches_of(feed))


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
        STREAMED,
        STREAMED | {"capture.stream_tokens": 75},
        STREAMED | {"capture.window_tokens": "null"},
        ROLLING,
        ROLLING | {"capture.backend": "streamed"},
        ROLLING | {"capture.backend": "transformers"},
    ],
)
def test_every_mode_gives_the_batches_of_stored_training(new_feed, settings):
    assert_same_batches(everything(new_feed(settings)), everything(new_feed({}, "stored")))


@pytest.mark.parametrize("mode", [{}, ONLINE, STREAMED])
@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(
    "packing",
    [{}, {"train.pack_rows": 3, "train.span_labels": 5}, {"train.pack_tokens": 1, "train.pack_rows": 4}],
)
def test_a_pack_holds_the_rows_that_the_safetensors_library_reads(new_feed, tmp_path, mode, fp8, packing):
    """With shared prefixes, spans that wrap round, samples in several packs, and a head of fewer layers."""
    samples = agent_samples(2, 3)
    tokens = stored_tokens(tmp_path / "agents", samples)
    settings = {"capture.fp8_aux": fp8, "capture.shard_tokens": 400, "train.epochs": 1, **packing}
    new_feed(settings | {"capture.shard_tokens": 1}, "alone", tokens=tokens)  # a shard for each sample
    expected = {}
    for path in (tmp_path / "alone").rglob("*.safetensors"):
        shard = load_file(path)
        aux = shard["aux"].float().unflatten(1, (3, -1)) * (shard["aux_scales"][..., None] if fp8 else 1)
        expected[shard["tokens"].numpy().tobytes()] = aux[:, [0, 2]].flatten(1), shard["final"]

    feed = new_feed(settings | mode | {"capture.window_tokens": 2000}, tokens=tokens, aux=AUX[::2])
    checked = 0
    for step, batch in enumerate(batches_of(feed)):
        separate = [pack.decoded() for pack in feed.separate_packs(step).packs]
        for pack in (*batch.packs, *separate):
            aux, final = [], []
            for part in pack.samples:
                text = pack.next_tokens[part.start : part.start + part.count].numpy()
                rows = (
                    pack.rows[(pack.rows >= part.start) & (pack.rows < part.start + part.count)] - part.start
                )
                (sample,) = [
                    one
                    for one in samples
                    if np.array_equal(one.tokens[1 : len(text) + 1], text)
                    and one.mask[len(text) + 1 :][:1].all()
                ][:1]
                states, labels = expected[sample.tokens.tobytes()]
                aux.append(states[: len(text)])
                final.append(labels[np.searchsorted(sample.label_positions, rows.numpy() + 1)])
            # In FP8, a state that differs in its last digit may round to the next value.
            torch.testing.assert_close(
                pack.aux, pack.of_own(torch.cat(aux)), atol=1e-4, rtol=0.13 if fp8 else 1e-4
            )
            torch.testing.assert_close(pack.final, torch.cat(final), atol=1e-4, rtol=1e-4)
            checked += 1
    assert checked >= 2


def test_a_steps_memory_is_used_again_but_never_while_a_batch_holds_it(new_feed):
    feed = new_feed({})

    def address(batch):
        return batch.packs[0].aux.data_ptr()

    assert len({address(feed(0)) for _ in range(6)}) == 2
    held = [feed(0) for _ in range(4)]
    assert len(set(map(address, held))) == 4


def test_the_packs_of_a_long_sample_are_views_of_one_reading(new_feed):
    packs = new_feed({"train.batch_labels": 1000, "train.pack_rows": 8}).separate_packs(0).packs
    assert sum(len(pack.aux) for pack in packs) > 2 * sum(LENGTHS)
    assert packs[0].aux.untyped_storage().nbytes() <= sum(LENGTHS) * packs[0].aux[0].nbytes


@pytest.mark.parametrize("settings", [ONLINE, STREAMED])
def test_online_training_writes_only_the_held_out_features(new_feed, tmp_path, settings):
    feed = new_feed(settings)
    everything(feed)
    assert [len(load_file(path)["lengths"]) for path in tmp_path.rglob("*.safetensors")] == [2]


def test_rolling_stays_within_its_budget_and_ends_with_the_held_out_features_alone(new_feed, tmp_path):
    feed, used = new_feed(ROLLING), []
    for _ in batches_of(feed):
        used.append(sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors")))
    assert BUDGET / 2 < max(used) <= BUDGET
    assert [len(load_file(path)["lengths"]) for path in tmp_path.rglob("*.safetensors")] == [2]


@pytest.mark.parametrize("mode", [ROLLING, STREAMED, STREAMED | {"capture.backend": "resident"}])
def test_each_pass_trains_on_the_whole_window_and_captures_nothing(new_feed, captured, mode):
    feed = new_feed(mode | {"capture.passes": 3, "train.epochs": 1})
    assert sum(batch.labels for batch in everything(feed)) == 3 * sum(length - 5 for length in LENGTHS)
    assert Counter(captured) == Counter([*LENGTHS, 14, 21])
    window = feed.provider.steps.window_at(0)
    order = [span.sample for step in window.steps for span in feed.provider.steps.spans(step)]
    passes = [order[start:][: len(window.samples)] for start in range(0, len(order), len(window.samples))]
    assert [sorted(samples) for samples in passes] == [window.samples.tolist()] * 3
    assert passes[0] != passes[1]


@pytest.mark.parametrize("window_lost", [False, True])
def test_a_resumed_rolling_run_gets_the_same_batches(new_feed, tmp_path, captured, window_lost):
    settings = ROLLING | {"capture.passes": 2}
    expected = everything(new_feed(settings, "unbroken"))
    feed = new_feed(settings)
    stop = feed.provider.steps.window_at(0).steps.stop + 1  # inside the second window
    assert_same_batches(list(batches_of(feed, range(stop))), expected[:stop], 0)
    if window_lost:
        for path in (tmp_path / "run").rglob("window-*/*.safetensors"):
            path.unlink()
    captured.clear()
    resumed = batches_of(new_feed(settings), range(stop, len(expected)))
    first = next(resumed)
    assert bool(captured) == window_lost
    assert_same_batches([first, *resumed], expected[stop:], 0)


def test_the_target_runs_only_while_a_window_is_acquired_and_then_leaves(new_feed, captured):
    feed = new_feed(ROLLING)
    provider, inside = feed.provider, 0
    captured.clear()
    for window in provider.windows(range(provider.steps.total)):
        before = len(captured)
        provider.acquire(window)
        inside += len(captured) - before
        assert not [each for each in vars(provider).values() if isinstance(each, ResidentBackend)]
        list(map(feed, window.steps))
    assert inside == len(captured) == 2 * len(LENGTHS) - 1  # both epochs share a window


def test_two_ranks_capture_each_window_once_between_them(new_feed, captured, monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    expected = [everything(new_feed({}, "stored", OneOf(rank, 2))) for rank in range(2)]
    new_feed(ROLLING)  # the held-out features
    captured.clear()
    found = ThreadRanks(2).run(lambda peers: everything(new_feed(ROLLING | RESIDENT, peers=peers)))
    for batches, wanted in zip(found, expected, strict=True):
        assert_same_batches(batches, wanted)
    assert Counter(captured) == Counter(LENGTHS * 2) - Counter([70])  # two epochs, which share a window


@pytest.mark.parametrize(("ranks", "fp8"), [(2, False), (3, True), (8, False)])
def test_ranks_capture_a_window_once_and_send_each_other_its_rows(
    new_feed, captured, monkeypatch, tmp_path, ranks, fp8
):
    samples = agent_samples(2, 3)
    tokens = stored_tokens(tmp_path / "agents", samples)
    settings = RESIDENT | {
        "capture.passes": 2,
        "train.epochs": 1,
        "capture.fp8_aux": fp8,
        "train.pack_rows": 9,
    }
    on_disk = settings | {"capture.mode": "rolling", "capture.disk_gb": 1}
    expected = [everything(new_feed(on_disk, "disk", OneOf(rank, ranks), tokens)) for rank in range(ranks)]
    new_feed(settings | ONLINE, tokens=tokens)
    captured.clear()
    peers = ThreadRanks(ranks)
    monkeypatch.setattr(exchange.dist, "all_to_all_single", peers.all_to_all_single)
    monkeypatch.setattr(exchange, "ROUND_BYTES", 50_001 * ranks)  # several rounds, which cut rows in two
    found = peers.run(lambda _: everything(new_feed(settings | ONLINE, peers=peers, tokens=tokens)))
    assert sorted(captured) == sorted(len(sample.tokens) for sample in samples)
    for batches, wanted in zip(found, expected, strict=True):
        assert_same_batches(batches, wanted, 0.13 if fp8 else 1e-4)


def test_ranks_agree_on_a_window_though_another_run_filled_the_store_between_them(
    tiny_target, tmp_path, monkeypatch
):
    target = tiny_target()
    tokens = random_tokens(tmp_path)
    head = derive_head_config(ModelWeights(target).config, aux_layers=AUX)
    settings = {"train.batch_labels": 40, "train.epochs": 1, "capture.dir": str(tmp_path / "store")}
    online = small_recipe(target, tmp_path / "run", settings | STREAMED)
    stored = small_recipe(target, tmp_path / "other", settings)
    early = capture_with(online, tokens)
    assert (early.index.find(early.keys_of(tokens["train"])) < 0).all()
    stores = [early, capture_with(stored, tokens)]
    ranks = ThreadRanks(2)
    monkeypatch.setattr(torch.distributed, "all_to_all_single", ranks.all_to_all_single)

    found = ranks.run(lambda peers: everything(open_feed(online, tokens, head, peers, stores[peers.rank])))
    for rank, batches in enumerate(found):
        assert_same_batches(batches, everything(open_feed(stored, tokens, head, OneOf(rank, 2))))


def test_a_sample_that_is_not_finite_is_left_out_of_a_window_in_memory(new_feed, monkeypatch, capsys):
    real = StreamedBackend.run

    def run(*arguments):
        for item in real(*arguments):
            is_spoilt = len(item.sample.tokens) == 33
            yield replace(item, aux=item.aux * torch.nan, known_finite=False) if is_spoilt else item

    monkeypatch.setattr(StreamedBackend, "run", run)
    once = {"train.epochs": 1}
    batches = everything(new_feed(STREAMED | once))
    assert "are skipped: 3." in capsys.readouterr().err
    assert sum(len(pack.final) for batch in batches for pack in batch.packs) == sum(LENGTHS) - 33 - 9 * 5
    assert_same_batches(batches, everything(new_feed(once | {"capture.backend": "streamed"}, "stored")))


def test_online_streams_a_target_that_does_not_fit_beside_the_head(new_feed, monkeypatch):
    assert new_feed(ONLINE).provider.traits.keeps_target
    monkeypatch.setattr("eagle3_mla.model.target.sizes.TargetSize.loaded_bytes", lambda *_, **__: 1e15)
    feed = new_feed(ONLINE)
    assert feed.provider.traits.holds_windows
    assert_same_batches(everything(feed), everything(new_feed({}, "stored")))


def test_a_resumed_run_keeps_windows_that_shape_its_batches_or_is_refused(new_feed, monkeypatch):
    settings = STREAMED | {"capture.window_tokens": "null", "capture.passes": 2}
    expected = everything(new_feed(settings | {"capture.window_tokens": 150}, "given"))
    assert_same_batches(everything(new_feed(settings, earlier_window=150)), expected, 0)
    monkeypatch.setattr(Machine, "here", lambda device: Machine(None, 4e9))
    with pytest.raises(UserError, match=r"Windows of 100,000,000 tokens do not fit.*as it began with"):
        new_feed(settings, earlier_window=100_000_000)
    one_pass = new_feed(settings | {"capture.passes": 1}, earlier_window=100_000_000)
    assert_same_batches(everything(one_pass), everything(new_feed({}, "stored")))


def test_a_window_that_holds_no_step_is_refused_before_its_capture(new_feed, captured):
    with pytest.raises(UserError, match="holds 50 tokens, and one step has up to"):
        new_feed(STREAMED | {"capture.window_tokens": 50})
    assert captured == [14, 21]


def test_a_budget_that_holds_no_step_is_refused_before_any_capture(new_feed, captured):
    with pytest.raises(UserError, match=r"disk_gb=3e-05 is too small: the held-out features take"):
        new_feed(ROLLING | {"capture.disk_gb": 3e-5})
    assert not captured


def test_the_window_has_a_meaning_only_with_several_passes(tmp_path):
    def identity(settings):
        return feed_identity(small_recipe("target", tmp_path, settings))

    assert identity(ROLLING) == identity(ONLINE) == identity(STREAMED) == identity({})
    twice = ROLLING | {"capture.passes": 2}
    assert identity(ROLLING) != identity(twice) != identity(twice | {"capture.disk_gb": 1})
    twice = STREAMED | {"capture.passes": 2}
    assert identity(STREAMED) != identity(twice) != identity(twice | {"capture.window_tokens": 200})
