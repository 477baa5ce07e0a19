"""On a CPU, attention over a 16-bit cache takes rows of like length together."""

import pytest
import torch

from eagle3_mla.model.kernels.choice.operation import RandomInputs
from eagle3_mla.model.kernels.decoding import attention
from eagle3_mla.model.kernels.decoding.attention import VisibleSlots, grouped_attention, latent_attention
from eagle3_mla.model.kernels.rotary import random_angles

ROWS, CONTEXT = 9, 70


def bfloat16(*size):
    return torch.randn(size).bfloat16()


def trees(tokens):
    """Rows of all lengths, from an empty one to a full one, in no order."""
    start = torch.linspace(0, CONTEXT - tokens - 1, ROWS).long()[torch.randperm(ROWS)]
    sees = torch.rand(ROWS, tokens, tokens + 1) > 0.5
    sees.diagonal(1, 1, 2).fill_(True)
    return VisibleSlots(start, sees, CONTEXT)


@pytest.fixture(params=[1, 5000, 1 << 19], autouse=True)
def keys_at_once(request, monkeypatch):
    monkeypatch.setattr(attention, "KEYS_AT_ONCE", request.param)
    torch.manual_seed(0)


@pytest.mark.parametrize("tokens", [1, 3])
def test_grouped_attention_equals_that_in_float32(tokens):
    inputs = bfloat16(ROWS, tokens, 6, 16), *bfloat16(2, ROWS, 2, CONTEXT + 5, 16)[..., :CONTEXT, :]
    visible = trees(tokens)
    expected = grouped_attention(*(x.float() for x in inputs), 0.3, visible)
    torch.testing.assert_close(grouped_attention(*inputs, 0.3, visible).float(), expected, atol=0.02, rtol=0)


@pytest.mark.parametrize("sparse", [False, True])
def test_latent_attention_equals_that_in_float32(sparse):
    queries, latents, kv_b = bfloat16(ROWS, 3, 4, 12), bfloat16(ROWS, CONTEXT, 20), bfloat16(4, 14, 16) / 4
    visible, angles = (
        trees(3),
        random_angles(RandomInputs(queries.device, torch.float32, ROWS), ROWS, 3, 4, True),
    )
    is_recent = torch.arange(CONTEXT) >= visible.start[:, None, None]
    selected = (torch.rand(ROWS, 3, CONTEXT) > 0.5) | is_recent if sparse else None

    def attend(dtype):
        inputs = queries.to(dtype), angles, latents.to(dtype), kv_b.to(dtype)
        return latent_attention(*inputs, 0.3, visible, selected).float()

    torch.testing.assert_close(attend(torch.bfloat16), attend(torch.float32), atol=0.05, rtol=0)
