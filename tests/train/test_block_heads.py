"""Block heads under the capture modes and the parallel back ends, resumed, and their fitted start."""

import numpy as np
import pytest
import torch

from eagle3_mla.data.batches.packing import build_pack
from eagle3_mla.data.batches.schedule import Schedule
from eagle3_mla.data.batches.spans import Span
from eagle3_mla.errors import UserError
from eagle3_mla.model.blocks.block_pass import BlockPass
from eagle3_mla.model.heads.kinds import build_head
from eagle3_mla.train.first_weights.blocks import fit_block_start
from tests.fixtures.block_heads import DRAFTS, random_block_head
from tests.fixtures.jobs import assert_identical, assert_same_learning
from tests.fixtures.random_heads import random_features
from tests.fixtures.servable_targets import servable_target
from tests.fixtures.small_recipes import random_tokens

pytestmark = pytest.mark.integration

SMALL = (
    "draft.vocab_size=auto",
    "train.ttt_steps=4",
    "draft.layers=2",
    "draft.block_drafts=3",
    "train.steps=4",
)


@pytest.mark.parametrize(
    ("kind", "backend"),
    [
        ("dspark", "ddp"),
        *(
            pytest.param(kind, backend, marks=pytest.mark.slow)
            for kind in ("dspark", "dflash2")
            for backend in ("fsdp2", "zero2")
        ),
    ],
)
def test_two_ranks_learn_what_one_process_does(job, kind, backend):
    alone = job.but(f"draft.kind={kind}", *SMALL, "train.learning_rate=1e-4").run()
    together = alone.but(folder="together")
    together.start(2, backend).wait()
    assert_same_learning(together, alone)


def test_resuming_and_every_capture_mode_give_the_same_weights_from_a_fitted_start(job):
    run = job.but("draft.kind=dflash2", *SMALL, "train.start=fitted", "train.sampled_vocabulary=50").run()
    expected = {name: weight.clone() for name, weight in run.weights().items()}
    run.checkpoint(4).rename(run.folder / "aside")
    assert_identical(run.run().weights(), expected)
    more = "capture.aux_layers=[3,7]"  # which the head does not read
    for mode in (["capture.mode=rolling", "capture.disk_gb=0.00025", more], ["capture.mode=online", more]):
        torch.testing.assert_close(
            run.but(*mode, folder=mode[0][13:]).run().weights(), expected, atol=2e-3, rtol=0
        )


def test_a_run_whose_windows_would_change_is_not_resumed(job):
    run = job.but("capture.mode=rolling", "capture.disk_gb=1", "capture.passes=2", "train.steps=1").run()
    with pytest.raises(UserError, match="the count of stored aux layers was null and is now 4"):
        run.but("capture.aux_layers=[3]", f"capture.dir={run.folder / 'wider'}").run()


def test_in_as_many_epochs_as_its_stride_every_label_is_an_anchor_once(tmp_path):
    samples = random_tokens(tmp_path)["train"]
    sparse, dense = (Schedule(samples, 10**6, 0, anchor_every=every) for every in (3, 1))
    counts = [sparse.label_counts(sparse.spans(epoch), 5) for epoch in (3, 4, 5)]
    assert sum(counts).tolist() == dense.label_counts(dense.spans(0), 5).tolist()
    assert len({span.phase for span in sparse.spans(0)}) == 3


@pytest.mark.parametrize("variant", ["dspark", "dflash2"])
@torch.no_grad()
def test_the_fitted_start_reads_the_newest_context_and_the_anchor(tmp_path_factory, variant):
    """The final state is made a sum of both, so only a head that attends to the right places can give it."""
    like = random_block_head(servable_target(tmp_path_factory, "v3"), variant)
    head, generator = build_head(like.config, like.embedding + 1), torch.Generator().manual_seed(0)
    head.initialize(generator)
    head.lm_head.weight.copy_(like.lm_head.weight)
    features, mix = (
        random_features(["." * 6 + "x" * 60] * 60, hidden=64),
        torch.randn(8, 64, generator=generator),
    )
    for item in features:
        item.sample.tokens[:] %= 4
        item.aux.add_(2)
        positions = item.sample.label_positions
        token = torch.eye(4)[item.sample.tokens[positions]]
        item.final.copy_(torch.cat([item.aux[positions - 1, :4] - 2, 2 * token], 1) @ mix / 8**0.5)
    packs = [build_pack(features, [Span(index, 0, 59)], DRAFTS) for index in range(60)]
    counts = torch.from_numpy(np.bincount(features[0].sample.tokens, minlength=272)) * 60
    fit_block_start(head, counts, packs[1:], packs[1:], torch.device("cpu"), lambda sums: sums)
    unseen, outputs = packs[0], BlockPass(head)(packs[0])[0]
    logits = head.lm_head(outputs)
    if bias := head.logit_bias(unseen.next_tokens[unseen.rows]):
        logits += bias[0] @ bias[1].T
    assert torch.cosine_similarity(logits, head.lm_head(unseen.final)).mean() > 0.85
