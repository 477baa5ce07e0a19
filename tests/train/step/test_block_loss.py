"""A block head's packed loss and gradients against one block at a time, straight from the definitions."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.schedule import PackLimits, into_packs, split_among_ranks
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.model.blocks import attention
from eagle3_mla.model.kernels.choice.chooser import use_kernels
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.ttt.teacher import Teacher
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step import chunked_loss
from eagle3_mla.train.step.pack_loss import PackLoss, loss_scales
from eagle3_mla.train.step.sampled_vocabulary import VocabularySample
from eagle3_mla.train.step.step_loss import StepLoss, copied_to
from tests.fixtures.block_heads import DRAFTS, VARIANTS, random_block_head
from tests.fixtures.kernel_comparison import DEVICE
from tests.fixtures.random_heads import random_features
from tests.references.dense_block import DenseBlock

ALPHA = torch.tensor([0.5, 0.3, 0.2, 0.1])
FEATURES = random_features(["...xxxxxxx..xxxxx.", "xxxxx", ".x.xx.xxx", "......" + "x" * 14, "...."])


def row_loss(dense, loss, output, previous, token, p, step):
    logits = dense.logits(output, previous)
    q = logits.softmax(-1)
    kl, distance, mix = (p * (p / q).log()).sum(), (p - q).abs().sum(), torch.exp(-3 * ALPHA[step])
    total = {
        "kl": kl,
        "lk_likelihood": -(1 - distance / 2).log(),
        "lk_hybrid": mix * kl + (1 - mix) * distance / 2,
        "ce_l1": -0.1 * q[token].log() + 0.9 * distance,
    }[loss]
    if dense.config.get("enable_confidence_head"):
        total = total + F.binary_cross_entropy(dense.confidence(output, previous), 1 - distance.detach() / 2)
    if top_k := dense.config.get("selector_top_k"):
        ids = logits.topk(top_k).indices.tolist()
        ids = ids if token in ids else [*ids[:-1], token]
        total = total - dense.selector_scores(output, previous, ids).log_softmax(-1)[ids.index(token)]
    return total


@functools.cache
def dense_result(folder, variant, loss, stride):
    """The loss, its gradients, and the labels at each step. Sample n has its anchors in phase n."""
    head, lm_head = random_block_head(folder, variant), ModelWeights(str(folder)).shared_tensors().lm_head
    dense, total, counts = DenseBlock(head), 0, np.zeros(DRAFTS)
    for number, item in enumerate(FEATURES):
        tokens, mask = item.sample.tokens.tolist(), item.sample.mask
        final = dict(zip(item.sample.label_positions.tolist(), item.final, strict=True))
        for anchor in list(final)[number % stride :: stride]:
            for step, output in enumerate(dense.outputs(item.aux[:anchor], tokens[anchor], DRAFTS)):
                at = anchor + step
                if at + 1 < len(mask) and mask[anchor : at + 2].all():
                    p = (lm_head @ final[at]).softmax(-1)
                    total = total + 0.8**step * row_loss(
                        dense, loss, output, tokens[at], tokens[at + 1], p, step
                    )
                    counts[step] += 1
    total = total / (0.8 ** np.arange(DRAFTS) @ counts)
    return total.item(), torch.autograd.grad(total, trained(head).values()), counts


def trained(head):
    return {name: weight for name, weight in head.named_parameters() if weight.requires_grad}


def assert_equals_dense(
    folder,
    variant,
    stride=3,
    plans=lambda spans: [spans],
    tolerance=2e-4,
    device="cpu",
    sample=None,
    **changes,
):
    settings, device = TrainSettings(**{"dtype": "float32", **changes}), torch.device(device)
    expected, expected_grads, counts = dense_result(folder, variant, settings.loss, stride)
    head, lm_head = random_block_head(folder, variant), ModelWeights(str(folder)).shared_tensors().lm_head
    spans = [Span(n, 0, len(item.final), 1.0, stride, n % stride) for n, item in enumerate(FEATURES)]
    packs = [pack for plan in plans(spans) if (pack := build_pack(FEATURES, plan, DRAFTS))]
    scales = loss_scales(counts, 0.8, one_mean=True).to(device)
    step_loss = StepLoss(PackLoss(head, lm_head, settings, device))
    loss, sums = step_loss(copied_to(device, packs, None), scales, ALPHA.to(device), sample)
    loss.backward()
    assert sums[-1].tolist() == counts.tolist()
    assert [loss.item(), (sums[0] @ scales).item()] == pytest.approx([expected] * 2, rel=tolerance)
    for (name, weight), wanted in zip(trained(head).items(), expected_grads, strict=True):
        assert (weight.grad.cpu() - wanted).norm() < tolerance * wanted.norm(), name


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_variant_across_tiles_and_chunks(tiny_target, monkeypatch, variant):
    monkeypatch.setattr(attention, "TILE", (5, 4))
    monkeypatch.setitem(chunked_loss.CHUNK_LOGITS, "cpu", 1)
    assert_equals_dense(tiny_target(), variant)


@pytest.mark.parametrize("loss", ["lk_likelihood", "lk_hybrid", "ce_l1"])
def test_each_loss(tiny_target, loss):
    assert_equals_dense(tiny_target("v3-plain"), "dspark", loss=loss)


@pytest.mark.parametrize(
    ("stride", "ranks", "rows"), [(1, 1, 100), (1, 3, 2), (3, 1, 1), (3, 40, 100), (6, 2, 5)]
)
def test_cutting_a_step_among_ranks_and_packs_changes_nothing(tiny_target, stride, ranks, rows):
    def plans(spans):
        lengths = [len(item.aux) for item in FEATURES]
        return [
            plan
            for share in split_among_ranks(spans, ranks)
            for plan in into_packs(share, lengths, PackLimits(30, rows))
        ]

    assert_equals_dense(tiny_target(), "dspark", stride, plans)


@pytest.mark.parametrize("variant", ["dspark", "dflash2"])
def test_recomputation_changes_nothing_and_bfloat16_little(tiny_target, variant):
    assert_equals_dense(tiny_target(), variant, recompute=True)
    assert_equals_dense(
        tiny_target(), variant, tolerance=0.25, dtype="bfloat16"
    )  # rounding changes the top k


@pytest.mark.parametrize("variant", ["dspark", "dflash2"])
def test_a_sampled_vocabulary_that_holds_every_token_changes_nothing(tiny_target, variant):
    assert_equals_dense(tiny_target(), variant, sample=VocabularySample(torch.arange(272), torch.zeros(272)))


def test_in_a_sampled_vocabulary_the_texts_token_and_the_candidates_keep_their_ids():
    generator = torch.Generator().manual_seed(0)
    rows, table, outputs, codes, final = (
        torch.randn(size, generator=generator) for size in ((50, 8), (50, 3), (2, 6, 8), (6, 3), (6, 8))
    )
    sample, tokens = (
        VocabularySample(torch.arange(1, 50, 2), torch.zeros(25)),
        torch.tensor([1, 49, 7, 7, 3, 21]),
    )
    wanted = chunked_loss.LossTargets(final, torch.ones(2, 6), torch.ones(2), tokens)  # cross-entropy alone
    objective, teacher = (
        chunked_loss.Objective("ce_l1", top_k=4),
        Teacher(rows, torch.arange(50), torch.float32),
    )
    found = chunked_loss.row_losses(objective, teacher, outputs, rows, wanted, sample, (codes, table))
    logits = outputs @ rows.T + codes @ table.T
    torch.testing.assert_close(found.values[0], logits[..., 1::2].logsumexp(-1) - logits[:, range(6), tokens])
    torch.testing.assert_close(found.top_logits, logits.gather(-1, found.top_ids))
    assert (found.top_ids == tokens[:, None]).sum(-1).eq(1).all()


@pytest.mark.kernels
@pytest.mark.parametrize(("variant", "loss"), [("dspark", "ce_l1"), ("dflash2-window", "kl")])
def test_our_kernels(tiny_target, variant, loss):
    pytest.importorskip("triton")
    with use_kernels("triton"):
        assert_equals_dense(tiny_target(), variant, device=DEVICE, loss=loss, tolerance=1e-3)
