"""The training loop. All ranks take the same branches, since they decide on figures that they share."""

import signal
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from torch import Tensor

from eagle3_mla.console import Bar, activity, progress, say, warn
from eagle3_mla.data.batches.windows import Window
from eagle3_mla.data.features.sample import all_finite
from eagle3_mla.errors import UserError
from eagle3_mla.model.devices import describe_device, dtype_name
from eagle3_mla.recipe import Recipe
from eagle3_mla.train.checkpoints.store import Checkpoints, RunState
from eagle3_mla.train.device_memory import Offloader, capture_advice, explain_out_of_memory
from eagle3_mla.train.step.feed import Batch, Feed
from eagle3_mla.train.step.held_out import HeldOutSet, measure_held_out
from eagle3_mla.train.step.read_ahead import ReadAhead, read_or_repair, skip_non_finite
from eagle3_mla.train.step.stop_signals import StoppedBySignal, StopSignals
from eagle3_mla.train.step.trainer import StepResult, Trainer
from eagle3_mla.train.stopwatch import Stopwatch
from eagle3_mla.train.tracking.metrics_file import evaluation_line, start_line, step_line
from eagle3_mla.train.tracking.trackers import Tracking


class TrainingLoop:
    """The loop over optimizer steps, with evaluation, checkpoints and stop signals. `stage.py` builds it.

    The steps come in training windows: ranges of steps whose features are available together. If all features
    are stored, the whole run is one window. Otherwise each window is captured before its steps.
    """

    def __init__(
        self,
        recipe: Recipe,
        feed: Feed,
        trainer: Trainer,
        held_out: HeldOutSet,
        checkpoints: Checkpoints,
        state: RunState,
        start_is_new: bool,
        fitting_seconds: float,
    ) -> None:
        """Set up the loop.

        `start_is_new` says that the starting head's figures in `state` have not been logged yet.
        """
        self.recipe = recipe
        self.settings = recipe.train
        self.provider = feed.provider
        self.trainer = trainer
        self.ranks = trainer.ranks
        self.checkpoints = checkpoints
        self.state = state
        self.signals = StopSignals()
        self.tracking = Tracking(recipe, replace(state, start=None) if start_is_new else state)
        self.clock = Stopwatch(self.ranks.device, state.train_seconds + fitting_seconds)
        self._window_clock = feed.provider.clock
        self._first_step = state.step
        self._batches = ReadAhead(feed, self.ranks.device)
        self._offloader = Offloader()
        self._held_out = held_out
        self._lengths = trainer.head.config.lengths  # trained so far. A checkpoint has them in its config
        self._saved = state
        self._start_is_new = start_is_new
        self._explained_estimate = False

    def announce(self) -> None:
        state = self.state
        trainer = self.trainer
        steps = (
            f"resuming after step {state.step} of {state.total_steps}"
            if state.step
            else f"{state.total_steps} steps"
        )
        say(
            f"Training: {steps}, in {dtype_name(trainer.pack_loss.dtype)}; {trainer.backend.describe()} on "
            f"{describe_device(self.ranks.device)}."
        )
        if not self._held_out:
            say("Nothing is held out, so acceptance is not measured and the last step becomes the head.")
        if state.start:
            say(f"The starting head: {state.start.describe()}.")

    def train(self) -> None:
        """Train from the state's step to the last one, unless a signal stops the run."""
        total = self.state.total_steps
        tokens_per_epoch = int(self.provider.samples.lengths.sum())
        tokens_per_step = tokens_per_epoch / self.provider.steps.schedule.steps_per_epoch
        total_tokens = round(total * tokens_per_step)
        done_tokens = round(self.state.step * tokens_per_step)
        if self.state.start and self._start_is_new:
            self.tracking.log(start_line(self.state.start))
        activity.move(total_steps=total)
        with closing(self._batches):
            self._evaluate_and_save()  # a run that a signal stopped may have left its evaluation undone
            with progress("Training", total_tokens, "tokens", done_tokens) as bar:
                bar.pauses_left = self._window_clock.seconds_left
                for window in self.provider.windows(range(self.state.step, total)):
                    self._acquire(window, bar)
                    for step in window.steps:
                        tokens, result = self._step(window)
                        place = self._window_clock.describe(step)
                        bar.advance(tokens, f"{place}step {step + 1}/{total}, loss {result.loss:.3f}")
                        self._report_skipped_step(result)
                        if result.signal:
                            self._stop(result.signal)
                        self._evaluate_and_save()
        self.provider.finish()
        self.stop_if_signalled()
        if self.state.skipped_steps:
            warn(f"{self.state.skipped_steps} of {total} steps were skipped as not finite.")

    def stop_if_signalled(self) -> None:
        if signal_number := max(self.ranks.gather(self.signals.received)):
            self._stop(signal_number)

    @contextmanager
    def offload_trainer(self) -> Iterator[None]:
        """Free the device for a capture.

        That can take hours, so the run is saved first, and meanwhile a stop signal acts at once. Windows in
        host memory come every few minutes, so there the checkpoint is written beside the capture.
        """
        self._batches.drop()
        traits = self.provider.traits
        with self.clock.paused():
            self.stop_if_signalled()
            if not traits.holds_windows:
                self._save()
            # A target that stays on the device fits beside the trainer, and its checks read the output head.
            tensors = [] if traits.keeps_target else self.trainer.tensors()
            scratch = [] if traits.keeps_target else self.trainer.backend.scratch()
            with (
                self._saving() as wait_for_save,
                explain_out_of_memory(capture_advice(self.recipe)),
                self._offloader.offloaded(_on_gpu(tensors), _on_gpu(scratch)),
                self.signals.immediate(wait_for_save),
            ):
                yield

    def _acquire(self, window: Window, bar: Bar) -> None:
        """Make the window's features available, by capturing them if need be."""
        step = window.steps.start
        traits = self.provider.traits
        self._window_clock.enter(step)
        if self.provider.holds(window):
            self._window_clock.captured(step, None)
            return
        # A resumed run may find part of its first window on the disk, so that capture's time is not typical.
        is_whole = not (traits.uses_disk and 0 < step == self._first_step)
        with (
            bar.paused(),
            self._window_clock.capturing(step, is_whole),
            self.offload_trainer() if traits.offloads_trainer else nullcontext(),
        ):
            self.provider.acquire(window)

    def _step(self, window: Window) -> tuple[int, StepResult]:
        """Train on the next step, and return its tokens and its result.

        The features are not checked for NaN beforehand, since one would show in the loss or the gradient.
        Only then are the step's samples scanned, and the step is repeated without those that are to blame.
        """
        before = self.state
        while True:
            asked = self.clock.seconds
            batch = self._next_batch(window)
            waited = self.clock.seconds - asked
            result = self.trainer.step(
                batch, before.step, before.total_steps, before.alpha, waited, self.signals
            )
            if result.skipped != "non-finite":
                break
            self._batches.drop()
            if not skip_non_finite(batch.samples, self.provider, self.offload_trainer):
                break
        self.state = self._state_after(result)
        if self._lengths and not result.skipped:
            self._lengths = self._lengths.with_step(batch.lengths)
        self.tracking.log(
            step_line(self.state, result, batch, self.state.train_seconds - before.train_seconds)
        )
        return batch.tokens, result

    def _next_batch(self, window: Window) -> Batch:
        step = self.state.step
        batch = read_or_repair(partial(self._batches.take, step), self.provider, self.offload_trainer)
        batch.receive(self.ranks.device)
        if step + 1 in window.steps:
            self._batches.start(step + 1)
        return batch

    def _state_after(self, result: StepResult) -> RunState:
        state = self.state
        step = state.step + 1
        failures = 1 if result.skipped == "non-finite" else 0  # a step with nothing supervised is no failure
        eval_every = self.settings.eval_every or self.settings.save_every
        return replace(
            state,
            step=step,
            alpha=state.alpha if result.skipped else result.by_ttt_step["alpha"],
            train_seconds=self.clock.seconds,
            skipped_steps=state.skipped_steps + failures,
            skipped_in_a_row=(state.skipped_in_a_row + failures) if result.skipped else 0,
            evaluation_due=step % eval_every == 0 or step == state.total_steps,
            held_out=None,
        )

    def _report_skipped_step(self, result: StepResult) -> None:
        state = self.state
        if result.skipped == "nothing supervised":
            warn(f"Step {state.step} has no supervised token and leaves the weights alone.")
        elif result.skipped:
            warn(
                f"Step {state.step} has a non-finite loss or gradient: {state.skipped_steps} skipped so far."
            )
            if state.skipped_in_a_row >= min(self.settings.max_skipped_steps, state.total_steps):
                raise self._diverged(
                    f"The loss or gradient was not finite in {state.skipped_in_a_row} steps in a row"
                )

    def _evaluate_and_save(self) -> None:
        step = self.state.step
        save_due = step % self.settings.save_every == 0 or step == self.state.total_steps
        if not (save_due or self.state.evaluation_due):
            return
        with self.clock.paused():
            if self.state.evaluation_due:
                self._evaluate()
            save_due |= self._saved.step == step  # it was saved already, but without this evaluation
            if save_due or self.ranks.on_first(lambda: self.checkpoints.would_be_best(self.state)):
                self._save()

    def _evaluate(self) -> None:
        held_out = measure_held_out(self.trainer, self._held_out, self.provider, self.offload_trainer)
        self.state = replace(self.state, evaluation_due=False, held_out=held_out)
        if held_out:
            self.tracking.log(evaluation_line(self.state, held_out))
            if held_out.is_estimate and not self._explained_estimate:
                self._explained_estimate = True
                say(held_out.caveat())
            say(f"Step {self.state.step}/{self.state.total_steps}: {held_out.describe()}.")

    def _save(self) -> None:
        """Write a checkpoint and wait for it."""
        with self._saving():
            pass

    @contextmanager
    def _saving(self) -> Iterator[Callable[[], object] | None]:
        """Write a checkpoint while the block runs, which must not train. Yield what waits for the write."""
        state = self.state
        if state == self._saved:
            yield None
            return
        head = self.trainer.gather_head()
        if head is not None:
            head.config = replace(head.config, lengths=self._lengths)
        optimizer_state = self.trainer.optimizer.gather_state()

        def write() -> None:
            if head is None:  # only the first rank has it
                return
            if not all_finite(*head.parameters()):
                raise self._diverged("The weights are no longer finite")
            self.checkpoints.save(head, optimizer_state, state)

        with ThreadPoolExecutor(1) as thread:
            written = thread.submit(write)
            yield None if head is None else partial(wait, [written])
        self.ranks.on_first(written.result)
        self._saved = state

    def _stop(self, signal_number: int) -> None:
        self._save()
        say(
            f"Stopped by {signal.Signals(signal_number).name} and saved after step {self.state.step} of "
            f"{self.state.total_steps}. Run the same command to resume."
        )
        raise StoppedBySignal(signal_number)

    def _diverged(self, symptom: str) -> UserError:
        latest = self.checkpoints.latest()
        start = f" and draft.init_from={latest}" if latest else ""
        return UserError(
            f"{symptom} (step {self.state.step}). Try train.dtype=float32, or a lower train.learning_rate "
            f"with another output_dir{start}."
        )


def _on_gpu(tensors: list[Tensor]) -> list[Tensor]:
    return [tensor for tensor in tensors if not tensor.is_cpu]
