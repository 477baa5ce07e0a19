"""The report's figures, on results made by hand."""

from dataclasses import replace

import pytest

from eagle3_mla.serving_eval.report.as_json import report_json
from eagle3_mla.serving_eval.report.page import report_page
from eagle3_mla.serving_eval.report.results import (
    Conditions,
    Estimate,
    HeadResult,
    LoadPoint,
    Report,
    Speed,
    question_rounds,
)
from eagle3_mla.serving_eval.report.tables import paired, summary
from eagle3_mla.serving_eval.report.terminal import print_report

CONDITIONS = Conditions("target", "decoder", "q.jsonl", 1, "cpu", "float32")


def test_the_interval_is_that_of_a_mean_over_questions_however_many_rounds_each_has():
    """Half of 400 questions gain 1 a round and half gain 3, so the mean's standard error is 1 / 20."""
    rounds = [question_rounds(i, "a", [1 + 2 * (i % 2)] * 10, [1] * 10, 3) for i in range(400)]
    estimate = Estimate.of(counts for question in rounds for counts in question)
    assert estimate.interval == pytest.approx((2 - 1.96 / 20, 2 + 1.96 / 20), abs=0.012)


def test_a_round_falls_in_the_context_range_that_its_label_names():
    head = HeadResult("head", None, list(question_rounds(0, "a", [1, 2, 3, 4], [64, 65, 128, 129], 3)))
    labels = Report(CONDITIONS, [head]).context_labels()
    lengths = {labels[top]: found.acceptance.length for top, found in head.by_context.items()}
    assert lengths == {"1-64": 1, "65-128": 2.5, "129-256": 4}


def test_speeds_leave_the_prefill_out_and_each_side_has_its_own_row():
    head = HeadResult("head", None, speed=Speed(2, 100, decode_seconds=2, prefill_seconds=3))
    report = Report(CONDITIONS, [head], Speed(2, 100, decode_seconds=5, prefill_seconds=1))
    assert dict(summary(report).sections[1]) == {
        "Tokens/s without the head": "20.0",
        "Tokens/s with the head": "50.0",
        "Speedup": "2.50x",
        "Prefill without the head": "500 ms a prompt",
        "Prefill with the head": "1,500 ms a prompt",
    }


@pytest.mark.parametrize(("seconds", "contexts"), [(6, [10, 20]), (4, [10, 100])])
def test_the_page_names_a_slowdown_and_plots_contexts_only_if_they_differ(seconds, contexts):
    rounds = list(question_rounds(0, "a", [1, 2], contexts, 3))
    head = HeadResult("head", None, rounds, speed=Speed(2, 100, seconds, 1))
    page = report_page(Report(CONDITIONS, [head], Speed(2, 100, 5, 1)))
    assert ("slower than no head" in page) == (seconds == 6)
    assert ("Acceptance by context" in page) == (contexts[1] == 100)


def test_a_name_cannot_drive_the_terminal(capsys):
    print_report(Report(CONDITIONS, [HeadResult("[red]\x1b[2J", None)]))
    assert r"[red]\x1b[2J" in capsys.readouterr().out


def test_each_mode_has_its_share_and_its_acceptance():
    gains = {0: [1, 2], 1: [4], 2: [3], 3: [1]}
    rounds = [part for i, each in gains.items() for part in question_rounds(i, "a", each, [1, 1], 3)]
    conditions = replace(CONDITIONS, source="server", questions=4)
    modes = {0: "thinking", 1: "not thinking", 2: "thinking"}
    report = Report(conditions, [HeadResult("head", None, rounds)], modes=modes)
    assert [(label, cell[:4]) for label, cell in summary(report).sections[-1]] == [
        ("Thinking (50% of questions)", "2.00"),
        ("Not thinking (25% of questions)", "4.00"),
    ]
    found = report_json(report)["acceptance_by_mode"]["thinking"]
    assert (found["share"], found["acceptance_length"]) == (0.5, 2)


def test_rounds_with_and_without_images_are_given_apart():
    """Each question gets its image in the second turn, so it counts on both sides."""

    def head(name, on_images):
        turns = [(i, [3, 1 + i % 2], False) for i in range(8)] + [(i, on_images, True) for i in range(8)]
        parts = [part for i, gains, has in turns for part in question_rounds(i, "a", gains, [1, 1], 3, has)]
        return HeadResult(name, None, parts)

    conditions = replace(CONDITIONS, source="server", questions=8, with_images=8)
    report = Report(conditions, [head("a", [1, 1]), head("b", [1, 2])])
    assert "8 questions from q.jsonl; 8 with images;" in str(conditions)
    with_images, without = summary(report).sections[-1]
    assert with_images == ["With images", "1.00 (1.00 to 1.00)", "1.50 (1.50 to 1.50)"]
    assert without[0] == "Without images" and without[1].startswith("2.25 (2.") and without[1] == without[2]
    assert paired(report, report.heads[1]).sections[1] == [
        ["With images", "+0.500 (+0.500 to +0.500)", "better"],
        ["Without images", "+0.000 (+0.000 to +0.000)", "unclear"],
    ]
    second = report_json(report)["heads"][1]
    assert [found["tokens"] for found in second["acceptance_by_images"].values()] == [24, 36]
    assert second["against_first"]["by_images"]["with images"]["difference"] == 0.5


def test_a_report_on_text_says_nothing_of_images(capsys):
    print_report(Report(CONDITIONS, [HeadResult("head", None, list(question_rounds(0, "a", [2], [1], 3)))]))
    assert "image" not in capsys.readouterr().out


def test_the_page_opens_with_the_advice_not_to_speculate_and_shows_commands_as_code():
    slower = LoadPoint(1, None, Speed(1, 100, 1, 0), Speed(1, 100, 2, 0))
    head = HeadResult("head", None, load_curve=[slower], advice=["Do not speculate."])
    page = report_page(Report(CONDITIONS, [head], notes=["Run `check <b>`."]))
    assert page.index("Do not speculate.") < page.index("Run <code>check &lt;b&gt;</code>.")
