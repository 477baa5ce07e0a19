"""Finding the files of a source, and drawing rows from several."""

from collections import Counter

import pytest

from eagle3_mla.data.sources import finding as sources
from eagle3_mla.data.sources.finding import find_files
from eagle3_mla.data.sources.mixing import Mix
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import DataSettings, Source
from tests.fixtures.chats import numbered, write_rows


def questions(records):
    return [record.row().content.messages[0].content for record in records]


def source_questions(path, **settings):
    return questions(find_files(Source(path=str(path), **settings)).records())


def test_folders_and_globs_give_their_data_files_in_order(tmp_path):
    for name in (
        "train/b.jsonl",
        "train/a.json",
        "test-0.jsonl",
        "more.jsonl",
        "state.json",
        ".cache/c.jsonl",
        "README.md",
    ):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_rows(tmp_path / name, numbered(1, name))
    assert source_questions(tmp_path) == ["more.jsonl0", "train/a.json0", "train/b.jsonl0"]
    assert source_questions(tmp_path, split="train") == ["train/a.json0", "train/b.jsonl0"]
    assert source_questions(tmp_path / "**" / "*.jsonl") == ["more.jsonl0", "test-0.jsonl0", "train/b.jsonl0"]


def test_a_hub_data_set_is_loaded_by_name_config_and_split(tmp_path, monkeypatch):
    """The real loader runs, on a folder laid out as a Hub repository."""
    import datasets

    repository = tmp_path / "org" / "chats"
    repository.mkdir(parents=True)
    write_rows(repository / "a.jsonl", numbered(1, "other"))
    write_rows(repository / "b.jsonl", numbered(2))
    (repository / "README.md").write_text(
        "---\nconfigs:\n- config_name: en\n  data_files:\n  - {split: train, path: a.jsonl}\n"
        "  - {split: sft, path: b.jsonl}\n---\n"
    )
    load = datasets.load_dataset
    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    monkeypatch.setattr(
        datasets,
        "load_dataset",
        lambda name, *more, **named: load(str(tmp_path / name), *more, cache_dir=tmp_path / "cache", **named),
    )
    assert source_questions("org/chats", config="en", split="sft") == ["Q0", "Q1"]
    with pytest.raises(UserError, match=r"org/chats.*nope.*data\.split"):
        source_questions("org/chats", config="en", split="nope")


def test_a_builtin_sample_is_found_by_name(tmp_path, monkeypatch):
    (tmp_path / "samples").mkdir()
    write_rows(tmp_path / "samples" / "small.jsonl", numbered(1))
    monkeypatch.setattr(sources, "shipped_folder", lambda: tmp_path)
    assert source_questions("builtin:small") == ["Q0"]
    with pytest.raises(UserError, match="samples are: small"):
        source_questions("builtin:large")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("mine/chat.jsonl", "Did you mean mine/chats.jsonl"),
        ("mine/*.csv", "No file matches"),
        ("empty", "no data files"),
    ],
)
def test_a_missing_source_is_named(tmp_path, monkeypatch, path, message):
    monkeypatch.chdir(tmp_path)
    for folder in ("mine", "empty"):
        (tmp_path / folder).mkdir()
    write_rows(tmp_path / "mine" / "chats.jsonl", numbered(1))
    with pytest.raises(UserError, match=message):
        source_questions(path)


def drawn(folder, sizes, weights=(None, None), max_rows=None, seed=0):
    paths = [
        write_rows(folder / label, numbered(size, label)) for label, size in zip("ab", sizes, strict=True)
    ]
    found = [find_files(Source(path=str(p), weight=w)) for p, w in zip(paths, weights, strict=True)]
    mix = Mix(found, max_rows, seed)
    assert questions(mix) == questions(mix) and len(set(questions(mix))) == len(mix)
    return questions(mix)


def test_a_cap_draws_evenly_from_all_rows(tmp_path):
    counts = Counter(row for seed in range(100) for row in drawn(tmp_path, (10, 10), max_rows=10, seed=seed))
    assert counts.total() == 1000 and len(counts) == 20
    assert all(30 < count < 70 for count in counts.values())  # four standard deviations


@pytest.mark.parametrize(
    ("weights", "max_rows", "expected"),
    [
        ((None, None), None, (30, 10)),
        ((1, 1), None, (10, 10)),
        ((4, 1), 15, (12, 3)),
        ((0.1, 0.2), 99, (5, 10)),
    ],
)
def test_weights_are_shares_of_the_rows_and_repeat_none(tmp_path, weights, max_rows, expected):
    counts = Counter(row[0] for row in drawn(tmp_path, (30, 10), weights, max_rows))
    assert (counts["a"], counts["b"]) == expected


def test_a_source_has_the_sections_settings_unless_it_has_its_own():
    settings = DataSettings(path=["a", {"path": "b", "split": "own"}], split="all", speakers={"x": "user"})
    assert [(s.split, s.speakers) for s in settings.sources] == [
        ("all", {"x": "user"}),
        ("own", {"x": "user"}),
    ]
    with pytest.raises(ValueError, match="a weight for every source or for none"):
        DataSettings(path=["a", {"path": "b", "weight": 2}])


def test_the_digest_covers_the_contents_and_how_they_are_read_but_not_the_path(tmp_path):
    def digest(name, rows=1, **settings):
        return find_files(Source(path=str(write_rows(tmp_path / name, numbered(rows))), **settings)).digest()

    changes = [{}, {"rows": 2}, {"speakers": {"x": "user"}}, {"columns": {"prompt": "x"}}, {"weight": 2}]
    assert len({digest("a.jsonl", **change) for change in changes}) == len(changes)
    assert digest("a.jsonl") == digest("moved.jsonl")
