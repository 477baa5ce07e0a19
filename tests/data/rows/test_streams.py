"""A logged stream gives the reply that it carried, and is never supervised as it stands."""

import json
from dataclasses import replace

import pytest

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.rows.row_shapes import read_row
from eagle3_mla.recipe.data import RowFormat
from tests.fixtures.agent_logs import ARGUMENTS, ERRAND, use
from tests.fixtures.chats import assistant, user

TEXT = "One\u2028two"  # a line separator ends no line of a stream
REPLY = replace(ERRAND[1], content=TEXT)
HALVES = (json.dumps(ARGUMENTS)[:5], json.dumps(ARGUMENTS)[5:])


def chunk(reason=None, **delta):
    return {"choices": [{"index": 0, "delta": delta, "finish_reason": reason}]}


def block(index, start, *deltas):
    first = {"type": "content_block_start", "index": index, "content_block": start}
    return [first, *({"type": "content_block_delta", "index": index, "delta": delta} for delta in deltas)]


def candidate(part, **more):
    return {"candidates": [{"content": {"role": "model", "parts": [part]}, **more}]}


def line(done=False, **message):
    return {"model": "m", "message": message, "done": done}


STREAMS = {
    "chat completions": [
        {"choices": [], "prompt_filter_results": []},
        chunk(reasoning_content="R"),
        chunk(content=TEXT[:2]),
        chunk(content=TEXT[2:]),
        chunk(tool_calls=[{"index": 0, "id": "c", "function": {"name": "sky", "arguments": HALVES[0]}}]),
        chunk(tool_calls=[{"index": 0, "function": {"arguments": HALVES[1]}}]),
        chunk("tool_calls"),
    ],
    "blocks": [
        {"type": "message_start", "message": {"role": "assistant", "content": []}},
        *block(0, {"type": "thinking", "thinking": ""}, {"thinking": "R"}, {"signature": "x"}),
        {"type": "ping"},
        *block(1, {"type": "text", "text": ""}, {"text": TEXT[:2]}, {"text": TEXT[2:]}),
        *block(2, {**use(), "input": {}}, *({"partial_json": half} for half in HALVES)),
        {"type": "message_delta", "delta": {"stop_reason": "tool_use"}},
    ],
    "candidates": [
        candidate({"text": "R", "thought": True}),
        candidate({"text": TEXT}),
        candidate({"functionCall": {"id": "c", "name": "sky", "args": ARGUMENTS}}),
        candidate({"text": ""}, finishReason="STOP"),
    ],
    "lines": [
        line(thinking="R"),
        line(content=TEXT),
        line(tool_calls=[{"id": "c", "function": {"name": "sky", "arguments": ARGUMENTS}}]),
        line(done=True),
    ],
}


def dumped(value):
    return json.dumps(value, ensure_ascii=False)


def events(chunks, before="", after="\n\n"):
    return "".join(f"{before}data: {dumped(each)}{after}" for each in chunks)


SPELLINGS = {
    "list": lambda chunks: chunks,
    "JSON Lines": lambda chunks: "\n".join(map(dumped, chunks)),
    "events": lambda chunks: events(chunks) + "data: [DONE]",
    "comments": lambda chunks: "\ufeffretry: 5\n\n" + events(chunks, ": ping\n\nid: 1\nevent: e\n"),
    "CRLF": lambda chunks: ": ping\r\n\r\n" + events(chunks, after="\r\n\r\n").replace("data: ", "data:"),
    "no blank lines": lambda chunks: events(chunks, after="\n") + "data: [DONE]\n",
    "data over lines": lambda chunks: events(chunks).replace("data: {", "data: {\ndata: "),
    "list of events": lambda chunks: [events([each], after="") for each in chunks],
}


def reply_in(response):
    (_, reply) = read_row({"messages": [user("Q")], "response": response}, RowFormat()).content.messages
    return reply


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("api", STREAMS)
def test_a_stream_is_joined_and_one_that_breaks_off_is_cut(api, spelling):
    spell = SPELLINGS[spelling]
    assert reply_in(spell(STREAMS[api])) == REPLY
    assert reply_in(spell(STREAMS[api][:-1])) == replace(REPLY, cut_off=True)


def test_streams_of_text_and_of_a_whole_response():
    pieces = [
        {"choices": [{"text": text, "finish_reason": end}]} for text, end in [("A", None), ("B", "stop")]
    ]
    output = [{"type": "message", **assistant([{"type": "output_text", "text": "AB"}])}]
    whole = [
        {"type": "response.output_text.delta", "delta": "AB"},
        {"type": "response.completed", "response": {"status": "completed", "output": output}},
    ]
    assert reply_in(events(pieces)) == reply_in(events(whole)) == replace(ERRAND[3], content="AB")


def test_calls_that_share_an_index_are_told_apart_by_their_ids():
    starts = [{"index": 0, "id": name, "function": {"name": "sky", "arguments": HALVES[0]}} for name in "ab"]
    rest = {"index": 0, "function": {"arguments": HALVES[1]}}
    chunks = [chunk(tool_calls=[piece]) for start in starts for piece in (start, rest)]
    calls = reply_in([*chunks, chunk("tool_calls")]).tool_calls
    assert [(call.id, json.loads(call.arguments)) for call in calls] == [("a", ARGUMENTS), ("b", ARGUMENTS)]


def test_a_stream_that_is_stored_as_a_messages_text():
    row = [user("Q"), assistant(events(STREAMS["blocks"]))]
    assert read_row(row, RowFormat()).content.messages[1] == REPLY


@pytest.mark.parametrize(
    ("stream", "reason"),
    [
        (events([{"token": "A"}, {"token": "B"}]), "unknown response"),
        (": ping\n\n: ping\n\n", "unknown response"),
        ("data: One\n\ndata: two\n\n", "not valid JSON"),
        (events(STREAMS["blocks"])[:-9], "not valid JSON"),
        (events([chunk(content="A"), {"error": {"message": "Gone"}}]), "failed request"),
        (events([{"type": "response.output_text.delta", "delta": "A"}]), "breaks off"),
    ],
)
def test_a_stream_that_is_not_understood_is_dropped(stream, reason):
    with pytest.raises(BadRow, match=reason):
        reply_in(stream)
