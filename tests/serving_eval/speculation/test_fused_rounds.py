"""Whole rounds on our Triton kernels: natively on a GPU, and otherwise in the interpreter."""

import pytest
import torch

from eagle3_mla.model.decoding.graphs import CudaGraphRounds
from eagle3_mla.model.decoding.plain import DecoderSettings, Request
from eagle3_mla.model.decoding.scheduler import generate_all
from eagle3_mla.model.kernels.choice.chooser import has_chosen, use_kernels
from eagle3_mla.model.kernels.decoding.products import EXPERTS
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.model.target.loading import load_target
from eagle3_mla.serving_eval.speculation.block_drafter import BlockDrafter
from eagle3_mla.serving_eval.speculation.decoder import SpeculativeDecoder
from eagle3_mla.serving_eval.speculation.tree_shape import TreeShape
from tests.fixtures.block_heads import random_block_head
from tests.fixtures.kernel_comparison import DEVICE, kernel_test
from tests.fixtures.random_heads import random_head
from tests.fixtures.release_layouts import save_release

pytestmark = kernel_test


@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(name, marks=pytest.mark.slow) for name in ("deepseek-v3.2", "kimi-k2.5"))],
)
def test_fused_rounds_fill_the_caches_and_answer_as_the_plain_ones(tiny_target, tmp_path, name):
    if name == "kimi-k2.5":
        pytest.importorskip("compressed_tensors")  # a bare GPU image may lack it
    folder = tiny_target(name) if name == "llama" else save_release(tmp_path, name)[0]
    target, head = load_target(ModelWeights(str(folder)), "float32", [DEVICE]), random_head(folder).to(DEVICE)
    requests, found = [Request(range(30, 47), 2), Request(range(5), 2)], []
    for setting in ("torch", "triton"):
        decoder = SpeculativeDecoder(
            target, head.requires_grad_(False), TreeShape(2, 2, 4), DecoderSettings(2, 24)
        )
        with use_kernels(setting):
            replies = generate_all(decoder, requests, CudaGraphRounds.best(decoder))
            assert has_chosen(EXPERTS) == (setting == "triton" and name != "llama")
        found.append(([reply.tokens for reply in replies], [cache.blocks for cache in decoder.caches()]))
    assert found[0][0] == found[1][0]
    torch.testing.assert_close(found[0][1], found[1][1], atol=1e-4, rtol=1e-4)


@torch.no_grad()
def test_a_fused_block_under_a_window_equals_the_plain_one(tiny_target):
    head, found = random_block_head(tiny_target(), "dflash2-window").to(DEVICE).requires_grad_(False), []
    with torch.device(DEVICE):
        aux, tokens, lengths = torch.randn(2, 9, 96), torch.ones(2, 9).long(), torch.tensor([9, 2])
    for setting in ("torch", "triton"):
        drafter = BlockDrafter(head, TreeShape.of(3), 2, 16)
        with use_kernels(setting):
            drafter.read(slice(2), tokens, aux, 0 * lengths, 16, lengths - 1)
            found.append(drafter.block_outputs(lengths, 16))
    torch.testing.assert_close(*found, atol=1e-4, rtol=1e-4)
