"""An optimizer step as one forward pass: each weight is cast once, and gradients are summed in float32."""

import copy
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step.pack_loss import PackLoss
from eagle3_mla.train.step.step_loss import StepLoss
from tests.fixtures.random_heads import random_features, random_head

PACK = build_pack(random_features(["..xxxxxxxxx"]), [Span(0, 0, 8)], 2)
SCALES, ALPHA = torch.tensor([0.1, 0.08]), torch.zeros(2)


@pytest.fixture
def step_loss(tiny_target):
    lm_head = ModelWeights(str(tiny_target())).shared_tensors().lm_head
    settings = TrainSettings(ttt_steps=2, dtype="bfloat16")
    return StepLoss(PackLoss(random_head(tiny_target()), lm_head, settings, torch.device("cpu")))


def gradients(step_loss, packs):
    step_loss(packs, SCALES, ALPHA)[0].backward()
    return [weight.grad.clone() for weight in step_loss.parameters()]


def test_each_matrix_is_cast_once_however_many_packs_and_ttt_steps_read_it(step_loss):
    matrices = {w.data_ptr(): name for name, w in step_loss.named_parameters() if w.ndim == 2}
    casts = Counter()

    class Casts(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if function is torch.ops.aten._to_copy.default and args[0].data_ptr() in matrices:
                casts[matrices[args[0].data_ptr()]] += 1
            return function(*args, **(kwargs or {}))

    with Casts():
        gradients(step_loss, [PACK] * 3)
    assert casts == dict.fromkeys(matrices.values(), 1)


def test_the_gradients_of_many_packs_are_summed_without_bfloat16s_rounding(step_loss):
    one, many = gradients(copy.deepcopy(step_loss), [PACK]), gradients(step_loss, [PACK] * 21)
    for found, wanted in zip(many, one, strict=True):
        assert (found / 21 - wanted).norm() < 1e-5 * wanted.norm()


def test_a_step_without_packs_gives_zeros_in_the_memory_of_the_gradients_before(step_loss):
    weights = list(step_loss.parameters())
    gradients(step_loss, [PACK])
    places = [weight.grad.data_ptr() for weight in weights]
    assert not any(gradient.any() for gradient in gradients(step_loss, []))
    assert [weight.grad.data_ptr() for weight in weights] == places
    assert all(a is b for a, b in zip(step_loss.parameters(), weights, strict=True))
