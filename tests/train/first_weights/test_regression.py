import pytest
import torch

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.model.heads.config import derive_head_config
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.unroll import Unroll
from eagle3_mla.train.first_weights.regression import fit_start
from tests.fixtures.fits import assert_same_fit
from tests.fixtures.random_heads import random_features

TOKENS = 12  # few enough for the latent to tell them apart


def linear_world(seed):
    """A pack whose labels are a fixed linear function of the aux states, plus one vector for each token."""
    features = random_features(["." + "x" * 12] * 120, seed=seed)
    for item in features:
        item.sample.tokens[:] %= TOKENS
    pack = build_pack(features, [Span(index, 0, 11) for index in range(len(features))], 1)
    generator = torch.Generator().manual_seed(0)
    from_aux, by_token = (
        torch.randn(96, 32, generator=generator) / 10,
        torch.randn(TOKENS, 32, generator=generator),
    )
    pack.final[:] = (
        pack.aux[pack.rows] @ from_aux + (by_token - by_token.mean(0))[pack.next_tokens[pack.rows]]
    )
    return pack


def fitted(folder, packs, fc_norm=True, norm=1.0, embedding_mean=0.0):
    target = ModelWeights(str(folder))
    embedding = target.shared_tensors().embedding
    embedding = embedding + embedding_mean * embedding.std()
    head = build_head(derive_head_config(target.config, fc_norm=fc_norm), embedding)
    head.initialize(torch.Generator().manual_seed(0))
    head.norm.weight.data.mul_(norm)
    counts = (torch.arange(head.config.vocab_size) < TOKENS).long()
    fit_start(head, counts, packs, torch.device("cpu"), lambda sums: sums, torch.Generator().manual_seed(0))
    return head


@pytest.mark.parametrize("fc_norm", [True, False])
@torch.no_grad()
def test_before_any_step_the_head_predicts_from_both_the_state_and_the_token(tiny_target, fc_norm):
    head, unseen = fitted(tiny_target(), [linear_world(1)], fc_norm), linear_world(2)
    predicted = Unroll(head)(unseen)[0]
    assert torch.cosine_similarity(predicted, unseen.final).mean() > 0.9  # either alone gives about 0.7


@pytest.mark.parametrize("fc_norm", [True, False])
@torch.no_grad()
def test_uneven_aux_states_an_uneven_final_norm_and_embeddings_with_a_mean_do_no_harm(tiny_target, fc_norm):
    seen, unseen, norm = linear_world(1), linear_world(2), torch.logspace(-0.5, 0.5, 32)
    for pack in (seen, unseen):
        pack.aux.mul_(torch.tensor([1, 30, 1000]).repeat_interleave(32))
        pack.final.mul_(norm)
    head = fitted(tiny_target(), [seen], fc_norm, norm, embedding_mean=2)
    assert torch.cosine_similarity(Unroll(head)(unseen)[0], unseen.final).mean() > 0.9


@torch.no_grad()
def test_a_head_that_can_predict_little_is_no_more_confident_than_that(tiny_target):
    pack = linear_world(1)
    noise = torch.randn(pack.final.shape, generator=torch.Generator().manual_seed(0))
    pack.final[:] = 0.6 * pack.final / pack.final.std() + 0.8 * noise
    predicted = Unroll(fitted(tiny_target(), [pack]))(pack)[0]
    best_scale = (predicted * pack.final).sum() / predicted.square().sum()
    assert best_scale.item() == pytest.approx(1, abs=0.1)


def test_the_tokens_code_has_no_mean_even_if_the_embeddings_do(tiny_target):
    """A common part would make every row's key match every query."""
    head = fitted(tiny_target(), [linear_world(1)], embedding_mean=2)
    to_code = head.layer().self_attn.kv_a_proj_with_mqa.weight[: head.config.attention.kv_lora_rank, :32]
    codes = torch.rms_norm(head.embedding[:TOKENS].float(), [32], eps=head.config.rms_norm_eps) @ to_code.T
    assert codes.mean(0).norm() < 1e-4 * codes.norm()


def test_a_label_that_is_not_finite_is_left_out_of_the_fit(tiny_target):
    broken, without = linear_world(1), linear_world(1)
    broken.final[5], without.weights[0, 5] = torch.nan, 0
    assert_same_fit(*(fitted(tiny_target(), [pack]).state_dict() for pack in (broken, without)))
