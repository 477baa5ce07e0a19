"""An evaluation's prompts are those that `prepare` renders."""

import pytest

from eagle3_mla.data.chat.template import ChatTemplate
from eagle3_mla.errors import UserError
from eagle3_mla.serving_eval.evaluate.tuning import split_workload
from eagle3_mla.serving_eval.evaluate.workload import Workload, WorkloadSettings
from tests.fixtures.chats import TOOL_TURNS, TOOLS, Masks, assistant, tokenizer_with, user, write_rows
from tests.fixtures.image_rows import shown
from tests.fixtures.vision_targets import picture, vision_target


@pytest.fixture
def workload(tmp_path):
    def load(rows, template="plain", options=None, **settings):
        settings = WorkloadSettings(str(write_rows(tmp_path / "q.jsonl", rows)), **settings)
        return Workload.with_template(ChatTemplate(tokenizer_with(template), options), (), 2000, settings)

    return load


def before_last_reply(sample):
    return sample.tokens[: max(i for i in range(len(sample.mask)) if not sample.mask[i]) + 1].tolist()


THOUGHTFUL = [m | {"reasoning": "R"} if m["role"] == "assistant" else m for m in TOOL_TURNS]


@pytest.mark.parametrize(
    ("row", "template", "options"),
    [
        ({"messages": TOOL_TURNS, "tools": TOOLS}, "plain", None),
        ({"request": {"messages": TOOL_TURNS[:-1], "tools": TOOLS}, "response": "A1"}, "plain", None),
        (THOUGHTFUL, "endless", None),
        (THOUGHTFUL, "endless", {"enable_thinking": False}),
        (
            [assistant("Hi"), user("Q1"), assistant("A1", weight=0), user("Q2"), user("Q3"), assistant("A2")],
            "plain",
            None,
        ),
        ({"prompt": "Human: Q\n\nBot:", "completion": " A1"}, "wordy", None),
        ({"text": "Human: Q\n\nBot: A1<e>"}, "wordy", None),
    ],
)
def test_a_prompt_is_what_precedes_the_reply_in_training(workload, row, template, options):
    loaded = workload([row], template, options)
    assert loaded.turns == 1
    assert loaded.prompt(0, []) == before_last_reply(Masks(template, options).encode(row).samples[-1])


def test_a_later_turn_has_the_tools_and_the_models_own_answer(workload):
    loaded = workload([{"messages": [user("Q1"), assistant("A1"), user("Q2")], "tools": TOOLS}])
    own = {"messages": [user("Q1"), assistant("Mine"), user("Q2"), assistant("A2")], "tools": TOOLS}
    expected = before_last_reply(Masks("plain").encode(own).samples[-1])
    assert loaded.prompt(0, [loaded.template.encode("Mine")]) == expected


def test_a_template_without_tools_gets_a_note(workload):
    rows = [{"messages": TOOL_TURNS, "tools": TOOLS}]
    assert workload(rows).notes(1) == []
    assert workload(rows, "wordy").notes(1) == [
        "Rows with a list of tools, which the template ignores: 1.",
        "Rows with tool calls or results, which the template leaves out of the prompt: 1.",
    ]


def test_bad_rows_are_counted_and_left_out(workload, capsys):
    refused, image = [assistant("Hi"), user("Q0")], [user([{"type": "image_url"}])]
    loaded = workload([refused, {"prompt": "Q1", "score": 3}, {"prompt": "Q2"}, image], "wordy", limit=1)
    assert [question.turns for question in loaded.questions] == [("Q1",)]
    media, template, unread = loaded.notes(1)
    assert (
        "(has images or other media): 1, first at q.jsonl, line 4" in media
        and media in capsys.readouterr().err
    )
    assert "line 1: TemplateError" in template and unread == "Not read from the prompts: score (1)."
    with pytest.raises(UserError, match=r"holds no questions.*The user speaks first"):
        workload([refused], "wordy")


def test_a_jinja_file_replaces_the_targets_template(tiny_target, tmp_path):
    (tmp_path / "t.jinja").write_text("{% for m in messages %}[{{ m.content }}]{% endfor %}")
    prompts = write_rows(tmp_path / "q.jsonl", [{"prompt": "Q"}])
    settings = WorkloadSettings(str(prompts), chat_template=str(tmp_path / "t.jinja"))
    loaded = Workload.load(str(tiny_target()), 99, settings)
    assert loaded.template.decode(loaded.prompt(0, [])) == "[Q]"


def test_each_question_keeps_its_mode_through_its_turns(workload):
    turns = [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]
    rows = [turns, {"messages": turns, "reasoning_effort": "low"}, {"turns": ["Q1", "Q2"]}]

    def endings(loaded):
        prompts = (loaded.prompt(index, [loaded.template.encode("Mine")]) for index in loaded.modes)
        return [loaded.template.decode(prompt[-1:]) for prompt in prompts]

    loaded = workload(rows, "erasing")
    assert endings(loaded) == ["</think>", "<think>", "<think>"]
    assert loaded.modes == {0: "not thinking", 1: "thinking", 2: "thinking"}
    assert [part.modes for part in split_workload(loaded)] == [
        {0: "not thinking"},
        {0: "thinking", 1: "thinking"},
    ]
    assert endings(workload(rows, "erasing", thinking_share=0)) == ["</think>", "<think>", "</think>"]
    bare = [{"turns": [f"Q{number}", "Q"]} for number in range(8)]
    for share, thinking in ((0.001, 1), (0.5, 4), (0.999, 7), (1, 8)):
        assert endings(workload(bare, "erasing", thinking_share=share)).count("<think>") == thinking
    assert endings(workload(rows, "erasing", {"thinking": True})) == ["<think>"] * 3


def test_a_logged_request_is_one_prompt_with_its_logged_history(workload):
    loaded = workload([{"request": {"messages": [user("Q1"), assistant("A1"), user("Q2")]}}], "wordy")
    assert loaded.turns == 1
    assert loaded.template.decode(loaded.prompt(0, [])) == "Human: Q1\n\nBot: A1<e>Human: Q2\n\nBot:"


def test_images_in_every_third_row_get_their_share_of_timing_and_tuning(tmp_path_factory, tmp_path):
    rows = [{"messages": [user("Why?" if number % 3 else [shown(picture(number))])]} for number in range(9)]
    settings = WorkloadSettings(str(write_rows(tmp_path / "q.jsonl", rows)), timed=3)
    loaded = Workload.load(str(vision_target(tmp_path_factory, "smolvlm").folder), 99, settings)
    assert sorted(len(request.images) for (request,) in loaded.timed_requests(1)) == [0, 0, 1]
    assert [part.count_with_images() for part in split_workload(loaded)] == [1, 2]
