"""Of a logged reply, exactly what the model generated is supervised."""

import pytest

from eagle3_mla.data.chat import notes
from eagle3_mla.data.conversations.conversation import BadRow
from tests.fixtures.chats import Masks, assistant, user

# Reasoning and answer each have a channel, and several markers end a reply.
CHANNELS = """
    {%- for m in messages %}<{{ m.role[0] }}>
      {%- if m.role == 'assistant' %}
        {%- if not off %}<o>mind<m>{{ m.reasoning_content }}</o>{% endif %}<o>say<m>{{ m.content }}</o><m>
      {%- else %}{{ m.content }}{% endif %}<e>{{ '\n' }}
    {%- endfor %}
    {%- if add_generation_prompt %}<a><o>{{ 'say' if off else 'mind' }}<m>{% else %}<s>{% endif %}"""
CHAT_ML = """
    {%- for m in messages %}<|im_{{ m.role }}|>{{ m.content }}<|im_end|>{% endfor %}
    {%- if add_generation_prompt %}<|im_assistant|><think>{% endif %}"""


def completion(content, reason="stop", **more):
    return {"choices": [{"message": assistant(content, **more), "finish_reason": reason}]}


def logged(last, response, **more):
    return {"request": {"messages": [user("Q"), last], **more}, "response": response}


@pytest.mark.parametrize(
    "row",
    [
        logged(assistant("It looks"), completion(" wet."), continue_final_message=True),
        logged(assistant("It looks"), completion("It looks wet."), extra_body={"continue_final_message": 1}),
        logged(assistant("It looks", partial=True), completion(" wet.")),
        logged(assistant("It looks", prefix=True), " wet."),
        logged(assistant("It looks"), assistant(" wet.", type="message", stop_reason="end_turn")),
        {"prompt": [user("Q"), assistant("It looks")], "completion": [assistant(" wet.")]},
        [user("Q"), assistant("It looks", prefix=True), assistant(" wet.")],
    ],
)
def test_a_clients_prefix_is_context_and_its_continuation_is_supervised(row):
    assert Masks("erasing").marked(row) == ["<u>Q<e><a><think></think>It looks« wet.<e>»"]
    assert Masks("wordy").marked(row) == ["Human: Q\n\nBot: It looks« wet.<e>»"]


def test_a_prefix_of_the_reasoning_and_a_continuation_that_is_cut():
    row = logged(assistant("<think>Well", partial=True), completion("A", reasoning_content=", so"))
    assert Masks("erasing").marked(row) == ["<u>Q<e><a><think>Well«, so</think>A<e>»"]
    assert Masks("wordy", reasoning="keep").supervised(row) == [[", so</think>A<e>"]]
    row = logged(assistant("It looks", partial=True), completion(" we", "abort"))
    assert Masks("erasing").marked(row) == ["<u>Q<e><a><think></think>It looks« we»"]


def test_a_last_message_that_may_be_the_clients_is_not_supervised():
    with pytest.raises(BadRow, match="no reply"):
        Masks("plain").encode([user("Q"), assistant("It looks", partial=True)])
    with pytest.raises(BadRow, match="follows the assistant's own message"):
        Masks("plain").encode(logged(assistant("It looks"), completion("Wet.")))
    assert Masks("plain").supervised(logged(assistant("Wet"), completion("Wet", "length"))) == [["Wet"]]


@pytest.mark.parametrize("columns", [{}, {"prompt": "obj.text", "answer": "out.text"}])
@pytest.mark.parametrize(("reason", "ending"), [("stop", "<|im_end|>"), ("length", ""), ("abort", "")])
def test_a_servers_rendered_prompt_stays_as_it_is(columns, reason, ending):
    prompt = "<|im_user|>Q<|im_end|><|im_assistant|><think>"
    out = {"text": "R</think>A", "meta_info": {"finish_reason": {"type": reason}}}
    row = {"obj": {"text": prompt}, "out": out}
    masks = Masks(CHAT_ML, columns=columns)
    assert masks.marked(row) == [f"{prompt}«R</think>A{ending}»"]
    assert masks.encode(row).notes[notes.CUT_OFF] == (not ending)


def test_a_prompt_in_another_template_is_not_rendered_again():
    with pytest.raises(BadRow, match="does not end in the target's header"):
        Masks(CHAT_ML).encode({"prompt": "<|user|>Q<|assistant|>", "completion": "A"})
    typed = "<|user|> means what?"
    assert typed in Masks(CHAT_ML).marked({"prompt": typed, "completion": "A"})[0]


def test_channels_are_supervised_through_the_stop_token():
    row = [user("Q"), assistant("A", reasoning_content="R")]
    assert Masks(CHANNELS).marked(row) == ["<u>Q<e>\n<a><o>mind<m>«R</o><o>say<m>A</o><m><e>»"]
    assert not Masks(CHANNELS).encode(row).notes
    assert Masks(CHANNELS, {"off": True}).marked(row) == ["<u>Q<e>\n<a><o>say<m>«A</o><m><e>»"]


def test_a_templates_error_keeps_its_own_words_and_quotes_no_row():
    picky = (
        "{{ raise_exception('No system prompt: ' + messages[0].content) if messages[0].role == 'system' }}"
    )
    with pytest.raises(BadRow) as refused:
        Masks(picky + CHAT_ML).encode([{"role": "system", "content": "Ann 4711"}, user("Q"), assistant("A")])
    assert refused.value.detail == "TemplateError: 'No system prompt: … …'"
