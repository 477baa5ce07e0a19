"""Every shape of row gives the same conversation."""

import json

import pytest

from eagle3_mla.data.conversations.conversation import BadRow, Message, Pretokenized, RenderedText, ToolCall
from eagle3_mla.data.rows.row_shapes import read_row
from eagle3_mla.recipe.data import RowFormat
from tests.fixtures.chats import TOOLS, assistant, user

QA = [user("Q"), assistant("A")]
EXPECTED = (Message("user", "Q"), Message("assistant", "A"))


def read(row, **reading):
    return read_row(row, RowFormat(**reading)).content


def sharegpt(*turns):
    return {"conversations": [{"from": speaker, "value": value} for speaker, value in turns]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": QA, "prompt": "UltraChat repeats the question here", "prompt_id": "x"},
        {"id": 1, "conversations": QA},
        QA,
        *(sharegpt(("human", "Q"), (speaker, "A")) for speaker in ("gpt", "chatgpt", "bing", "bard")),
        {"Messages": [{"Role": "USER", "Content": "Q"}, {"ROLE": " Assistant", "content": "A"}]},
        {"messages": json.dumps(QA)},
        {"messages": str(QA)},
        {"messages": QA, "conversations": None, "tools": "", "images": [], "system": None, "text": None},
        {"messages": [user([{"type": "text", "text": "Q", "image_url": None}]), assistant(["A"])]},
        {"question": "Q", "answer": "A"},
        {"problem": "Q", "solution": "A", "answer": "only the final number"},
        {"instruction": "Q", "response": "A"},
        {"input": "Q", "output": "A"},
        {"input": [user("Q")], "output": "A", "reasoning": "off"},
        {"message_1": "Q", "message_2": "A"},
        {"instruction": "Q", "input": "", "output": "A", "text": "Alpaca's own rendering"},
        {"instruction": "Q", "output": "A"},
        {"instruction": "Q", "input": float("nan"), "output": "A"},
        {"prompt": "Q", "completion": "A"},
        {"prompt": QA[:1], "completion": QA[1:]},
        {"prompt": "Q", "chosen": QA},
        {"prompt": "Q\n", "chosen": json.dumps(QA)},
    ],
)
def test_every_shape_is_recognised_without_settings(row):
    assert read(row).messages == EXPECTED


def test_the_other_columns_of_a_pair_are_not_lost():
    row = {"system": "S", "instruction": "Add", "input": "1 1", "output": 2, "reasoning": "R"}
    assert read(row).messages == (
        Message("system", "S"),
        Message("user", "Add\n\n1 1"),
        Message("assistant", "2", "R"),
    )


@pytest.mark.parametrize(
    ("content", "reasoning"),
    [
        ("So it is 4. </think> It is 4.", "So it is 4. "),
        ("The </think> tag ends it.", None),
        ("Write `</think>` there.", None),
        ("It looks like <think>this</think>.", None),
    ],
)
def test_a_closing_tag_that_is_talked_about_ends_no_reasoning(content, reasoning):
    assert read([user("Q"), assistant(content)]).messages[1].reasoning == reasoning


def test_benchmark_questions_have_no_answers():
    row = {"question_id": 1, "turns": ["Q", "Q"], "reference": ["not training text"]}
    assert read(row).messages == (EXPECTED[0], EXPECTED[0])


def test_tokens_pass_untouched_even_beside_a_conversation():
    expected = Pretokenized((7, 8, 9), (False, True, True))
    assert read({"input_ids": [7, 8, 9], "loss_mask": [0, 1, 1], "conversations": QA}) == expected
    assert read({"input_ids": [[7, 8, 9]], "labels": [[-100, 8, 9]]}) == expected
    assert read({"text": "T"}) == RenderedText("T")


def test_columns_and_speakers_can_be_mapped():
    pair = {"Frage": "Q", "Antwort": "A", "answer": "not this one"}
    assert read(pair, columns={"prompt": "Frage", "answer": "Antwort"}).messages == EXPECTED
    log = {"log": [{"who": "Ann", "said": "Q"}, {"who": "vicuna-13b", "said": "A"}]}
    columns = {"messages": "log", "role": "who", "content": "said"}
    assert (
        read(log, columns=columns, speakers={"ann": "user", "Vicuna-13b": "assistant"}).messages == EXPECTED
    )


CALL = {"name": "sky", "arguments": {"at": "Oslo"}}


@pytest.mark.parametrize(
    "row",
    [
        [
            user("Q"),
            assistant("W", tool_calls=[{"type": "function", "function": CALL}]),
            {"role": "tool", "content": "r"},
        ],
        [user("Q"), assistant("W", function_call=CALL), {"role": "function", "content": "r"}],
        sharegpt(("human", "Q"), ("gpt", "W"), ("function_call", json.dumps(CALL)), ("observation", "r")),
        sharegpt(
            ("human", "Q"),
            ("gpt", f"W\n<tool_call>\n{json.dumps(CALL)}\n</tool_call>"),
            ("tool", "<tool_response>\nr\n</tool_response>"),
        ),
    ],
)
def test_every_spelling_of_a_tool_call_is_recognised(row):
    reply = Message("assistant", "W", tool_calls=(ToolCall("sky", '{"at": "Oslo"}'),))
    assert read(row).messages == (EXPECTED[0], reply, Message("tool", "r"))


def test_call_markup_stays_text_where_the_system_prompt_asks_for_it():
    answer = f"<tool_call>{json.dumps(CALL)}</tool_call>"
    row = sharegpt(("system", "Call with <tool_call> tags."), ("human", "Q"), ("gpt", answer))
    assert read({**row, "tools": TOOLS}).messages[-1] == Message("assistant", answer)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (sharegpt(("human", "Q"), ("vicuna", "A")), "unknown speaker: give 'vicuna' a role in data.speakers"),
        ([user([{"type": "hologram"}])], "unknown content part"),
        ([{"role": "user", "body": "Q"}], "data.columns.content"),
        ([{"content": "Q"}], "data.columns.role"),
        ({"frage": "Q"}, r"\['frage'\].*data.columns"),
        ({"question": "Q", "Question": "other"}, "ambiguous keys"),
        ({"question": "Q", "answer": True}, "wrong type"),
        ({"question": "\ud83d", "answer": "A"}, "not valid Unicode"),
        ({"input_ids": [1, 2], "loss_mask": [1]}, "2 input_ids, but 1 values"),
        ({"input_ids": [1, 2], "loss_mask": [1, 2]}, "only 0 and 1"),
        ({"input_ids": [1, 2]}, "needs a loss_mask"),
        ([user(None), QA[1]], "empty question"),
        (7, "must be an object"),
    ],
)
def test_a_row_that_cannot_be_read_says_why(row, message):
    with pytest.raises(BadRow, match=message):
        read(row)


@pytest.mark.parametrize(
    "row",
    [
        {"history": [["Q", "A"]], "instruction": "Q", "output": "A"},
        {"history": '[["Q", "A"]]', "query": "Q", "response": "A"},
        {"history": QA, "prompt": "Q", "completion": "A"},
        {"messages": [*QA, user("Q")], "response": "A"},
        {"messages": QA * 2, "response": "Other"},
    ],
)
def test_turns_in_a_column_beside_the_others_are_not_lost(row):
    assert read(row).messages == EXPECTED * 2


def test_columns_that_only_share_a_name_with_turns_are_not_taken_for_them():
    assert read({"history": "Smoker", "question": "Q", "answer": "A"}).messages == EXPECTED
    row = {"messages": [user("Q")], "answer": "A"}
    assert read(row).messages == EXPECTED[:1]
    assert read(row, columns={"answer": "answer"}).messages == EXPECTED


def test_a_weight_of_zero_saved_as_text_still_makes_a_reply_context():
    assert read([user("Q"), assistant("A", weight="0")]).messages[1].context_only


@pytest.mark.parametrize("history", [[["Q", "A"]], '[["Q", "A"]]', QA])
def test_history_comes_before_the_rows_own_turn(history):
    messages = read({"instruction": "Q2", "output": "A2", "history": history}).messages
    assert messages == (*EXPECTED, Message("user", "Q2"), Message("assistant", "A2"))


def test_a_label_of_token_zero_is_supervised():
    assert read({"input_ids": [7, 0, 9], "labels": [-100, 0, 9]}).mask == (False, True, True)
