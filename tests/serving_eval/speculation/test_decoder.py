import dataclasses

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.tiny_targets import load_oracle
from eagle3_mla.acceptance import Acceptance
from eagle3_mla.data.batches.offline_acceptance import stored_drafts
from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.schedule import PackLimits
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.serving_eval.evaluate.reply_replay import ReplyReplay
from eagle3_mla.serving_eval.speculation.drafter import Drafter
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.random_heads import random_features, random_head
from tests.fixtures.trained_pair import CPU, NEW_TOKENS, trained_pair
from tests.references.dense_head import dense_logits


@st.composite
def shapes(draw):
    depth, k = draw(st.integers(1, 5)), draw(st.integers(1, 4))
    return TreeShape(depth, k, draw(st.integers(depth + 1, 1 + k + (depth - 1) * k * k)))


@pytest.mark.parametrize("family", ["v3", "v2-lite", "llama"])
@pytest.mark.parametrize("shape", [TreeShape.of(3), TreeShape(4, 3, 12)], ids=str)
def test_greedy_speculation_equals_transformers_generate(tiny_target, family, shape):
    pair, oracle = trained_pair(tiny_target(family)), load_oracle(tiny_target(family))
    replies = generate_all(pair.speculative(shape, 2), pair.requests()[:3])
    for prompt, reply in zip(pair.prompts, replies, strict=False):
        expected = oracle.generate(
            torch.tensor([prompt]), max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=None
        )
        assert reply.tokens == expected[0, len(prompt) :].tolist()
    assert len({gain for reply in replies for gain in reply.gains}) > 2, "drafts must be taken and refused"


@pytest.mark.parametrize("prefill_tokens", [12, 512])
@pytest.mark.parametrize(("family", "shared"), [("v3", 3 * 29), ("llama", 3 * 29), ("v3-longrope", 0)])
def test_what_prompts_share_is_prefilled_once_and_changes_no_token_or_draft(
    tiny_target, monkeypatch, family, shared, prefill_tokens
):
    pair, fed = trained_pair(tiny_target(family)), []
    start = list(range(50, 80))  # one prompt is no more than this
    requests = [Request(start + rest, 10) for rest in ([], [1, 2], [3, 4, 5], [6, 7, 8, 9, 10, 11])]

    def run():
        decoder = pair.speculative(TreeShape(3, 2, 6), 4, prefill_tokens=prefill_tokens)
        fed.clear()
        replies = generate_all(decoder, requests)
        head_rows = decoder.drafter.cache.blocks[0][..., : len(start), :]
        return [(reply.tokens, reply.gains) for reply in replies], head_rows, sum(fed)

    with pair.target.register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel())):
        sharing = run()
        monkeypatch.setattr("eagle3_mla.model.decoding.plain.MIN_SAVED_TOKENS", 10**6)
        apart = run()
    assert sharing[0] == apart[0] and sharing[2] == apart[2] - shared
    torch.testing.assert_close(sharing[1], apart[1], atol=1e-4, rtol=1e-4)


@settings(max_examples=20, derandomize=True, deadline=None, database=None)
@given(
    shape=shapes(),
    batch_size=st.integers(1, 6),
    prefill_tokens=st.integers(6, 64),
    limits=st.lists(st.integers(1, NEW_TOKENS), min_size=6, max_size=6),
    stop_places=st.lists(st.tuples(st.integers(0, 5), st.integers(0, NEW_TOKENS - 1)), max_size=3),
)
def test_greedy_output_is_plain_decodings_for_every_shape_batch_and_stop(
    tiny_target, shape, batch_size, prefill_tokens, limits, stop_places
):
    pair = trained_pair(tiny_target("v3"))
    stops = tuple(pair.answers[row][place] for row, place in stop_places)
    decoder = pair.speculative(shape, batch_size, stop_tokens=stops, prefill_tokens=prefill_tokens)
    replies = generate_all(decoder, map(Request, pair.prompts, limits))
    for reply, answer, limit in zip(replies, pair.answers, limits, strict=True):
        end = min([limit, *(place + 1 for place, token in enumerate(answer) if token in stops)])
        assert reply.tokens == answer[:end]
        assert sum(reply.gains) == end - 1


@pytest.mark.parametrize("switches", [True, False])
@torch.no_grad()
def test_ttt_step_k_equals_the_decoders_kth_draft_step(tiny_target, switches):
    head, depth, length = random_head(tiny_target(), fc_norm=switches, norm_output=switches), 4, 9
    (item,) = random_features(["." * length + "x" * (depth + 1)])
    tokens, start = torch.from_numpy(item.sample.tokens).long(), torch.zeros(1).long()
    drafter = Drafter(head, TreeShape.of(depth), 1, 32)
    drafter.read(
        slice(1), tokens[None, 1 : length + 1], item.aux[None, :length], start, 32, start + length - 1
    )
    drafted_logits = []
    hook = head.lm_head.register_forward_hook(
        lambda module, inputs, logits: drafted_logits.append(logits.flatten())
    )
    drafts = drafter.propose(start + length, 32).tokens[0]
    hook.remove()

    item.sample.tokens[length + 1 :] = drafts.numpy()
    outputs = Unroll(head)(build_pack([item], [Span(0, 0, depth)], depth))
    trained_logits = head.lm_head(outputs[range(depth), range(depth)])
    torch.testing.assert_close(torch.stack(drafted_logits), trained_logits, atol=2e-5, rtol=1e-4)


@torch.no_grad()
def test_every_candidate_of_a_tree_has_the_score_of_its_path_in_the_dense_head(tiny_target):
    head, shape, length = random_head(tiny_target()), TreeShape(4, 3, 10), 6
    (item,) = random_features(["." * (length + shape.depth + 1)])
    tokens, start = torch.from_numpy(item.sample.tokens).long(), torch.zeros(1).long()
    drafter = Drafter(head, shape, 1, 32)
    drafter.read(
        slice(1), tokens[None, 1 : length + 1], item.aux[None, :length], start, 32, start + length - 1
    )
    candidates = drafter.propose(start + length, 32)

    def path_of(index):
        parent = int(candidates.parent_list[0, index // shape.topk])
        return [*(path_of(parent) if parent >= 0 else []), int(candidates.tokens[0, index])]

    for index, score in enumerate(candidates.scores[0]):
        path = torch.tensor(path_of(index))
        tokens[length + 1 :][: len(path)] = path
        log_q = dense_logits(head, tokens, item.aux, len(path))[:, length - 1].log_softmax(-1)
        expected = log_q[range(len(path)), torch.searchsorted(head.vocabulary, path)].sum()
        assert float(score) == pytest.approx(float(expected), abs=1e-4)
    # Each step expands the best k of the step before.
    for step, expanded in enumerate(candidates.parent_list[0, 4:].view(-1, 3)):
        level = candidates.scores[0, 3 + 9 * step :][:9]
        assert torch.equal(candidates.scores[0, expanded], level.topk(3).values)


@pytest.mark.parametrize("rows", [1000, 7])
def test_acceptance_from_features_is_the_decoders_round_for_round(tiny_target, rows):
    pair = trained_pair(tiny_target("v3"))
    replies = generate_all(pair.speculative(TreeShape.of(3), 4, prefill_tokens=16), pair.requests())
    teacher = Teacher(pair.target.lm_head.weight, pair.head.vocabulary, torch.float32)
    stored = list(
        stored_drafts(Unroll(pair.head), teacher, pair.features, range(6), 3, PackLimits(1000, rows))
    )
    assert [sample.gains for sample in stored] == [reply.gains for reply in replies]
    assert all(sample.greedy == sample.labels for sample in stored)
    outside = np.isin([answer[1:] for answer in pair.answers], pair.head.vocabulary, invert=True)
    assert [sample.outside for sample in stored] == outside.sum(1).tolist()


@pytest.mark.parametrize("shape", [TreeShape.of(2), TreeShape(4, 3, 12)], ids=str)
def test_replaying_replies_through_the_head_gives_the_decoders_rounds(tiny_target, shape):
    pair = trained_pair(tiny_target("v3"))
    replies = generate_all(pair.speculative(shape, 3), pair.requests())
    assert ReplyReplay(pair.target, pair.head, replies, Sampling()).gains(shape) == [
        reply.gains for reply in replies
    ]


def test_a_target_spread_over_devices_decodes_the_same(tiny_target):
    pair = trained_pair(tiny_target("v3"))
    spread = dataclasses.replace(pair, target=load_target(ModelWeights(str(pair.folder)), devices=[CPU] * 3))
    decoder = spread.speculative(TreeShape(3, 3, 8), 2)
    assert [len(block) for block in decoder.cache.blocks] == [2, 3, 3]
    assert [reply.tokens for reply in generate_all(decoder, pair.requests())] == pair.answers


def test_a_request_may_fill_the_decoder_but_not_exceed_it(tiny_target):
    decoder = PlainDecoder(trained_pair(tiny_target("llama")).target, DecoderSettings(1, max_length=5))
    assert len(generate_all(decoder, [Request([1, 2, 3], 2)])[0].tokens) == 2
    with pytest.raises(UserError, match="has 3 tokens and asks for 3 more, but the decoder holds 5"):
        generate_all(decoder, [Request([1, 2, 3], 3)])


def test_a_row_takes_tokens_up_to_its_stop_token_or_its_limit_and_is_then_idle(tiny_target):
    decoder = PlainDecoder(
        trained_pair(tiny_target("llama")).target, DecoderSettings(3, 20, stop_tokens=(9,))
    )
    decoder.remaining[:] = torch.tensor([10, 2, 10])
    tokens, accepted = torch.tensor([[4, 9, 5], [4, 5, 6], [4, 5, 9]]), torch.tensor([3, 3, 2])
    assert decoder.commit(tokens, accepted).tolist() == [2, 2, 2]
    assert decoder.last.tolist() == [9, 5, 5] and decoder.remaining.tolist() == [0, 0, 8]


def test_acceptance_length_is_all_tokens_over_all_rounds():
    acceptance = Acceptance.of([4, 4, 1], 3) + Acceptance.of([2], 3)
    assert acceptance.length == 2.75
    assert acceptance.by_position == [0.75, 0.5, 0.5]
    assert Acceptance.of([], 3).length is None
