"""Speculation on prompts with images, against transformers and against a dense head."""

import copy
from dataclasses import replace
from typing import get_args

import numpy as np
import pytest
import torch

from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings
from eagle3_mla.model.decoding.sampling import GREEDY
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.heads.config import derive_eagle_config
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.recipe.train import ImageInput
from eagle3_mla.serving_eval.evaluate.reply_replay import ReplyReplay
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.block_heads import random_block_head
from tests.fixtures.random_heads import randomized
from tests.fixtures.traced_rounds import outcome, trace
from tests.fixtures.trained_pair import NEW_TOKENS
from tests.fixtures.vision_pairs import vision_pair
from tests.fixtures.vision_targets import NAMES, vision_target
from tests.references.dense_head import dense_logits

IMAGE_INPUTS = get_args(ImageInput)


def decoder_of(pair, shape, image_input, batch_size=4, **settings):
    settings = DecoderSettings(batch_size, 160, **settings)
    return SpeculativeDecoder(pair.target, pair.head, shape, settings, image_input)


@pytest.mark.parametrize("name", NAMES)
def test_greedy_speculation_equals_transformers_generate(tmp_path_factory, name):
    target = vision_target(tmp_path_factory, name)
    pair = vision_pair(tmp_path_factory, name)
    requests = pair.requests()[2:]
    expected = [
        target.oracle.generate(
            **target.oracle_inputs(request.prompt, request.images),
            max_new_tokens=NEW_TOKENS,
            do_sample=False,
            eos_token_id=None,
        )[0, len(request.prompt) :].tolist()
        for request in requests
    ]
    for image_input, shape in zip(IMAGE_INPUTS, [TreeShape.of(3), TreeShape(4, 3, 12)], strict=True):
        replies = generate_all(decoder_of(pair, shape, image_input, 3, prefill_tokens=21), requests)
        assert [reply.tokens for reply in replies] == expected
        assert len({gain for reply in replies for gain in reply.gains}) > 2, (
            "drafts must be taken and refused"
        )


@pytest.mark.parametrize("prefill_tokens", [9, 512])
@pytest.mark.parametrize("image_input", [*IMAGE_INPUTS, None])
@torch.no_grad()
def test_the_head_reads_an_image_shifted_by_one_like_the_ids(tmp_path_factory, image_input, prefill_tokens):
    """The prompts share a start with an image in it, and the shorter chunks end inside images."""
    pair = vision_pair(tmp_path_factory, "kimi-k2.5")
    decoder = decoder_of(pair, TreeShape.of(1), image_input, prefill_tokens=prefill_tokens)
    requests = pair.requests()[:3]
    decoder.start(0, requests)
    drafted = pair.head.lm_head(decoder.drafter.output)
    for request, item, logits in zip(requests, pair.features, drafted, strict=False):
        tokens = torch.from_numpy(item.sample.tokens).long()
        dense = copy.copy(pair.head)
        if image_input == "vectors":  # as new rows of the embedding
            dense._buffers = dense._buffers | {"embedding": torch.cat([dense.embedding, item.image_vectors])}
            tokens[tokens < 0] = torch.arange(len(pair.head.embedding), len(dense.embedding))
        else:
            tokens[tokens < 0] = pair.target.config.image_token
        expected = dense_logits(dense, tokens, item.aux, 1)[0, len(request.prompt) - 1]
        torch.testing.assert_close(logits, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("image_input", IMAGE_INPUTS)
@pytest.mark.parametrize("kind", ["eagle3", "eagle"])
@torch.no_grad()
def test_the_decoders_drafts_equal_those_of_the_training_pass(tmp_path_factory, kind, image_input):
    pair = vision_pair(tmp_path_factory, "kimi-k2.5")
    if kind == "eagle":
        head = build_head(derive_eagle_config(pair.target.config, 2, False), pair.head.embedding)
        pair = replace(pair, head=randomized(head, torch.Generator().manual_seed(0)))
    depth = 3
    requests = pair.requests()[:4]
    decoder = decoder_of(pair, TreeShape.of(depth), image_input, prefill_tokens=20)
    firsts = decoder.start(0, requests)
    steps = []
    with pair.head.lm_head.register_forward_hook(lambda _, __, logits: steps.append(logits[:, 0])):
        drafts = decoder.drafter.propose(decoder.length, decoder.capacity).tokens.tolist()
    images = ImageInputs(pair.target.config.image_token, (image_input,))
    for request, first, own, drafted in zip(requests, firsts, drafts, torch.stack(steps, 1), strict=True):
        tokens = np.array([*request.prompt, first, *own], np.int32)
        sample = Sample(tokens, np.arange(len(tokens)) >= len(request.prompt), request.images)
        features = list(capture_resident(pair.target, [sample], pair.head.config.aux_layers, 1000))
        outputs = Unroll(pair.head)(build_pack(features, [Span(0, 0, depth)], depth, images))
        torch.testing.assert_close(drafted, pair.head.lm_head(outputs.diagonal().T), atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("image_input", IMAGE_INPUTS)
def test_recorded_rounds_and_a_replay_give_the_decoders_rounds(tmp_path_factory, image_input):
    pair = vision_pair(tmp_path_factory, "kimi-k2.5")
    shape = TreeShape(3, 2, 6)
    replies = generate_all(decoder_of(pair, shape, image_input), pair.requests())
    replay = ReplyReplay(pair.target, pair.head, replies, GREEDY, image_input)
    assert replay.gains(shape) == [reply.gains for reply in replies]
    rounds = CudaGraphRounds(decoder_of(pair, shape, image_input, 1), trace)
    assert outcome(rounds.decoder, pair.requests()[:1], rounds) == [(replies[0].tokens, replies[0].gains)]
    assert rounds.recorder is trace


def test_a_block_head_takes_neither_input(tmp_path_factory):
    pair = vision_pair(tmp_path_factory, "kimi-k2.5")
    pair = replace(pair, head=random_block_head(pair.folder, mask_token_id=250).requires_grad_(False))
    decoder = decoder_of(pair, TreeShape.of(3), "vectors")
    requests = [replace(request, max_new_tokens=4) for request in pair.requests()]
    assert [reply.tokens for reply in generate_all(decoder, requests)] == [a[:4] for a in pair.answers]
    assert decoder.image_input is None
