import pytest

from eagle3_mla.errors import UserError
from eagle3_mla.manifest import StoredFormat, differences


def test_a_newer_version_and_another_kind_are_refused_and_an_older_version_is_read(tmp_path):
    StoredFormat("features", 2).write(tmp_path, {"size": 3})
    assert StoredFormat("features", 3).read(tmp_path)["size"] == 3
    with pytest.raises(UserError, match="Upgrade"):
        StoredFormat("features", 1).read(tmp_path)
    with pytest.raises(UserError, match="does not describe tokens"):
        StoredFormat("tokens", 2).read(tmp_path)


def test_differences_name_only_what_changed():
    assert differences({"a": [1, 2], "b": 1}, {"a": (1, 2), "b": 2}) == ["b was 1 and is now 2"]
