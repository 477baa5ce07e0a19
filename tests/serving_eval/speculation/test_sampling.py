import functools
import itertools
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from benchmarks.tiny_targets import load_oracle, tiny_model
from eagle3_mla.acceptance import Acceptance
from eagle3_mla.data.batches.offline_acceptance import stored_drafts
from eagle3_mla.data.capture.backends.resident import capture_resident
from eagle3_mla.data.stores.tokens import Sample
from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import DecoderSettings, PlainDecoder, Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.serving_eval.evaluate.reply_replay import ReplyReplay
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from eagle3_mla.serving_eval.speculation.rejection import SampledChain
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.block_heads import random_block_head
from tests.fixtures.random_heads import random_head
from tests.fixtures.trained_pair import CPU, trained_pair

VOCABULARY, PROMPT, DRAWS = 5, [1, 4, 2], 3000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("five-tokens")
    tiny_model(
        "llama",
        vocab_size=VOCABULARY,
        num_hidden_layers=4,
        eos_token_id=None,
        tie_word_embeddings=False,
        initializer_range=0.15,
    ).save_pretrained(folder)
    return folder


class LenientDecoder(SpeculativeDecoder):
    """A biased verifier: in some rounds it takes the first draft whatever the target chose."""

    def verify(self, tokens, positions, *others):
        choices, aux = super().verify(tokens, positions, *others)
        choices[::6, 0] = tokens[::6, 1]
        return choices, aux


def p_value(folder, decoder_class, shape, sampling, drafted, head=None):
    """Of the `drafted` tokens after the prefill's, against transformers' exact distribution of them."""
    oracle = load_oracle(folder)
    warpers = [
        TemperatureLogitsWarper(sampling.temperature),
        TopKLogitsWarper(sampling.top_k or VOCABULARY),
        TopPLogitsWarper(sampling.top_p),
    ]
    replies = torch.tensor(list(itertools.product(range(VOCABULARY), repeat=1 + drafted)))
    with torch.no_grad():
        logits = oracle(torch.cat([torch.tensor(PROMPT).expand(len(replies), -1), replies], 1)).logits
    logits = logits[:, len(PROMPT) - 1 : -1].flatten(0, 1)
    warped = functools.reduce(lambda scores, warper: warper(None, scores), warpers, logits)
    each = warped.double().softmax(-1).gather(1, replies.view(-1, 1)).view(replies.shape)
    expected = DRAWS * each.prod(1).view(VOCABULARY, -1).sum(0)

    head = (head or random_head(folder, 3)).requires_grad_(False)  # which cannot draft two of the five tokens
    settings = DecoderSettings(1000, 10, sampling=sampling, prefill_tokens=3000)
    decoder = decoder_class(load_target(ModelWeights(str(folder)), devices=[CPU]), head, shape, settings)
    found = generate_all(decoder, [Request(PROMPT, 1 + drafted, stream) for stream in range(DRAWS)])
    assert 0.02 < sum(reply.gains[0] > 1 for reply in found) / DRAWS < 0.98, (
        "drafts must be taken and refused"
    )
    counts = Counter(tuple(reply.tokens[1:]) for reply in found)
    observed = torch.tensor(
        [counts[tail] for tail in itertools.product(range(VOCABULARY), repeat=drafted)]
    ).double()
    if observed[expected == 0].any():
        return 0.0
    rare = expected < 5  # pooled with the rarest of the others, as the test needs
    rare[expected.masked_fill(rare, DRAWS).argmin()] = True
    return chisquare(*([*values[~rare], values[rare].sum()] for values in (observed, expected))).pvalue


@pytest.mark.parametrize(
    ("shape", "sampling", "drafted"),
    [
        (TreeShape.of(2), Sampling(1.0), 2),
        (TreeShape.of(3), Sampling(0.7, top_p=0.85, seed=1), 3),
        (TreeShape(2, 2, 5), Sampling(1.3, top_k=4, seed=2), 3),
        (TreeShape(3, 2, 7), Sampling(1.0, top_p=0.9, top_k=4, seed=3), 2),
        (TreeShape.of(2), Sampling(1.0, seed=4, sample_drafts=True), 3),
        (TreeShape.of(3), Sampling(0.7, top_p=0.85, top_k=4, seed=5, sample_drafts=True), 3),
    ],
)
def test_sampled_sequences_follow_the_targets_exact_distribution(folder, shape, sampling, drafted):
    assert p_value(folder, SpeculativeDecoder, shape, sampling, drafted) > 0.001


@pytest.mark.parametrize(("variant", "verified"), [("dspark", 1.3), ("dflash2", None)])
def test_so_do_those_with_a_block_heads_sampled_drafts(folder, variant, verified):
    head = random_block_head(folder, variant, aux_layers=(2, 3), mask_token_id=0, top_k=3)
    shape, sampling = TreeShape.of(3, verified=verified), Sampling(1.0, seed=6, sample_drafts=True)
    assert p_value(folder, SpeculativeDecoder, shape, sampling, 3, head) > 0.001


@pytest.mark.parametrize("drafted", [2, 3])
def test_a_biased_verifier_fails_the_same_test(folder, drafted):
    assert p_value(folder, LenientDecoder, TreeShape(2, 2, 5), Sampling(1.0), drafted) < 1e-6


def test_drawing_from_the_target_in_place_of_the_residual_fails_the_same_test(folder, monkeypatch):
    choices = SampledChain.choices

    def without_residual(chain, logits, drafts):
        kept, own = choices(chain, logits, drafts), chain.sampling.choose(logits, chain.for_target)
        return torch.cat([drafts.where(kept[:, :-1] == drafts, own[:, :-1]), own[:, -1:]], 1)

    monkeypatch.setattr(SampledChain, "choices", without_residual)
    assert p_value(folder, SpeculativeDecoder, TreeShape.of(2), Sampling(1.0, sample_drafts=True), 2) < 1e-6


@pytest.mark.parametrize("sample_drafts", [False, True])
def test_features_and_replayed_replies_give_the_acceptance_that_decoding_has(folder, sample_drafts):
    """With one draft a round, the expectation from the target's own sampled text is unbiased."""
    target, head = (
        load_target(ModelWeights(str(folder)), devices=[CPU]),
        random_head(folder, 3).requires_grad_(False),
    )
    sampling, shape = Sampling(0.8, top_p=0.9, sample_drafts=sample_drafts), TreeShape.of(1)
    settings, requests = (
        DecoderSettings(100, 50, sampling=sampling),
        [Request(PROMPT, 40, n) for n in range(100)],
    )

    def length(gains):
        return sum(map(sum, gains)) / sum(map(len, gains))

    def decoded(shape):
        return length(
            [r.gains for r in generate_all(SpeculativeDecoder(target, head, shape, settings), requests)]
        )

    replies = generate_all(PlainDecoder(target, settings), requests)
    replayed = ReplyReplay(target, head, replies, sampling).gains(TreeShape.of(3))
    assert length(replayed) == pytest.approx(decoded(TreeShape.of(3)), abs=0.06)

    samples = [Sample(np.array(PROMPT + reply.tokens, np.int32), np.arange(43) >= 3) for reply in replies]
    features = list(capture_resident(target, samples, head.config.aux_layers, 5000))
    teacher = Teacher(target.lm_head.weight, head.vocabulary, torch.float32)
    stored = stored_drafts(Unroll(head), teacher, features, range(100), 1, sampling=sampling)
    expected = Acceptance(tuple(sum(one.rounds(1).sum(0) for one in stored)))
    assert 1.1 < expected.length == pytest.approx(decoded(shape), abs=0.03)


def test_a_seed_gives_the_same_reply_with_and_without_a_head_at_any_batch_size(tiny_target):
    pair = trained_pair(tiny_target("v3"))

    def tokens(decoder):
        return [reply.tokens for reply in generate_all(decoder, pair.requests())]

    sampling = Sampling(0.2, top_p=0.9, seed=5)
    plain = tokens(pair.plain(6, sampling=sampling))
    assert tokens(pair.speculative(TreeShape(3, 3, 9), 4, sampling=sampling)) == plain
    assert tokens(pair.plain(6, sampling=Sampling(0.2, top_p=0.9, seed=6))) != plain


def test_the_ends_of_the_noise_never_choose_an_impossible_token():
    logits = torch.tensor([-torch.inf, 0, 0, -torch.inf]).expand(2, -1)
    assert Sampling(1.0).choose(logits, torch.tensor([0, 1 - 2**-24])).tolist() == [2, 1]


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"top_p": 0},
        {"top_k": -1},
        {"sample_drafts": True},
    ],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(UserError):
        Sampling(**settings)
