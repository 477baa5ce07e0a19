"""A row that was answered before is not sent again."""

import itertools
import json
import re
import shutil

import pytest

from eagle3_mla.data.maintenance.pruning import prune
from eagle3_mla.data.maintenance.store_contents import store_contents
from eagle3_mla.data.regenerate.answer_store import KnownAnswers, keyed_answers, keyed_body
from eagle3_mla.data.stores.feature_identity import FeatureSettings
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.errors import UserError
from eagle3_mla.manifest import read_json, write_json
from eagle3_mla.recipe import Recipe
from tests.fixtures.chats import TOOL_TURNS, TOOLS, assistant, numbered, user, write_rows
from tests.fixtures.small_recipes import random_tokens
from tests.fixtures.stages import regenerate
from tests.stand_ins.chat_server import chat_server, completion


@pytest.fixture
def server(monkeypatch):
    """No two answers are alike, so an answer that comes twice was reused."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    numbers = itertools.count()

    def respond(body):
        if "messages" not in body:
            return {"choices": [{"text": f" prompt {next(numbers)}", "finish_reason": "stop"}]}
        cut = body["messages"][-1]["content"] == "Endless"
        return completion(f"Answer {next(numbers)}", "length" if cut else "stop")

    with chat_server() as running:
        running.respond = respond
        yield running


@pytest.fixture
def answer(tmp_path, tiny_target, server):
    def run(name, rows, shared=True, seed=0, data=None, **settings):
        server.requests.clear()
        recipe = Recipe(
            output_dir=tmp_path / name,
            seed=seed,
            target={"model": str(tiny_target())},
            capture={"dir": tmp_path / "store" if shared else None},
            data={
                "path": str(write_rows(tmp_path / f"{name}.jsonl", rows)),
                "regenerate": {"url": server.url, "concurrency": 1, "retries": 0, **settings},
                **(data or {}),
            },
        )
        regenerate(recipe)
        return [json.loads(line) for line in recipe.answers_file.read_text().splitlines()]

    return run


def messages(rows):
    return [row["messages"] for row in rows]


def as_version_1(folder):
    edit(folder / "answers.jsonl", lambda text: re.sub(rb', "checksum": "\w+"', b"", text))
    for name in ("row_keys.txt", ".manifest-copy.json"):
        (folder / name).unlink()
    content = {
        key: value for key, value in read_json(folder / "manifest.json").items() if "checksum" not in key
    }
    write_json(folder / "manifest.json", content | {"version": 1})


@pytest.mark.parametrize(("second", "shared"), [("second", True), ("first", False)])
def test_only_new_rows_are_sent_and_each_line_names_its_row_in_this_data(answer, server, second, shared):
    old = answer("first", numbered(3), shared)
    other_recorded_answer = [user("Q0"), assistant("Something else")]
    new = answer(second, [[user("New")], numbered(3)[2], other_recorded_answer], shared)
    assert server.questions() == ["New"] and messages(new[1:]) == messages([old[2], old[0]])
    assert [set(row) for row in new] == [{"index", "source", "messages", "checksum"}] * 3
    assert all(row["source"].endswith(f"{second}.jsonl, line {row['index'] + 1}") for row in new)
    assert answer(second, numbered(3), shared)[1]["messages"] == old[1]["messages"] and not server.requests


def test_another_seed_sends_only_the_rows_that_it_draws_for_the_first_time(answer, server):
    first = {row["messages"][0]["content"] for row in answer("first", numbered(12), data={"max_rows": 6})}
    second = {
        row["messages"][0]["content"] for row in answer("b", numbered(12), seed=1, data={"max_rows": 6})
    }
    assert set(server.questions()) == second - first and second & first and second - first


def test_another_setting_system_prompt_tool_or_later_turn_is_another_row(answer, server):
    answer("first", [[user("Q")], {"turns": ["Endless", "Then"]}, {"messages": TOOL_TURNS, "tools": TOOLS}])
    answer("warmer", [[user("Q")]], temperature=1)
    assert server.questions() == ["Q"]
    others = [[{"role": "system", "content": "S"}, user("Q")], {"messages": [user("Q")], "tools": TOOLS}]
    same = [{"turns": ["Endless", "Then"]}, {"messages": TOOL_TURNS, "tools": TOOLS}]
    answer("second", [*others, {"turns": ["Q", "More"]}, {"turns": ["Endless", "Else"]}, *same])
    assert server.questions() == ["Q", "Q", "Q", "More", "Endless"]


def test_equal_rows_keep_answers_of_their_own_through_a_stop_and_in_another_run(answer, server):
    respond, rows = server.respond, [[user("Q")]] * 4
    server.respond = lambda body: respond(body) if len(server.requests) <= 2 else 401
    with pytest.raises(UserError, match="401"):
        answer("first", rows)
    server.respond = respond
    first = messages(answer("first", rows))
    assert len(server.requests) == 2 and len({chat[1]["content"] for chat in first}) == 4
    assert messages(answer("second", rows)) == first and not server.requests


def test_self_prompts_are_reused_when_rows_are_added_or_their_number_shrinks(answer, server):
    first = answer("first", numbered(1), False, self_prompts=3)
    second = answer("first", numbered(2), False, self_prompts=2)
    assert server.questions() == ["Q1"] and messages(second[2:]) == messages(first[1:3])


@pytest.mark.parametrize("same_data_first", [False, True])
def test_answers_of_version_1_are_reused(answer, server, tmp_path, same_data_first):
    example = [user("X"), assistant("Example", weight=0), user("Y")]
    rows = [
        {"turns": ["A", "B"]},
        {"turns": ["Endless", "C"]},
        {"messages": TOOL_TURNS, "tools": TOOLS},
        example,
    ]
    old = answer("first", rows, False, self_prompts=1)
    as_version_1(tmp_path / "first/answers")
    if same_data_first:  # which puts them in the store
        assert messages(answer("first", rows, self_prompts=1)) == messages(old) and not server.requests
    new = answer(
        "second" if same_data_first else "first", [[user("New")], *rows], same_data_first, self_prompts=1
    )
    assert server.questions() == ["New"] and messages(new[1:]) == messages(old)


def test_a_damaged_or_cut_line_in_the_store_costs_only_its_row(answer, server, tmp_path):
    answer("first", numbered(3))
    (file,) = (tmp_path / "store").rglob("*.jsonl")
    file.write_bytes(file.read_bytes().replace(b'"Q0"', b'"Q0')[:-5])
    answer("second", numbered(3))
    assert server.questions() == ["Q0", "Q2"]


def test_prune_keeps_the_answers_of_the_given_runs_and_waits_for_a_running_one(answer, server, tmp_path):
    store, respond, refusals = tmp_path / "store", server.respond, []

    def meanwhile(body):
        with pytest.raises(UserError, match="A regeneration is running") as refusal:
            prune(store, [tmp_path / "first"])
        refusals.append(refusal)
        return respond(body)

    answer("first", numbered(4))
    server.respond = meanwhile
    answer("second", numbered(5)[2:])
    server.respond = respond
    assert refusals and store_contents(store).answers == 5
    assert prune(store, [tmp_path / "second"]).answers == 2
    answer("third", numbered(5))
    assert server.questions() == ["Q0", "Q1"]


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


@pytest.mark.parametrize(
    "harm",
    [
        shutil.rmtree,
        lambda folder: (folder / "answers.jsonl").unlink(),
        lambda folder: edit(folder / "answers.jsonl", lambda text: text.replace(b"Answer 1", b"Answer 7")),
        lambda folder: edit(folder / "answers.jsonl", lambda text: text[: text.index(b"\n") + 1]),
        lambda folder: edit(folder / "manifest.json", lambda text: text[1:]),
    ],
    ids=["folder gone", "file gone", "line changed", "cut short", "manifest damaged"],
)
def test_prune_takes_no_answer_for_unused_while_a_kept_runs_own_cannot_be_read(
    answer, tmp_path, capsys, harm
):
    store = tmp_path / "store"
    answer("first", numbered(3))
    answer("other", numbered(5)[3:])
    features = FeatureStore.create(store, FeatureSettings("", {}, "", [1], ""))
    features.register_run(tmp_path / "first", random_tokens(tmp_path / "first"))
    assert prune(store, [tmp_path / "first"], dry_run=True).answers == 2
    harm(tmp_path / "first/answers")
    assert prune(store, [tmp_path / "first"]).answers == 0
    assert store_contents(store).answers == 5
    assert "Every shared answer is kept" in capsys.readouterr().err


def test_a_conversation_whose_later_turn_failed_is_answered_again_by_another_run(answer, server):
    rows, working = [[user("First"), assistant("A"), user("Second")]], server.respond
    server.respond = lambda body: (400, "too long") if len(body["messages"]) > 1 else working(body)
    assert len(answer("first", rows)[0]["messages"]) == 2
    server.respond = working
    assert len(answer("second", rows)[0]["messages"]) == 4


@pytest.mark.parametrize("kept", ["b", "bb", "b" * 9])
def test_a_file_that_is_pruned_meanwhile_gives_no_other_rows_answer(tmp_path, kept):
    log = keyed_answers(tmp_path / "answers.jsonl")
    log.replace(keyed_body(key, {"messages": key}) for key in ("a", "c", kept))
    known = KnownAnswers([tmp_path / "answers.jsonl"])
    assert known.take("a") == {"messages": "a"}
    log.replace([keyed_body(kept, {"messages": kept})])
    assert [known.take(key) for key in "ac"] == [None, None]
