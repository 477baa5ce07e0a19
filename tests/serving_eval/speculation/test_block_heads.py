"""Decoding with DSpark and DFlash2 heads."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from eagle3_mla.data.batches.offline_acceptance import stored_drafts
from eagle3_mla.data.batches.schedule import PackLimits
from eagle3_mla.errors import UserError
from eagle3_mla.model.blocks.block_pass import BlockPass
from eagle3_mla.model.decoding.plain import Request
from eagle3_mla.model.decoding.sampling import GREEDY, Sampling
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.serving_eval.evaluate.reply_replay import ReplyReplay
from eagle3_mla.serving_eval.speculation.drafters import drafter_for, shape_for
from eagle3_mla.serving_eval.speculation.tree import most_confident
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.block_heads import DRAFTS, VARIANTS, random_block_head, trained_block_pair
from tests.fixtures.random_heads import random_features, random_head
from tests.fixtures.trained_pair import NEW_TOKENS
from tests.references.dense_block import DenseBlock


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.parametrize("depth", [1, DRAFTS, 6])
@torch.no_grad()
def test_the_drafts_are_those_of_the_dense_head(tiny_target, variant, depth):
    head, lengths = random_block_head(tiny_target(), variant), torch.tensor([11, 2])
    items, dense = random_features(["." * 12] * 2), DenseBlock(head)
    confident = variant in ("dspark", "dspark-bonus")
    drafter = drafter_for(head, TreeShape.of(depth, verified=0.5 if confident else None), 2, 32)
    tokens = torch.stack([torch.from_numpy(item.sample.tokens).long() for item in items])
    aux = torch.stack([item.aux[:11] for item in items])
    drafter.read(slice(2), tokens[:, 1:], aux, 0 * lengths, 32, lengths - 1)
    found = drafter.propose(lengths, 32)
    for row, length in enumerate(lengths):
        previous, confidence = tokens[row, length], 1
        for step, output in enumerate(dense.outputs(aux[row, :length], previous, depth)):
            if confident:
                confidence = confidence * dense.confidence(output, previous)
                torch.testing.assert_close(found.scores[row, step].exp(), confidence)
            ids = dense.logits(output, previous).topk(dense.config.get("selector_top_k", 1)).indices
            previous = ids[dense.selector_scores(output, previous, ids).argmax() if len(ids) > 1 else 0]
            assert found.tokens[row, step] == previous


@settings(max_examples=15, derandomize=True, deadline=None, database=None)
@given(
    variant=st.sampled_from(["dspark", "dflash2-window"]),
    depth=st.integers(1, 6),
    verified=st.sampled_from([None, 0.1, 0.4, 0.9]),
    batch_size=st.integers(1, 6),
    prefill_tokens=st.integers(6, 64),
    limits=st.lists(st.integers(1, NEW_TOKENS), min_size=6, max_size=6),
    stop_places=st.lists(st.tuples(st.integers(0, 5), st.integers(0, NEW_TOKENS - 1)), max_size=3),
)
def test_greedy_output_is_plain_decodings_for_every_shape_batch_and_stop(
    tiny_target, variant, depth, verified, batch_size, prefill_tokens, limits, stop_places
):
    pair = trained_block_pair(tiny_target(), variant)
    stops = tuple(pair.answers[row][place] for row, place in stop_places)
    shape = TreeShape.of(depth, verified=verified * depth if verified and variant == "dspark" else None)
    decoder = pair.speculative(shape, batch_size, stop_tokens=stops, prefill_tokens=prefill_tokens)
    replies = generate_all(decoder, map(Request, pair.prompts, limits))
    for reply, answer, limit in zip(replies, pair.answers, limits, strict=True):
        end = min([limit, *(place + 1 for place, token in enumerate(answer) if token in stops)])
        assert reply.tokens == answer[:end]


@pytest.mark.parametrize("family", ["v3", "llama", "glm-5"])
@pytest.mark.parametrize("sampling", [GREEDY, Sampling(0.05)], ids=["greedy", "sampled"])
def test_the_target_reads_only_the_verified_tokens_and_answers_the_same(tiny_target, family, sampling):
    pair, sizes = trained_block_pair(tiny_target(family)), []
    decoder = pair.speculative(TreeShape.of(DRAFTS, verified=1.5), 6, sampling=sampling)
    with pair.target.layers[0].mlp.down_proj.register_forward_pre_hook(
        lambda _, x: sizes.append(x[0].shape[:2])
    ):
        replies = generate_all(decoder, pair.requests())
    plain = generate_all(pair.plain(6, sampling=sampling), pair.requests())
    assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
    assert sizes.count((1, 6 + 9)) > 3 and (6, DRAFTS + 1) not in sizes
    assert max(gain for reply in replies for gain in reply.gains) > 3, (
        "a confident row gets more than its share"
    )


def test_the_most_confident_drafts_are_a_beginning_of_each_busy_chain():
    scores = torch.tensor([[0.0, 0, 0], [-1, -5, -6], [0, 0, 0], [-2, -2, -2], [torch.nan] * 3])
    kept = most_confident(scores, torch.tensor([True, True, False, True, True]), 6).computed
    assert kept.int().tolist() == [[1, 1, 1, 1], [1, 1, 0, 0], [1, 0, 0, 0], [1, 1, 1, 0], [1, 0, 0, 0]]


@pytest.mark.parametrize("variant", ["dspark", "dflash2-window"])
@pytest.mark.parametrize("depth", [2, DRAFTS])
def test_stored_features_and_a_replay_give_the_decoders_rounds(tiny_target, variant, depth):
    pair, shape = trained_block_pair(tiny_target(), variant), TreeShape.of(depth)
    replies = generate_all(pair.speculative(shape, 3), pair.requests())
    gains = [reply.gains for reply in replies]
    assert len({gain for reply in gains for gain in reply}) > 2, "drafts must be taken and refused"
    teacher = Teacher(pair.target.lm_head.weight, pair.head.vocabulary, torch.float32)
    stored = stored_drafts(BlockPass(pair.head), teacher, pair.features, range(6), depth, PackLimits(1000, 9))
    assert [sample.gains for sample in stored] == gains
    assert ReplyReplay(pair.target, pair.head, replies, GREEDY).gains(shape) == gains


def test_a_replay_verifies_the_drafts_that_the_decoder_does(tiny_target):
    pair, shape = trained_block_pair(tiny_target()), TreeShape.of(DRAFTS, verified=1)
    replies = generate_all(pair.speculative(shape, 6), pair.requests())
    replay = ReplyReplay(pair.target, pair.head, replies, GREEDY)
    assert replay.gains(shape) == [reply.gains for reply in replies] != replay.gains(TreeShape.of(DRAFTS))


def test_the_default_depth_and_the_shapes_that_are_refused(tiny_target):
    dspark, dflash2 = (random_block_head(tiny_target(), kind).config for kind in ("dspark", "dflash2"))
    eagle3 = random_head(tiny_target()).config
    assert [shape_for(heads).depth for heads in ([eagle3], [dflash2], [eagle3, dspark])] == [
        3,
        DRAFTS,
        DRAFTS,
    ]
    with pytest.raises(UserError, match="a dspark head drafts only chains"):
        shape_for([eagle3, dspark], topk=2)
    with pytest.raises(UserError, match="confidence head, which this dflash2 head lacks"):
        shape_for([dspark, dflash2], verified=1)
    with pytest.raises(UserError, match="between 0 and --depth 4"):
        shape_for([dspark], verified=4)
