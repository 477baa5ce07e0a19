"""Answers of version 1 get the row keys that a run of today writes."""

import shutil

import pytest

from eagle3_mla.data.regenerate.stage import Answers
from eagle3_mla.data.run_inputs import RunInputs
from tests.fixtures.small_recipes import files
from tests.fixtures.stored_runs import killed_after, unpack
from tests.stored.write import recipe_of


@pytest.mark.parametrize("written", range(4))
def test_the_keys_are_written_once_wherever_that_was_killed(tmp_path, monkeypatch, written):
    expected = (unpack(2, tmp_path / "later") / "eagle3/answers/row_keys.txt").read_text()
    shutil.rmtree(tmp_path / "later")
    monkeypatch.chdir(unpack(1, tmp_path))
    recipe = recipe_of("eagle3")
    folder = recipe.answers_file.parent
    lines = recipe.answers_file.read_bytes()
    with killed_after(written):
        Answers(RunInputs(recipe)).upgrade()
    answers = Answers(RunInputs(recipe))
    answers.upgrade()
    assert (folder / "row_keys.txt").read_text() == expected
    assert recipe.answers_file.read_bytes() == lines
    assert answers.status().is_current
    before = files(folder)
    answers.upgrade()
    assert files(folder) == before
