"""Our block losses and gradients against NeMo Automodel and speculators, on the dense head's logits."""

import importlib
import math
import os
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.recipe.train import TrainSettings
from eagle3_mla.train.step.pack_loss import PackLoss, loss_scales
from tests.fixtures.block_heads import DRAFTS, random_block_head
from tests.fixtures.random_heads import random_features
from tests.references.dense_block import DenseBlock

pytestmark = pytest.mark.engines
GAMMA, PROMPT, REPLY = 4.0, 5, 9
(ITEM,) = random_features(["." * PROMPT + "x" * REPLY])
TOKENS = torch.from_numpy(ITEM.sample.tokens).long()
# [blocks, drafts]: the label of each draft, and whether the reply reaches that far.
_LABELS = torch.arange(REPLY - 1)[:, None] + torch.arange(DRAFTS)
LABELS, COUNTS = _LABELS.clamp(max=REPLY - 2), _LABELS < REPLY - 1


@pytest.fixture
def peer(monkeypatch):
    """Imports a module without the `__init__` files above it, which need packages that are not installed."""
    if not os.environ.get("PEERS"):
        pytest.skip("needs PEERS: run `make test-engines`")

    def without_running(*packages):
        for name in packages:
            package = types.ModuleType(name)
            package.__path__ = [str(Path(os.environ["PEERS"], *name.split(".")))]
            monkeypatch.setitem(sys.modules, name, package)

    def load(module, *also_skipped):
        parts = module.split(".")
        without_running(*(".".join(parts[:end]) for end in range(1, len(parts))), *also_skipped)
        return importlib.import_module(module)

    return load


def each_draft(dense, function, *tables):
    """`function(output, previous token, ...)` of every draft, as [blocks, drafts, ...]."""
    rows = []
    for block, labels in enumerate(LABELS):
        outputs = dense.outputs(ITEM.aux[: PROMPT + block], TOKENS[PROMPT + block], DRAFTS)
        given = zip(outputs, TOKENS[PROMPT + labels], *(table[block] for table in tables), strict=True)
        rows.append(torch.stack([function(*arguments) for arguments in given]))
    return torch.stack(rows)


def assert_ours_equals(theirs, head, loss):
    pack = build_pack([ITEM], [Span(0, 0, REPLY - 1)], DRAFTS)
    scales = loss_scales(COUNTS.sum(0).numpy(), math.exp(-1 / GAMMA), one_mean=True)
    settings = TrainSettings(dtype="float32", loss=loss)
    ours, _ = PackLoss(head, head.lm_head.weight, settings, torch.device("cpu"))(
        pack, scales, torch.zeros(DRAFTS)
    )
    weights = [weight for weight in head.parameters() if weight.requires_grad]
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    for found, wanted in zip(
        torch.autograd.grad(ours, weights), torch.autograd.grad(theirs, weights), strict=True
    ):
        assert (found - wanted).norm() < 2e-4 * wanted.norm()


def test_dspark_against_nemo(tiny_target, peer):
    nemo = peer("nemo_automodel.components.speculative.dspark.loss")
    dense = DenseBlock(head := random_block_head(tiny_target()))
    outputs = nemo.DSparkForwardOutput(
        draft_logits=each_draft(dense, dense.logits)[None],
        target_ids=TOKENS[PROMPT + 1 + LABELS][None],
        eval_mask=COUNTS[None],
        block_keep_mask=COUNTS[None, :, 0],
        confidence_pred=each_draft(dense, dense.confidence).logit()[None],
        aligned_target_logits=head.lm_head(ITEM.final)[LABELS][None],
    )
    shares = {"ce_loss_alpha": 0.1, "l1_loss_alpha": 0.9, "confidence_head_alpha": 1.0}
    assert_ours_equals(
        nemo.compute_dspark_loss(outputs=outputs, loss_decay_gamma=GAMMA, **shares), head, "ce_l1"
    )


def test_dflash2_against_speculators(tiny_target, peer):
    metrics = peer("speculators.models.dflash2.metrics", "speculators.models.dspark")
    losses = importlib.import_module("speculators.losses")
    dense = DenseBlock(head := random_block_head(tiny_target(), "dflash2"))

    def in_their_blocks(x):  # one sequence, in which each block begins with a row for its anchor
        return F.pad(x, (0, 0) * (x.ndim - 2) + (1, 0)).flatten(0, 1)[None]

    logits, wanted = each_draft(dense, dense.logits), TOKENS[PROMPT + 1 + LABELS]
    ids, places, found = metrics.selector_training_candidates(logits.topk(5).indices, wanted)
    given = logits, head.lm_head(ITEM.final)[LABELS], ids, each_draft(dense, dense.selector_scores, ids)
    theirs, _ = metrics.compute_metrics(
        *map(in_their_blocks, (*given, places, found, COUNTS.float())),
        block_size=DRAFTS + 1,
        top_k=5,
        loss_config={"kl_div": (losses.kl_div_loss, 1.0)},
        gamma=GAMMA,
    )
    # They divide by the number of drafts, and we by the sum of their weights.
    mean_weight = (COUNTS * (-torch.arange(DRAFTS) / GAMMA).exp()).sum() / COUNTS.sum()
    assert_ours_equals(theirs / mean_weight, head, "kl")
