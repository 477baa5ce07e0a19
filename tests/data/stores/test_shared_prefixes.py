"""A prefix that samples share is captured and stored once, and their states are those of separate capture."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.tiny_targets import load_oracle
from eagle3_mla.cli.api import verify
from eagle3_mla.data.capture.backends.resident import ResidentBackend
from eagle3_mla.data.capture.backends.sharing import with_shared_rows
from eagle3_mla.data.capture.claims import Claims
from eagle3_mla.data.maintenance import pruning
from eagle3_mla.data.stores import prefixes
from eagle3_mla.data.stores.shard_file import LostSamples
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.layers.attention_scope import PackedScope
from tests.fixtures.agent_traffic import agent_samples, distinct_tokens, stored_tokens
from tests.fixtures.damage import flip_a_bit, middle_of
from tests.fixtures.kimi_k3 import save_k3
from tests.fixtures.small_recipes import (
    assert_same_features,
    assert_states_are_the_oracles,
    capture_small,
    only_features,
)

pytestmark = pytest.mark.integration

SAMPLES = agent_samples()
ONE_SHARD = {"capture.shard_tokens": 5000, "capture.batch_tokens": 200}


@pytest.fixture
def computed(monkeypatch):
    """The tokens of each pass of the target."""
    counts, real = [], PackedScope.of
    monkeypatch.setattr(
        PackedScope, "of", lambda lengths, *rest: counts.append(sum(lengths)) or real(lengths, *rest)
    )
    return counts


def capture_agents(target, folder, settings=None, samples=SAMPLES, **options):
    return capture_small(
        target, folder, ONE_SHARD | (settings or {}), stored_tokens(folder, samples), **options
    )


def test_sharing_order_finds_the_trie_and_leaves_unrelated_samples_in_their_order():
    samples = agent_samples(6, 5)
    order, shared = prefixes.sharing_order(samples.__getitem__, len(samples))
    assert sorted(order) == list(range(30))
    assert sum(len(sample.tokens) for sample in samples) - shared.sum() == pytest.approx(
        distinct_tokens(samples), abs=6
    )
    chats = agent_samples(9, 1, start=30)
    assert [part.tolist() for part in prefixes.sharing_order(chats.__getitem__, 9)] == [
        list(range(9)),
        [0] * 9,
    ]


@pytest.mark.parametrize("family", ["v3", "glm-5", "llama"])
@pytest.mark.parametrize("backend", ["resident", "streamed"])
def test_each_distinct_token_is_run_and_stored_once(tiny_target, tmp_path, computed, backend, family):
    store = capture_agents(tiny_target(family), tmp_path, {"capture.backend": backend})
    assert_states_are_the_oracles(store, load_oracle(tiny_target(family)))
    expected = distinct_tokens(SAMPLES) + distinct_tokens(agent_samples(1, 2, seed=77))
    assert sum(shard.tokens for shard in store.shards) == pytest.approx(expected, abs=3)
    assert expected - 145 <= sum(computed) <= expected + 3  # one window may hold both splits


@pytest.mark.parametrize(
    "settings",
    [
        {"capture.shard_tokens": 200, "capture.batch_tokens": 1},
        {"capture.backend": "streamed", "capture.stream_tokens": 500, "capture.shard_tokens": 170},
        {"capture.backend": "transformers"},
    ],
)
def test_shards_windows_and_passes_may_end_anywhere(tiny_target, tmp_path, settings):
    store = capture_agents(tiny_target(), tmp_path, settings)
    assert_states_are_the_oracles(store, load_oracle(tiny_target()))
    assert sum(shard.tokens for shard in store.shards) < sum(len(sample.tokens) for sample in SAMPLES)


@pytest.mark.parametrize("settings", [{"capture.backend": "resident"}, {"capture.backend": "streamed"}])
def test_kimi_k3_shares_through_its_linear_attention(tmp_path, monkeypatch, settings):
    (target := tmp_path / "k3").mkdir()
    save_k3(target)
    samples = [type(each)(each.tokens % 64, each.mask) for each in SAMPLES[:5]]
    tokens = stored_tokens(tmp_path, samples, samples[:1])
    shared = capture_small(target, tmp_path / "shared", ONE_SHARD | settings, tokens)
    monkeypatch.setattr(prefixes, "MIN_SHARED_TOKENS", 10_000)
    separate = capture_small(target, tmp_path / "separate", ONE_SHARD | settings, tokens)
    assert shared.shards[0].tokens < 0.7 * separate.shards[0].tokens
    assert_same_features(shared, separate, 2e-4)


def test_a_target_whose_rope_follows_a_samples_length_shares_nothing(tiny_target, tmp_path):
    store = capture_agents(tiny_target("v3-longrope"), tmp_path)
    assert store.shards[0].tokens == sum(len(sample.tokens) for sample in SAMPLES)


def test_a_failed_sample_takes_no_prefix_with_it(tiny_target, tmp_path, monkeypatch):
    real, failed = ResidentBackend.run, []

    def run(*arguments):
        for item in real(*arguments):
            if not failed:
                failed.append(item.sample.tokens.tolist())
                item.final[0, 0] = torch.nan
            yield item

    expected = capture_agents(tiny_target(), tmp_path / "sound")["train"]
    monkeypatch.setattr(ResidentBackend, "run", run)
    found = capture_agents(tiny_target(), tmp_path / "run")["train"]
    for index, sample in enumerate(SAMPLES):
        assert bool(len(found[index].final)) == ([sample.tokens.tolist()] != failed)
        assert not len(found[index].final) or torch.equal(found[index].aux, expected[index].aux)


@pytest.mark.parametrize("family", ["v3", "glm-5", "llama"])
def test_a_nan_in_one_reply_reaches_no_sample_that_shares_its_start(
    tiny_target, tmp_path, monkeypatch, family
):
    samples = [type(each)(each.tokens.copy(), each.mask) for each in agent_samples(3, 1)]
    first = int(prefixes.sharing_order(samples.__getitem__, 3)[0][0])
    samples[first].tokens[-2], real = 255, ResidentBackend.__init__

    def with_a_bad_token(self, job):
        real(self, job)
        self.target.embedding.data[255] = torch.nan

    expected = capture_agents(tiny_target(family), tmp_path / "sound", samples=samples)["train"]
    monkeypatch.setattr(ResidentBackend, "__init__", with_a_bad_token)
    found = capture_agents(tiny_target(family), tmp_path / "run", samples=samples)["train"]
    assert not len(found[first].final)
    for index in {0, 1, 2} - {first}:
        torch.testing.assert_close(found[index].aux, expected[index].aux)


def test_the_zeros_after_a_recorded_samples_last_label_are_not_shared(tiny_target, tmp_path, monkeypatch):
    tokens, places = np.random.default_rng(0).integers(255, size=330).astype(np.int32), np.arange(330)
    samples = [
        Sample(tokens[:300], (places[:300] >= 140) & (places[:300] < 150)),
        Sample(tokens, places >= 320),
    ]
    real = ResidentBackend.run

    def as_recorded(*arguments):
        for item in with_shared_rows(real(*arguments)):
            (aux := item.aux.clone())[item.sample.label_positions.max() + 1 :] = 0
            yield replace(item, aux=aux)

    expected = capture_agents(tiny_target(), tmp_path / "plain", samples=samples)["train"]
    monkeypatch.setattr(ResidentBackend, "run", as_recorded)
    found = capture_agents(tiny_target(), tmp_path / "run", samples=samples)
    assert found.shards[0].tokens == 630 - 149
    assert torch.equal(found["train"][1].aux[:329], expected[1].aux[:329])


def test_a_damaged_prefix_length_of_the_last_sample_is_found(tiny_target, tmp_path):
    store = capture_agents(tiny_target(), tmp_path, samples=SAMPLES[:2])
    flip_a_bit(path := store.folder / store.shards[0].file, middle_of(path, "prefix_lengths"))
    assert [damage.file for damage in verify(store.folder).damaged] == [str(path)]


def test_a_claim_counts_the_prefix_that_its_first_sample_is_run_with(tiny_target, tmp_path):
    store, keys = capture_agents(tiny_target(), tmp_path), np.arange(1, 41, dtype=np.uint64).reshape(20, 2)
    claims = Claims(store, keys, np.full(20, 600), np.zeros(20, int), 100, shared=np.full(20, 500))
    with closing(claims.groups(tokens_per_call=1000, ranks=1)) as groups:
        assert len(next(groups)) == 5


@pytest.mark.parametrize("fp8", [False, True])
def test_a_store_grows_and_is_pruned_to_samples_whose_prefixes_others_held(tiny_target, tmp_path, fp8):
    settings = {"capture.dir": tmp_path / "store", "capture.fp8_aux": fp8}
    capture_agents(tiny_target(), tmp_path / "first", settings)
    kept = [*SAMPLES[::2], *agent_samples(1, seed=5)]
    store = capture_agents(tiny_target(), tmp_path / "second", settings, kept)
    before = [store["train"][index] for index in range(len(kept))]
    assert pruning.prune(tmp_path / "store", [tmp_path / "second"]).samples == 4
    after = only_features(tmp_path / "store")["train"]
    for index, item in enumerate(before):
        assert torch.equal(after[index].aux, item.aux) and torch.equal(after[index].final, item.final)
        if not fp8:  # `read_into` gives states as they are stored
            after.read_into(index, {"aux": [(150, rows := torch.empty_like(item.aux[150:]))]})
            assert torch.equal(rows, item.aux[150:])
    assert verify(tmp_path / "store").sound


def test_damage_in_a_prefix_fails_every_sample_that_shares_it(tiny_target, tmp_path):
    store = capture_agents(tiny_target(), tmp_path)
    shard = store.shards[0]
    path, row_bytes = store.folder / shard.file, 4 * store["train"][0].aux.shape[1]
    flip_a_bit(path, middle_of(path, "aux") - shard.tokens * row_bytes // 2 + 5)
    for index in np.arange(len(SAMPLES)):
        with pytest.raises(LostSamples):
            store["train"][index]


def test_a_shard_that_is_captured_again_without_its_neighbours_is_equal_within_rounding(
    tiny_target, tmp_path
):
    small_shards = {"capture.shard_tokens": 100, "capture.batch_tokens": 5000}
    reference = capture_agents(tiny_target(), tmp_path / "reference", small_shards)
    store = capture_agents(tiny_target(), tmp_path / "run", small_shards)
    assert len(store.shards) > 2
    (store.folder / store.shards[1].file).unlink()
    assert_same_features(capture_agents(tiny_target(), tmp_path / "run", small_shards), reference, 1e-5)
