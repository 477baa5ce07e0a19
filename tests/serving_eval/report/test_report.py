"""The report's figures, on results made by hand."""

from dataclasses import replace

import pytest

from eagle3_mla.serving_eval.report.as_json import report_json
from eagle3_mla.serving_eval.report.results import (
    Conditions,
    Estimate,
    HeadResult,
    Report,
    Speed,
    question_rounds,
)
from eagle3_mla.serving_eval.report.tables import summary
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
