"""A feature store of version 1 looks the same before, during and after its migration."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from eagle3_mla.data.stores.features import FEATURES, FeatureStore
from eagle3_mla.data.stores.locks import lock
from eagle3_mla.data.stores.sample_keys import keys_of
from eagle3_mla.data.stores.tokens import SPLITS, TokenStore
from eagle3_mla.manifest import fingerprint
from tests.fixtures.small_recipes import files
from tests.fixtures.stored_runs import killed_after, unpack


@pytest.fixture
def run(tmp_path):
    return unpack(1, tmp_path) / "eagle3"


def assert_holds_the_runs_samples(run):
    store = FeatureStore(run / "features")
    tokens = TokenStore(run / "tokens")
    selection = store.only_selection()
    assert selection.digests == tokens.digests
    for split in SPLITS:
        assert selection.keys(split).tolist() == keys_of(tokens[split]).tolist()
        assert store.view(selection)[split][0].sample.tokens.tolist() == tokens[split][0].tokens.tolist()


def test_reading_an_old_store_writes_nothing(run):
    before = files(run)
    assert_holds_the_runs_samples(run)
    assert files(run) == before


@pytest.mark.parametrize("written", range(4))
def test_a_kill_at_any_file_of_the_migration_loses_nothing(run, written):
    with killed_after(written):
        FeatureStore(run / "features").upgrade()
    assert FEATURES.read(run / "features")["version"] == (2 if written == 3 else 1)
    assert_holds_the_runs_samples(run)
    FeatureStore(run / "features").upgrade()
    assert_holds_the_runs_samples(run)
    assert len(FeatureStore(run / "features").selections.all()) == 1


def test_of_ranks_that_opened_the_old_store_only_the_first_migrates_it(run):
    def upgrade(store):
        with lock(store.folder):
            store.upgrade()

    with killed_after(None) as written, ThreadPoolExecutor(4) as ranks:
        list(ranks.map(upgrade, [FeatureStore(run / "features") for _ in range(4)]))
    assert len(written) == len(set(written)) == 3
    assert_holds_the_runs_samples(run)


def test_a_manifest_of_version_2_that_lists_the_old_shards_is_migrated_too(run):
    folder = run / "features"
    old = json.loads(FEATURES.path(folder).read_text())
    stamp = fingerprint([old["settings"], old["shards"]])
    listed = {"stamp": stamp, "tokens": old["settings"].pop("tokens"), "shards": old["shards"]}
    FEATURES.write(folder, {"settings": old["settings"], "format_1": listed})
    assert_holds_the_runs_samples(run)
    FeatureStore(folder).upgrade()
    assert FEATURES.read(folder)["format_1"] == {"stamp": stamp}
    assert_holds_the_runs_samples(run)


def test_a_half_captured_store_does_not_lend_its_unknown_keys_to_the_run(run):
    (run / "features/held_out-000000000.safetensors").unlink()
    FeatureStore(run / "features").upgrade()
    held_out = TokenStore(run / "tokens")["held_out"]
    assert FeatureStore(run / "features").keys_of(held_out).tolist() == keys_of(held_out).tolist()
