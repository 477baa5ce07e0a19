"""Each row is rendered in the mode in which it was served."""

import json

import pytest

from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.data.sources.records import Record
from tests.fixtures.chats import SMALL_TEMPLATES, Masks, assistant, marked, user

ON = "<u>Q<e><a><think>«</think>A<e>»"
OFF = "<u>Q<e><a><think></think>«A<e>»"
THOUGHT = "<u>Q<e><a><think>«R</think>A<e>»"


def logged(reply=None, **request):
    choice = {"message": reply or assistant("A"), "finish_reason": "stop"}
    return {"request": {"messages": [user("Q")], **request}, "response": {"choices": [choice]}}


def rendered(row, template="erasing", options=None, **settings):
    masks = Masks(template, options, **settings)
    encoded = masks.encoder.encode(Record("", row, masks.settings).row().content)
    return "".join(marked(sample, masks.template.tokenizer) for sample in encoded.samples), encoded.mode


@pytest.mark.parametrize(
    ("on", "off"),
    [
        ({"chat_template_kwargs": {"thinking": True}}, {"chat_template_kwargs": {"thinking": False}}),
        ({"chat_template_kwargs": '{"enable_thinking": 1}'}, {"chat_template_kwargs": {"thinking": "false"}}),
        ({"thinking": {"type": "enabled", "budget_tokens": 9}}, {"thinking": {"type": "disabled"}}),
        ({"reasoning_effort": "low"}, {"reasoning_effort": "none"}),
        ({"reasoning": {"effort": "high"}}, {"reasoning": {"enabled": False}}),
        ({"extra_body": {"enable_thinking": True}}, {"Extra_Body": json.dumps({"Think": False})}),
        (
            {"reasoning_effort": "none", "chat_template_kwargs": {"thinking": True}},
            {"reasoning_effort": "high", "chat_template_kwargs": {"thinking": False}},
        ),
    ],
)
def test_the_requests_own_switch_decides(on, off):
    assert rendered(logged(**on)) == (ON, "thinking")
    assert rendered(logged(assistant("A", reasoning_content="R"), **off)) == (OFF, "not thinking")
    assert rendered({"messages": [user("Q"), assistant("A")], **on})[0] == ON


def test_without_a_switch_the_reply_decides():
    assert rendered(logged()) == (OFF, "not thinking")
    assert rendered(logged(assistant("<think>R</think>A"))) == (THOUGHT, "thinking")
    assert rendered(logged(assistant("<think> </think>A")))[0] == OFF
    assert rendered(logged(), "endless")[0] == "<u>Q<a></think>«A<u>»"


def test_a_cut_reply_without_tags_gets_the_templates_default():
    assert (
        rendered([user("Q"), assistant("So far", finish_reason="length")])[0] == "<u>Q<e><a><think>«So far»"
    )


def test_the_recipe_overrides_every_row():
    thinking = logged(assistant("A", reasoning_content="R"), chat_template_kwargs={"thinking": True})
    assert rendered(thinking, options={"thinking": False}) == (OFF, "not thinking")
    assert rendered(logged(reasoning_effort="none"), options={"thinking": True}) == (ON, "thinking")
    assert rendered(logged(reasoning_effort="none"), row_modes=False) == (ON, "thinking")


def test_a_template_without_a_switch_has_one_mode():
    assert rendered(logged(reasoning_effort="none"), "headerless")[1] == "thinking"
    assert rendered(logged(reasoning_effort="high"), "plain")[1] is None


def test_other_variables_reach_the_template_but_its_arguments_do_not():
    template = (
        "{{ raise_exception('No') if reasoning_effort == 'odd' }}{{ reasoning_effort }}{{ chat_template }}"
        + SMALL_TEMPLATES["erasing"].strip()
    )
    given = {"chat_template": "x", "add_generation_prompt": False, "messages": "y", "unused": 1}
    assert rendered(logged(reasoning_effort="max", chat_template_kwargs=given), template)[0] == f"max{ON}"
    assert rendered(logged(reasoning_effort="max"), template, {"reasoning_effort": "low"})[0] == f"low{ON}"
    with pytest.raises(BadRow, match="with the request's switches"):
        rendered(logged(reasoning_effort="odd"), template)


@pytest.mark.parametrize(("expected", "mode"), [(OFF, "not thinking"), (THOUGHT, "thinking")])
def test_rendered_text_shows_its_own_mode(expected, mode):
    prompt, _, reply = expected.removesuffix("»").partition("«")
    assert rendered({"text": prompt + reply}) == (expected, mode)
    assert rendered({"prompt": prompt, "completion": reply}) == (expected, mode)
