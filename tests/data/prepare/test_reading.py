"""What `prepare` supervises and reports, for data as people export it."""

import json
import tracemalloc

import datasets
import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.cli.pipeline.early_stages import run_to_tokens
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.data.chat import notes
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.errors import UserError
from tests.fixtures.chats import (
    SMALL_TEMPLATES,
    TOOL_TURNS,
    TOOLS,
    Masks,
    assistant,
    marked,
    numbered,
    recipe_for,
    user,
    write_rows,
)
from tests.fixtures.stages import prepare

EXPECTED = [f"<|user|>Q{i}<|end|><|assistant|>«A{i}<|end|>»" for i in range(3)]


@pytest.fixture
def prepared(tmp_path, tiny_target):
    return lambda path, **data: prepare(recipe_for(tmp_path, tiny_target(), path=path, held_out=0, **data))


def texts(store):
    tokenizer = tiny_tokenizer()
    return sorted(marked(sample, tokenizer) for sample in store["train"])


@pytest.mark.parametrize("file", ["a.csv", "a.json", "a.parquet"])
def test_what_datasets_exports_gives_the_conversations(prepared, tmp_path, file):
    def log(i):
        return {"id": "c", "choices": [{"message": assistant(f"A{i}"), "finish_reason": "stop"}]}

    for rows in (
        numbered(3),
        [{"prompt": f"Q{i}", "chosen": row["messages"]} for i, row in enumerate(numbered(3))],
        [{"request": {"messages": [user(f"Q{i}")]}, "response": log(i)} for i in range(3)],
        [{"messages": json.dumps([user(f"Q{i}")]), "response": json.dumps(log(i))} for i in range(3)],
    ):
        getattr(datasets.Dataset.from_list(rows), f"to_{file[2:]}")(tmp_path / file)
        assert texts(prepared(tmp_path / file)) == EXPECTED


def test_a_saved_data_set_is_read_without_its_caches(prepared, tmp_path):
    datasets.Dataset.from_list(numbered(3)).save_to_disk(str(tmp_path / "saved"))
    datasets.load_from_disk(str(tmp_path / "saved")).map(lambda _: {"n": 1}).shuffle(seed=0)
    assert list(tmp_path.glob("saved/cache-*.arrow"))
    assert texts(prepared(tmp_path / "saved")) == texts(prepared(tmp_path / "saved/*.arrow")) == EXPECTED
    next(tmp_path.glob("saved/data-*.arrow")).unlink()
    with pytest.raises(UserError, match=r"lists data-.*missing"):
        prepared(tmp_path / "saved")


@pytest.mark.parametrize("path", [".", "**/*.jsonl", "run", "run/*"])
def test_a_runs_own_files_are_no_data(prepared, tmp_path, path):
    (tmp_path / "run").mkdir()
    write_rows(tmp_path / ("run" if path.startswith("run") else ".") / "a.jsonl", [*numbered(3), {"x": 1}])
    prepared(tmp_path / path, max_dropped=1)
    write_rows(tmp_path / "run" / "metrics.jsonl", [{"step": 1}])
    assert row_counts_of(prepared(tmp_path / path, max_dropped=1)).rows_read == 4


def test_a_folders_test_files_are_for_evaluation_only(prepared, tmp_path, capsys):
    folder = tmp_path / "chats"
    folder.mkdir()
    write_rows(folder / "chats_train.jsonl", numbered(3))
    write_rows(folder / "chats_test.jsonl", numbered(2, "T"))
    store = prepared(folder, eval_path=folder)
    assert texts(store) == EXPECTED and len(store["held_out"]) == 2
    assert "test and validation files in the folder (1, such as chats/chats_test" in capsys.readouterr().out


@pytest.mark.parametrize("regenerate", [{}, {"backend": "local", "max_new_tokens": 3}])
def test_unread_columns_are_counted_and_named(tmp_path, tiny_target, capsys, regenerate):
    (tmp_path / "a.csv").write_text("question,context,answer\nQ0,C,A0\nQ1,,A1\nQ2,C,A2\n")
    recipe = recipe_for(tmp_path, tiny_target(), path=tmp_path / "a.csv", held_out=0, regenerate=regenerate)
    assert row_counts_of(run_to_tokens(ResolvedRun(recipe))).unread == {"context": 2}
    assert "Not read: context (2)." in capsys.readouterr().out


def test_a_mapped_column_must_be_in_some_row(prepared, tmp_path):
    rows = [*numbered(2), {"messages": [user("Q"), assistant("A1", why="R")], "extra": '{"tools": "[]"}'}]
    path = write_rows(tmp_path / "a.jsonl", rows)
    assert len(prepared(path, columns={"tools": "extra.tools", "reasoning": "why"})["train"]) == 3
    with pytest.raises(UserError, match=r"columns\.tools is 'extra\.tool', but no row.*columns messages"):
        prepared(path, columns={"tools": "extra.tool"})


def test_calls_without_a_definition_are_counted():
    masks = Masks("plain")
    assert masks.encode(TOOL_TURNS).notes == {notes.UNDEFINED_TOOL: 1}
    assert not masks.encode({"messages": TOOL_TURNS, "tools": TOOLS}).notes


def test_with_thinking_off_reasoning_leaves_the_history_too():
    masks = Masks("endless", {"enable_thinking": False})
    steps = [TOOL_TURNS[0], *TOOL_TURNS[1:5] * 3, TOOL_TURNS[5]]
    thoughtful = [m | {"reasoning_content": "R"} if m["role"] == "assistant" else m for m in steps]
    assert masks.marked(thoughtful) == masks.marked(steps) and len(masks.marked(steps)) == 1
    assert masks.encode(thoughtful).notes[notes.THINKING_OFF] == 7


def test_a_template_that_fails_on_calls_gives_its_own_error():
    appending = "{% for m in messages if m.tool_calls %}{{ [].append(m) }}{% endfor %}"
    with pytest.raises(BadRow, match=r"refused by the chat template.*SecurityError.*append"):
        Masks(appending + SMALL_TEMPLATES["plain"]).encode(TOOL_TURNS)


@pytest.mark.parametrize(
    "row",
    [
        lambda text: [user("Q"), assistant(text)],
        lambda text: [user("Q"), assistant("A1"), user(text), assistant("A2")],
        lambda text: {"text": f"Human: Q\n\nBot: {text}<e>"},
    ],
)
def test_a_huge_row_is_cut_before_it_is_tokenized(row, monkeypatch):
    masks, lengths = Masks("wordy", max_length=64), []
    expected, encode = masks.marked(row("word " * 100)), masks.template.tokenizer.encode

    def watched(text, **options):
        lengths.append(len(text))
        assert len(text) < 100_000
        return encode(text, **options)

    monkeypatch.setattr(masks.template.tokenizer, "encode", watched)
    assert masks.marked(row("word " * 3_000_000)) == expected and max(lengths) > 500


def test_a_huge_cell_that_is_no_json_is_refused_in_little_memory(prepared, tmp_path):
    (tmp_path / "a.csv").write_text('messages\n"[{' + "1," * 2_000_000 + '}]"\n')
    prepared(write_rows(tmp_path / "a.jsonl", numbered(1)))  # imports what the stage needs
    tracemalloc.start()
    try:
        with pytest.raises(UserError, match=r"(?s)not valid JSON.*a\.csv, line 2"):
            prepared(tmp_path / "a.csv")
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()
