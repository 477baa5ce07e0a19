from dataclasses import replace

import pytest

from eagle3_mla.atomic import atomic_file
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat
from eagle3_mla.staleness import Identity


def test_a_newer_version_and_another_kind_are_refused_and_an_older_version_is_read(tmp_path):
    StoredFormat("features", 2).write(tmp_path, {"size": 3})
    assert StoredFormat("features", 3).read(tmp_path)["size"] == 3
    with pytest.raises(UserError, match="Upgrade"):
        StoredFormat("features", 1).read(tmp_path)
    with pytest.raises(UserError, match="does not describe tokens"):
        StoredFormat("tokens", 2).read(tmp_path)


def test_an_identity_names_only_what_changed_and_passes_over_what_is_not_known():
    stored = Identity({"a": [1, 2], "b": 1, "c": 0}, {"train": "t"}, "config", {"one": "1", "two": "2"})
    assert Identity({"a": (1, 2), "b": 2}).changes_since(stored) == [
        "b was 1 and is now 2",
        "c was 0 and is now null",
    ]
    assert replace(stored, tokens=None, target_weights={"two": "2", "three": "3"}).changes_since(stored) == []
    for change, words in [
        ({"tokens": {}}, "the tokens differ"),
        ({"target_config": "other"}, "the config of the target"),
        ({"target_weights": {"one": "1", "two": "other"}}, "the weights of the target"),
        ({"target_weights": {"three": "3"}}, "the weights of the target"),
    ]:
        (found,) = replace(stored, **change).changes_since(stored)
        assert found.startswith(words)


@pytest.mark.parametrize(
    ("stored", "is_same"), [("ab-cd", True), ("ab", True), ("a", False), ("ab-c", False)]
)
def test_a_stored_digest_of_weights_may_lack_its_later_hashes(stored, is_same):
    now = Identity({}, target_weights={"file": "ab-cd"})
    assert (not now.changes_since(Identity({}, target_weights={"file": stored}))) == is_same


def test_a_file_that_its_writer_made_private_gets_the_usual_permissions(tmp_path):
    (tmp_path / "plain").touch()
    with atomic_file(tmp_path / "written") as scratch:
        scratch.touch(0o600)
    assert (tmp_path / "written").stat().st_mode == (tmp_path / "plain").stat().st_mode
