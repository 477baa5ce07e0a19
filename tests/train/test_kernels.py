"""Whole runs with `kernels=triton`, in Triton's interpreter, against runs with the plain kernels."""

import importlib.util
import json
from collections import Counter

import pytest
import torch

from eagle3_mla.cli.commands.eval_accept import app
from tests.fixtures import faults
from tests.fixtures.eagle_and_mtp import drafter
from tests.fixtures.jobs import assert_identical, assert_same_learning

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")
slow = pytest.mark.slow


@pytest.fixture
def plain(job, tmp_path):
    """Both runs read one store, which is made with the plain kernels."""
    return job.but(
        "kernels=torch", "train.steps=2", "train.eval_samples=1", f"capture.dir={tmp_path / 'store'}"
    )


def launches_of(work):
    from eagle3_mla.model.kernels.triton.launch import intercepted

    counts = Counter()

    def run(call):
        counts[call.kernel.fn.__module__.rpartition(".")[2]] += 1
        call.run()

    with intercepted(run):
        work()
    return counts


def test_a_run_learns_the_same_and_its_features_are_not_stale(plain):
    fused = plain.run().but("kernels=triton", folder="fused")
    assert set(launches_of(fused.run)) == {"attention", "divergence", "muon", "norm", "rotary", "swiglu"}
    assert_same_learning(fused, plain)


def test_train_attention_still_chooses_the_plain_attention(plain):
    fused = plain.run().but("kernels=triton", "train.attention=matmul", "train.steps=1", folder="fused")
    counts = launches_of(fused.run)
    assert counts["norm"] and not counts["attention"]


@slow
def test_a_run_resumes_with_other_kernels(plain):
    changed = plain.but(folder="changed")
    faults.stop_at(changed, 1)
    assert_same_learning(changed.but("kernels=triton").run(), plain.run())


@slow
def test_a_run_resumes_bit_for_bit_in_bfloat16_with_recomputation_and_a_sampled_trained_output_head(plain):
    plain = plain.but("train.dtype=bfloat16", "train.recompute=true", "draft.output_head=trained")
    plain = plain.but("train.loss=kl", "train.sampled_vocabulary=30").run()
    unbroken, stopped = (plain.but("kernels=triton", folder=name) for name in ("unbroken", "stopped"))
    faults.stop_at(stopped, 1)
    assert_identical(stopped.run().weights(), unbroken.run().weights())
    losses = ([line["loss"] for line in run.metrics()] for run in (unbroken, plain))
    torch.testing.assert_close(*losses, rtol=0.03, atol=0)


@pytest.mark.parametrize("kind", ["eagle", "mtp"])
@slow
def test_the_other_kinds_of_head_learn_the_same(plain, tmp_path_factory, kind):
    plain = plain.but(
        f"draft.kind={kind}", "draft.vocab_size=auto", "train.steps=1", "train.learning_rate=1e-4"
    )
    if kind == "mtp":
        plain = plain.but(f"target.model={drafter(tmp_path_factory, 'mtp-glm-5').target}")
    else:
        plain = plain.but("draft.layers=2")
    assert_same_learning(plain.run().but("kernels=triton", folder="fused").run(), plain)


@slow
@pytest.mark.parametrize("backend", ["ddp", "fsdp2", "zero2"])
def test_two_ranks_learn_the_same_under_every_back_end(plain, backend):
    fused = plain.run().but("kernels=triton", folder="fused")
    fused.start(2, backend).wait()
    assert_same_learning(fused, plain)


@slow
def test_eval_accept_gives_the_same_tokens_with_either_setting(unbroken, tmp_path):
    def outputs(setting):
        options = f"--limit 1 --max-new-tokens 5 --timed 0 --kernels {setting} --json {tmp_path / setting}"
        arguments = ["--target", unbroken.recipe.target.model, "--draft", str(unbroken.folder / "head")]
        launches = launches_of(lambda: app([*arguments, *options.split()], standalone_mode=False))
        return json.loads((tmp_path / setting).read_text())["outputs"], bool(launches)

    (fused, launched), (plain, launched_too) = outputs("triton"), outputs("torch")
    assert fused == plain and launched and not launched_too
