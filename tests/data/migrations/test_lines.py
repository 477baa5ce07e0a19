"""The answers and shard indexes of the archived runs, whose lines have older checksums or none."""

import json
from pathlib import Path

import pytest
from xxhash import xxh3_64_hexdigest

from eagle3_mla.cli.api import run_stage, verify
from eagle3_mla.data.regenerate.answer_store import keyed_answers, keyed_answers_part, keyed_body
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.errors import Damaged
from eagle3_mla.manifest import read_json
from tests.fixtures.chats import write_rows
from tests.fixtures.damage import flip_a_bit
from tests.fixtures.stored_runs import unpack
from tests.stored.write import recipe_of

ANSWERS = Path("eagle3/answers/answers.jsonl")


def messages():
    return [json.loads(line)["messages"] for line in ANSWERS.read_text().splitlines()]


@pytest.mark.parametrize("archive", [1, 4])
def test_a_damaged_old_answer_is_written_again_alone(tmp_path, monkeypatch, capsys, archive):
    monkeypatch.chdir(unpack(archive, tmp_path))
    before = ANSWERS.read_bytes(), messages()
    assert verify("eagle3", repair=True).sound and ANSWERS.read_bytes() == before[0]
    flip_a_bit(ANSWERS, before[0].index(b"assistant") + 3)
    assert [damage.file for damage in verify("eagle3").damaged] == [str(ANSWERS)]
    run_stage(recipe_of("eagle3"), "prepare")
    assert "Answering 1 rows; 3 are done" in capsys.readouterr().out and messages() == before[1]
    assert read_json(ANSWERS.with_name("manifest.json"))["version"] == 3
    assert not ANSWERS.with_name("line_checksums.txt").exists()
    assert verify("eagle3").sound and not verify("eagle3").unverified


def test_old_answers_whose_line_checksums_are_gone_serve_until_they_are_damaged(
    tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(unpack(4, tmp_path))
    ANSWERS.with_name("line_checksums.txt").unlink()
    whole = ANSWERS.read_bytes()
    flip_a_bit(ANSWERS, whole.index(b"assistant") + 3)
    with pytest.raises(Damaged, match="Restore either"):
        run_stage(recipe_of("eagle3"), "prepare")
    ANSWERS.write_bytes(whole)
    write_rows(Path("prompts.jsonl"), [{"prompt": word} for word in "abcde"])
    run_stage(recipe_of("eagle3"), "prepare")
    assert "Answering 1 rows; 4 were answered before" in capsys.readouterr().out


def test_an_old_index_lists_its_shards_and_takes_new_lines(tmp_path):
    store = FeatureStore(unpack(4, tmp_path) / "eagle3/features")
    assert len(store.shards) == 2 and not store.index.unlisted
    path = store.index.file.path
    flip_a_bit(path, path.read_bytes().index(b"keys") + 12)
    store.refresh()
    assert len(store.index.unlisted) == 1
    store.index.file.append(store.index.unlisted)
    store.refresh()
    assert len(store.shards) == 2 and not store.index.unlisted


def test_shared_answers_of_version_1_are_the_lines_that_today_writes(tmp_path):
    key = "a" * 32
    answer = {"messages": [{"role": "user", "content": "é"}]}
    text = json.dumps(answer, ensure_ascii=False)
    line = f'{{"key": "{key}", "answer": {text}, "checksum": "{xxh3_64_hexdigest((key + text).encode())}"}}\n'
    path = tmp_path / "shared.jsonl"
    path.write_text(line + line.replace("user", "uzer"), encoding="utf-8")
    assert [line.body for line in keyed_answers(path).lines()] == [keyed_body(key, answer), b""]
    keyed_answers_part(path).repair()
    assert keyed_answers_part(path).check() and len(list(keyed_answers(path).lines())) == 1
