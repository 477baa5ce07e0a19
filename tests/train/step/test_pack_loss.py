import numpy as np
import pytest
import torch

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.schedule import PackLimits, into_packs, split_among_ranks
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step import chunked_loss as losses
from eagle3_mla.train.step.pack_loss import PackLoss, loss_scales
from eagle3_mla.train.step.step_loss import StepLoss, copied_to
from tests.fixtures.random_heads import random_features, random_head
from tests.references.dense_loss import ALPHA, STEPS, dense_loss

MASKS = ["...xxxxxxx..xxxxx.", "xxxxx", ".x.xx.xxx", "......" + "x" * 40, "...."]


def whole_samples(features):
    return [Span(index, 0, len(item.final)) for index, item in enumerate(features)]


def assert_equals_dense(folder, head, plans, device="cpu", tolerance=2e-4, **changes):
    settings = TrainSettings(**{"ttt_steps": STEPS, "dtype": "float32", **changes})
    lm_head, features = ModelWeights(str(folder)).shared_tensors().lm_head, random_features(MASKS)
    expected, counts = dense_loss(head, lm_head, features, settings)
    expected_grads = torch.autograd.grad(expected, list(head.parameters()))

    step_loss = StepLoss(PackLoss(head, lm_head, settings, torch.device(device)))
    packs = [pack for spans in plans(whole_samples(features)) if (pack := build_pack(features, spans, STEPS))]
    stream = torch.cuda.Stream() if device == "cuda" else None
    scales = loss_scales(np.array(counts), 0.8).to(device)
    loss, sums = step_loss(copied_to(torch.device(device), packs, stream), scales, ALPHA.to(device))
    loss.backward()
    assert sums[-1].tolist() == counts
    assert loss.item() == pytest.approx(expected.item(), rel=tolerance)
    for (name, weight), wanted in zip(head.named_parameters(), expected_grads, strict=True):
        assert (weight.grad.cpu() - wanted).norm() <= tolerance * wanted.norm(), name


def one_pack(spans):
    return [spans]


@pytest.mark.parametrize("attention", ["torch", "matmul"])
@pytest.mark.parametrize(("family", "switches"), [("v3", True), ("v3-plain", False)])
def test_packed_loss_and_gradients_equal_a_dense_unpacked_reference(tiny_target, attention, family, switches):
    head = random_head(tiny_target(family), fc_norm=switches, norm_output=switches)
    assert_equals_dense(tiny_target(family), head, one_pack, attention=attention)


@pytest.mark.parametrize("loss", ["kl", "lk_likelihood", "lk_hybrid"])
@pytest.mark.parametrize(
    ("outside", "vocabulary"), [("renormalize", 100), ("drop", 100), ("weight", 100), ("drop", None)]
)
def test_each_loss_follows_its_definition_across_chunks(tiny_target, monkeypatch, loss, outside, vocabulary):
    monkeypatch.setitem(losses.CHUNK_LOGITS, "cpu", 1)
    head = random_head(tiny_target(), vocabulary)
    assert_equals_dense(tiny_target(), head, one_pack, loss=loss, outside_vocabulary=outside)


@pytest.mark.parametrize(("ranks", "rows"), [(1, 1), (1, 7), (3, 10), (70, 100)])
def test_cutting_a_step_among_ranks_and_packs_changes_nothing(tiny_target, ranks, rows):
    def plans(spans):
        lengths, limits = list(map(len, MASKS)), PackLimits(30, rows)
        return [
            plan
            for share in split_among_ranks(spans, ranks)
            for plan in list(into_packs(share, lengths, limits)) or [[]]
        ]

    assert_equals_dense(tiny_target(), random_head(tiny_target()), plans)


def test_recomputation_changes_nothing(tiny_target, monkeypatch):
    monkeypatch.setattr("eagle3_mla.model.ttt.unroll.RECOMPUTED_TOKENS", 16)
    assert_equals_dense(tiny_target(), random_head(tiny_target()), one_pack, recompute=True)


@pytest.mark.parametrize("recompute", [False, True])
def test_bfloat16_stays_near_the_float32_reference(tiny_target, recompute):
    head = random_head(tiny_target())
    assert_equals_dense(tiny_target(), head, one_pack, tolerance=0.06, dtype="bfloat16", recompute=recompute)
    assert {weight.grad.dtype for weight in head.parameters()} == {torch.float32}


@pytest.mark.slow
def test_compilation_changes_nothing(tiny_target):
    assert_equals_dense(tiny_target(), random_head(tiny_target()), one_pack, compile=True, loss="lk_hybrid")


@pytest.mark.gpu
@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.06)])
@pytest.mark.parametrize("attention", ["auto", "torch"])
def test_the_gpu_equals_the_dense_reference(tiny_target, capsys, attention, dtype, tolerance):
    head = random_head(tiny_target())
    assert_equals_dense(tiny_target(), head, one_pack, "cuda", tolerance, dtype=dtype, attention=attention)
    assert "takes over" not in capsys.readouterr().err


@torch.no_grad()
def test_packing_leaks_nothing_between_conversations(tiny_target):
    lm_head = ModelWeights(str(tiny_target())).shared_tensors().lm_head
    pack_loss = PackLoss(
        random_head(tiny_target()), lm_head, TrainSettings(dtype="float32"), torch.device("cpu")
    )
    middle = random_features(["..xxxxxx"])
    results = []
    for seed in (1, 2):
        before, after = random_features(["..xxxxx", "xxxxx"], seed=seed)
        features = [before, *middle, after]
        pack = build_pack(features, whole_samples(features), STEPS)
        results.append(pack_loss.drafting_pass(pack) * pack.weights[..., None])
    assert torch.equal(results[0][:, 4:9], results[1][:, 4:9])
    assert not torch.equal(results[0][:, :4], results[1][:, :4])
