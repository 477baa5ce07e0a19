import json

import pytest
from typer.testing import CliRunner

from eagle3_mla.cli.main import app
from eagle3_mla.errors import UserError
from tests.fixtures.chats import assistant, numbered, user, write_rows
from tests.stand_ins.chat_server import chat_server

pytestmark = pytest.mark.integration


@pytest.fixture
def run(tmp_path, tiny_target):
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(f"output_dir: {tmp_path / 'run'}\ntarget: {{model: {tiny_target()}}}\n")

    def invoke(command, rows, *arguments):
        data = f"data.path={write_rows(tmp_path / 'rows.jsonl', rows)}"
        return (
            CliRunner().invoke(app, [command, str(recipe), data, *arguments], catch_exceptions=False).output
        )

    return invoke


def test_prepare_writes_its_counts_also_when_the_tokens_are_reused(run, tmp_path):
    for name in ("first.json", "reused.json"):
        printed = run("prepare", [*numbered(9), {"x": 1}], "--json", str(tmp_path / name))
        counts = json.loads((tmp_path / name).read_text())
        assert (counts["rows_read"], counts["rows_kept"], counts["dropped"]) == (10, 9, {"unknown shape": 1})
        assert counts["supervised_tokens"] == 9 * len(["A", "0", "<|end|>"])
        assert "10 read, 9 kept" in printed and "rows.jsonl, line 10" in printed
    assert "up to date" in printed


def test_show_marks_the_supervised_tokens_and_prints_text_as_text(run):
    printed = run("prepare", [[user("[red]\x1b[2J⟦"), assistant("A")]] * 3, "data.copies=keep", "--show", "2")
    assert printed.count("<|user|>[red]\\x1b[2J\\u27e6<|end|><|assistant|>⟦A<|end|>⟧") == 2


def test_regenerate_says_how_to_ask_for_it(run):
    with pytest.raises(UserError, match=r"data\.regenerate\.backend=local"):
        run("regenerate", numbered(1))


def test_prepare_regenerates_first_when_the_recipe_asks(run, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with chat_server() as server:
        arguments = (
            f"data.regenerate.url={server.url}",
            "data.regenerate.extra_body.top_k=40",
            "--show",
            "1",
        )
        assert "⟦New Q0<|end|>⟧" in run("prepare", numbered(1), *arguments)
    assert server.requests[0]["top_k"] == 40


def test_the_flags_that_the_messages_name_exist(run, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with chat_server() as server:
        url = f"data.regenerate.url={server.url}"
        assert "--retry-dropped" in run("regenerate", [*numbered(9), {"x": 1}], url)
        assert "9 are done" in run("regenerate", [*numbered(9), {"x": 1}], url, "--retry-dropped")
        with pytest.raises(UserError, match="--overwrite"):
            run("prepare", numbered(2), url, "data.regenerate.temperature=1")
        assert "2 read, 2 kept" in run(
            "prepare", numbered(2), url, "data.regenerate.temperature=1", "--overwrite"
        )
