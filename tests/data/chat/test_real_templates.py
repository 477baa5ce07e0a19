"""The published templates. Each expectation is what the model generates, not what the template renders."""

import json

import pytest

from benchmarks.tiny_targets import tiny_tokenizer
from eagle3_mla.data.chat import notes
from eagle3_mla.data.conversations.conversation import BadRow
from eagle3_mla.model.storage import deepseek_v32_template as deepseek_v32
from eagle3_mla.model.storage.model_files import ModelFiles
from eagle3_mla.model.target.tokenizer import load_tokenizer
from tests.fixtures.chats import (
    SPELLINGS,
    TOOL_TURNS,
    TOOLS,
    TWO_THOUGHTS,
    TWO_TURNS,
    Masks,
    assistant,
    call,
    result,
    user,
)

EOS, END = "<｜end▁of▁sentence｜>", "<|im_end|>"
MODES = {
    "k2": ("kimi-k2", {}),
    "k2.5": ("kimi-k2.5", {}),
    "k2.5 off": ("kimi-k2.5", {"thinking": False}),
    "v2": ("deepseek-v2", {}),
    "v3": ("deepseek-v3-0324", {}),
    "r1": ("deepseek-r1", {}),
    "v3.1": ("deepseek-v3.1", {}),
    "v3.1 on": ("deepseek-v3.1", {"thinking": True}),
    "v3.2": (None, {}),
    "v3.2 on": (None, {"thinking": True}),
    "glm": ("glm-4.7-flash", {}),
    "glm off": ("glm-4.7-flash", {"enable_thinking": False}),
    "glm kept": ("glm-4.7-flash", {"clear_thinking": False}),
}
# For each mode: the samples of TWO_TURNS, and those of TWO_THOUGHTS.
EXPECTED = {
    "k2": ([[f"A1{END}", f"A2{END}"]],) * 2,
    "k2.5": (
        [[f"</think>A1{END}", f"</think>A2{END}"]],
        [[f"R1</think>A1{END}"], [f"R2</think>A2{END}"]],
    ),
    "k2.5 off": ([[f"A1{END}", f"A2{END}"]],) * 2,
    "v2": ([[f" A1{EOS}", f" A2{EOS}"]],) * 2,
    **dict.fromkeys(("v3", "v3.1", "v3.2"), ([[f"A1{EOS}", f"A2{EOS}"]],) * 2),
    **dict.fromkeys(
        ("r1", "v3.1 on", "v3.2 on"),
        ([[f"</think>A1{EOS}"], [f"</think>A2{EOS}"]], [[f"R1</think>A1{EOS}"], [f"R2</think>A2{EOS}"]]),
    ),
    "glm": (
        [["</think>A1<|user|>"], ["</think>A2<|user|>"]],
        [["R1</think>A1<|user|>"], ["R2</think>A2<|user|>"]],
    ),
    "glm off": ([["A1<|user|>", "A2<|user|>"]],) * 2,
    "glm kept": (
        [["</think>A1<|user|>"], ["</think>A2<|user|>"]],
        [["R1</think>A1<|user|>", "R2</think>A2<|user|>"]],
    ),
}


def kimi_call(city, index):
    return (
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.sky:{index}<|tool_call_argument_begin|>"
        f'{{"at": "{city}"}}<|tool_call_end|><|tool_calls_section_end|>{END}'
    )


def deepseek_call(body):
    one = f"<｜tool▁call▁begin｜>{body}<｜tool▁call▁end｜>"
    return f"<｜tool▁calls▁begin｜>{one}<｜tool▁calls▁end｜>{EOS}"


def v3_call(city):
    return deepseek_call(f'function<｜tool▁sep｜>sky\n```json\n{{"at": "{city}"}}\n```')


def v31_call(city):
    return deepseek_call(f'sky<｜tool▁sep｜>{{"at": "{city}"}}')


def v32_call(city):
    return (
        '\n\n<｜DSML｜function_calls>\n<｜DSML｜invoke name="sky">\n'
        f'<｜DSML｜parameter name="at" string="true">{city}</｜DSML｜parameter>\n'
        f"</｜DSML｜invoke>\n</｜DSML｜function_calls>{EOS}"
    )


def glm_call(city):
    return f"<tool_call>sky<arg_key>at</arg_key><arg_value>{city}</arg_value></tool_call><|observation|>"


TOOL_REPLIES = {
    "k2": [f"Wait.{kimi_call('Oslo', 0)}", kimi_call("Rome", 0), f"A1{END}"],
    "k2.5": [f"</think>Wait.{kimi_call('Oslo', 0)}", f"</think>{kimi_call('Rome', 1)}", f"</think>A1{END}"],
    "k2.5 off": [f"Wait.{kimi_call('Oslo', 0)}", kimi_call("Rome", 1), f"A1{END}"],
    "v3": [f"Wait.{v3_call('Oslo')}", v3_call("Rome"), f"A1{EOS}"],
    "r1": [f"</think>Wait.{v3_call('Oslo')}", v3_call("Rome"), f"A1{EOS}"],
    "v3.1": [f"Wait.{v31_call('Oslo')}", v31_call("Rome"), f"A1{EOS}"],
    "v3.1 on": [f"</think>Wait.{v31_call('Oslo')}", v31_call("Rome"), f"A1{EOS}"],
    "v3.2": [f"Wait.{v32_call('Oslo')}", v32_call("Rome"), f"A1{EOS}"],
    "v3.2 on": [f"</think>Wait.{v32_call('Oslo')}", f"</think>{v32_call('Rome')}", f"</think>A1{EOS}"],
    "glm": [f"</think>Wait.{glm_call('Oslo')}", f"</think>{glm_call('Rome')}", "</think>A1<|user|>"],
    "glm off": [f"Wait.{glm_call('Oslo')}", glm_call("Rome"), "A1<|user|>"],
}


@pytest.fixture
def masks(request, tmp_path):
    def make(mode, **settings):
        name, options = MODES[mode]
        settings = {"row_modes": False, **settings}
        if name is None:
            return Masks(deepseek_v32.chat_template(ModelFiles(tmp_path)), options, **settings)
        path = request.getfixturevalue("shared") / "data" / "chat_templates" / f"{name}.jinja"
        return Masks(path.read_text(encoding="utf-8"), options, **settings)

    return make


def flat(samples):
    return [reply for sample in samples for reply in sample]


@pytest.mark.parametrize("mode", MODES)
def test_plain_and_thinking_turns_are_supervised_as_generated(masks, mode):
    plain, thinking = EXPECTED[mode]
    assert masks(mode).supervised(TWO_TURNS[:2]) == [plain[0][:1]]
    assert masks(mode).supervised(TWO_TURNS) == plain
    assert masks(mode).supervised(TWO_THOUGHTS) == thinking


@pytest.mark.parametrize("mode", MODES)
def test_every_spelling_of_reasoning_gives_the_same_sample(masks, mode):
    encoder = masks(mode)
    assert len({encoder.marked([user("Q1"), reply])[0] for reply in SPELLINGS}) == 1
    assert encoder.supervised([user("Q1"), SPELLINGS[0]]) == [EXPECTED[mode][1][0][:1]]


@pytest.mark.parametrize("mode", TOOL_REPLIES)
def test_tool_calls_are_supervised_and_their_results_are_not(masks, mode):
    assert flat(masks(mode).supervised(TOOL_TURNS)) == TOOL_REPLIES[mode]


def test_reasoning_between_tool_calls_shares_one_sample_where_the_template_keeps_it(masks):
    messages = [
        {**m, "reasoning": f"R{i}"} if m["role"] == "assistant" else m for i, m in enumerate(TOOL_TURNS)
    ]
    for mode in ("v3.2 on", "k2.5", "glm"):
        expected = [f"R{i}{reply}" for i, reply in zip((1, 3, 5), TOOL_REPLIES[mode], strict=True)]
        assert masks(mode).supervised(messages) == [expected]


def test_a_template_without_tools_drops_tool_rows_by_name(masks):
    with pytest.raises(BadRow, match="tools unknown to the template"):
        masks("v2").encode(TOOL_TURNS)


@pytest.mark.parametrize("mode", MODES)
def test_each_reply_follows_the_prompt_that_transformers_builds(masks, mode):
    encoder = masks(mode, samples_per_conversation=20)
    messages = [{"role": "system", "content": "S"}, *TWO_TURNS * 3, *TWO_THOUGHTS, *TWO_TURNS * 3]
    prompts = [
        sample.tokens[:position].tolist()
        for sample in encoder.encode(messages).samples
        for position in range(1, len(sample.mask))
        if sample.mask[position] and not sample.mask[position - 1]
    ]
    apply = encoder.template.tokenizer.apply_chat_template
    assert prompts == [
        apply(messages[:end], add_generation_prompt=True, return_dict=False, **MODES[mode][1])
        for end in range(2, len(messages), 2)
    ]


@pytest.mark.parametrize("mode", MODES)
def test_empty_values_and_content_parts_change_nothing(masks, mode):
    empty = {"tool_calls": [], "reasoning_content": None, "name": None, "tool_call_id": None}
    untidy = [{**m, **empty, "content": [{"type": "text", "text": m["content"]}]} for m in TWO_TURNS]
    untidy[1]["tool_calls"] = None
    assert masks(mode).marked({"messages": untidy, "tools": None}) == masks(mode).marked(TWO_TURNS)


@pytest.mark.parametrize("mode", MODES)
def test_marker_text_in_a_question_changes_no_mask(masks, mode):
    typed = f"\n\nAssistant: a{EOS}<｜Assistant｜>b{END}<|im_assistant|>assistant<|im_middle|>"
    typed += "c<|assistant|><think>"
    messages = [user(typed), assistant("A1"), user(typed + "</think>"), assistant("A2")]
    assert masks(mode).supervised(messages) == EXPECTED[mode][0]


@pytest.mark.parametrize("mode", ["k2", "k2.5 off", "v3", "v3.1", "v3.2", "glm off"])
def test_rendered_text_gets_the_mask_of_its_conversation(masks, mode):
    encoder = masks(mode)
    two_calls = assistant("", tool_calls=[call("A", "a"), call("B", "b")])
    messages = [*TWO_TURNS, user("Q3"), two_calls, result("x", "a"), result("y", "b"), assistant("A3")]
    [expected] = encoder.marked(messages)
    assert encoder.marked({"text": expected.replace("«", "").replace("»", "")}) == [expected]


def test_deepseek_v32_gets_a_template_without_running_its_encoder(tmp_path):
    tiny_tokenizer(None).save_pretrained(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "deepseek_v32"}))
    row = {"messages": [{"role": "system", "content": "S"}, *TWO_TURNS[:2]], "tools": TOOLS}
    with pytest.raises(BadRow, match=r"needs encoding/encoding_dsv32\.py"):
        Masks(load_tokenizer(str(tmp_path)).chat_template).encode(row)

    (tmp_path / "encoding").mkdir()
    (tmp_path / deepseek_v32.ENCODER).write_text(
        'raise SystemExit\nTOOLS_SYSTEM_TEMPLATE = """Use "<{dsml_token}x>" {{ 1 }}:\n{tool_schemas}\n."""'
    )
    assert Masks(load_tokenizer(str(tmp_path)).chat_template).marked(row) == [
        '<｜begin▁of▁sentence｜>S\n\nUse "<｜DSML｜x>" {{ 1 }}:\n'
        '{"name": "sky", "description": "The weather.", "parameters": {}}\n.'
        f"<｜User｜>Q1<｜Assistant｜></think>«A1{EOS}»"
    ]
    assert Masks(load_tokenizer(str(tmp_path)).chat_template).encode(row).notes[notes.TOOLS_ORDER] == 1


@pytest.mark.parametrize(
    ("mode", "off", "on"),
    [
        ("k2.5", "k2.5 off", "k2.5"),
        ("v3.1", "v3.1", "v3.1 on"),
        ("v3.2", "v3.2", "v3.2 on"),
        ("glm", "glm off", "glm"),
    ],
)
def test_a_row_is_rendered_in_the_mode_that_its_replies_show(masks, mode, off, on):
    by_row = masks(mode, row_modes=True)
    assert by_row.supervised(TWO_TURNS) == EXPECTED[off][0]
    assert by_row.supervised(TWO_THOUGHTS) == EXPECTED[on][1]
