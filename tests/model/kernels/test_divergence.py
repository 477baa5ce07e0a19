"""The fused losses. `tests/train/step/test_pack_loss.py` holds the plain ones to their definitions."""

import pytest
import torch

from eagle3_mla.model.kernels.choice.operation import RandomInputs
from eagle3_mla.model.kernels.divergence import DIVERGENCE, LOG_SUM_AND_MAX
from eagle3_mla.train.step.sampled_vocabulary import PADDING_OFFSET
from tests.fixtures.kernel_comparison import DEVICE, DTYPES, assert_agrees, kernel_test

pytestmark = kernel_test
LOSSES = ["kl", "lk_likelihood", "lk_hybrid", "ce_l1"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [37, 9001])
@pytest.mark.parametrize(
    ("loss", "sampled", "alpha"),
    [
        *((loss, False, False) for loss in LOSSES),
        ("kl", True, False),
        ("kl", True, True),
        ("ce_l1", True, False),
    ],
)
def test_each_loss_and_its_gradient(dtype, vocabulary, loss, sampled, alpha):
    assert_agrees(
        DIVERGENCE,
        dtype,
        100,
        within=1e-4 if dtype == torch.float32 else None,
        loss=loss,
        vocabulary=vocabulary,
        sampled=sampled,
        alpha=alpha,
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocabulary", [1, 9001])
def test_the_teachers_sums(dtype, vocabulary):
    assert_agrees(LOG_SUM_AND_MAX, dtype, 50, within=1e-6, vocabulary=vocabulary)


@pytest.mark.parametrize("version", ["torch", "triton"])
@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.filterwarnings("ignore:.*(invalid value|All-NaN)")
def test_a_nan_among_the_logits_shows_in_the_loss_of_its_row_alone(version, loss):
    with torch.device(DEVICE):
        logits, target, mass, mix = torch.randn(1, 3, 50), torch.randn(3, 50), torch.rand(3), torch.rand(1, 3)
        tokens = torch.arange(3) if loss == "ce_l1" else None
    logits[0, 0, 7] = target[1, 9] = torch.nan
    values, _ = DIVERGENCE.version(version)(loss, logits, target, mass, mix, None, tokens)
    assert values[0, 0].isfinite().tolist() == [False, False, True]


@pytest.mark.parametrize("version", ["torch", "triton"])
@pytest.mark.parametrize("loss", LOSSES)
def test_the_padding_of_a_sampled_vocabulary_changes_no_loss_and_has_no_gradient(version, loss):
    rand = RandomInputs(DEVICE, torch.float32, 0)
    logits, target, mass, mix = 3 * rand(2, 3, 64), 3 * rand(3, 64), rand(3).sigmoid(), rand(2, 3).sigmoid()
    logits[..., 50] = target[:, 60] = 40  # far above every token that counts
    offsets = torch.cat([rand(41).abs(), logits.new_full((23,), PADDING_OFFSET)])
    tokens = torch.arange(3, device=DEVICE) if loss == "ce_l1" else None
    wanted, wanted_grad = DIVERGENCE.plain(
        loss, logits[..., :41].clone(), target[:, :41], mass, mix, offsets[:41], tokens
    )
    found, grad = DIVERGENCE.version(version)(loss, logits, target, mass, mix, offsets, tokens)
    torch.testing.assert_close([found[::2], grad[..., :41]], [wanted[::2], wanted_grad])
    assert not grad[..., 41:].any()


@pytest.mark.parametrize("version", ["torch", "triton"])
def test_the_gradient_of_nearly_equal_bfloat16_logits_is_precise(version):
    generator = torch.Generator().manual_seed(0)
    target = (3 * torch.randn(8, 500, generator=generator)).to(DEVICE, torch.bfloat16)
    draft = (target + 0.03 * torch.randn(8, 500, generator=generator).to(DEVICE)).bfloat16()
    exact = draft.double().softmax(-1) - target.double().softmax(-1)
    _, grad = DIVERGENCE.version(version)("kl", draft[None], target, None, torch.ones(1, device=DEVICE), None)
    assert (grad[0] - exact).norm() < 0.007 * exact.norm()


@pytest.mark.parametrize("version", ["torch", "triton"])
def test_of_equal_best_tokens_the_first_is_the_targets(version):
    logits, target = torch.zeros(1, 2, 9000, device=DEVICE), torch.zeros(2, 9000, device=DEVICE)
    target[:, [5, 6, 8000]] = logits[0, 0, 5] = logits[0, 1, 8000] = 1
    values, _ = DIVERGENCE.version(version)("kl", logits, target, None, torch.ones(1, device=DEVICE), None)
    assert values[1, 0].tolist() == [1, 0]
