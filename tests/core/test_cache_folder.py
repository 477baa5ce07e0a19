import sys

import pytest

from eagle3_mla.cache_folder import cache_folder


@pytest.mark.skipif(sys.platform != "linux", reason="other platforms have other places")
def test_the_cache_follows_xdg_unless_an_earlier_one_exists_or_one_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("EAGLE3_MLA_CACHE")
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    assert cache_folder() == tmp_path / ".cache/eagle3-mla"
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    assert cache_folder() == tmp_path / "xdg/eagle3-mla"
    (tmp_path / ".cache/eagle3-mla").mkdir(parents=True)
    assert cache_folder() == tmp_path / ".cache/eagle3-mla"
    monkeypatch.setenv("EAGLE3_MLA_CACHE", "~/named")
    assert cache_folder() == tmp_path / "named"
