"""`e2e_tv` against its definition under autograd."""

from dataclasses import replace

import pytest
import torch

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.schedule import PackLimits, into_packs
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.model.draft_methods import drafting_pass
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step import chunked_loss
from eagle3_mla.train.step.pack_loss import PackLoss, scales_of
from eagle3_mla.train.step.step_loss import StepLoss
from tests.fixtures.block_heads import random_block_head
from tests.fixtures.random_heads import random_features, random_head

STEPS = 3
MASKS = ["...xxxxxxx..xxxxx.", "xxxxx", ".x.xx.xxx", "......" + "x" * 40]


def by_definition(head, lm_head, features, steps):
    """1 - (1/K) sum_j alpha_1 ... alpha_j, each term a mean over the chains that reach it; and those."""
    products = [[] for _ in range(steps)]
    for index, item in enumerate(features):
        pack, positions = (
            build_pack(features, [Span(index, 0, len(item.final))], steps),
            item.sample.label_positions,
        )
        outputs, previous = drafting_pass(head, attention="matmul")(pack), pack.next_tokens[pack.rows]
        q = torch.stack([head.draft_logits(head.lm_head(step), step, previous) for step in outputs])
        q = (q if head.config.kind != "dflash2" else head.lm_head(outputs)).softmax(-1)
        alpha = torch.minimum((item.final @ lm_head.T).softmax(-1)[:, head.vocabulary], q).sum(-1)
        for first in range(len(positions)):
            product = 1
            for step in range(min(steps, len(positions) - first)):
                if positions[first + step] == positions[first] + step:
                    products[step].append(product := product * alpha[step, first + step])
    return 1 - sum(torch.stack(terms).mean() for terms in products) / steps, list(map(len, products))


@pytest.mark.parametrize("rows", [1000, 5])
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_loss_and_gradients_whatever_the_packs_and_chunks(tiny_target, monkeypatch, kind, rows):
    monkeypatch.setitem(chunked_loss.CHUNK_LOGITS, "cpu", 1)
    head = random_head(tiny_target()) if kind == "eagle3" else random_block_head(tiny_target())
    monkeypatch.setattr(head, "confidence", lambda *_: None, raising=False)
    lm_head = ModelWeights(str(tiny_target())).shared_tensors().lm_head
    settings = TrainSettings(ttt_steps=STEPS, dtype="float32", loss="e2e_tv")
    pack_loss = PackLoss(head, lm_head, settings, torch.device("cpu"))
    features, steps = random_features(MASKS, aux_layers=len(head.config.aux_layers)), pack_loss.steps
    weights = {name: weight for name, weight in head.named_parameters() if weight.requires_grad}
    expected, counts = by_definition(head, lm_head, features, steps)
    wanted = torch.autograd.grad(expected, list(weights.values()), materialize_grads=True)

    spans = [
        replace(Span(index, 0, len(item.final)), whole_chains=True) for index, item in enumerate(features)
    ]
    packs = [build_pack(features, plan, steps) for plan in into_packs(spans, [1] * 4, PackLimits(9, rows))]
    scales = scales_of(torch.tensor(counts).numpy(), settings.loss, settings.step_decay, head.config)
    loss, sums = StepLoss(pack_loss)(packs, scales, torch.zeros(steps))
    loss.backward()
    assert sums[-1].tolist() == counts
    assert loss.item() == pytest.approx(expected.item(), rel=1e-5)
    for (name, weight), gradient in zip(weights.items(), wanted, strict=True):
        assert (weight.grad - gradient).norm() <= 5e-4 * gradient.norm(), name
