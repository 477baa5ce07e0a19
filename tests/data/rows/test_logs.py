"""Request logs, batch files and each API's layout give the conversation that was served."""

import json

import numpy as np
import pytest

from eagle3_mla.data.conversations.conversation import BadRow, Message, ToolCall
from eagle3_mla.data.rows.answers import AMBIGUOUS_ANSWER
from eagle3_mla.data.rows.row_shapes import MISSING_HISTORY, read_row
from eagle3_mla.recipe.data import RowFormat
from tests.fixtures.chats import assistant, user

ASKED = [user("Q")]
EXPECTED = (Message("user", "Q"), Message("assistant", "A"))
SCHEMA = {"type": "object"}
TOOLS = ({"type": "function", "function": {"name": "sky", "parameters": SCHEMA}},)


def read(row, **columns):
    return read_row(row, RowFormat(columns=columns))


def completion(reason="stop"):
    choice = {"index": 0, "message": assistant("A", refusal=None), "finish_reason": reason}
    return {"id": "c-1", "object": "chat.completion", "choices": [choice], "usage": {"total_tokens": 2}}


def chunk(delta, reason=None):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def item(text):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}


def responses(cut):
    reason = "length" if cut else "stop"
    chunks = [chunk({"role": "assistant"}), chunk({"content": "A"}), chunk({}, reason), {"choices": []}]
    return [
        completion(reason),
        completion(reason)["choices"][0],
        {"status_code": 200, "body": completion(reason)},
        {"choices": [{"text": "A", "finish_reason": reason}]},
        chunks,
        "".join(f"data: {json.dumps(part)}\n\n" for part in chunks) + "data: [DONE]\n",
        {"object": "response", "status": "incomplete" if cut else "completed", "output": [item("A")]},
        assistant([{"type": "text", "text": "A"}], stop_reason="max_tokens" if cut else "end_turn"),
        {
            "candidates": [
                {"content": {"parts": [{"text": "A"}]}, "finishReason": "MAX_TOKENS" if cut else "STOP"}
            ]
        },
        {"message": assistant("A"), "done_reason": reason},
    ]


@pytest.mark.parametrize("cut", [False, True])
@pytest.mark.parametrize("saved", [lambda value: value, json.dumps, str], ids=["object", "json", "printed"])
def test_only_the_reply_in_a_response_is_read(cut, saved):
    for response in responses(cut):
        cell = response if isinstance(response, str) else saved(response)
        for asked in ({"messages": saved(ASKED)}, {"prompt": "Q"}, {"request": saved({"messages": ASKED})}):
            found = read({**asked, "response": cell}).content.messages
            assert found == (EXPECTED[0], Message("assistant", "A", cut_off=cut)), response


@pytest.mark.parametrize(
    "row",
    [
        {
            "custom_id": "a",
            "url": "/v1/chat/completions",
            "body": {"messages": ASKED},
            "response": completion(),
        },
        {"custom_id": "a", "params": {"messages": ASKED}, "result": {"message": assistant("A")}},
        {"request": {"body": json.dumps({"input": "Q"})}, "response_body": json.dumps(completion())},
        {"request.messages": json.dumps(ASKED), "response.choices": str(completion()["choices"])},
        {"input": json.dumps({"messages": ASKED}), "output": json.dumps(assistant("A"))},
        {"inputs": {"messages": ASKED}, "outputs": completion()},
        {"messages": ASKED, **completion()},
        {"contents": [{"role": "user", "parts": [{"text": "Q"}]}, {"role": "model", "parts": ["A"]}]},
        {"conversation": ["Q", "A"]},
    ],
)
def test_logs_are_read_without_settings(row):
    assert read(row).content.messages == EXPECTED


def test_dotted_names_reach_into_objects_lists_and_json_text():
    row = {"Call": json.dumps({"sent": ASKED, "tools": TOOLS, "model": "m"}), "got": completion("length")}
    found = read(row, messages="call.sent", answer="got.choices.0.message.content")
    assert found.content.messages == (EXPECTED[0], Message("assistant", "A", cut_off=True))
    assert found.content.tools == TOOLS and {"call.model", "got.usage"} < set(found.unread)


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        ({"response": '{"error": {"message": "Too many requests", "code": 429}}'}, "failed request: 'Too"),
        ({"response": {"status_code": 502, "body": "Bad gateway"}}, "failed request: status 502"),
        ({"response": json.dumps(completion())[:-30]}, "cut short"),
        ({"response": json.dumps({"model": "m", "usage": {}, "generation": "A"})}, "data.columns.answer"),
        ({"response": json.dumps(chunk({"content": "A"}))}, "one chunk"),
        ({"output": [item("A"), {"type": "web_search_call"}]}, "unknown item"),
        ({"messages": None, "custom_id": "a", "response": {"body": completion()}}, "a batch's result"),
    ],
)
def test_a_response_without_a_reply_is_never_supervised(row, reason):
    with pytest.raises(BadRow, match=reason):
        read({"messages": ASKED, **row})


@pytest.mark.parametrize(
    ("answer", "is_ambiguous"),
    [
        ([{"name": "Ann", "role": "chef"}], False),
        ({"question": "Which?", "choices": [{"text": "This"}, {"text": "That"}]}, False),
        ({"error": "No such city"}, False),
        ([user("Hello")], True),
        ([user("Hello"), assistant("Hi")], True),
        ([{"speaker": "Ann", "text": "Hello"}], True),
    ],
)
def test_an_answer_that_is_json_stays_text(answer, is_ambiguous):
    found = read({"prompt": "Q", "response": json.dumps(answer)})
    assert found.content.messages == (EXPECTED[0], Message("assistant", json.dumps(answer)))
    assert found.notes == (AMBIGUOUS_ANSWER,) * is_ambiguous


AGENT_ROWS = {
    "items": {
        "instructions": "S",
        "tools": [{"type": "function", "name": "sky", "parameters": SCHEMA}, {"type": "web_search"}],
        "input": [
            user([{"type": "input_text", "text": "Q"}]),
            {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "R1"}]},
            {"type": "function_call", "id": "f", "call_id": "c", "name": "sky", "arguments": '{"at": 1}'},
            {"type": "function_call_output", "call_id": "c", "output": "rain"},
        ],
        "output": [{"type": "reasoning", "content": [{"type": "reasoning_text", "text": "R2"}]}, item("A")],
    },
    "blocks": {
        "system": [{"type": "text", "text": "S"}],
        "tools": [{"name": "sky", "input_schema": SCHEMA, "cache_control": {"type": "ephemeral"}}],
        "messages": [
            user("Q"),
            assistant(
                [
                    {"type": "thinking", "thinking": "R1", "signature": "x"},
                    {"type": "tool_use", "id": "c", "name": "sky", "input": {"at": 1}},
                ]
            ),
            user(
                [{"type": "tool_result", "tool_use_id": "c", "content": [{"type": "text", "text": "rain"}]}]
            ),
            assistant([{"type": "thinking", "thinking": "R2"}, {"type": "text", "text": "A"}]),
        ],
    },
    "parts": {
        "systemInstruction": {"parts": [{"text": "S"}]},
        "tools": [{"functionDeclarations": [{"name": "sky", "parameters": SCHEMA}]}],
        "contents": [
            {"role": "user", "parts": [{"text": "Q"}]},
            {
                "role": "model",
                "parts": [
                    {"text": "R1", "thought": True},
                    {"functionCall": {"id": "c", "name": "sky", "args": {"at": 1}}},
                ],
            },
            {"role": "user", "parts": [{"functionResponse": {"id": "c", "response": "rain"}}]},
            {"role": "model", "parts": [{"text": "R2", "thought": True}, {"text": "A"}]},
        ],
    },
}


@pytest.mark.parametrize("layout", AGENT_ROWS)
@pytest.mark.parametrize("logged", [False, True])
def test_every_api_gives_the_system_prompt_reasoning_calls_and_results(layout, logged):
    row = dict(AGENT_ROWS[layout])
    found = read({"output": row.pop("output", None), "request": row} if logged else row).content
    assert found.tools == TOOLS
    assert found.messages == (
        Message("system", "S"),
        Message("user", "Q"),
        Message("assistant", "", "R1", (ToolCall("sky", '{"at": 1}', "c"),)),
        Message("tool", "rain", tool_call_id="c"),
        Message("assistant", "A", "R2"),
    )


def test_a_streamed_call_is_joined_and_a_broken_stream_is_cut_off():
    pieces = [
        {"id": "c", "function": {"name": "sky", "arguments": '{"at"'}},
        {"function": {"arguments": ": 1}"}},
    ]
    chunks = [chunk({"tool_calls": [{"index": 0, **piece}]}) for piece in pieces]
    reply = read({"messages": ASKED, "response": chunks}).content.messages[1]
    assert reply == Message("assistant", tool_calls=(ToolCall("sky", '{"at": 1}', "c"),), cut_off=True)


def test_tools_are_found_in_metadata_unless_it_only_names_them():
    row = {"messages": ASKED, "metadata": json.dumps({"tools": TOOLS})}
    assert read(row).content.tools == read(row, tools="metadata.tools").content.tools == TOOLS
    named = read({"messages": ASKED, "metadata": {"tools": ["sky"]}})
    assert (named.content.tools, named.unread) == ((), ("metadata",))


@pytest.mark.parametrize(
    ("row", "unread"),
    [
        ({"question": "Q", "context": "C", "answer": "A", "note": None}, ["context"]),
        (
            {"request": {"model": "m", "messages": ASKED}, "response": completion()},
            ["request.model", "response.id", "response.object", "response.usage"],
        ),
        ({"system": "S", "messages": [{"role": "system", "content": "T"}, *ASKED]}, ["system"]),
        (
            {"messages": [*ASKED, assistant("A", score=1)], "response": "B"},
            ["response", "score in a message"],
        ),
        (
            {"input": "Q", "output": [{"type": "reasoning", "summary": ["S"]}, item("A")]},
            ["summary of reasoning"],
        ),
        (AGENT_ROWS["items"], ["the hosted tool 'web_search'"]),
    ],
)
def test_what_is_not_read_is_named(row, unread):
    assert list(read(row).unread) == unread


def test_a_request_that_only_points_to_its_history_is_counted():
    assert read({"input": "Q", "previous_response_id": "r"}).notes == (MISSING_HISTORY,)


def test_arrays_as_numpy_prints_them_keep_their_elements_apart():
    call = {"function": {"name": "sky", "arguments": "{}"}}
    messages = np.array([user("It's\n"), assistant(None, tool_calls=np.array([call]))])
    assert read({"messages": str(messages)}) == read(
        {"messages": [user("It's\n"), assistant(None, tool_calls=[call])]}
    )
    assert [m.content for m in read({"turns": str(np.array(["Q1", "Q2"]))}).content.messages] == ["Q1", "Q2"]
