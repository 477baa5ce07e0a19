"""A logged request keeps its history, its mode and its temperature."""

import json

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.prepare.stage import row_counts_of
from tests.fixtures.chats import (
    SMALL_TEMPLATES,
    TOOL_TURNS,
    TWO_TURNS,
    assistant,
    marked,
    recipe_for,
    user,
    write_rows,
)
from tests.fixtures.stages import prepare, regenerate
from tests.stand_ins.chat_server import chat_server, completion

RELEASED = {"row_modes": False, "copies": "keep"}, {"turns": "all", "temperature": 0.6, "top_p": 1}


def logged(messages, **request):
    return {
        "request": {"messages": messages[:-1], **request},
        "response": {"choices": [{"message": messages[-1]}]},
    }


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with chat_server() as running:
        yield running


@pytest.fixture
def answered(tmp_path, tiny_target, server):
    def run(rows, data=None, settings=None):
        server.requests.clear()
        template = tmp_path / "template.jinja"
        template.write_text(SMALL_TEMPLATES["erasing"])
        recipe = recipe_for(
            tmp_path,
            tiny_target(),
            path=write_rows(tmp_path / "rows.jsonl", rows),
            chat_template=template,
            held_out=0,
            regenerate={"url": server.url, "concurrency": 1, **(settings or {})},
            **(data or {}),
        )
        regenerate(recipe)
        return recipe

    return run


def samples(recipe):
    return sorted(marked(sample, tiny_tokenizer()) for sample in prepare(recipe)["train"])


@pytest.mark.parametrize(
    "layout",
    [logged, lambda chat: {"custom_id": "r", "body": {"messages": chat[:-1]}}, lambda chat: chat],
    ids=["with its response", "a batch's request", "among the messages"],
)
def test_each_request_is_answered_after_its_logged_history(answered, server, layout):
    recipe = answered(
        [layout(TOOL_TURNS[:end]) for end in (2, 4, 6)], {"template_options": {"thinking": False}}
    )
    assert [len(request["messages"]) for request in server.requests] == [1, 3, 5]
    assert server.questions() == ["Q1", "rain", "sun"]
    texts = samples(recipe)
    assert sorted(text.partition("«")[2] for text in texts) == ["New Q1<e>»", "New rain<e>»", "New sun<e>»"]
    assert sum("Wait.[functions.sky:0" in text and "=rain" in text for text in texts) == 2


def test_the_recipe_can_choose_the_turns(answered, server):
    answered([TWO_TURNS])
    assert server.requests[-1]["messages"][1]["content"] == "New Q1"
    answered([TWO_TURNS], settings={"turns": "last"})
    assert [request["messages"][1]["content"] for request in server.requests] == ["A1"]
    answered([logged(TWO_TURNS)], settings={"turns": "all"})
    assert not server.requests  # the first answers are still there


def test_several_messages_of_the_user_are_one_request(answered, server):
    answered([{"body": {"messages": [user("Context"), user("Q")]}}])
    assert server.questions() == ["Q"]


def sampled(server):
    return [(request["temperature"], request["top_p"]) for request in server.requests]


ROWS = [
    logged([user("Q0"), assistant("A")], temperature=0, chat_template_kwargs={"enable_thinking": False}),
    logged([user("Q1"), assistant("A", reasoning_content="R")], temperature="1.0", top_p=0.95),
    {"prompt": "Q2", "temperature": 21},
]


def test_a_request_is_answered_in_its_own_mode_and_at_its_own_temperature(answered, server):
    server.respond = lambda body: completion(
        "B", reasoning_content="S" if body.get("chat_template_kwargs", {}).get("thinking", True) else None
    )
    recipe = answered(ROWS)
    assert sampled(server) == [(0, 1), (1, 0.95), (0.6, 1)]
    assert samples(recipe) == [
        "<u>Q0<e><a><think></think>«B<e>»",
        "<u>Q1<e><a><think>«S</think>B<e>»",
        "<u>Q2<e><a><think>«S</think>B<e>»",
    ]


def test_the_recipes_temperature_and_a_vendors_switch_override_the_requests(answered, server):
    recipe = answered(ROWS, settings={"temperature": 0.3, "extra_body": {"thinking": {"type": "disabled"}}})
    assert sampled(server) == [(0.3, 1), (0.3, 0.95), (0.3, 1)]
    assert row_counts_of(prepare(recipe)).modes == {"not thinking": 3}


def test_answers_made_with_the_released_defaults_are_reused_where_they_still_apply(answered, server):
    rows = [*ROWS, logged([user("Q3"), assistant("A", reasoning_content="R")], temperature=0.6)]
    answered(rows, *RELEASED)
    assert sampled(server) == [(0.6, 1)] * 4 and not any("chat_template_kwargs" in r for r in server.requests)
    answered(rows)
    assert server.questions() == ["Q0", "Q1"]


def test_a_copy_of_a_logged_row_is_not_answered(answered, server, capsys):
    recipe = answered([ROWS[0]] * 5)
    assert len(server.requests) == 1 and "--retry-dropped" not in capsys.readouterr().out
    assert row_counts_of(prepare(recipe)).dropped == {"an exact copy of an earlier row": 4}


def test_the_local_back_end_samples_each_request_as_a_run_at_its_temperature_would(tmp_path, tiny_target):
    temperatures = [0, 1.5, 0, 1.5, 1.5]
    rows = [logged([user(f"Q{i}"), assistant("A")], temperature=t) for i, t in enumerate(temperatures)]
    path = write_rows(tmp_path / "rows.jsonl", rows)

    def answers(temperature):
        settings = {"backend": "local", "max_new_tokens": 4, "batch_size": 2, "temperature": temperature}
        recipe = recipe_for(tmp_path / str(temperature), tiny_target(), path=path, regenerate=settings)
        regenerate(recipe)
        return [json.loads(line)["messages"] for line in recipe.answers_file.read_bytes().splitlines()]

    fixed = {temperature: answers(temperature) for temperature in (0, 1.5)}
    assert fixed[0] != fixed[1.5]
    assert answers(None) == [fixed[temperature][index] for index, temperature in enumerate(temperatures)]
