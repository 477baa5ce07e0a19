import itertools
import shutil
import signal
import threading
import time

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from eagle3_mla.cli.pipeline import stages as pipeline
from eagle3_mla.cli.pipeline.resolved_run import ResolvedRun
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.model.target.checkpoint import ModelWeights
from eagle3_mla.output_lock import output_lock
from eagle3_mla.train import loop, stage
from eagle3_mla.train.checkpoints.store import Checkpoints
from eagle3_mla.train.first_weights.head import initial_head
from eagle3_mla.train.parallel.ddp import DdpBackend
from eagle3_mla.train.step.held_out import HeldOutResult
from eagle3_mla.train.step.optimizers import build_optimizer, learning_rate_factor
from eagle3_mla.train.step.pack_loss import PackLoss, step_means
from eagle3_mla.train.step.read_ahead import ReadAhead
from eagle3_mla.train.step.trainer import Trainer
from tests.fixtures import faults
from tests.fixtures.feeds import batches_of, open_feed
from tests.fixtures.jobs import assert_identical


def test_the_loop_equals_a_plain_one_that_takes_each_step_in_one_pack(job):
    unbroken = job.but("train.start=random").run()
    recipe = unbroken.but("train.pack_rows=4096").recipe
    settings, target = recipe.train, ModelWeights(recipe.target.model)
    features, tokens = pipeline.run_to_features(recipe), TokenStore(recipe.tokens_dir)
    head = initial_head(ResolvedRun(recipe), ResolvedRun(recipe).head_config, tokens)
    pack_loss = PackLoss(head, target.shared_tensors().lm_head, settings, torch.device("cpu"))
    optimizer = build_optimizer(head, settings, torch.float32)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: learning_rate_factor(n, 6, settings))
    alpha = torch.zeros(2)
    batches = batches_of(open_feed(recipe, tokens, head.config, store=features.store))
    for batch, line in zip(batches, unbroken.metrics(), strict=True):
        (pack,) = batch.packs
        loss, sums = pack_loss(pack, batch.scales, alpha)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(head.parameters(), settings.max_grad_norm)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-3)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        alpha = step_means(sums)["alpha"]
    assert max(line["labels"] for line in unbroken.metrics()) > 12  # so the loop did accumulate
    for name, weight in head.state_dict().items():
        torch.testing.assert_close(unbroken.weights()[name], weight, atol=2e-5, rtol=0)


def test_a_packs_forward_and_backward_read_nothing_back_to_the_host(job, monkeypatch):
    seen = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            seen.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    real = DdpBackend.compute_gradients

    def accumulate(*arguments, **options):
        with Recorder():
            return real(*arguments, **options)

    monkeypatch.setattr(DdpBackend, "compute_gradients", accumulate)
    job.but("train.steps=1").run()
    assert "mm" in seen and not seen & {"_local_scalar_dense", "nonzero", "masked_select", "equal"}


def scripted_acceptance(monkeypatch, *lengths):
    script = iter(lengths)
    monkeypatch.setattr(
        loop,
        "measure_held_out",
        lambda _, samples, *others: HeldOutResult(
            len(samples), next(script), [0.5, 0.1], 1.0, temperature=samples.temperature
        ),
    )


def test_the_last_checkpoints_and_the_best_are_kept_and_the_best_becomes_the_head(job, monkeypatch, capsys):
    scripted_acceptance(monkeypatch, 1.1, 1.9, 1.5, 1.4, 1.3, 1.2)
    job.but("train.save_every=1").run()
    assert job.checkpoints() == [2, 5, 6]
    head = load_file(job.folder / "head" / "model.safetensors")
    head.pop("embed_tokens.weight")
    assert_identical(head, job.weights(2))
    assert Checkpoints(job.folder / "checkpoints").best() == job.checkpoint(2)
    printed = capsys.readouterr().out
    assert "step 2, the best: held-out acceptance length 1.900" in printed and "estimate" not in printed


def test_eval_every_is_apart_from_saving_and_a_new_best_is_saved(job, monkeypatch):
    scripted_acceptance(monkeypatch, 1.1, 1.0, 1.9, 1.4, 1.3, 1.2, 1.1, 1.1)
    often = job.but("train.eval_every=1", "train.save_every=4", "train.keep_checkpoints=9").run()
    assert often.checkpoints() == [1, 3, 4, 6]
    seldom = job.but("train.eval_every=4", "train.save_every=1", folder="seldom").run()
    assert [line["step"] for line in seldom.metrics("acceptance_length")] == [4, 6]


def test_acceptance_from_another_number_of_samples_is_not_compared(job, monkeypatch):
    scripted_acceptance(monkeypatch, 1.9, 1.2, 1.1)
    faults.stop_at(job.but("train.eval_samples=1"), 3)
    assert Checkpoints(job.run().folder / "checkpoints").best() == job.checkpoint(4)


def test_acceptance_at_another_temperature_is_not_compared(job, monkeypatch, capsys):
    scripted_acceptance(monkeypatch, 1.9, 1.2, 1.1)
    faults.stop_at(job, 3)
    job.but("serving.temperature=0.6").run()
    assert Checkpoints(job.folder / "checkpoints").best() == job.checkpoint(4)
    printed = capsys.readouterr()
    assert "1.200 for a chain of 2, at temperature 0.6" in printed.out
    assert "step 2, was measured at temperature 0," in printed.err


def test_text_that_is_not_the_targets_greedy_output_gives_an_estimate(job, capsys):
    job.but("train.steps=1").run()
    printed = capsys.readouterr().out
    assert "estimated held-out acceptance length" in printed
    assert f"for a chain of {job.recipe.train.ttt_steps}," in printed
    (line,) = job.metrics("acceptance_length")
    assert line["acceptance_is_estimate"]
    assert line["acceptance_length"] == pytest.approx(1 + sum(line["acceptance_by_position"]))


def test_without_held_out_data_the_last_step_is_the_head_and_no_acceptance_is_claimed(job, capsys):
    job.but("data.held_out=0", "train.steps=3").run(curves=True)
    printed = capsys.readouterr().out
    assert "Nothing is held out" in printed and "step 3, the last" in printed
    assert not job.metrics("acceptance_length") and (job.folder / "curves.png").exists()


def test_a_finished_run_does_nothing_and_says_so(unbroken, job, capsys):
    shutil.copytree(unbroken.folder, job.folder)
    shutil.rmtree(job.folder / "features")

    def written():
        files = (path for path in job.folder.rglob("*") if path.is_file() and ".lock" not in path.name)
        return {path: path.stat().st_mtime_ns for path in files}

    before = written()
    job.run()
    assert "Training has already finished" in capsys.readouterr().out and written() == before

    shutil.rmtree(job.folder / "head")
    assert job.run().head_bytes() == unbroken.head_bytes()
    job.but("train.export_dtype=bfloat16").run()
    assert load_file(job.folder / "head" / "model.safetensors")["fc.weight"].dtype == torch.bfloat16
    assert not (job.folder / "features").exists()


@pytest.mark.parametrize("fault", [faults.nan_features, faults.infinite_gradient, faults.nothing_supervised])
def test_a_step_without_a_usable_gradient_changes_nothing_and_training_goes_on(job, fault, monkeypatch):
    faults.before_step(fault, [2], patch=monkeypatch.setattr)
    job.but("train.steps=3", "train.save_every=1", "train.keep_checkpoints=3").run()
    assert_identical(job.weights(2), job.weights(1))
    first, second = (torch.load(job.checkpoint(step) / "optimizer.pt", weights_only=True) for step in (1, 2))
    torch.testing.assert_close(second, first, atol=0, rtol=0)
    last = job.weights(3)["fc.weight"]
    assert last.isfinite().all() and not torch.equal(last, job.weights(2)["fc.weight"])
    counted = int(fault is not faults.nothing_supervised)
    assert [line["skipped_steps"] for line in job.metrics()] == [0, counted, counted]
    assert [line["step"] for line in job.metrics("skipped")] == [2]


def test_only_non_finite_steps_in_a_row_stop_the_run(job, monkeypatch, capsys):
    faults.before_step(faults.nan_features, [1, 3, 5, 6], patch=monkeypatch.setattr)
    with pytest.raises(UserError, match=r"not finite in 2 steps in a row \(step 6\).*train.learning_rate"):
        job.but("train.max_skipped_steps=2").run()
    assert "Step 5 has a non-finite loss or gradient: 3 skipped so far" in capsys.readouterr().err
    assert job.checkpoints()[-1] == 4 and not (job.folder / "head").exists()


def test_weights_that_have_blown_up_are_never_saved(job, monkeypatch):
    def blow_up(trainer, _):
        trainer.head.fc.weight.data[0, 0] = torch.inf

    faults.before_step(blow_up, [4], patch=monkeypatch.setattr)
    with pytest.raises(UserError, match="weights are no longer finite"):
        job.run()
    assert job.checkpoints() == [2]


def raise_cuda_error(*_):
    raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")


@pytest.mark.parametrize("exhaust", [raise_cuda_error, lambda *_: torch.empty(1 << 60, dtype=torch.uint8)])
def test_running_out_of_memory_names_settings_with_which_the_run_resumes(job, exhaust, monkeypatch):
    with monkeypatch.context() as patch:
        faults.before_step(exhaust, [3], patch=patch.setattr)
        with pytest.raises(UserError, match=r"train.pack_rows \(now 12\).*pack_tokens.*train.recompute=true"):
            job.run()
    job.but("train.pack_rows=6", "train.pack_tokens=32", "train.recompute=true").run()
    assert job.checkpoints()[-1] == 6


def test_running_out_of_memory_in_capture_names_its_settings(job, monkeypatch):
    monkeypatch.setattr(pipeline, "capture", raise_cuda_error)
    with pytest.raises(UserError, match=r"capture\.batch_tokens"):
        job.run()


def test_two_runs_cannot_write_one_output_dir(job):
    with output_lock(job.folder):
        (printed,) = job.start().wait(2)
    assert "Another run (process" in printed and "Traceback" not in printed
    assert not (job.folder / "tokens").exists()


def with_window_before(step, inside, monkeypatch):
    real = loop.TrainingLoop._step

    def with_window(self, window):
        if self.state.step + 1 == step:
            with self.offload_trainer():
                inside()
        return real(self, window)

    monkeypatch.setattr(loop.TrainingLoop, "_step", with_window)


def test_a_run_is_saved_before_a_window_is_captured_and_a_signal_then_acts_at_once(job, monkeypatch):
    job = job.but("train.start=random")  # a fit would meet the window before any step
    with_window_before(2, faults.sigint, monkeypatch)
    with pytest.raises(KeyboardInterrupt):
        job.run()
    assert job.checkpoints() == [1]


def test_a_head_that_is_being_saved_reads_no_buffer_that_a_capture_offloads(job, monkeypatch):
    real = Trainer.gather_head
    shared = []

    def gather_head(self):
        head = real(self)
        offloaded = {buffer.data_ptr() for buffer in self.pack_loss.buffers()}
        shared.append([name for name, buffer in head.named_buffers() if buffer.data_ptr() in offloaded])
        return head

    monkeypatch.setattr(Trainer, "gather_head", gather_head)
    job.but("train.steps=1").run()
    assert shared == [[]]


def test_a_checkpoint_that_is_written_beside_a_capture_is_finished_before_a_signal_acts(job, monkeypatch):
    signalled, at_the_signal, real = threading.Event(), [], Checkpoints.save

    def save(*arguments):
        assert signalled.wait(60)
        time.sleep(0.1)
        real(*arguments)

    def usual_handler(*_):  # the default one would end the process here
        at_the_signal.append(job.checkpoints())
        raise KeyboardInterrupt

    monkeypatch.setattr(Checkpoints, "save", save)
    with_window_before(2, lambda: (signalled.set(), faults.sigterm()), monkeypatch)
    before = signal.signal(signal.SIGTERM, usual_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            job.but("capture.mode=online", "capture.backend=streamed").run()
    finally:
        signal.signal(signal.SIGTERM, before)
    assert at_the_signal == [[1]]


@pytest.mark.parametrize(("fault", "status"), [(faults.sigterm, 143), (faults.sigint, 130)])
@pytest.mark.parametrize("place", [(loop, "measure_held_out"), (stage, "export_best")])
def test_a_signal_after_the_last_step_stops_the_command_and_loses_nothing(
    job, unbroken, monkeypatch, fault, status, place
):
    job, real = job.but("train.save_every=6"), getattr(*place)
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stopped:
        patch.setattr(*place, lambda *arguments: fault() or real(*arguments))
        job.run()
    assert stopped.value.code == status
    assert_identical(job.run().weights(), unbroken.weights())
    assert job.head_bytes()


def test_parking_the_head_and_optimizer_frees_them_and_changes_nothing(job, unbroken, monkeypatch):
    faults.before_step(faults.park_everything, [3], patch=monkeypatch.setattr)
    assert_identical(job.run().weights(), unbroken.weights())


def test_train_seconds_count_waiting_for_data_but_not_capture_evaluation_or_saving(job, monkeypatch):
    job = job.but("train.start=random")
    now, real_clock = [0], time.perf_counter
    monkeypatch.setattr(time, "perf_counter", lambda: real_clock() + now[0])

    def taking(seconds, function=lambda: None):
        def slow(*arguments):
            now[0] += seconds
            return function(*arguments)

        return slow

    monkeypatch.setattr(loop, "measure_held_out", taking(1e6, loop.measure_held_out))
    monkeypatch.setattr(Checkpoints, "save", taking(1e6, Checkpoints.save))
    with_window_before(4, taking(1e6), monkeypatch)
    monkeypatch.setattr(ReadAhead, "take", taking(1e3, ReadAhead.take))
    faults.stop_at(job, 3)
    lines = job.run().metrics()
    assert [round(line["train_seconds"], -3) for line in lines] == list(itertools.accumulate([1e3] * 6))
    assert all(round(line["data_wait_seconds"], -3) == 1e3 for line in lines)
    assert all(line["tokens_per_second"] == pytest.approx(line["tokens"] / 1e3, rel=0.1) for line in lines)
