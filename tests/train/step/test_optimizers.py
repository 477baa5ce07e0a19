import copy

import pytest
import torch

from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step.optimizers import build_optimizer, learning_rate_factor
from tests.fixtures.random_heads import random_head


@pytest.mark.parametrize("name", ["muon", "adamw"])
def test_updates_equal_pytorchs_own_optimizers(tiny_target, name):
    head = random_head(tiny_target())
    start, twin = copy.deepcopy(head), copy.deepcopy(head)
    ours = build_optimizer(
        head, TrainSettings(optimizer=name, learning_rate=0.01, weight_decay=0.1), torch.float32
    )
    matrices = [w for key, w in twin.named_parameters() if w.ndim == 2 and key != "lm_head.weight"]
    vectors = {"params": [w for w in twin.parameters() if w.ndim == 1], "weight_decay": 0}
    adamw = {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.1}
    theirs = [
        torch.optim.AdamW([vectors, {"params": [twin.lm_head.weight]}], **adamw),
        torch.optim.Muon(matrices, 0.01, 0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
        if name == "muon"
        else torch.optim.AdamW(matrices, **adamw),
    ]
    generator = torch.Generator().manual_seed(0)
    for _ in range(3):
        for weight, other in zip(head.parameters(), twin.parameters(), strict=True):
            weight.grad = torch.randn(weight.shape, generator=generator)
            other.grad = weight.grad.clone()
        for optimizer in (ours, *theirs):
            optimizer.step()
    for found, wanted, first in zip(head.parameters(), twin.parameters(), start.parameters(), strict=True):
        assert (found - wanted).norm() < 0.05 * (wanted - first).norm()  # theirs works in bfloat16


def test_the_learning_rate_rises_holds_and_falls_without_reaching_zero():
    settings = TrainSettings(warmup=0.1, cooldown=0.3)
    factors = [learning_rate_factor(step, 10, settings) for step in range(10)]
    assert factors == pytest.approx([0.5, 1, 1, 1, 1, 1, 1, 0.75, 0.5, 0.25])
