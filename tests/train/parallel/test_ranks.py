"""Several real processes, which meet on 127.0.0.1."""

import importlib.util
import json
import signal
import time
from functools import partial

import pytest
import torch

from eagle3_mla.errors import UserError
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.output_lock import output_lock
from eagle3_mla.train.parallel.launcher_settings import overridden_settings
from eagle3_mla.train.parallel.sharded_optimizer import assign_owners
from tests.fixtures import faults
from tests.fixtures.jobs import BACKENDS, assert_identical, assert_same_learning, free_port

needs_deepspeed = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs DeepSpeed")
slow = pytest.mark.slow


def at_step(action, step, rank=None):
    return partial(faults.before_step, action, [step], rank)


def backend_case(name, *values, marks=()):
    return pytest.param(name, *values, marks=[*marks, *[needs_deepspeed] * name.startswith("zero")])


EVERY_BACKEND = [
    backend_case("ddp"),
    *(backend_case(name, marks=[slow]) for name in ("fsdp2", "zero1", "zero2")),
]


@pytest.mark.parametrize(
    ("backend", "ranks", "named"),
    [
        backend_case("ddp", 2, "2 ranks under DDP"),
        backend_case("fsdp2", 2, "2 ranks under FSDP2"),
        backend_case("zero2", 2, "2 ranks under DeepSpeed ZeRO-2"),
        backend_case("zero1", 2, "2 ranks under DeepSpeed ZeRO-1", marks=[slow]),
        backend_case("fsdp2", 3, "3 ranks under FSDP2", marks=[slow]),
        backend_case("zero2", 3, "3 ranks under DeepSpeed ZeRO-2", marks=[slow]),
    ],
)
def test_ranks_learn_what_one_process_does_also_when_one_has_nothing_to_supervise(
    job, unbroken, backend, ranks, named
):
    printed = job.start(ranks, backend, at_step(faults.park_everything, 4)).wait()
    assert named in printed[0] and not any("Step " in text for text in printed[1:])
    assert 1 in [line["labels"] for line in job.metrics()]
    assert_same_learning(job, unbroken)
    load_head(job.folder / "head", ModelWeights(job.recipe.target.model))


@slow
@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_ranks_equal_one_process_with_adamw_a_sampled_and_trained_output_head_and_recomputation(job, backend):
    job = job.but("train.optimizer=adamw", "draft.output_head=trained", "train.recompute=true")
    job = job.but("train.batch_labels=60", "train.weight_decay=0.1", "train.learning_rate=1e-3")
    job = job.but("train.loss=kl", "train.sampled_vocabulary=30")
    job.start(2, backend).wait()
    assert_same_learning(job, job.but(folder="alone").run())


@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_one_ranks_nan_or_signal_acts_on_all_and_they_resume_bit_for_bit(job, backend):
    nan, idle = at_step(faults.nan_features, 2, rank=1), at_step(faults.nothing_supervised, 5)
    job.start(2, backend, partial(faults.together, nan, at_step(faults.sigterm, 4, rank=1))).wait(143, 143)
    assert job.checkpoints()[-1] == 4
    job.start(2, backend, idle).wait()
    reference = job.but(folder="unbroken")
    reference.start(2, backend, partial(faults.together, nan, idle)).wait()
    assert [line.get("skipped") for line in job.metrics()] == [
        None,
        "non-finite",
        None,
        None,
        "nothing supervised",
        None,
    ]
    assert_identical(job.weights(), reference.weights())
    assert job.history() == reference.history()


def test_a_run_resumes_with_another_number_of_ranks_and_another_back_end(job, unbroken):
    job.start(3, "ddp", at_step(faults.sigterm, 1)).wait(143, 143, 143)
    job.start(2, "fsdp2", at_step(faults.sigterm, 4)).wait(143, 143)
    assert_same_learning(job.run(), unbroken)


def test_the_hybrid_loss_is_mixed_by_all_ranks_acceptance_in_the_step_before_also_after_a_resume(job):
    """The weights stay as they are, so a run with the KL loss gives the other term."""
    job = job.but("train.learning_rate=1e-12", "train.batch_labels=40")
    kl = torch.tensor([line["loss_by_ttt_step"] for line in job.but(folder="kl").run().metrics()])
    job = job.but("train.loss=lk_hybrid")
    job.start(2, "ddp", at_step(faults.sigterm, 3)).wait(143, 143)
    lines = job.run().metrics()
    loss, alpha = (torch.tensor([line[f"{key}_by_ttt_step"] for line in lines]) for key in ("loss", "alpha"))
    mix = (-3 * torch.cat([torch.zeros(1, 2), alpha[:-1]])).exp()
    torch.testing.assert_close(loss, mix * kl + (1 - mix) * (1 - alpha), rtol=1e-4, atol=0)


ROLLING = ("capture.mode=rolling", "capture.disk_gb=0.0001", "capture.shard_tokens=40")


@slow
@pytest.mark.parametrize("backend", EVERY_BACKEND)
def test_ranks_that_capture_rolling_windows_resume_and_learn_the_same(job, backend):
    stored = job.but("train.steps=12", "capture.dtype=float32", folder="stored").run()
    job = stored.but(*ROLLING, "capture.disk_gb=0.0002", folder="rolling")
    job.start(2, backend, at_step(faults.sigterm, 3)).wait(143, 143)
    assert "Captured a window" in job.start(2, backend).wait()[0]
    assert_same_learning(job, stored)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [backend_case(name) for name in ("ddp", "fsdp2", "zero2")])
def test_on_gpus_a_run_makes_room_for_capture_resumes_and_follows_the_cpus_loss(job, unbroken, backend):
    ranks = min(torch.cuda.device_count(), 2)
    if backend == "fsdp2" and ranks < 2:
        pytest.skip("needs two GPUs")
    job = job.but(*ROLLING)
    job.start(ranks, backend, at_step(faults.sigterm, 3), gpu=True).wait(*[143] * ranks)
    job.start(ranks, backend, faults.room_is_made_on_the_gpu, gpu=True).wait()
    losses = ([line["loss"] for line in run.metrics()] for run in (job, unbroken))
    torch.testing.assert_close(*map(torch.tensor, losses), rtol=0.02, atol=0)


def test_ranks_wait_for_preparation_without_a_process_group_and_a_killed_launch_misleads_nobody(
    job, monkeypatch
):
    port = free_port()
    monkeypatch.setattr("tests.fixtures.jobs.free_port", lambda: port)
    killed = job.start(2, fault=partial(faults.slow_preparation, 200))
    while not (job.folder / ".lock-holder").exists():
        assert killed.processes[1].is_alive()
        time.sleep(0.05)
    killed.processes[0].kill()
    assert "The first rank must be running" in " ".join(killed.wait(-signal.SIGKILL, 2)[1].split())
    job.but("train.steps=1").start(2, fault=partial(faults.slow_preparation, 1)).wait()
    assert job.checkpoints() == [1]


def test_only_the_first_rank_prepares_for_a_program_that_uses_the_api(job):
    job.start(2, fault=faults.only_prepare_through_the_api).wait()
    assert (job.folder / "tokens").is_dir() and not job.checkpoints()


def test_every_rank_stops_with_the_first_ranks_message(job):
    def messages(job, fault=faults.quick_turns):
        printed = job.start(2, fault=fault).wait(2, 2)
        assert not any("Traceback" in text for text in printed)
        first, second = (text.splitlines()[-1] for text in printed)
        assert second.replace("(rank 1) ", "") == first
        return first

    assert "absent.jsonl" in messages(job.but(f"data.path={job.folder}/absent.jsonl"))
    with output_lock(job.folder):
        assert "Another run" in messages(job)
    assert "disk is full" in messages(job, partial(faults.together, faults.quick_turns, faults.full_disk))


@pytest.mark.parametrize(
    ("environment", "named"),
    [
        ({**BACKENDS["fsdp2"], "FSDP_VERSION": "1"}, "FSDP version 1"),
        ({**BACKENDS["fsdp2"], "FSDP_OFFLOAD_PARAMS": "true"}, "FSDP's offloading"),
        ({"ACCELERATE_USE_MEGATRON_LM": "true"}, "pipeline parallelism"),
        pytest.param(
            {**BACKENDS["zero2"], "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}, "stage 3", marks=needs_deepspeed
        ),
        pytest.param(
            {**BACKENDS["zero2"], "ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE": "cpu"},
            "ZeRO's offloading",
            marks=needs_deepspeed,
        ),
    ],
)
def test_other_combinations_are_refused_at_start_with_the_alternative(job, environment, named, monkeypatch):
    for name, value in {"LOCAL_RANK": "0", "WORLD_SIZE": "2", **environment}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(UserError, match=f"{named}.* not supported.*zero2.yaml"):
        job.run()
    assert not job.folder.exists()


@slow
@needs_deepspeed
def test_a_deepspeed_config_made_for_another_trainer_changes_nothing_that_is_learnt(
    job, unbroken, monkeypatch
):
    config = {
        "zero_optimization": {"stage": 2, "reduce_bucket_size": "auto", "overlap_comm": True},
        "bf16": {"enabled": True},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
        "csv_monitor": {"enabled": True, "output_path": str(job.folder / "monitor")},
        "gradient_accumulation_steps": 4,
        "gradient_clipping": 0.01,
        "train_batch_size": 64,
    }
    path = job.folder.with_name("deepspeed.json")
    path.write_text(json.dumps(config))
    monkeypatch.setitem(BACKENDS, "file", {**BACKENDS["zero2"], "ACCELERATE_DEEPSPEED_CONFIG_FILE": path})
    printed = job.start(2, "file").wait()
    assert "optimizer, scheduler, bf16, csv_monitor" in printed[0] and not (job.folder / "monitor").exists()
    assert_same_learning(job, unbroken)


def test_launcher_settings_that_the_recipe_overrules_are_named(monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "fp16")
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "NO")
    assert overridden_settings() == [
        "The launcher's mixed_precision=fp16 has no effect: train.dtype decides that."
    ]


def test_tensors_are_shared_out_by_size():
    assert assign_owners({"a": 1, "b": 5, "c": 3, "d": 2}, 2) == {"b": 0, "c": 1, "d": 1, "a": 0}


@slow
@needs_deepspeed
def test_a_late_rank_is_waited_for_longer_than_deepspeeds_own_group_would(job, unbroken):
    job.start(2, "zero2", at_step(faults.stall_beyond_deepspeeds_patience, 6)).wait()
    assert_same_learning(job, unbroken)
