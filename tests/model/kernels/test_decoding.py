"""The kernels of a decoding pass, on sizes that fill no tile."""

import pytest
import torch

from eagle3_mla.model.kernels.choice.operation import TRITON
from eagle3_mla.model.kernels.decoding.attention import (
    GROUPED_ATTENTION,
    LATENT_ATTENTION,
    STORE_LATENTS,
    VisibleSlots,
)
from eagle3_mla.model.kernels.decoding.products import EXPERTS, PRODUCT
from eagle3_mla.model.kernels.dequantization import QuantizedFormat
from eagle3_mla.model.kernels.routing import TOP_EXPERTS, Routing
from tests.fixtures.kernel_comparison import DEVICE, DTYPES, assert_agrees, kernel_test

pytestmark = kernel_test
FP8 = QuantizedFormat("FP8", (4, 12), torch.float32)
FP8_ROWS = QuantizedFormat("FP8", (1, 1 << 30), torch.bfloat16)
INT4 = QuantizedFormat("INT4", (1, 16), torch.bfloat16)
FP4 = QuantizedFormat("FP4", (1, 16), torch.float8_e4m3fn), QuantizedFormat("FP4", (1, 32), torch.uint8)
F32, BF16 = DTYPES


@pytest.mark.parametrize(
    ("dtype", "stored", "result", "tokens", "gated"),
    [
        (F32, F32, F32, 1, True),
        (F32, FP8, F32, 1, False),
        (F32, INT4, F32, 1, True),
        (F32, FP8_ROWS, F32, 3, True),
        (F32, INT4, F32, 37, False),
        (F32, FP8, F32, 70, True),
        (BF16, BF16, BF16, 5, True),
        (BF16, INT4, BF16, 1, False),
        (BF16, F32, F32, 1, False),  # a router
        (BF16, F32, F32, 4, False),
    ],
    ids=str,
)
def test_products(dtype, stored, result, tokens, gated):
    within = 1e-5 if result == F32 else None
    widths = {"stored": stored, "result": result, "tokens": tokens, "gated": gated}
    assert_agrees(PRODUCT, dtype, 1, within=within, outputs=38, inputs=139, **widths)


@pytest.mark.parametrize(
    ("dtype", "stored", "tokens", "experts", "shared"),
    [
        (F32, F32, 1, 5, True),
        (F32, FP8, 3, 5, False),
        (BF16, INT4, 2, 5, True),
        (F32, INT4, 9, 40, False),  # fewer pairs than experts
        (F32, FP8, 45, 5, True),  # some experts fill more than a tile
        (BF16, BF16, 140, 3, True),  # more pairs than one block of the grouping reads
    ],
    ids=str,
)
def test_experts(dtype, stored, tokens, experts, shared):
    sizes = {"tokens": tokens, "experts": experts, "active": 2, "width": 20, "inner": 12}
    assert_agrees(EXPERTS, dtype, 1, gate_up=stored, down=stored, shared=shared, graph_safe=False, **sizes)


@pytest.mark.parametrize("stored", FP4, ids=["NVFP4", "MXFP4"])
@pytest.mark.parametrize("tokens", [1, 9])
def test_fp4_weights_are_read_in_place(stored, tokens):
    assert_agrees(
        PRODUCT, F32, 1, outputs=10, inputs=96, stored=stored, result=F32, tokens=tokens, gated=True
    )
    sizes = {"tokens": tokens, "experts": 4, "active": 2, "width": 32, "inner": 32}
    assert_agrees(EXPERTS, F32, 1, gate_up=stored, down=stored, shared=True, graph_safe=False, **sizes)


@pytest.mark.parametrize(
    ("experts", "biased", "routing"),
    [
        (64, False, Routing(6, 1, 1, False, False, 1.0)),  # DeepSeek-V2-Lite
        (160, False, Routing(6, 8, 3, False, False, 16.0)),  # DeepSeek-V2
        (256, True, Routing(8, 8, 4, True, True, 2.5)),  # DeepSeek-V3
        (384, True, Routing(8, 1, 1, True, True, 2.827)),  # Kimi-K2
        (15, True, Routing(3, 3, 2, True, False, 1.0)),
    ],
    ids=str,
)
def test_routing(experts, biased, routing):
    assert_agrees(TOP_EXPERTS, F32, 5, experts=experts, biased=biased, routing=routing)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_logits_still_name_experts_that_exist():
    logits = torch.full((1, 6), torch.nan, device=DEVICE)
    chosen, _ = TOP_EXPERTS.version(TRITON)(logits, None, Routing(2, 1, 1, True, True, 1.0))
    assert chosen.min() >= 0 and chosen.max() < 6


@pytest.mark.parametrize(
    ("dtype", "tokens", "rows", "interleaved", "sparse"),
    [
        (F32, 1, 2600, True, False),  # more parts than the merge reads at once
        (F32, 4, 300, False, True),
        (F32, 12, 300, True, False),
        (BF16, 4, 300, True, False),
        (BF16, 12, 8, True, True),
    ],
)
def test_latent_attention(dtype, tokens, rows, interleaved, sparse):
    sizes = {"heads": 5, "latent": 40, "nope": 12, "rope": 6, "value": 20}
    assert_agrees(
        LATENT_ATTENTION, dtype, rows, tokens=tokens, interleaved=interleaved, sparse=sparse, **sizes
    )


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 12])
def test_grouped_attention(dtype, tokens):
    assert_agrees(GROUPED_ATTENTION, dtype, 300, tokens=tokens, heads=6, groups=2, width=24)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("interleaved", [True, False])
def test_caching_latents(dtype, interleaved):
    assert_agrees(STORE_LATENTS, dtype, 1, latent=40, rope=6, interleaved=interleaved)


@pytest.mark.parametrize("name", ["torch", TRITON])
def test_scores_are_not_rounded_to_the_type_of_the_cache(name):
    """The two scores are 256 and 257, which bfloat16 cannot tell apart."""
    queries, keys, values = (torch.zeros(1, 1, n, 16, dtype=BF16, device=DEVICE) for n in (1, 2, 2))
    queries[..., :2], keys[..., 0], keys[0, 0, 1, 1], values[0, 0, 1] = 1, 256, 1, 1
    visible = VisibleSlots(
        torch.tensor([1], device=DEVICE), torch.ones(1, 1, 1, dtype=torch.bool, device=DEVICE), 2
    )
    found = GROUPED_ATTENTION.version(name)(queries, keys, values, 1.0, visible)
    assert found[0, 0, 0, 0].item() == pytest.approx(torch.tensor(1.0).sigmoid().item(), abs=0.01)
