"""Old token stores get the columns that today's writer gives, and their runs keep their split."""

import shutil

import pytest

from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import SPLITS, TOKENS, TokenStore, write_tokens
from eagle3_mla.errors import Damaged
from tests.fixtures.small_recipes import files
from tests.fixtures.stages import prepare
from tests.fixtures.stored_runs import killed_after, unpack
from tests.stored.write import recipe_of


def written_today(store, folder):
    with write_tokens(folder) as writer:
        for split in SPLITS:
            for sample in store[split]:
                writer.add(split, sample)
    return TOKENS.read(folder)["splits"]


@pytest.mark.parametrize(("archive", "written"), [*((1, count) for count in range(6)), (2, 1), (2, 3)])
def test_the_migration_gives_todays_files_wherever_it_was_killed(tmp_path, archive, written):
    folder = unpack(archive, tmp_path) / "eagle3/tokens"
    before = files(folder)
    expected = written_today(TokenStore(folder), tmp_path / "today")
    assert files(folder) == before
    with killed_after(written):
        TokenStore(folder).upgrade()
    TokenStore(folder).upgrade()
    assert TOKENS.read(folder)["splits"] == expected
    assert TokenStore(folder).is_current
    TokenStore(folder).verify()


@pytest.mark.parametrize("column", ["tokens", "mask", "lengths", "labels"])
@pytest.mark.parametrize("byte", [0, 7])
def test_damaged_tokens_get_no_checksums(tmp_path, column, byte):
    path = unpack(1, tmp_path) / f"eagle3/tokens/train.{column}"
    content = bytearray(path.read_bytes())
    content[byte] ^= 1
    path.write_bytes(content)
    with pytest.raises(Damaged, match="not as it was written"):
        TokenStore(path.parent)


@pytest.mark.parametrize("migrated", [False, True])
def test_a_run_with_only_features_gets_its_lost_split_back(tmp_path, monkeypatch, migrated):
    monkeypatch.chdir(unpack(1, tmp_path))
    run = recipe_of("eagle3")
    digests = prepare(run).digests
    assert TokenStore(run.tokens_dir).is_current
    if migrated:
        FeatureStore(run.features_dir).upgrade()
    shutil.rmtree(run.checkpoints_dir)
    shutil.rmtree(run.tokens_dir)
    assert prepare(run).digests == digests
    shutil.rmtree(run.features_dir)
    shutil.rmtree(run.tokens_dir)
    assert prepare(run).digests != digests
