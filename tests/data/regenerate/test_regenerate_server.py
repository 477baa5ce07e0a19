"""Regeneration against a server on this machine."""

import asyncio
import json
import signal
import subprocess
import sys
import threading
import time
from collections import Counter

import pytest

from benchmarks.tiny_targets import END, tiny_tokenizer
from eagle3_mla.data import server_client as client
from eagle3_mla.data.prepare.stage import row_counts_of
from eagle3_mla.data.regenerate import conversation_replay as replay
from eagle3_mla.data.regenerate import remote
from eagle3_mla.data.regenerate.self_prompts import SelfPrompts
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import DataSettings, RegenerateSettings
from tests.fixtures.chats import (
    SMALL_TEMPLATES,
    TOOL_TURNS,
    TOOLS,
    TWO_TURNS,
    assistant,
    call,
    marked,
    numbered,
    recipe_for,
    user,
    write_rows,
)
from tests.fixtures.stages import prepare, regenerate
from tests.stand_ins.chat_server import chat_server, completion, echo

pytestmark = pytest.mark.integration


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 0.001)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.delenv("EAGLE3_API_KEY", raising=False)
    with chat_server() as running:
        yield running


@pytest.fixture
def recipe(tmp_path, tiny_target, server):
    def make(rows, template=None, data=None, **settings):
        data = (data or {}) | ({"path": write_rows(tmp_path / "rows.jsonl", rows)} if rows else {})
        if template:
            data["chat_template"] = tmp_path / "template.jinja"
            data["chat_template"].write_text(SMALL_TEMPLATES[template])
        settings = {"url": server.url, "concurrency": 4, **settings}
        return recipe_for(tmp_path, tiny_target(), held_out=0, regenerate=settings, **data)

    return make


def stored(recipe):
    return [json.loads(line) for line in recipe.answers_file.read_text().splitlines()]


def contents(recipe):
    return [[message["content"] for message in row.get("messages", [])] for row in stored(recipe)]


def answered(count):
    return [[f"Q{i}", f"New Q{i}"] for i in range(count)]


def samples(recipe):
    return sorted(marked(sample, tiny_tokenizer()) for sample in prepare(recipe)["train"])


def test_later_turns_follow_the_new_answers_and_prepare_reads_them(recipe, server):
    chats = recipe([TWO_TURNS, {"turns": ["T1", "T2"]}, {"prompt": "P"}], temperature=0.3, model="served")
    with pytest.raises(UserError, match="eagle3-mla regenerate"):
        prepare(chats)
    regenerate(chats)
    assert contents(chats) == [
        ["Q1", "New Q1", "Q2", "New Q2"],
        ["T1", "New T1", "T2", "New T2"],
        ["P", "New P"],
    ]
    [second] = [request for request in server.requests if request["messages"][-1] == user("Q2")]
    assert second["messages"] == [user("Q1"), assistant("New Q1"), user("Q2")]
    assert (second["path"], second["model"], second["temperature"]) == ("/v1/chat/completions", "served", 0.3)
    assert samples(chats)[0] == "<|user|>P<|end|><|assistant|>«New P<|end|>»"


def test_a_server_that_fails_stalls_and_truncates_yields_every_row_once(recipe, server):
    faults = [
        500,
        429,
        503,
        "stall",
        "trickle",
        "hang up",
        "cut body",
        "cut json",
        {},
        completion("Ne", "abort"),
    ]
    attempts = Counter()

    def respond(body):
        number = int(body["messages"][-1]["content"][1:])
        attempts[number] += 1
        return faults[(number + attempts[number]) % len(faults)] if attempts[number] <= 2 else echo(body)

    server.respond = respond
    rows = recipe(numbered(20), timeout=0.5, concurrency=10)
    regenerate(rows)
    assert contents(rows) == answered(20)


def test_requests_overlap_up_to_the_concurrency(recipe, server):
    together, threads = threading.Barrier(3, timeout=30), []

    def respond(body):
        threads.append(len(server.requests))
        together.wait()
        return echo(body)

    server.respond = respond
    regenerate(recipe(numbered(6), concurrency=3, retries=0))
    assert len(threads) == 6 and max(threads[:3]) == 3


def test_waits_double_and_respect_retry_after(recipe, server, monkeypatch):
    waits, sleep = [], client.anyio.sleep
    monkeypatch.setattr(client, "FIRST_BACKOFF_SECONDS", 1)
    monkeypatch.setattr(client.anyio, "sleep", lambda seconds: waits.append(seconds) or sleep(0))
    outcomes = iter([500, 500, 500, 429, completion("A")])
    server.respond, server.retry_after = lambda _: next(outcomes), "50"
    regenerate(recipe(numbered(1)))
    assert [wait for wait in waits if wait] == pytest.approx([1, 2, 4, 50], rel=0.25)


def test_regeneration_works_inside_a_running_event_loop_as_in_a_notebook(recipe):
    async def cell():
        regenerate(rows)

    rows = recipe(numbered(3))
    asyncio.run(cell())
    assert contents(rows) == answered(3)


def test_ctrl_c_stops_the_requests_in_flight_and_keeps_the_finished_answers(recipe, server):
    def respond(body):
        if body["messages"] == [user("Q2")]:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            return "stall"
        return echo(body)

    server.respond, rows = respond, recipe(numbered(5), concurrency=1, skip_failed=True, timeout=60)
    with pytest.raises(KeyboardInterrupt):
        regenerate(rows)
    assert contents(rows) == answered(2) and len(server.requests) == 3


def test_a_killed_run_resumes_with_only_the_missing_rows(recipe, server, tmp_path):
    rows = recipe(numbered(10), concurrency=2)
    (tmp_path / "recipe.json").write_text(rows.model_dump_json(exclude_unset=True))
    server.respond = lambda body: echo(body) if body["messages"][0]["content"] in "Q0 Q2 Q3 Q4" else "stall"
    command = [sys.executable, "-c", "from eagle3_mla.cli.main import main; main()", "regenerate"]
    with subprocess.Popen([*command, tmp_path / "recipe.json"]) as process:
        while len(server.requests) < 6 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    with rows.answers_file.open("a") as file:
        file.write('{"index": 1, "messages": [{"role": "us')  # killed in the middle of a line
    server.respond, server.requests = echo, []
    regenerate(rows)
    assert sorted(server.questions()) == ["Q1", "Q5", "Q6", "Q7", "Q8", "Q9"]
    assert contents(rows) == answered(10)
    regenerate(rows)
    assert len(server.requests) == 6


def test_a_row_that_keeps_failing_is_left_for_the_next_run_or_dropped_on_request(recipe, server):
    server.respond = lambda body: 500 if body["messages"] == [user("Q2")] else echo(body)
    with pytest.raises(UserError, match=r"1 rows are left.*HTTP 500.*skip_failed"):
        regenerate(recipe(numbered(6), retries=1))
    rows = recipe(numbered(6), retries=1, skip_failed=True)
    regenerate(rows)
    assert Counter(server.questions()) == {f"Q{i}": 4 if i == 2 else 1 for i in range(6)} | {"Say OK.": 1}
    assert row_counts_of(prepare(rows)).dropped == {"the server kept failing": 1}


@pytest.mark.parametrize("skip_failed", [False, True])
@pytest.mark.parametrize(("status", "count"), [(400, 50), (503, 50), (400, 5)])
def test_a_server_that_takes_nothing_stops_the_run_early_and_costs_no_row(
    recipe, server, status, count, skip_failed
):
    server.respond = lambda body: echo(body) if body["messages"][0]["content"] in ("Q0", "Q1") else status
    rows = recipe(numbered(count), retries=0, concurrency=1, skip_failed=skip_failed)
    with pytest.raises(UserError, match=f"one after another.*HTTP {status}"):
        regenerate(rows)
    assert len(server.requests) < 30
    server.respond = echo
    regenerate(rows)
    assert contents(rows) == answered(count)


def test_rows_without_an_answer_are_counted_by_prepare_with_their_origin(recipe, server):
    outcomes = {"Q0": (400, "too long"), "Q1": completion("", "content_filter"), "Q2": completion(None)}
    server.respond = lambda body: outcomes.get(body["messages"][-1]["content"]) or echo(body)
    later_turn_fails = [user("X"), assistant("A"), user("Q0")]
    rows = recipe([*numbered(3), {"x": 1}, {"text": "T"}, later_turn_fails], data={"max_dropped": 1})
    regenerate(rows)
    counts = row_counts_of(prepare(rows))
    assert (counts.rows_read, counts.rows_kept, len(counts.dropped)) == (6, 1, 5)
    assert (
        counts.dropped[remote.REJECTED]
        and "rows.jsonl, line 1: HTTP 400 'too long'" in rows.dropped_rows_file.read_text()
    )
    assert contents(rows)[5] == ["X", "New X"] and stored(rows)[5]["notes"] == [replay.LATER_TURN_FAILED]


def test_the_key_is_sent_but_never_written_or_printed(recipe, server, monkeypatch, tmp_path, capsys):
    monkeypatch.setenv("TEST_KEY", "made-up-key\n")
    rows = recipe(numbered(2), api_key_env="TEST_KEY")
    server.respond = lambda _: (401, "made-up-key is wrong")
    with pytest.raises(UserError, match=r"\[key\] is wrong.*TEST_KEY"):
        regenerate(rows)
    server.respond = lambda body: (400, "made-up-key") if body["messages"] == [user("Q0")] else echo(body)
    regenerate(rows)
    assert {request["key"] for request in server.requests} == {"Bearer made-up-key"}
    files = [file.read_text() for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert "[key]" in "".join(files) and "made-up-key" not in "".join([*files, *capsys.readouterr()])
    for mistake in (
        {"url": "http://me:made-up-key@127.0.0.1"},
        {"api_key_env": "made-up-key"},
        {"api_key_env": "made_up_key"},
        {"extra_body": {"api_key": "made-up-key"}},
    ):
        with pytest.raises(ValueError, match="only from the environment"):
            RegenerateSettings(**mistake)


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning"])
def test_reasoning_is_kept_and_a_cut_off_answer_ends_its_conversation(recipe, server, field):
    server.respond = lambda _: completion("An", "length", **{field: "R"})
    rows = recipe([TWO_TURNS], "erasing", {"template_options": {"thinking": True}})
    regenerate(rows)
    assert samples(rows) == ["<u>Q1<e><a><think>«R</think>An»"]
    assert [request["chat_template_kwargs"] for request in server.requests] == [{"thinking": True}]


def test_an_answer_that_vllm_ended_for_repetition_is_cut_off(recipe, server):
    server.respond = lambda _: completion("An", "repetition")
    rows = recipe([TWO_TURNS], "erasing", {"template_options": {"thinking": False}})
    regenerate(rows)
    assert samples(rows) == ["<u>Q1<e><a><think></think>«An»"]


def test_reasoning_while_thinking_is_off_stops_at_the_first_answer(recipe, server):
    def respond(body):
        return echo(body) if body.get("thinking") == {"type": "disabled"} else completion("A", reasoning="R")

    server.respond, off = respond, {"template_options": {"thinking": False}}
    with pytest.raises(UserError, match=r"although thinking is off.*extra_body"):
        regenerate(recipe(numbered(9), "erasing", off, concurrency=1))
    assert len(server.requests) == 1
    rows = recipe(numbered(9), "erasing", off, extra_body={"thinking": {"type": "disabled"}})
    regenerate(rows)
    assert contents(rows) == answered(9)


def test_token_ids_are_kept_if_they_spell_the_answer(recipe, server):
    ids = tiny_tokenizer().encode(" Yes")  # the space shows that the ids were used, and not the text
    given = {"Q0": [*ids, END], "Q1": ids, "Q2": [1, 2, 3]}
    server.respond = lambda body: (
        completion("Yes", token_ids=given[body["messages"][0]["content"]]) | {"prompt_token_ids": [1]}
    )
    rows = recipe(numbered(3))
    regenerate(rows)
    assert [text.partition("«")[2] for text in samples(rows)] == [
        " Yes<|end|>»",
        " Yes<|end|>»",
        "Yes<|end|>»",
    ]
    assert [row["notes"] for row in stored(rows)] == [[remote.OTHER_PROMPT]] * 2 + [[remote.OTHER_IDS]]


def test_fields_that_a_vendor_refuses_are_left_out(recipe, server):
    def respond(body):
        unknown = [name for name in ("return_token_ids", "top_p") if name in body]
        return (400, f"Unknown fields: {unknown}") if unknown else echo(body)

    server.respond = respond
    rows = recipe(numbered(2), extra_body={"top_p": None, "min_p": 0.1}, concurrency=1)
    regenerate(rows)
    assert contents(rows) == answered(2) and server.requests[-1]["min_p"] == 0.1
    assert server.questions() == ["Q0", "Q0", "Q1"]  # the refusal is remembered


def test_a_conversation_ends_where_its_new_call_differs(recipe, server):
    same = {"id": "new", "function": {"name": "sky", "arguments": '{"at":"Oslo"}'}}
    calls = iter([same, call("Paris", "other")])
    server.respond = lambda _: completion(None, "tool_calls", tool_calls=[next(calls)])
    rows = recipe([{"messages": TOOL_TURNS, "tools": TOOLS}], "plain")
    regenerate(rows)
    [row] = stored(rows)
    assert [message["role"] for message in row["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert "Paris" in samples(rows)[0] and row["notes"] == [replay.OTHER_CALLS]
    _, calling, result = server.requests[1]["messages"]
    assert calling["tool_calls"][0]["id"] == result["tool_call_id"] and server.requests[1]["tools"] == TOOLS


def test_answers_made_with_other_settings_are_refused_until_overwritten(recipe, server):
    regenerate(recipe(numbered(2)))
    regenerate(recipe(numbered(2), concurrency=1, timeout=9, data={"max_length": 99}))
    assert len(server.requests) == 2
    with pytest.raises(UserError, match=r"temperature was 0\.6 and is now 1\.0.*--overwrite"):
        regenerate(recipe(numbered(2), temperature=1))
    regenerate(recipe(numbered(3), temperature=1), overwrite=True)
    assert contents(recipe(numbered(3))) == answered(3) and len(server.requests) == 5


def test_the_target_writes_its_self_prompts_and_repeats_none_when_their_number_grows(recipe, server):
    texts = iter(
        [("endless", "length"), (" ", "stop"), ("Q0<|end|>", "stop"), ("q0?", "stop"), ("Q1", "stop")]
    )

    def respond(body):
        if "messages" in body:
            return echo(body)
        return {"choices": [dict(zip(("text", "finish_reason"), next(texts), strict=True))]}

    server.respond = respond
    for count in (1, 2):
        rows = recipe([], self_prompts=count, prompt_openings=["Why "])
        regenerate(rows)
    assert contents(rows) == [["WhyQ0", "New WhyQ0"], ["WhyQ1", "New WhyQ1"]]
    assert server.requests[0]["prompt"] == tiny_tokenizer().encode("<|user|>Why")
    assert server.requests[0]["path"] == "/v1/completions"


@pytest.mark.parametrize(
    ("limit", "text", "kept"),
    [
        (9, ' is it "so?" And', 'Why is it "so?"'),
        (9, " so. List:\n1. Open a.txt and", "Why so."),
        (9, "好。再", "Why好。"),
        (9, " no sentence ends", None),
        (None, " so. And", None),
    ],
)
def test_a_prompt_that_reaches_prompt_tokens_keeps_its_whole_sentences(recipe, server, limit, text, kept):
    unfinished = {"choices": [{"text": text, "finish_reason": "length"}]}
    server.respond = lambda body: echo(body) if "messages" in body else unfinished
    rows = recipe(numbered(1), self_prompts=1, prompt_openings=["Why"], prompt_tokens=limit)
    regenerate(rows)
    assert contents(rows)[1] == ([kept, f"New {kept}"] if kept else [])
    assert {body["max_tokens"] for body in server.requests if "prompt" in body} == {limit or 256}


def test_sglangs_name_for_the_token_ids_is_read_too(recipe, server):
    ids, response = [*tiny_tokenizer().encode("Yes"), END], completion("Yes")
    prompt = tiny_tokenizer().encode("<|user|>Q0<|end|><|assistant|>")
    response["choices"][0] |= {"response_token_ids": ids, "prompt_token_ids": prompt}
    server.respond, rows = lambda _: response, recipe(numbered(1))
    regenerate(rows)
    [row] = stored(rows)
    assert row["messages"][1]["token_ids"] == ids and "notes" not in row


def test_a_long_run_of_refused_rows_does_not_stop_a_working_server(recipe, server):
    server.respond = lambda body: 400 if body["messages"][0]["content"].startswith("Long") else echo(body)
    rows = recipe([*numbered(40, "Long"), *numbered(2)])
    regenerate(rows)
    assert contents(rows) == [[]] * 40 + answered(2)


def test_dropped_rows_are_tried_again_on_request_and_answered_ones_are_not(recipe, server):
    server.respond = lambda body: 400 if body["messages"] == [user("Q1")] else echo(body)
    rows = recipe(numbered(3), concurrency=1)
    regenerate(rows)
    server.respond, server.requests = echo, []
    regenerate(rows, retry_dropped=True)
    assert server.questions() == ["Q1"] and contents(rows) == answered(3)
    assert row_counts_of(prepare(rows)).rows_kept == 3


def test_an_error_that_quotes_the_request_does_not_switch_the_token_ids_off(recipe, server):
    server.respond = lambda body: (422, json.dumps(body)) if body["messages"] == [user("Q0")] else echo(body)
    regenerate(recipe(numbered(2), concurrency=1))
    assert server.questions()[-1] == "Q1" and server.requests[-1]["return_token_ids"]


def test_a_key_is_hidden_in_its_json_spelling_too(recipe, server, monkeypatch):
    monkeypatch.setenv("EAGLE3_API_KEY", "made/up")
    server.respond = lambda _: (401, r'{"error": "made\/up is wrong"}')
    with pytest.raises(UserError, match=r"\[key\] is wrong"):
        regenerate(recipe(numbered(1)))


def test_overwrite_deletes_no_answers_for_data_that_cannot_be_used(recipe, tmp_path):
    rows = recipe(numbered(2))
    regenerate(rows)
    empty = write_rows(tmp_path / "empty.jsonl", [])
    for path, cause in ((rows.answers_file, "which this run writes"), (empty, "holds no rows")):
        with pytest.raises(UserError, match=cause):
            regenerate(recipe([], data={"path": path}), overwrite=True)
        assert contents(rows) == answered(2)


def test_ids_generated_with_thinking_on_are_not_trained_on_with_it_off(recipe, server, tmp_path, tiny_target):
    ids = tiny_tokenizer().encode("R</think>A<e>")
    server.respond = lambda _: completion("A", token_ids=ids, reasoning="R")
    rows = recipe([[user("Q0")]], "erasing")
    regenerate(rows)
    assert stored(rows)[0]["messages"][1]["token_ids"] == ids
    reused = {"path": rows.answers_file, "chat_template": rows.data.chat_template, "held_out": 0}
    off = recipe_for(tmp_path / "off", tiny_target(), template_options={"thinking": False}, **reused)
    assert samples(off) == ["<u>Q0<e><a><think></think>«A<e>»"]


def test_switches_from_the_command_line_are_no_text_and_have_one_place():
    options = {"thinking": "off", "effort": "high"}
    data = DataSettings(path="x", template_options=options, regenerate={"extra_body": {"a": {"b": "false"}}})
    assert data.template_options == {"thinking": False, "effort": "high"}
    assert data.regenerate.extra_body == {"a": {"b": False}}
    with pytest.raises(ValueError, match="template_options"):
        RegenerateSettings(extra_body={"chat_template_kwargs": {"thinking": True}})


def test_a_reply_marked_as_context_is_kept_and_not_answered_anew(recipe):
    rows = recipe([[user("Q1"), assistant("Example", weight=0), user("Q2"), assistant("A2")]])
    regenerate(rows)
    assert contents(rows) == [["Q1", "Example", "Q2", "New Q2"]]
    assert stored(rows)[0]["messages"][1]["weight"] == 0


def test_each_attempt_at_a_prompt_draws_its_own_opening():
    prompts = SelfPrompts(None, seed=0)
    assert len({prompts.opening(0, attempt) for attempt in range(replay.PROMPT_ATTEMPTS)}) > 1


def test_a_vllm_without_a_tool_parser_stops_the_run_and_drops_no_row(recipe, server):
    refusal = '"auto" tool choice requires --enable-auto-tool-choice and --tool-call-parser to be set'
    server.respond = lambda body: (400, refusal) if "tools" in body else echo(body)
    made = recipe([{"messages": [user("Q0")]}, {"messages": [user("Q1")], "tools": TOOLS}], concurrency=1)
    with pytest.raises(UserError, match="Start vLLM with --enable-auto-tool-choice"):
        regenerate(made)
    assert contents(made) == answered(1)
