"""The paired difference, the verdict, and finding evaluation text in training data."""

from dataclasses import replace

import numpy as np
import pytest

from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.serving_eval.compare.comparison import compare_heads
from eagle3_mla.serving_eval.evaluate.conversations import conversations, prompt_of, prompts_in
from eagle3_mla.serving_eval.report.difference import Difference, against_first
from eagle3_mla.serving_eval.report.results import Conditions, HeadResult, Report, question_rounds

CONDITIONS = Conditions("target", "features", "text", 0, "cpu", "float32")


def result(name, **gains_by_source):
    samples = [(source, gains) for source, each in gains_by_source.items() for gains in each]
    parts = [
        part
        for index, (source, gains) in enumerate(samples)
        for part in question_rounds(index, source, gains, range(0, 10**6, 20), 2)
    ]
    return HeadResult(name, None, parts)


def texts(count, shift=0):
    """Samples of very unequal ease. `shift` rounds of each gain one token more."""
    return [[1] * (22 - n % 20 - shift) + [2] * (2 + n % 20 + shift) for n in range(count)]


def compared(*heads, prompts=None, seen=None, sources=(), foreign=()):
    samples = {part.question for part in heads[0].by_question}
    evaluated = {n: [prompt_of([prompts(n) if prompts else n])] for n in samples}
    return compare_heads(Report(CONDITIONS, list(heads), foreign_sources=foreign), evaluated, seen, sources)


def differences(before, after):
    return compared(before, after).candidates[0]


def test_figures_by_hand():
    found = differences(result("a", x=[[1, 2]], y=[[1]]), result("b", x=[[3]], y=[[2]]))
    assert (found.overall.baseline, found.overall.candidate) == (4 / 3, 5 / 2)
    assert [each.difference for each in found.by_source.values()] == [1.5, 1]
    assert [(each.baseline, each.candidate) for each in found.by_position] == [(1 / 3, 1), (0, 1 / 2)]
    assert found.overall.interval is None and found.overall.verdict == "unclear"


def test_pairing_finds_a_gain_that_the_two_intervals_hide():
    before, after = result("a", x=texts(20)), result("b", x=texts(20, 1))
    assert after.overall.interval[0] < before.overall.acceptance.length
    assert differences(before, after).overall.verdict == "better"
    assert differences(after, before).overall.verdict == "worse"
    assert differences(before, before).overall.verdict == "unclear"


def test_equal_heads_are_told_apart_about_once_in_twenty_times(monkeypatch):
    monkeypatch.setattr("eagle3_mla.serving_eval.report.difference.RESAMPLES", 400)
    generator, rounds = np.random.default_rng(1), np.full((10, 2), 30)
    verdicts = [
        Difference.of(
            *(30 + generator.binomial(30, generator.uniform(0.2, 0.8, 10), (2, 10))), rounds
        ).verdict
        for _ in range(300)
    ]
    assert 0.02 < 1 - verdicts.count("unclear") / 300 < 0.085


@pytest.mark.parametrize(
    ("shifts", "verdict", "status", "best"),
    [
        ([(1, 0)], "better", 0, "0"),
        ([(0, 0)], "unclear", 3, "served"),
        ([(3, -1)], "mixed", 3, "served"),
        ([(0, -1)], "worse", 1, "served"),
        ([(1, -2)], "worse", 1, "served"),
        ([(-1, -1), (1, 0), (2, 0), (3, -1)], "better", 3, "2"),  # a script could ship the first
        ([(1, 0), (2, 0)], "better", 0, "1"),
        ([(-1, -1), (0, 0)], "unclear", 3, "served"),
        ([(-1, -1), (-2, 0)], "worse", 1, "served"),
    ],
)
def test_the_verdict_needs_a_gain_and_no_loss_on_any_source(shifts, verdict, status, best):
    heads = [result("served", new=texts(40), old=texts(40))]
    heads += [result(str(n), new=texts(40, new), old=texts(40, old)) for n, (new, old) in enumerate(shifts)]
    found = compared(*heads)
    assert (found.verdict, found.exit_status, found.best) == (verdict, status, best)
    assert "No run is at hand" in found.notes[0] and not found.warnings


@pytest.mark.parametrize(("count", "shift"), [(5, -2), (7, 1), (0, 0)])
def test_a_source_with_too_few_conversations_leaves_the_verdict_unclear(count, shift):
    heads = (
        result("a", new=texts(40), old=texts(count)),
        result("b", new=texts(40, 3), old=texts(count, shift)),
    )
    found = compared(*heads, sources=["new", "old"])
    assert (found.candidates[0].overall.verdict, found.verdict, found.best) == ("better", "unclear", "a")
    assert f"prove nothing about old ({count})" in found.warnings[0]


def with_images(head, questions):
    parts = [replace(part, with_images=part.question in questions) for part in head.by_question]
    return HeadResult(head.name, None, parts)


@pytest.mark.parametrize(
    ("on_images", "on_text", "verdict"), [(1, 0, "better"), (-1, 3, "mixed"), (3, -1, "mixed")]
)
def test_a_gain_does_not_make_up_for_a_loss_with_images_or_without(on_images, on_text, verdict):
    before = result("a", x=texts(40) + texts(40))
    after = result("b", x=texts(40, on_images) + texts(40, on_text))
    assert compared(before, after).verdict == "better"
    found = compared(*(with_images(head, range(40)) for head in (before, after)))
    assert found.verdict == verdict and not found.warnings
    by_images = found.as_json()["candidates"][0]["by_images"]
    assert {name: each["difference"] for name, each in by_images.items()} == {
        "with images": pytest.approx(on_images / 24),
        "without images": pytest.approx(on_text / 24),
    }
    assert all(each["conversations"] == 40 and each["interval"] for each in by_images.values())


@pytest.mark.parametrize(("gains", "verdict"), [([2] * 6, "better"), ([1] * 12, "unclear")])
def test_a_few_prompts_with_images_stand_against_a_head_only_if_it_fell_on_them(gains, verdict):
    heads = result("a", x=[[2] * 6] * 3 + texts(200)), result("b", x=[gains] * 3 + texts(200, 3))
    found = compared(*(with_images(head, range(3)) for head in heads))
    assert found.verdict == verdict and "nothing about prompts with images (3)" in found.warnings[0]
    assert any("On prompts with images, b fell" in text for text in found.warnings) == (verdict == "unclear")


def test_a_large_fall_is_not_excused_by_a_wide_interval():
    old = [[3] * 24] * 8
    fallen = [[1] * 72, *old[1:]]
    found = compared(result("a", new=texts(200), old=old), result("b", new=texts(200, 3), old=fallen))
    (candidate,) = found.candidates
    assert (candidate.overall.verdict, candidate.by_source["old"].verdict) == ("better", "unclear")
    assert found.verdict == "unclear" and "fell from 3.000 to 2.400" in candidate.doubts[0]


def test_the_best_of_ten_equal_heads_is_rarely_shown_to_gain(monkeypatch):
    monkeypatch.setattr("eagle3_mla.serving_eval.report.difference.RESAMPLES", 200)
    generator = np.random.default_rng(2)
    best = []
    for _ in range(300):
        start, *tries = 30 + generator.binomial(30, generator.uniform(0.2, 0.8, 24), (11, 24))
        best.append(Difference.of(start, max(tries, key=sum), np.full((24, 2), 30)))
    assert np.mean([each.lowest_gain(1) > 0 for each in best]) > 0.1
    assert np.mean([each.lowest_gain(10) > 0 for each in best]) < 0.05
    assert all(each.lowest_gain(1) == each.interval[0] for each in best)


def test_a_narrow_gain_does_not_stand_among_many_candidates():
    after = [*texts(5, 1), *texts(40)[5:]]
    heads = [result("served", x=texts(40)), result("b", x=after)]
    assert compared(*heads).verdict == "better"
    found = compared(*heads, *(result(str(n), x=texts(40)) for n in range(9)))
    assert found.verdict == "unclear" and "chosen among 10" in found.candidates[0].doubts[0]


def test_the_requests_of_one_conversation_count_as_one():
    heads = result("a", x=texts(40)), result("b", x=texts(40, 1))
    found = compared(*heads, prompts=lambda sample: sample // 8)
    assert (found.verdict, found.candidates[0].overall.conversations) == ("unclear", 5)
    assert conversations([[b"ab", b"abc"], [b"b"], [b"abcd"], [], [b"ac"]]) == [0, 1, 0, 3, 4]


@pytest.mark.parametrize(
    ("seen", "old_shift", "verdict", "old_conversations"),
    [
        ({"b": set(range(40, 50))}, 0, "better", 30),  # enough of the source remains
        ({"b": set(range(40, 78))}, 0, "unclear", 40),  # a head cannot win on its own training text
        ({"a": set(range(40, 80))}, -1, "mixed", 40),  # a source that the baseline saw does not vanish
        ({"a": set(range(40, 80))}, 0, "better", 40),
    ],
)
def test_samples_that_a_head_trained_on(seen, old_shift, verdict, old_conversations):
    heads = result("a", new=texts(40), old=texts(40)), result("b", new=texts(40, 3), old=texts(40, old_shift))
    found = compared(*heads, seen=seen)
    assert (found.verdict, found.candidates[0].by_source["old"].conversations) == (verdict, old_conversations)
    assert "has trained on" in found.warnings[0] and " of old" in found.warnings[1]


def test_a_sample_has_a_prompt_for_each_reply():
    sample = Sample(np.arange(7, dtype=np.int32), np.array([0, 0, 1, 1, 0, 1, 1], bool))
    assert prompts_in(sample) == [prompt_of([0, 1]), prompt_of([0, 1, 2, 3, 4])]


def test_conversations_that_prepare_found_are_joined_with_those_that_share_a_prompt():
    prompts = [[prompt_of(ids)] for ids in ([1], [1, 2], [3], [4], [4, 5], [6])]
    numbers = conversations(prompts, [10, 11, 11, 12, 11, 13])
    assert len(set(numbers[:5])) == 1 and numbers[5] != numbers[0]


def test_a_difference_of_shares_is_given_in_points():
    found = Difference(0.2, 0.478, 0.278, (0.1, 0.4), 8, "better")
    assert (found.describe(".1%"), found.describe()) == (
        "+27.8 points (+10.0 to +40.0)",
        "+0.278 (+0.100 to +0.400)",
    )


@pytest.mark.parametrize(
    ("on_own", "on_foreign", "verdict"), [(1, -2, "better"), (0, 2, "unclear"), (-1, 2, "worse")]
)
def test_a_source_that_the_target_did_not_write_is_left_out(on_own, on_foreign, verdict):
    before = result("a", own=texts(20), other=texts(20))
    after = result("b", own=texts(20, on_own), other=texts(20, on_foreign))
    found = compared(before, after, sources=["own", "other"], foreign=["other"])
    assert (found.verdict, list(found.candidates[0].by_source)) == (verdict, ["own"])
    assert "other is left out" in found.warnings[0]
    paired = against_first(Report(CONDITIONS, [before, after], foreign_sources=["other"]), after)
    assert [each.verdict for each in paired.by_source.values()] == ["unclear", verdict]
    assert paired.overall.verdict == "unclear"


@pytest.mark.parametrize("gain", [2, -2])
def test_text_that_the_target_did_not_write_makes_no_head_better_or_worse(gain):
    found = compared(result("a", x=texts(20)), result("b", x=texts(20, gain)), foreign=["x"])
    (candidate,) = found.candidates
    rows = [candidate, candidate.overall, *candidate.by_source.values(), *candidate.by_position]
    assert {row.verdict for row in rows} == {"unclear"} and (found.best, found.exit_status) == ("a", 3)
    assert "not the target's own" in candidate.doubts[0]
