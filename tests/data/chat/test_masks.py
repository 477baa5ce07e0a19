"""Masks on small templates that have the traps of the published ones."""

import copy
import json
import random

import pytest
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from eagle3_mla.data.chat import notes, turns
from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.errors import UserError
from tests.fixtures.chats import (
    SMALL_TEMPLATES,
    SPELLINGS,
    TOOL_TURNS,
    TOOLS,
    TWO_THOUGHTS,
    TWO_TURNS,
    Masks,
    assistant,
    call,
    result,
    tokenizer_with,
    user,
)

SYSTEM = "<s>system<m>Be good.<e>"


@pytest.mark.parametrize(
    ("template", "options", "expected"),
    [
        (
            "erasing",
            {},
            [
                "<u>Q1<e><a><think>«R1</think>A1<e>»",
                "<u>Q1<e><a><think></think>A1<e><u>Q2<e><a><think>«R2</think>A2<e>»",
            ],
        ),
        (
            "erasing",
            {"thinking": False},
            ["<u>Q1<e><a><think></think>«A1<e>»<u>Q2<e><a><think></think>«A2<e>»"],
        ),
        (
            "headerless",
            {},
            ["<s><u>Q1<a><think>\n«R1</think>A1<e>»", "<s><u>Q1<a>A1<e><u>Q2<a><think>\n«R2</think>A2<e>»"],
        ),
        (
            "endless",
            {},
            ["<u>Q1<a><think>«R1</think>A1<u>»", "<u>Q1<a></think>A1<u>Q2<a><think>«R2</think>A2<u>»"],
        ),
        ("endless", {"enable_thinking": False}, ["<u>Q1<a></think>«A1<u>»Q2<a></think>«A2<u>»"]),
        ("wordy", {}, ["Human: Q1\n\nBot:« A1<e>»Human: Q2\n\nBot:« A2<e>»"]),
    ],
)
def test_each_reply_is_what_follows_its_own_generation_prompt(template, options, expected):
    assert Masks(template, options).marked(TWO_THOUGHTS) == expected


@pytest.mark.parametrize("template", SMALL_TEMPLATES)
def test_every_spelling_of_reasoning_gives_the_same_tokens(template):
    masks = Masks(template, reasoning="keep")
    [text] = {masks.marked([user("Q1"), reply])[0] for reply in SPELLINGS}
    assert text.count("<think>") == text.count("</think>") == 1
    assert "R1" in text.partition("«")[2]


def test_a_think_block_that_the_model_opens_is_supervised_whole():
    masks = Masks("self-opening")
    for reply in (SPELLINGS[0], assistant("<think>\nR1\n</think>\n\nA1")):
        assert masks.marked([user("Q1"), reply]) == ["<u>Q1<e><a>«<think>\nR1\n</think>\n\nA1<e>»"]
    assert masks.marked(TWO_TURNS[:2]) == ["<u>Q1<e><a>«<think>\n\n</think>\n\nA1<e>»"]


def test_white_space_is_the_models_unless_the_prompt_or_the_template_has_it():
    row = [user("Q"), assistant("<think>\nR\n</think>\n\nA ")]
    assert Masks("headerless").supervised(row) == [["R\n</think>\n\nA <e>"]]
    assert Masks("endless").supervised(row) == [["R</think>A<u>"]]


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("plain", ['Wait.[functions.sky:0{"at": "Oslo"}]<e>', '[functions.sky:0{"at": "Rome"}]<e>', "A1<e>"]),
        (
            "erasing",
            [
                '</think>Wait.[functions.sky:0{"at": "Oslo"}]<e>',
                '</think>[functions.sky:1{"at": "Rome"}]<e>',
                "</think>A1<e>",
            ],
        ),
        ("headerless", ['</think>Wait.[sky{"at": "Oslo"}]<e>', '[sky{"at": "Rome"}]<e>', "A1<e>"]),
        ("endless", ["</think>Wait.[sky at=Oslo]<o>", "</think>[sky at=Rome]<o>", "</think>A1<u>"]),
    ],
)
def test_calls_are_supervised_with_arguments_as_text_or_as_objects(template, expected):
    as_objects = copy.deepcopy(TOOL_TURNS)
    for message in as_objects:
        for entry in message.get("tool_calls", []):
            entry["function"]["arguments"] = json.loads(entry["function"]["arguments"])
    for messages in (TOOL_TURNS, as_objects):
        assert [
            reply for sample in Masks(template, row_modes=False).supervised(messages) for reply in sample
        ] == expected


def test_results_follow_their_calls_when_ids_are_rewritten():
    calls = assistant("", tool_calls=[call("A", "x"), call("B", "y")])
    [text] = Masks("erasing").marked([user("Q"), calls, result("b", "y"), result("a", "x"), assistant("A")])
    assert "<s>functions.sky:1=b<e><s>functions.sky:0=a<e>" in text


def test_tools_as_text_and_as_objects_render_alike():
    forms = [TOOLS, json.dumps(TOOLS), [json.dumps(TOOLS[0])], [TOOLS[0]["function"]]]
    [text] = {Masks("plain").marked({"messages": TWO_TURNS, "tools": tools})[0] for tools in forms}
    assert text.startswith(f"<s>tools<m>{json.dumps(TOOLS)}<e>")
    assert Masks("headerless").encode({"messages": TWO_TURNS, "tools": TOOLS}).notes[notes.TOOLS_IGNORED] == 1


@pytest.mark.parametrize("template", SMALL_TEMPLATES)
@pytest.mark.parametrize("empty", [None, []])
def test_empty_values_and_content_parts_never_reach_the_template(template, empty):
    untidy = [
        {
            **m,
            "tool_calls": empty,
            "reasoning_content": None,
            "content": [{"type": "text", "text": m["content"]}],
        }
        for m in TWO_TURNS
    ]
    assert Masks(template).marked(untidy) == Masks(template).marked(TWO_TURNS)


def test_a_name_or_a_late_system_message_changes_the_history_and_so_splits_the_sample():
    named = [user("Q1"), assistant("A1", name="bob"), *TWO_TURNS[2:]]
    assert Masks("plain").marked(named) == [
        f"{SYSTEM}<u>user<m>Q1<e>\n<a>assistant<m>«A1<e>»",
        f"{SYSTEM}<u>user<m>Q1<e>\n<a>bob<m>A1<e>\n<u>user<m>Q2<e>\n<a>assistant<m>«A2<e>»",
    ]
    late = [*TWO_TURNS[:2], {"role": "system", "content": "S"}, *TWO_TURNS[2:]]
    assert [text[:7] for text in Masks("headerless").marked(late)] == ["<s><u>Q", "<s>S<u>"]


@pytest.mark.parametrize("template", SMALL_TEMPLATES)
def test_marker_text_in_a_message_never_changes_which_turns_are_supervised(template):
    typed = "\n\nBot: a<e><a>assistant<m>b<e><u>zqanswer</think><a><think>"
    expected = Masks(template).supervised(TWO_TURNS)
    assert (
        Masks(template).supervised([user(typed), assistant("A1"), user(typed), assistant("A2")]) == expected
    )
    answer = "Write `</think>`, <e> or <u>Human: so"
    [[reply]] = Masks(template).supervised([user("Q"), assistant(answer)])
    assert reply == expected[0][0].replace("A1", answer)


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (assistant("R</think>An", finish_reason="length"), "R</think>An"),
        (assistant("<think>Rea"), "Rea"),
        (assistant("Rea", finish_reason="length"), "Rea"),
        (assistant(None, reasoning="Rea", finish_reason="length"), "Rea"),
    ],
)
def test_a_cut_off_reply_gets_no_stop_token_and_no_closing_tag_that_it_never_wrote(reply, expected):
    assert Masks("erasing").supervised([user("Q"), reply]) == [[expected]]


def test_a_sample_is_cut_at_the_length_limit_and_later_replies_are_counted():
    encoded = Masks("wordy", max_length=20).encode([user("Q1"), assistant("abcdefgh"), *TWO_TURNS])
    assert Masks("wordy").template.decode(encoded.samples[0].tokens) == "Human: Q1\n\nBot: abcd"
    assert encoded.cut and encoded.notes == {notes.PAST_MAX_LENGTH: 2}


def test_a_turn_is_taken_again_once_erased_reasoning_makes_it_fit():
    long_call = assistant("", reasoning="R" * 100, tool_calls=[call("A", "x")])
    messages = [user("Q1"), long_call, result("r", "x"), assistant("A1"), *TWO_THOUGHTS[2:]]
    assert Masks("endless", max_length=60).supervised(messages)[1] == ["R2</think>A2<u>"]


def test_turns_that_cannot_merge_are_capped_and_counted():
    encoded = Masks("erasing", samples_per_conversation=3).encode(TWO_THOUGHTS * 4)
    assert len(encoded.samples) == 3 and encoded.notes == {notes.OVER_SAMPLE_LIMIT: 5} and not encoded.cut


def test_reasoning_that_the_target_would_not_write_is_counted():
    assert Masks("plain").encode(TWO_THOUGHTS).notes == {notes.NO_THINKING: 2}
    assert Masks("erasing", {"thinking": False}).encode(TWO_THOUGHTS).notes == {notes.THINKING_OFF: 2}
    assert Masks("erasing", {"thinking": True}).encode(TWO_TURNS).notes == {notes.NO_REASONING: 2}


def test_replies_without_a_prompt_empty_or_of_weight_zero_are_context_only():
    messages = [assistant("Hi"), *TWO_TURNS[:2], assistant("Also"), user("Q"), assistant("")]
    messages += [user("Q"), assistant("Wrong", weight=0), *TWO_TURNS[2:]]
    assert Masks("plain").supervised(messages) == [["A1<e>", "A2<e>"]]
    assert Masks("plain").encode(messages).notes == {notes.UNPROMPTED: 2, notes.EMPTY: 1}


def test_generated_ids_are_used_as_they_are_unless_another_tokenizer_made_them():
    masks = Masks("wordy")
    [sample] = masks.encode([user("Q"), assistant("A", token_ids=[5, 6, 7])]).samples
    assert sample.tokens[sample.mask].tolist() == [5, 6, 7]
    assert masks.supervised([user("Q"), assistant("A", token_ids=[5, 6], tokenizer="other")]) == [[" A<e>"]]
    with pytest.raises(BadRow, match="ids run from 0"):
        masks.encode([user("Q"), assistant("A", token_ids=[5, 9999])])


def test_a_three_token_answer_has_labels_for_its_second_and_third_token():
    [sample] = (
        Masks("plain").encode({"input_ids": [1, 2, 3, 4, 5, 6], "loss_mask": [0, 0, 0, 1, 1, 1]}).samples
    )
    assert sample.tokens[sample.label_positions + 1].tolist() == [5, 6]
    [sample] = Masks("wordy").encode([user("Q"), assistant("A")]).samples
    assert Masks("wordy").template.decode(sample.tokens[sample.label_positions + 1]) == "A<e>"


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("plain", "<u>user<m>Q<e>\n<a>bob<m>«A<e>»\n<u>user<m>Q<e>\n<a>assistant<m>«cut of»"),
        ("erasing", "<u>Q<e><a><think>«R</think>A<e>»<u>Q<e><a><think>«</think>B<e>»"),
        ("headerless", "<s><u>Q<a>«[f{}]<e>»<o>x</o><o>y</o>«A<e>»<u>Q<a><think>\n«R</think>B<e>»"),
        ("endless", "<u>Q<a></think>«A<u>»Q<a><think>«R</think>[f]<o>»x<a></think>«B!»"),
        ("wordy", "Human: Q\n\nBot:« A<e>»Human: Q\n\nBot:« B<e>»"),
    ],
)
def test_rendered_text_is_masked_by_the_templates_own_markers(template, expected):
    assert Masks(template).marked({"text": expected.replace("«", "").replace("»", "")}) == [expected]


def test_a_prompt_that_already_carries_the_template_does_not_get_it_twice():
    expected = ["<u>Q<e><a><think>«R</think>A<e>»"]
    for prompt in ("Q", "<u>Q<e><a><think>"):
        assert Masks("erasing").marked({"prompt": prompt, "completion": "R</think>A"}) == expected
    assert Masks("erasing").marked({"prompt": "<u>Q<e><a><think>", "completion": "R</think>A<e>"}) == expected


def random_conversation(chance):
    messages = []
    for turn in range(chance.randrange(8, 16)):
        messages += [{"role": "system", "content": "S"}] * (chance.random() < 0.05) + [user(f"Q{turn}")]
        for _ in range(chance.choice([0, 0, 0, 1, 4])):
            messages += [assistant("", tool_calls=[call("A", "x")]), result("r", "x")]
        odd = chance.choice([{}] * 12 + [{"reasoning": "R"}, {"name": "n"}, {"finish_reason": "length"}])
        messages.append(assistant(f"A{turn}" + chance.choice(["", "", "", " "]), **odd))
    return messages


@pytest.mark.parametrize("template", ["plain", "erasing", "headerless", "endless"])
def test_running_ahead_gives_the_samples_of_rendering_every_turn(template, monkeypatch):
    chance = random.Random(0)
    options = {"enable_thinking": False} if template == "endless" else {}
    masks = Masks(template, options, samples_per_conversation=6, max_length=600)
    conversations = [random_conversation(chance) for _ in range(10)]
    quick = [(masks.marked(messages), masks.encode(messages).notes) for messages in conversations]
    monkeypatch.setattr(turns, "MIN_RUN_TURNS", 10**9)
    assert quick == [(masks.marked(messages), masks.encode(messages).notes) for messages in conversations]


def test_the_work_for_200_merging_turns_is_linear(monkeypatch):
    masks, rendered = Masks("plain", max_length=100_000), []
    render = masks.template.render
    monkeypatch.setattr(masks.template, "render", lambda m, *a, **k: rendered.extend(m) or render(m, *a, **k))
    assert masks.supervised(TWO_TURNS * 100) == [["A1<e>", "A2<e>"] * 100]
    assert len(rendered) < 3 * 400  # every turn's own prompt would be 40,000 messages


def test_a_second_turn_is_prompted_without_the_first_answers_reasoning():
    template = ChatTemplate(tokenizer_with("erasing"))
    ids = template.prompt_ids([user("Q1"), assistant("R1</think>A1"), user("Q2")])
    assert template.decode(ids) == "<u>Q1<e><a><think></think>A1<e><u>Q2<e><a><think>"


def test_a_reply_gets_no_space_from_a_tokenizer_that_starts_texts_with_one():
    backend = Tokenizer(models.BPE({"▁": 0, "a": 1, "▁a": 2}, [("▁", "a")]))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(["<e>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, eos_token="<e>", chat_template="-"
    )
    assert ChatTemplate(tokenizer).encode("a") == [2]
    assert ChatTemplate(tokenizer).encode_continuation("a") == [1]


@pytest.mark.parametrize(
    ("template", "message"),
    [
        ("", "has no chat template"),
        ("{% if %}", "fails on a plain question"),
        ("text", "leaves out the text"),
    ],
)
def test_an_unusable_template_is_refused_before_any_row(template, message):
    with pytest.raises(UserError, match=message):
        Masks(template)


def test_an_answer_saved_with_its_stop_token_gets_no_second_one():
    row = [user("Q1"), assistant("A1<e>"), user("Q2"), assistant("A2<e>\n")]
    assert Masks("plain").marked(row) == Masks("plain").marked(TWO_TURNS)


def test_a_reply_of_only_reasoning_is_empty_where_reasoning_is_left_out():
    row = [user("Q1"), assistant("", reasoning_content="R"), user("Q2"), assistant("A2")]
    assert Masks("wordy").supervised(row) == [[" A2<e>"]]
    assert Masks("wordy").encode(row).notes[notes.EMPTY] == 1


def test_given_tokens_may_reach_the_length_limit_and_the_last_id_but_not_pass_them():
    masks = Masks("plain", max_length=4)
    last = masks.encoder.vocab_size - 1

    def encode(*ids):
        return masks.encode({"input_ids": list(ids), "loss_mask": [1] * len(ids)})

    assert not encode(0, 1, 2, last).cut and encode(0, 1, 2, 3, 4).cut
    for wrong in (-1, last + 1):
        with pytest.raises(BadRow, match="malformed tokens"):
            encode(0, 1, 2, wrong)
