"""No two runs write one folder, whatever its file system."""

import errno
import fcntl
import os

import pytest

from eagle3_mla.cli.pipeline.early_stages import run_to_answers, run_to_tokens
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.data.stores.locks import lock
from eagle3_mla.errors import UserError
from eagle3_mla.output_lock import output_lock
from tests.fixtures.stored_runs import unpack
from tests.stored.write import recipe_of


@pytest.mark.parametrize("take", [output_lock, lock])
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP])
def test_a_file_system_without_locks_is_refused(tmp_path, monkeypatch, take, number):
    def flock(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr(fcntl, "flock", flock)
    with pytest.raises(UserError, match="has no locks"), take(tmp_path):
        pytest.fail("the block ran without a lock")
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


@pytest.mark.parametrize("stage", [run_to_answers, run_to_tokens])
def test_two_runs_never_write_the_same_answers(tmp_path, monkeypatch, stage):
    monkeypatch.chdir(unpack(4, tmp_path))
    recipe = recipe_of("eagle3")
    with output_lock(recipe.run_dir), pytest.raises(UserError, match="Another run"):
        stage(ResolvedRun(recipe))
