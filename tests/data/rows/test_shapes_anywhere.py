"""Requests, tools and replies are known by their shapes, under any name and also as JSON text."""

import json
from contextlib import suppress
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle3_mla.data.conversations.conversation import BadRow, Message, Pretokenized
from eagle3_mla.data.requests.served import with_request_settings
from eagle3_mla.data.rows import placeholders
from eagle3_mla.data.rows.row_shapes import JSON_INPUT, ONLY_ANNOUNCED, read_row
from eagle3_mla.data.sources.questions import read_questions
from eagle3_mla.recipe.data import RowFormat
from tests.fixtures.agent_logs import ARGUMENTS, DEFINITION, ERRAND, MESSAGE_LISTS, MESSAGES, use
from tests.fixtures.chats import TOOLS, assistant, call, user, write_rows

ASKED = [user("Q")]
EXPECTED = (Message("user", "Q"), Message("assistant", "A"))
saved_either_way = pytest.mark.parametrize("saved", [lambda value: value, json.dumps], ids=["object", "text"])


def read(row, **columns):
    return read_row(row, RowFormat(columns=columns))


def completion(content="A", reason="stop"):
    return {"choices": [{"message": assistant(content), "finish_reason": reason}]}


@saved_either_way
@pytest.mark.parametrize("layout", MESSAGE_LISTS)
def test_every_layout_of_messages_under_any_name(layout, saved):
    cell = saved(MESSAGE_LISTS[layout])
    for row in ({"messages": cell}, {"history": cell, "reward": 1}, {"run": {"traj": cell}}):
        assert read(row).content.messages == ERRAND


@saved_either_way
@pytest.mark.parametrize(
    "request_",
    [
        user("Q"),
        {"messages": [ASKED]},
        {"contents": [{"role": "user", "parts": [{"text": "Q"}]}]},
        {"model": "m", "input": "Q"},
        {"prompt": ASKED},
    ],
)
def test_a_traces_input_is_its_request(request_, saved):
    assert read({"input": saved(request_), "output": "A"}).content.messages == EXPECTED


def test_an_input_of_other_json_is_counted():
    row = {"input": '{"city": "Oslo"}', "output": "A"}
    assert (read(row).content.messages[0].content, read(row).notes) == (row["input"], (JSON_INPUT,))
    with pytest.raises(BadRow, match="no request to a model"):
        read({**row, "traceId": "t"})


@saved_either_way
@pytest.mark.parametrize(
    "output",
    [
        [call("Oslo", "c")],
        [use()],
        [{"toolCallId": "c", "toolName": "sky", "input": json.dumps(ARGUMENTS)}],
        {"content": None, "tool_calls": [call("Oslo", "c")]},
        assistant("", additional_kwargs={"tool_calls": [call("Oslo", "c")]}),
    ],
)
def test_an_output_of_calls_is_a_reply_with_calls(output, saved):
    reply = read({"input": saved(ASKED), "output": saved(output)}).content.messages[1]
    assert reply == replace(ERRAND[1], reasoning=None)


@saved_either_way
@pytest.mark.parametrize("cut", [False, True])
def test_more_envelopes_give_their_reply_and_its_end(cut, saved):
    reason = "length" if cut else "stop"
    chain_message = {"id": ["AIMessage"], "kwargs": {"content": "A"}}
    for output in (
        {"content": {"role": "model", "parts": [{"text": "A"}]}, "finish_reason": reason.upper()},
        {"text": "A", "meta_info": {"finish_reason": {"type": reason}}},
        [{"generated_text": "A", "details": {"finish_reason": reason}}],
        {"model": "m", "response": "A", "done": True, "done_reason": reason},
        {"output": {"message": assistant([{"text": "A"}])}, "stopReason": reason},
        {"generations": [[{"message": chain_message, "generation_info": {"finish_reason": reason}}]]},
        [{"role": "assistant", "parts": [{"type": "text", "content": "A"}], "finish_reason": reason}],
        completion(reason=reason)["choices"] * 2,
        {"data": completion(reason=reason)},
    ):
        for name in ("output", "reply_as_logged"):
            found = read({"messages": ASKED, name: saved(output)}).content.messages
            assert found == (EXPECTED[0], Message("assistant", "A", cut_off=cut)), output


@pytest.mark.parametrize(
    "answer",
    [
        json.dumps([{"name": "sky", "arguments": ARGUMENTS}]),
        json.dumps([{"id": 1, "name": "Ann", "input": "x"}]),
        json.dumps(TOOLS),
        json.dumps({"text": "A", "status": "failed", "details": {"page": 1}, "done": False}),
        json.dumps({"content": "A", "usage": "Take one a day"}),
        json.dumps({"data": {"result": {"message": "A"}}}),
        json.dumps({"messages": ["Hello"]}),
        json.dumps([{"type": "text", "text": "A", "x": 1}]),
        *("[]", "{}", ": a colon", ":)", "data: the plural of datum", 'id: 1\ndata: {"a": 1}\nkind: x'),
        *("Message(text)", "The word [REDACTED] marks it.", "Use ChatCompletion(id='x')."),
    ],
)
def test_what_a_model_may_have_written_stays_text(answer):
    for row in ({"prompt": "Q", "response": answer}, {"messages": [*ASKED, assistant(answer)]}):
        assert read(row).content.messages[1] == Message("assistant", answer)


def test_an_envelope_inside_a_reply_stays_text():
    example = json.dumps(completion())
    assert read({"messages": ASKED, "response": completion(example)}).content.messages[1].content == example


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"response": json.dumps({"said": "A", "usage_metadata": {"total_tokens": 3}})}, "unknown response"),
        ({"response": json.dumps({"candidates": [{"finishReason": "SAFETY"}]})}, "failed request"),
        ({"response": json.dumps({"object": "error", "message": "No", "code": 400})}, "failed request"),
        ({"response": "Bad gateway", "status_code": 502}, "failed request"),
        ({"response": "{}", "call_type": "acompletion"}, placeholders.REDACTED),
        ({"response": completion("redacted-by-litellm")}, placeholders.REDACTED),
        ({"messages": [user("__REDACTED__")], "response": "A"}, placeholders.REDACTED),
        ({"response": completion("A... (litellm_truncated skipped 9 chars) ...")}, placeholders.TRUNCATED),
        ({"out": {"text": f"R</think>{'a' * 1015}...{'b' * 1024}", "meta_info": {}}}, placeholders.TRUNCATED),
        ({"response": "ChatCompletion(id='c', choices=[])"}, placeholders.PRINTED_OBJECT),
        ({"response": "content='A' additional_kwargs={}"}, placeholders.PRINTED_OBJECT),
        ({"response": "<openai.Stream object at 0x7f3a>"}, placeholders.PRINTED_OBJECT),
        ({"response": json.dumps([call("Oslo", "c")])[:-9]}, "cut short"),
        ({"response": json.dumps(assistant("A"))[:-3]}, "cut short"),
        ({"messages": None, "input": json.dumps(ASKED)[:-3], "output": "A"}, "not valid JSON"),
        ({"event": "request.received"}, ONLY_ANNOUNCED),
        ({"messages": None, "a": [*ASKED, assistant("A")], "b": ASKED}, "each hold messages"),
    ],
)
def test_what_is_not_the_models_text_is_dropped_with_its_cause(more, reason):
    with pytest.raises(BadRow, match=reason):
        read({"messages": ASKED, **more})


def test_a_question_that_its_data_set_withholds_is_left_out_and_counted(tmp_path):
    withheld = "FULL BENCHMARK DATA SHOULD BE FETCHED FROM THE SOURCE USING A SCRIPT"
    turns = (["Q"], [withheld], ["Q", withheld])
    found = read_questions(str(write_rows(tmp_path / "q.jsonl", [{"turns": each} for each in turns])))
    assert ([each.turns for each in found.questions], found.dropped) == ([("Q",)], {placeholders.WITHHELD: 2})


@saved_either_way
def test_the_request_and_its_tools_are_found_wherever_a_log_keeps_them(saved):
    asked = MESSAGES[:-1]
    for row in (
        {"messages": "{}", "proxy_server_request": saved({"body": {"messages": asked, "tools": TOOLS}})},
        {"messages": asked, "model_parameters": saved({"tools": TOOLS})},
        {"messages": saved([*asked, DEFINITION])},
        {"steps": asked, "agent": {"tool_definitions": saved(TOOLS)}},
        {"attributes": {"gen_ai.input.messages": saved(asked), "gen_ai.tool.definitions": saved(TOOLS)}},
    ):
        found = read({**row, "gen_ai.output.messages": saved([assistant("A")])}).content
        assert (found.messages, list(found.tools)) == (ERRAND, TOOLS), row


def test_a_tools_result_that_is_a_definition_stays_a_result():
    found = read({"messages": [*MESSAGES[:2], {**DEFINITION, "tool_call_id": "c"}, assistant("A")]}).content
    assert (found.tools, json.loads(found.messages[2].content)) == ((), TOOLS[0])


def test_a_log_of_ids_supervises_the_generated_ones():
    row = {"obj": {"input_ids": [1, 2]}, "out": {"output_ids": [3, 4], "meta_info": {}}}
    assert read(row).content == Pretokenized((1, 2, 3, 4), (False, False, True, True))


@pytest.mark.parametrize(
    ("reason", "ended"),
    [
        *((reason, True) for reason in ("stop", "END_TURN", "toolUse", "tool_calls", "FinishReason.STOP")),
        *((reason, True) for reason in ({"type": "stop", "matched": 2}, "<|im_end|>", 151645)),
        *((reason, False) for reason in ("abort", "content_filter", "repetition", "error", "SAFETY", "new")),
        *((reason, False) for reason in ({"type": "abort"}, '{"type": "length"}', 2, ["length"])),
        *((reason, False) for reason in ("stop_sequence", {"type": "stop", "matched": "\n"})),
    ],
)
def test_only_a_reply_that_is_known_to_have_ended_is_not_cut_off(reason, ended):
    for row in (
        {"messages": ASKED, "response": completion(reason=reason)},
        {"messages": [*ASKED, assistant("A", finish_reason=reason)]},
        {"messages": [*ASKED, assistant("A")], "finish_reason": reason},
        {"prompt": "Q", "completion": "A", "meta_info": {"finish_reason": reason}},
        {"messages": [*ASKED, assistant("A")], "metadata": {"finish_reason": reason}},
        {"span": {"in": ASKED, "output": [assistant("A")], "response.finish_reasons": [reason]}},
    ):
        assert read(row).content.messages[1].cut_off != ended, row


@saved_either_way
@pytest.mark.parametrize("nothing", [None, "", "null"])
def test_a_response_that_reports_no_end_is_an_answer_without_a_stop_token(nothing, saved):
    for response in (
        completion(reason=nothing),
        {"choices": [{"message": assistant("A")}]},
        {"choices": [{"text": "A", "finish_reason": nothing}]},
        {"candidates": [{"content": {"role": "model", "parts": [{"text": "A"}]}}]},
        assistant("A", type="message", stop_reason=nothing),
        {"text": "A", "meta_info": {"finish_reason": nothing}},
        {"text": "A", "finish_reason": nothing},
    ):
        row = {"messages": ASKED, "response": saved(response)}
        assert read(row).content.messages[1] == Message("assistant", "A", "", cut_off=True), response
        assert read(row | {"finish_reason": "stop"}).content.messages == EXPECTED, response
    # A table has such a column for every row, whether or not its source gave a reason.
    assert read({"prompt": "Q", "response": "A", "finish_reason": nothing}).content.messages == EXPECTED


@pytest.mark.parametrize(
    ("match", "ended"), [("\nResult:", False), ("</answer>", False), ("<|im_end|>", True), (163586, True)]
)
@pytest.mark.parametrize("key", ["stop_reason", "matched_stop"])
def test_a_clients_stop_sequence_is_not_the_models_stop_token(key, match, ended):
    response = {"choices": [completion()["choices"][0] | {key: match}]}
    assert read({"messages": ASKED, "response": response}).content.messages[1].cut_off != ended


@pytest.mark.parametrize(
    ("more", "ended"),
    [
        ({"truncated": True}, False),
        ({"truncated": False}, True),
        ({"native_finish_reason": "MAX_TOKENS"}, False),
        ({"native_finish_reason": "STOP"}, True),
    ],
)
def test_a_stop_that_another_field_contradicts_is_no_end(more, ended):
    response = {"choices": [completion()["choices"][0] | more]}
    assert read({"messages": ASKED, "response": response}).content.messages[1].cut_off != ended


@pytest.mark.parametrize(
    ("stored", "reply"),
    [
        (completion(), EXPECTED[1]),
        (completion("R</think>A"), Message("assistant", "A", "R")),
        (json.dumps(completion()), EXPECTED[1]),
        ([{"type": "text", "text": "A"}], EXPECTED[1]),
        ([call("Oslo", "c")], replace(ERRAND[1], reasoning=None)),
    ],
)
def test_a_response_that_is_stored_as_text_is_read_in_a_message_too(stored, reply):
    text = json.dumps(stored)
    assert read({"messages": ASKED, "response": text}).content.messages[1] == reply
    assert read([*ASKED, assistant(text)]).content.messages[1] == reply
    assert read([*ASKED, assistant(text, weight=0)]).content.messages[1].context_only


def test_a_reply_that_its_user_interrupted_is_cut_off():
    events = [{"message": each} for each in (*ASKED, assistant("A"), user("[Request interrupted by user]"))]
    assert read(events).content.messages[1].cut_off


EVENT = f"data: {json.dumps({'choices': [{'delta': {'content': 'A'}}]})}\n\n"


@pytest.mark.parametrize(
    "text",
    [
        f"HTTP/1.1 200 OK\r\n\r\n{json.dumps(completion())}",
        f"3c\r\n{EVENT}\r\n0\r\n",
        (EVENT * 3)[20:],
        json.dumps({"chunks": [completion()]}),
        json.dumps([{"contentBlockDelta": {"delta": {"text": "A"}}}]),
        json.dumps({"content": "A", "stop_type": "limit"}),
        '0:"A"\nd:{"finishReason":"stop"}\n',
    ],
)
def test_traffic_in_a_form_that_is_not_read_is_dropped_but_not_an_answer_that_quotes_it(text):
    for row in ({"messages": ASKED, "response": text}, [*ASKED, assistant(text)]):
        with pytest.raises(BadRow, match="unknown response"):
            read(row)
    quoted = f"It looks like this:\n```\n{text}\n```"
    assert read([*ASKED, assistant(quoted)]).content.messages[1].content == quoted


@pytest.mark.parametrize(
    "more",
    [
        {"response": '{"error": "Timed out"}'},
        {"response": '{"detail": "Not found"}'},
        {"response": "<html>\n<head><title>502 Bad Gateway</title></head></html>"},
        {"response": "Error code: 429 - too many"},
        {"response": "No upstream", "status": 503},
        {"response": "Half a", "status": "cancelled"},
        {"response": "Half a", "error": "The client has gone"},
    ],
)
def test_a_logged_request_that_failed_is_dropped_but_not_a_data_sets_row(more):
    with pytest.raises(BadRow, match="failed request"):
        read({"request": {"messages": ASKED}, **more})
    assert read({"prompt": "Q", **more}).content.messages[1].content == more["response"]


def test_a_requests_settings_are_found_wherever_its_messages_are():
    request = {"model": "m", "messages": ASKED, "chat_template_kwargs": {"thinking": True}, "temperature": 1}
    flattened = {f"req.{key}": value for key, value in request.items() if key != "chat_template_kwargs"}
    for row in (
        {"kwargs": request},
        {"attributes": {"llm.call": json.dumps(request)}},
        flattened | {"req.chat_template_kwargs.thinking": "True"},
    ):
        row |= {"response": "A", "weather": {"temperature": 0, "options": {"thinking": False}}}
        found = with_request_settings(read(row), row)
        served = found.content.served
        assert (found.model, served.thinking, served.temperature) == ("m", True, 1), row


@pytest.mark.parametrize("key", ["weight", "loss_mask", "step_loss_mask", "train"])
@pytest.mark.parametrize(
    ("value", "masked"), [(0, True), ("0", True), (False, True), (1, False), (None, False)]
)
def test_a_reply_that_the_data_masks_is_context_only(key, value, masked):
    assert read([*ASKED, assistant("A", **{key: value})]).content.messages[1].context_only == masked


KEYS = [
    *("messages", "input", "output", "response", "role", "content", "type", "message", "payload", "data"),
    *("choices", "candidates", "delta", "text", "parts", "tool_calls", "function", "name", "arguments", "id"),
    *("finish_reason", "meta_info", "observation", "results", "source", "partial", "done", "model", "index"),
    *("additional_kwargs", "generations", "content_block", "tools", "obj", "out"),
]
WORDS = [
    *("user", "assistant", "tool", "text", "ai", "agent", "stop", "tool_call", "function_call"),
    *("content_block_start", "response.completed"),
]


@settings(max_examples=150, derandomize=True, database=None, deadline=None)
@given(
    st.recursive(
        st.sampled_from([None, True, 0, "", *WORDS]),
        lambda inner: (
            st.lists(inner, max_size=2)
            | st.dictionaries(st.sampled_from(KEYS), inner, max_size=4)
            | inner.map(json.dumps)
        ),
        max_leaves=8,
    )
)
def test_any_value_is_read_or_dropped(value):
    mixed = {"role": "assistant", **value} if isinstance(value, dict) else value
    for row in (value, {"messages": ASKED, "response": value}, {"input": value}, [*ASKED, mixed, value]):
        with suppress(BadRow):
            assert read(row).content
