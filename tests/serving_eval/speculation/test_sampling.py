import functools
import itertools
from collections import Counter

import pytest
import torch
from scipy.stats import chisquare
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from eagle3_mla.errors import UserError
from eagle3_mla.model.decoding.plain import DecoderSettings, Request
from eagle3_mla.model.decoding.sampling import Sampling
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.random_heads import random_head
from tests.fixtures.tiny_targets import load_oracle, tiny_model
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

    def verify(self, tokens, positions, sees, context):
        choices, aux = super().verify(tokens, positions, sees, context)
        choices[::6, 0] = tokens[::6, 1]
        return choices, aux


def p_value(folder, decoder_class, shape, sampling, drafted):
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

    head = random_head(folder, 3).requires_grad_(False)  # it cannot draft two of the five tokens
    settings = DecoderSettings(1000, 10, sampling=sampling, prefill_tokens=3000)
    decoder = decoder_class(load_target(str(folder), devices=[CPU]), head, shape, settings)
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
    ],
)
def test_sampled_sequences_follow_the_targets_exact_distribution(folder, shape, sampling, drafted):
    assert p_value(folder, SpeculativeDecoder, shape, sampling, drafted) > 0.001


@pytest.mark.parametrize("drafted", [2, 3])
def test_a_biased_verifier_fails_the_same_test(folder, drafted):
    assert p_value(folder, LenientDecoder, TreeShape(2, 2, 5), Sampling(1.0), drafted) < 1e-6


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
    "settings", [{"temperature": -1}, {"temperature": float("nan")}, {"top_p": 0}, {"top_k": -1}]
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(UserError):
        Sampling(**settings)
