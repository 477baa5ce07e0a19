"""A file whose records are messages or events is one conversation."""

import json

import pytest

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.rows.row_shapes import NO_SYSTEM_PROMPT, NO_TOOLS
from eagle3_mla.data.rows.transcripts import ABANDONED
from eagle3_mla.data.sources import limits
from eagle3_mla.data.sources.records import read_records
from eagle3_mla.errors import UserError
from eagle3_mla.recipe.data import RowFormat
from tests.fixtures.agent_logs import ERRAND, MESSAGES, TRANSCRIPTS, item, linked, outcome, said, use
from tests.fixtures.chats import TOOLS, assistant, user, write_rows


@pytest.fixture
def rows_of(tmp_path):
    def read(records):
        path = write_rows(tmp_path / "session.jsonl", records)
        return [record.row() for record in read_records(path, RowFormat())]

    return read


def texts(rows):
    return [" ".join(message.content for message in row.content.messages) for row in rows]


@pytest.mark.parametrize("layout", TRANSCRIPTS)
def test_a_transcript_is_read_with_a_note_on_what_it_lacks(rows_of, tmp_path, layout):
    (row,) = rows_of(TRANSCRIPTS[layout])
    assert (row.content.messages, row.notes) == (ERRAND, (NO_SYSTEM_PROMPT, NO_TOOLS))
    (path := tmp_path / "array.json").write_text(json.dumps(TRANSCRIPTS[layout], indent=1))
    assert [record.row() for record in read_records(path, RowFormat())] == [row]


@pytest.mark.parametrize(
    "start",
    [
        [{"type": "session_meta", "payload": {"base_instructions": {"text": "S"}, "tools": TOOLS}}],
        [{"role": "_system_prompt", "content": "S"}, {"role": "_tools", "tools": TOOLS}],
    ],
)
def test_the_system_prompt_and_the_tools_are_read_where_it_has_them(rows_of, start):
    first, second = rows_of([*start, *MESSAGES] * 2)
    assert first == second
    assert (texts([first]), list(first.content.tools), first.notes) == (["S Q  rain A"], TOOLS, ())


@pytest.mark.parametrize(("key", "saved"), [("msg", dict), ("msg", json.dumps), ("message", json.dumps)])
def test_a_message_may_be_wrapped_in_any_key_and_saved_as_text(rows_of, key, saved):
    quoting = {"type": "summary", "last": MESSAGES[-1]}
    (row,) = rows_of([*({"at": 1, key: saved(message)} for message in MESSAGES), quoting])
    assert row.content.messages == ERRAND


def test_the_pieces_of_a_reply_are_joined_across_the_results_of_its_calls(rows_of):
    pieces = [assistant([use("c")], id="m"), outcome("c"), assistant([use("d")], id="m"), outcome("d")]
    later = [assistant([use("e")], id="n"), outcome("e")]
    (row,) = rows_of(linked(user("Q"), *pieces, *later))
    ids = [[call.id for call in m.tool_calls] or m.tool_call_id for m in row.content.messages[1:]]
    assert ids == [["c", "d"], "c", "d", ["e"], "e"]


def test_a_turn_that_was_taken_back_is_no_part_of_the_history(rows_of):
    first = linked(user("Q1"), assistant("A1"), user("Oops"), assistant("What?"))
    (row,) = rows_of([*first, *linked(user("Q2"), assistant("A2"), parent="n1", start=4)])
    assert texts([row]) == ["Q1 A1 Q2 A2"]
    assert ABANDONED in row.notes


def test_a_side_errand_and_a_compacted_history_are_conversations_of_their_own(rows_of):
    main = linked(user("Q1"), assistant("A1"), user("Q2"), assistant("A2"))
    aside = linked(user("Look"), assistant("Found"), start=9, isSidechain=True)
    assert texts(rows_of([*main[:2], *aside, *main[2:]])) == ["Q1 A1 Q2 A2", "Look Found"]
    compacted = {"type": "compacted", "payload": {"replacement_history": [user("So far")]}}
    records = [said("user", "Q1"), said("assistant", "A1"), compacted, said("assistant", "A2")]
    assert texts(rows_of(records)) == ["Q1 A1", "So far A2"]


def test_a_table_of_messages_has_a_conversation_for_each_session(tmp_path):
    cells = ["Session ID,who,said", "1,me,Q1", "2,me,Q2", "2,bot,A2", "1,bot,A1"]
    (path := tmp_path / "messages.csv").write_text("\n".join(cells))
    row_format = RowFormat(columns={"role": "who", "content": "said"}, speakers={"me": "user"})
    assert texts(record.row() for record in read_records(path, row_format)) == ["Q1 A1", "Q2 A2"]


def test_a_reply_that_the_agent_wrote_itself_is_context_only(rows_of):
    (row,) = rows_of(
        linked(user("Q"), assistant("A", model="m"), user("Q"), assistant("!", model="<synthetic>"))
    )
    assert [message.context_only for message in row.content.messages] == [False, False, False, True]
    assert row.model == "m"


def test_a_call_that_cannot_be_read_drops_the_transcript(rows_of):
    with pytest.raises(BadRow, match="unknown item"):
        rows_of([said("user", "Q"), item(type="web_search_call"), said("assistant", "A")])


def test_a_broken_line_is_counted_and_spoils_no_other(tmp_path):
    path = write_rows(tmp_path / "session.jsonl", MESSAGES)
    path.write_text(path.read_text() + '{"role": "us')
    broken, whole = read_records(path, RowFormat())
    assert (whole.row().content.messages, broken.location[-6:]) == (ERRAND, "line 5")
    with pytest.raises(BadRow, match="not valid JSON"):
        broken.row()


def test_rows_that_only_name_a_role_are_no_transcript(rows_of):
    assert texts(rows_of([{"role": "user", "text": "x", "prompt": "Q", "answer": "A"}] * 2)) == ["Q A"] * 2


def test_a_row_among_messages_stays_a_row_and_a_message_without_a_speaker_is_a_fault(rows_of):
    assert texts(rows_of([user("Q1"), {"prompt": "Q2", "answer": "A2"}, assistant("A1")])) == [
        "Q2 A2",
        "Q1 A1",
    ]
    with pytest.raises(BadRow, match="no speaker"):
        rows_of([user("Q"), {"content": "And?"}, assistant("A")])


def test_a_transcript_past_the_limit_is_refused(rows_of, monkeypatch):
    monkeypatch.setattr(limits, "MAX_TRANSCRIPT_CHARACTERS", 10_000)
    with pytest.raises(UserError, match="Split it between conversations"):
        rows_of([user("Q"), *[{}] * 100])
    monkeypatch.setattr(limits, "MAX_UNUSABLE_ROWS", 5)
    assert texts(rows_of([user("Q"), *[{}] * 4, assistant("A"), *[{}] * 4])) == ["Q A"]
    with pytest.raises(UserError, match="without a message"):
        rows_of([user("Q"), *[{}] * 7])
