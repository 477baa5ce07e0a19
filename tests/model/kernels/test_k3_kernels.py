"""Kimi-K3's fused operations against the plain ones, and the delta rule against its recurrence."""

import pytest
import torch
import torch.nn.functional as F

from eagle3_mla.model.kernels.k3.delta_rule import DELTA_RULE, Decay
from eagle3_mla.model.kernels.k3.gated_norm import GATED_NORM
from eagle3_mla.model.kernels.k3.residual_mixture import RESIDUAL_MIXTURE
from eagle3_mla.model.kernels.k3.short_convolution import SHORT_CONVOLUTION
from eagle3_mla.model.kernels.k3.situ import SITU
from tests.fixtures.kernel_comparison import DTYPES, assert_agrees, kernel_test

pytestmark = kernel_test


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "operation", [SITU, GATED_NORM, RESIDUAL_MIXTURE], ids=lambda operation: operation.name
)
@pytest.mark.parametrize(("rows", "width"), [(1, 24), (19, 600)])
def test_operations_on_rows(operation, dtype, rows, width):
    assert_agrees(operation, dtype, min(rows, 3) if operation is GATED_NORM else rows, width=width)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("rows", "channels"), [(2, 24), (29, 600)])
def test_the_short_convolution_stays_within_each_sequence(dtype, rows, channels):
    assert_agrees(SHORT_CONVOLUTION, dtype, rows, channels=channels, taps=4)


@pytest.mark.parametrize("bias", [-30.0, 0.0, 30.0], ids=["no decay", "mixed", "the strongest decay"])
def test_the_chunked_delta_rule_equals_the_recurrence(bias):
    naive = pytest.importorskip("fla.ops.kda.naive")
    torch.manual_seed(0)
    lengths, decay = [1, 600, 33], Decay(torch.randn(2) / 3, 3 * torch.randn(2 * 16) + bias, -5.0)
    q, k, v, gates = torch.randn(4, sum(lengths), 2, 16)
    rates = torch.randn(sum(lengths), 2)
    inputs = F.normalize(q, dim=-1), F.normalize(k, dim=-1), v, decay(gates), rates.sigmoid()
    sequences = zip(*(part[None].split(lengths, 1) for part in inputs), strict=True)
    expected = torch.cat([naive.naive_recurrent_kda(*sequence)[0][0] for sequence in sequences])
    found = DELTA_RULE.plain(q, k, v, gates, rates, decay, lengths)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-4)


@pytest.mark.gpu  # Triton's interpreter cannot run them
def test_the_kernels_of_flash_linear_attention_agree():
    pytest.importorskip("fla")
    assert_agrees(
        DELTA_RULE, torch.float32, 100, candidate="fla", within=2e-3, heads=1, width=32, lowest=-5.0
    )
