"""Heads with experts under the parallel back ends, in bfloat16, and resumed."""

import json
import shlex

import pytest
import torch

from eagle3_mla.model.layers import experts
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.serving_eval.engines.commands import serve_commands
from tests.fixtures.eagle_and_mtp import drafter
from tests.fixtures.jobs import assert_identical, assert_same_learning

pytestmark = pytest.mark.integration


@pytest.fixture
def mtp(job, tmp_path_factory):
    target = drafter(tmp_path_factory, "mtp-glm-5").target
    return job.but(
        f"target.model={target}",
        "draft.kind=mtp",
        "draft.vocab_size=auto",
        "train.steps=3",
        "train.save_every=1",
        "capture.dir=null",
        "train.learning_rate=1e-4",
    )


@pytest.mark.parametrize(
    ("backend", "frozen"),
    [
        ("ddp", False),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (("fsdp2", True), ("fsdp2", False), ("zero2", True))
        ),
    ],
)
def test_two_ranks_learn_what_one_process_does(mtp, backend, frozen):
    alone = mtp.but(f"draft.freeze_experts={frozen}").run()
    together = alone.but(folder="together")
    together.start(2, backend).wait()
    assert_same_learning(together, alone)


def test_the_serve_commands_carry_the_index_cache_that_the_head_was_trained_with(mtp):
    run = mtp.but("target.index_topk_pattern=FSSSFSSS", "train.steps=1").run()
    commands = serve_commands(run.recipe.target.model, str(run.recipe.head_dir))
    kinds = ["full", "shared", "shared", "shared"] * 2
    for command in commands.values():
        assert json.loads(shlex.split(command)[-1]) == {
            "index_topk_pattern": "FSSSFSSS",
            "indexer_types": kinds,
        }


def test_frozen_experts_stay_in_bfloat16_and_the_run_resumes_bit_for_bit(mtp):
    run = mtp.but("draft.freeze_experts=true", "train.dtype=bfloat16", "train.keep_checkpoints=3").run()
    expected = {name: weight.clone() for name, weight in run.weights().items()}
    assert {weight.dtype for name, weight in expected.items() if ".experts." in name} == {torch.bfloat16}
    run.checkpoint(3).rename(run.folder / "aside")
    assert_identical(run.run().weights(), expected)


def test_the_grouped_kernel_gives_frozen_experts_the_gradients_of_the_loop(tiny_target, monkeypatch):
    torch.manual_seed(0)
    block = experts.MixtureOfExperts(ModelWeights(tiny_target()).config.experts, 32)
    for weight in block.parameters():
        torch.nn.init.normal_(weight, std=0.2)
    block.experts.bfloat16().freeze()
    x, gradients = torch.randn(40, 32, requires_grad=True), []
    for grouped in (False, True):
        monkeypatch.setattr(
            "eagle3_mla.model.kernels.experts.has_grouped_kernel", lambda _, grouped=grouped: grouped
        )
        with torch.autocast("cpu", torch.bfloat16):
            loss = block(x).float().square().sum()
        gradients.append(torch.autograd.grad(loss, (x, block.gate.weight)))
    for looped, fused in zip(*gradients, strict=True):
        assert (looped - fused).norm() < 0.03 * looped.norm()
