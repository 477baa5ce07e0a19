"""The draws that simulate long contexts: where gaps fall, and what a distractor may not be."""

import numpy as np
import pytest

from eagle3_mla.data.batches.long_contexts import MAX_DISTRACTORS, LongContexts
from eagle3_mla.data.stores.tokens import Sample

STEPS = range(40)


def chat(*parts):
    """Prompts and replies in turns."""
    mask = np.concatenate([np.full(len(part), place % 2 == 1) for place, part in enumerate(parts)])
    return Sample(np.concatenate(parts).astype(np.int32), mask)


def texts(count, length=80, seed=0):
    return list(np.random.default_rng(seed).integers(50_000, size=(count, length)))


def draws(samples, conversations=None, share=0.5, limit=8192, seed=0, steps=STEPS):
    conversations = np.arange(len(samples)) if conversations is None else np.array(conversations)
    long_contexts = LongContexts(share, limit, seed)
    return [long_contexts.draw(step, dict(enumerate(samples)), conversations) for step in steps]


def seen_tokens(stretch, samples):
    rows = [each.rows for each in stretch.excerpts]
    return [samples[each.sample].tokens[each.start + 1 : each.stop + 1].tolist() for each in rows]


def test_no_distractor_comes_from_a_later_turn_or_a_retry_of_a_conversation_that_sees_it():
    question, answer, again, more, retried, *others = texts(9)
    samples = [chat(question, answer), chat(question, answer, again, more), chat(question, retried)]
    samples += [chat(*others[:2]), chat(*others[2:])]
    conversations = [0, 0, 0, 1, 2]
    seen = 0
    for stretch in draws(samples, conversations):
        viewers = {conversations[index] for index in stretch.gaps}
        assert not viewers & {conversations[each.rows.sample] for each in stretch.excerpts}
        assert len({stretch.gaps_of(index) for index in range(3)}) == 1
        seen += 0 in viewers and bool(stretch.excerpts)
    assert seen > 5


def test_no_distractor_quotes_a_reply_that_sees_it_even_from_another_conversation():
    first, second, answer, rest = texts(4, 200)
    samples = [chat(first, answer), chat(np.concatenate([second, answer[50:120]]), rest)]
    quotes = {tuple(answer[at : at + 8].tolist()) for at in range(len(answer) - 7)}
    found = [text for each in draws(samples) if 0 in each.gaps for text in seen_tokens(each, samples)]
    assert found
    assert not any(tuple(text[at : at + 8]) in quotes for text in found for at in range(len(text)))


def test_no_distractor_is_an_image_or_lies_after_the_last_label():
    before, after, reply, tail = texts(4)
    samples = [chat(np.concatenate([before, np.full(64, -7), after]), reply, tail), chat(*texts(2, seed=1))]
    found = {
        token
        for each in draws(samples)
        if 1 in each.gaps
        for text in seen_tokens(each, samples)
        for token in text
    }
    assert found & set(after.tolist()) and found <= {*before.tolist(), *after.tolist(), *reply.tolist()}


@pytest.mark.parametrize("limit", [161, 200, 8192, 1 << 20])
def test_positions_rise_and_reach_up_to_the_limit_with_the_distractors_in_the_gaps(limit):
    samples = [chat(*texts(2, seed=seed)) for seed in range(12)]
    furthest = []
    for stretch in draws(samples, limit=limit, steps=range(100)):
        assert len(stretch.gaps) == 6
        for gaps in stretch.gaps.values():
            positions = gaps.positions(160)
            assert (
                positions[0] == 0 and (np.diff(positions) > 0).all() and positions[-1] == stretch.length + 159
            )
        furthest.append(stretch.length + 160)
        if stretch.excerpts:
            far = np.concatenate([each.positions for each in stretch.excerpts])
            assert (np.diff(far) > 0).all() and far[-1] < stretch.length and len(far) <= MAX_DISTRACTORS
            assert stretch.copies * len(far) == pytest.approx(stretch.length)
    assert 0.8 * limit < max(furthest) <= limit


def test_a_step_with_a_sample_at_the_limit_is_left_alone():
    assert not any(each.gaps for each in draws([chat(*texts(2)), chat(*texts(2, 20))], limit=160))


def test_a_lone_conversation_gets_gaps_in_its_share_of_the_steps():
    found = draws([chat(*texts(2))], share=0.25, steps=range(200))
    assert 35 < sum(bool(each.gaps) for each in found) < 65
    assert not any(each.excerpts for each in found)


def test_gaps_spare_a_system_prompt_that_conversations_share():
    (system,) = texts(1, 300)
    samples = [
        chat(np.concatenate([system, question]), answer)
        for question, answer in map(texts, [2] * 4, [80] * 4, range(1, 5))
    ]
    cuts = [cut for each in draws(samples) for gaps in each.gaps.values() for cut in gaps.cuts]
    assert 300 <= min(cuts) < 310


def test_the_draws_follow_from_the_seed_and_the_step():
    samples = [chat(*texts(2, seed=seed)) for seed in range(4)]
    assert draws(samples)[7:] == draws(samples, steps=STEPS[7:]) != draws(samples, seed=1, steps=STEPS[7:])


def agent_log(conversations=3, requests=3):
    """Requests that all begin with one system prompt. Each supervises only its last reply."""
    (system,) = texts(1, 600)
    samples = []
    for conversation in range(conversations):
        turns = texts(2 * requests, seed=1 + conversation)
        samples += [chat(np.concatenate([system, *turns[:at]]), turns[at]) for at in range(1, len(turns), 2)]
    return samples, np.repeat(np.arange(conversations), requests)


def test_no_distractor_is_the_system_prompt_that_its_viewer_has_too():
    starts = [each.rows.start for stretch in draws(*agent_log()) for each in stretch.excerpts]
    assert min(starts) >= 600


def test_no_gap_falls_in_the_reply_of_any_request_of_a_conversation():
    samples, conversations = agent_log()
    for stretch in draws(samples, conversations):
        for index, gaps in stretch.gaps.items():
            sample = samples[index]
            positions = gaps.positions(len(sample.tokens))[sample.label_positions - 1]
            assert (np.diff(positions) == 1).all()
