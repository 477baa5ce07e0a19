"""Files as people save them give the rows of the clean file, or a message that names the cause."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest

from eagle3_mla.data.conversations.values import MAX_NESTING, MAX_ROW_CHARACTERS
from eagle3_mla.data.sources import json_rows
from eagle3_mla.data.sources.questions import read_questions
from eagle3_mla.data.sources.records import read_records
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import RowFormat
from tests.fixtures.chats import TWO_TURNS, assistant, user, write_rows
from tests.fixtures.row_files import FILES, LINES, PAIRS, PARQUET, ROWS, as_columnar, as_zip, read


@pytest.mark.parametrize("name", FILES)
def test_every_container_gives_the_rows_of_the_clean_file(tmp_path, name):
    assert [outcome for _, outcome in read(tmp_path, name, FILES[name])] == PAIRS


@pytest.mark.parametrize("chunk", [1, 7, 50])
def test_rows_of_an_array_are_found_across_read_boundaries(tmp_path, monkeypatch, chunk):
    monkeypatch.setattr(json_rows, "CHUNK", chunk)
    assert read(tmp_path, "a.json", json.dumps(ROWS, indent=1)) == [
        ("line 2", PAIRS[0]),
        ("line 6", PAIRS[1]),
    ]


def test_a_bad_line_spoils_no_other_and_keeps_its_number(tmp_path):
    good = b'{"question": "Q", "answer": "A"}'
    content = b"\n".join([b"{oops", good, b"", good.replace(b"Q", b"caf\xe9"), b"null", good, good[:-5]])
    assert read(tmp_path, "a.jsonl", content) == [
        ("line 1", "not valid JSON"),
        ("line 2", ("Q", "A")),
        ("line 4", "not valid Unicode"),
        ("line 5", "wrong type"),
        ("line 6", ("Q", "A")),
        ("line 7", "not valid JSON"),
    ]
    assert read(tmp_path, "a.csv", 'question,answer\n"a\nb",c\nd,e,f\ng\n') == [
        ("line 2", ("a\nb", "c")),
        ("line 4", "too many cells"),
        ("line 5", "too few cells"),
    ]
    assert read(tmp_path, "a.csv", "My chats\n\nquestion,answer\nQ,A\n") == [("line 4", ("Q", "A"))]
    assert read(tmp_path, "a.csv", 'question, answer\nQ, "A, B"\n') == [("line 2", ("Q", "A, B"))]


def test_in_an_array_too_broken_text_drops_its_row_and_is_never_altered(tmp_path):
    questions = [rb"half \ud83d\u0041", b"caf\xe9", b"raw\ttab"]
    content = b"[%s,\nnull]" % b",\n".join(b'{"question": "%s"}' % question for question in questions)
    assert read(tmp_path, "a.json", content) == [
        ("line 1", "not valid Unicode"),
        ("line 2", "not valid Unicode"),
        ("line 3", ("raw\ttab",)),
        ("line 4", "wrong type"),
    ]


def test_in_an_array_a_syntax_error_drops_its_row_alone(tmp_path):
    rows = read(tmp_path, "a.json", '[{"question": "A"},\n{"question": "C:\\dir",},\n{"question": "B"}]')
    assert rows == [("line 1", ("A",)), ("line 2", "not valid JSON"), ("line 3", ("B",))]


def test_a_row_may_be_cut_by_a_read_at_any_character(tmp_path, monkeypatch):
    text = json.dumps([{"a": [float("-inf"), -1.5e-7, None, False, "😀"], "question": "Q"}])
    for chunk in range(1, len(text)):
        monkeypatch.setattr(json_rows, "CHUNK", chunk)
        assert read(tmp_path, "a.json", text) == [("line 1", ("Q",))]


def test_rows_past_the_size_or_nesting_limit_are_refused(tmp_path):
    def nested(levels):
        return f'{{"question": "Q", "other": {"[" * (levels - 1)}{"]" * (levels - 1)}}}'

    large = json.dumps({"question": "x" * MAX_ROW_CHARACTERS})
    lines = [nested(MAX_NESTING), nested(MAX_NESTING + 1), nested(10**6), large, nested(2)]
    outcomes = [outcome for _, outcome in read(tmp_path, "a.jsonl", "\n".join(lines))]
    assert outcomes == [("Q",), "nested too deeply", "nested too deeply", "too large", ("Q",)]
    with pytest.raises(UserError, match="line 2 is too large"):
        read(tmp_path, "a.json", f"[\n{large}]")
    with pytest.raises(UserError, match="line 2 is nested too deeply"):
        read(tmp_path, "a.json", f"[\n{nested(10**6)}]")


def test_arrows_filled_in_nulls_do_not_become_arguments(tmp_path):
    def row(arguments):
        calls = [{"function": {"name": "f", "arguments": arguments}}]
        return {"messages": [user("Q"), assistant(None, tool_calls=calls)]}

    (tmp_path / "a").write_bytes(as_columnar([row({"a": 1}), row({"b": 2})], pyarrow.parquet.ParquetWriter))
    replies = [record.row().content.messages[1] for record in read_records(tmp_path / "a", RowFormat())]
    assert [reply.tool_calls[0].arguments for reply in replies] == ['{"a": 1}', '{"b": 2}']


DAMAGED = {
    "a.json": (json.dumps(ROWS)[:-9], "never ends"),
    "b.json": (json.dumps(ROWS)[:-1], "cut short"),
    "c.json": ('["text"]', "expected a JSON object"),
    "d.json": (json.dumps({"train": ROWS, "test": ROWS}), "followed by 'test'"),
    "a.jsonl.gz": (gzip.compress(LINES.encode())[:-12], "damaged or cut short"),
    "a.jsonl.zst": (FILES["a.jsonl.zst"][:-12], "damaged or cut short"),
    "b.jsonl.zst": (FILES["a.jsonl.zst"][:4] + b"\xff" * 40, "damaged or cut short"),
    "a.jsonl": (LINES.encode("utf-16")[:-1], "Save it as UTF-8"),
    "a.parquet": (PARQUET[:-20], "damaged or cut short"),
    "b.parquet": ("version 1\noid sha256:0\n", "git lfs pull"),
    "a.csv": ('question,answer\nQ,"open\nQ,A\n', "line 2 is not valid CSV"),
    "b.csv": ("question,Question\n", "two columns named 'question'"),
    "a.zip": (as_zip(LINES, LINES), "archive of 2 files"),
}


@pytest.mark.parametrize("name", DAMAGED)
def test_a_damaged_file_is_named_with_the_cause(tmp_path, name):
    content, cause = DAMAGED[name]
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        read(tmp_path, name, content)


def test_questions_come_from_any_shape(tmp_path):
    rows = [
        {"question_id": 81, "category": "writing", "turns": ["Q1", "Q2"], "reference": ["no"]},
        {"messages": [{"role": "system", "content": "S"}, *TWO_TURNS]},
        {"Prompt": "P", "id": "x"},
    ]
    questions = read_questions(str(write_rows(tmp_path / "q.jsonl", rows))).questions
    assert [(q.id, q.category, [[m.content for m in prompt] for prompt in q.prompts]) for q in questions] == [
        ("81", "writing", [["Q1"], ["Q2"]]),
        ("2", "general", [["S", "Q1"], ["Q2"]]),
        ("x", "general", [["P"]]),
    ]


def test_plain_text_has_one_question_a_line(tmp_path):
    (tmp_path / "q.txt").write_bytes("[1, 2] sums to?\r\n\r\n{x} é\r\n".encode("utf-16"))
    assert [question.turns for question in read_questions(str(tmp_path / "q.txt")).questions] == [
        ("[1, 2] sums to?",),
        ("{x} é",),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "holds no questions"), ("[]", "holds no questions"), ('\n{"x": 1}', "line 2")],
)
def test_a_file_without_questions_is_refused(tmp_path, content, message):
    (tmp_path / "q.json").write_text(content)
    with pytest.raises(UserError, match=message):
        read_questions(str(tmp_path / "q.json"))


def test_spec_bench_has_480_questions_and_80_second_turns(shared):
    questions = read_questions(str(shared / "data" / "spec_bench.jsonl")).questions
    assert len(questions) == 480 and sum(len(question.turns) == 2 for question in questions) == 80


def test_a_text_file_holds_a_prompt_a_line_unless_it_holds_json(tmp_path):
    path = tmp_path / "prompts.txt"
    for content, expected in (("Why?\n\n[1] How?\n", ["Why?", "[1] How?"]), (LINES, [q for q, _ in PAIRS])):
        path.write_text(content, encoding="utf-16")
        rows = [record.row().content for record in read_records(path, RowFormat())]
        assert [row.messages[0].content for row in rows] == expected
