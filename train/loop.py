"""The training stage: from features to `head/`."""

import signal
import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from typing import Any

from eagle3_mla.console import progress, say, warn
from eagle3_mla.data.capture.mending import Mender
from eagle3_mla.data.prepare.draft_vocabulary import count_tokens
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.run_samples import trained_on
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.errors import UserError
from eagle3_mla.launch import Launch
from eagle3_mla.model.devices import describe_device, dtype_name, training_dtype
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.recipe.run_record import record_run
from eagle3_mla.train.checkpoints.best_head import export_best
from eagle3_mla.train.checkpoints.resuming import run_checkpoints
from eagle3_mla.train.checkpoints.store import RunState
from eagle3_mla.train.device_memory import capture_advice, explain_out_of_memory, parked, training_advice
from eagle3_mla.train.first_weights.fitting import start_from_fit, wants_fitted_start
from eagle3_mla.train.first_weights.head import initial_head, starting_head
from eagle3_mla.train.parallel.ranks import Ranks, join_ranks
from eagle3_mla.train.step.feed import Feed
from eagle3_mla.train.step.held_out import HeldOut, HeldOutSet, measure_head, measure_held_out
from eagle3_mla.train.step.optimizers import peak_learning_rate
from eagle3_mla.train.step.pack_loss import PackLoss, trained_steps
from eagle3_mla.train.step.sampled_vocabulary import VocabularySampler
from eagle3_mla.train.step.stop_signals import Stopped, StopSignals
from eagle3_mla.train.step.trainer import StepResult, Trainer
from eagle3_mla.train.stopwatch import Stopwatch
from eagle3_mla.train.tracking.metrics_file import evaluation_line, start_line, step_line
from eagle3_mla.train.tracking.trackers import Tracking


def train(inputs: RunInputs, config: HeadConfig, tokens: TokenStore, features: FeatureStore) -> None:
    """Train from the latest checkpoint, which must be sound and this run's. Every rank calls this."""
    recipe, launch = inputs.recipe, Launch.from_environment()
    with join_ranks(launch) as ranks, explain_out_of_memory(training_advice(recipe)):
        run = Run(inputs, config, tokens, features, launch, ranks)
        run.announce()
        with run.signals.deferred(), run.tracking:
            run.train()
            ranks.on_first(lambda: export_best(recipe, run.checkpoints, run.target))


class Run:
    """The training loop. All ranks take the same branches, since they decide on figures that they share."""

    def __init__(
        self,
        inputs: RunInputs,
        config: HeadConfig,
        tokens: TokenStore,
        features: FeatureStore,
        launch: Launch,
        ranks: Ranks,
    ) -> None:
        recipe = self.recipe = inputs.recipe
        self.settings, self.target, self.ranks = recipe.train, inputs.target, ranks
        self.checkpoints = run_checkpoints(recipe, tokens, self.target)
        latest = ranks.on_first(self.checkpoints.latest)
        sources = tokens["held_out"].sources[: self.settings.eval_samples]
        names = [tokens.source_names[number] for number in sources]
        self._held_out = HeldOutSet(features["held_out"], features.settings.aux_layers, names)
        self._mender = Mender(recipe, tokens, features, self.target, ranks.gather)
        earlier = self.checkpoints.progress(latest) if latest else None
        start = earlier.start if earlier else None
        self._start_is_new = not start or start.samples != len(self._held_out)
        if self._start_is_new:
            start = self._measure_starting_head(features, config)
        head = initial_head(inputs, config, tokens, resume_from=latest)
        if not latest:
            record_run(recipe)
        sampler = None
        if size := self.settings.sampled_vocabulary:
            counts = count_tokens(tokens["train"], head.config.vocab_size)
            sampler = VocabularySampler(counts, head.vocabulary.numpy(), size, recipe.seed)
        self.feed = Feed(
            recipe, tokens, features, head.config, ranks.rank, ranks.count, sampler, self.target, self._mender
        )
        fitting = Stopwatch(ranks.device, 0)
        if wants_fitted_start(recipe) and not latest:
            start_from_fit(head, tokens, self.feed, ranks, recipe.seed, partial(self._capturing, fitting))
        fitting_seconds = fitting.seconds
        rate = peak_learning_rate(self.settings, config.hidden_size, bool(starting_head(recipe.draft)))
        alpha = [0.0] * trained_steps(config, self.settings)
        state = earlier or RunState(
            uuid.uuid4().hex[:12], self.feed.total_steps, alpha, peak_learning_rate=rate
        )
        self.done = replace(state, start=start)
        settings = self.settings.model_copy(
            update={"learning_rate": state.peak_learning_rate or self.settings.learning_rate}
        )
        self.trainer = Trainer(
            settings, recipe.seed, head, self.target.shared_tensors().lm_head, launch, ranks
        )
        if latest:
            self.trainer.optimizer.load_state(self.checkpoints.optimizer_state(latest))
        self._saved, self._explained_estimate = self.done, False
        self.signals, self.tracking = (
            StopSignals(),
            Tracking(recipe, replace(self.done, start=None) if self._start_is_new else self.done),
        )
        self.clock = Stopwatch(ranks.device, self.done.train_seconds + fitting_seconds)

    def _measure_starting_head(self, features: FeatureStore, config: HeadConfig) -> HeldOut | None:
        """It is loaded as it is served, with its own vocabulary, and leaves the device before training."""
        name, device = starting_head(self.recipe.draft), self.ranks.device
        if not (name and self._held_out):
            return None
        seen = trained_on(features, name, features["held_out"].keys[: len(self._held_out)])
        if seen is not None and seen.any():
            warn(
                f"{name} has trained on {seen.sum():,} of the {len(seen):,} held-out samples, so it scores "
                "too well and is hard to beat. `eagle3-mla compare` can judge a checkpoint on the others."
            )
        self._mender.read(self._read_held_out, nullcontext)
        dtype = training_dtype(self.settings.dtype, device)
        head = load_head(name, self.target, quiet=True, experts_dtype=dtype)
        pack_loss = PackLoss(head, self.target.shared_tensors().lm_head, self.settings, device)
        pack_loss.steps = trained_steps(config, self.settings)  # the run may train blocks of another length
        return measure_head(pack_loss, self._held_out, self.ranks)

    def _read_held_out(self) -> None:
        """This rank's share, so that damage is found before the ranks have begun to measure together."""
        for index in range(self.ranks.rank, len(self._held_out), self.ranks.count):
            _ = self._held_out.features[index]

    def announce(self) -> None:
        done, trainer = self.done, self.trainer
        steps = (
            f"resuming after step {done.step} of {done.total_steps}"
            if done.step
            else f"{done.total_steps} steps"
        )
        say(
            f"Training: {steps}, in {dtype_name(trainer.pack_loss.dtype)}; {trainer.backend.describe()} on "
            f"{describe_device(self.ranks.device)}."
        )
        if not self._held_out:
            say("Nothing is held out, so acceptance is not measured and the last step becomes the head.")
        if done.start:
            say(f"The starting head: {done.start.describe()}.")

    def train(self) -> None:
        total, per_step = self.done.total_steps, self.feed.tokens_per_step
        batches: Any = self.feed.batches(range(self.done.step, total), self.make_room)
        if self.done.start and self._start_is_new:
            self.tracking.log(start_line(self.done.start))
        self._evaluate_and_save()  # a run that a signal stopped may have left its evaluation undone
        with (
            progress("Training", round(total * per_step), "tokens", round(self.done.step * per_step)) as bar,
            closing(batches),
        ):
            asked = self.clock.seconds
            for batch in batches:
                before, waited = self.done, self.clock.seconds - asked
                result = self.trainer.step(batch, before.step, total, before.alpha, waited, self.signals)
                self.done = self._state_after(result)
                bar.advance(batch.tokens, f"step {self.done.step}/{total}, loss {result.loss:.3f}")
                seconds = self.done.train_seconds - before.train_seconds
                self.tracking.log(step_line(self.done, result, batch, seconds))
                self._report_skipped_step(result)
                if result.signal:
                    self._stop(result.signal)
                self._evaluate_and_save()
                asked = self.clock.seconds
        if self.done.skipped_steps:
            warn(f"{self.done.skipped_steps} of {total} steps were skipped as not finite.")

    @contextmanager
    def make_room(self) -> Iterator[None]:
        """Free the device for a window's capture.

        That can take hours, so the run is saved first, and meanwhile a stop signal acts at once.
        """
        with self.clock.paused():
            self._save()
            if number := max(self.ranks.gather(self.signals.received)):
                self._stop(number)
            on_device = [tensor for tensor in self.trainer.tensors() if not tensor.is_cpu]
            with (
                explain_out_of_memory(capture_advice(self.recipe)),
                parked(on_device),
                self.signals.immediate(),
            ):
                yield

    @contextmanager
    def _capturing(self, clock: Stopwatch) -> Iterator[None]:
        """`make_room` for the fitted start, when nothing is on the device yet and nothing needs saving."""
        with clock.paused(), explain_out_of_memory(capture_advice(self.recipe)):
            yield

    def _state_after(self, result: StepResult) -> RunState:
        done, step, failed = self.done, self.done.step + 1, result.skipped == "non-finite"
        every = self.settings.eval_every or self.settings.save_every
        return replace(
            done,
            step=step,
            alpha=done.alpha if result.skipped else result.by_ttt_step["alpha"],
            train_seconds=self.clock.seconds,
            skipped_steps=done.skipped_steps + failed,
            skipped_in_a_row=done.skipped_in_a_row + failed if result.skipped else 0,
            evaluation_due=step % every == 0 or step == done.total_steps,
            held_out=None,
        )

    def _report_skipped_step(self, result: StepResult) -> None:
        done = self.done
        if result.skipped == "nothing supervised":
            warn(f"Step {done.step} has no supervised token and leaves the weights alone.")
        elif result.skipped:
            warn(f"Step {done.step} has a non-finite loss or gradient: {done.skipped_steps} skipped so far.")
            if done.skipped_in_a_row >= min(self.settings.max_skipped_steps, done.total_steps):
                raise self._diverged(
                    f"The loss or gradient was not finite in {done.skipped_in_a_row} steps in a row"
                )

    def _evaluate_and_save(self) -> None:
        due = self.done.step % self.settings.save_every == 0 or self.done.step == self.done.total_steps
        if not (due or self.done.evaluation_due):
            return
        with self.clock.paused():
            if self.done.evaluation_due:
                self._evaluate()
            unrecorded = self._saved.step == self.done.step  # saved already, but without this evaluation
            if due or unrecorded or self.ranks.on_first(lambda: self.checkpoints.would_be_best(self.done)):
                self._save()

    def _evaluate(self) -> None:
        self._mender.read(self._read_held_out, self.make_room)
        held_out = measure_held_out(self.trainer, self._held_out)
        self.done = replace(self.done, evaluation_due=False, held_out=held_out)
        if held_out:
            self.tracking.log(evaluation_line(self.done, held_out))
            if held_out.is_estimate and not self._explained_estimate:
                self._explained_estimate = True
                say(held_out.caveat())
            say(f"Step {self.done.step}/{self.done.total_steps}: {held_out.describe()}.")

    def _save(self) -> None:
        if self.done == self._saved:
            return
        head, state = self.trainer.gather_head(), self.trainer.optimizer.gather_state()

        def write() -> None:
            assert head is not None
            if not all(weight.isfinite().all() for weight in head.parameters()):
                raise self._diverged("The weights are no longer finite")
            self.checkpoints.save(head, state, self.done)

        self.ranks.on_first(write)
        self._saved = self.done

    def _stop(self, number: int) -> None:
        self._save()
        say(
            f"Stopped by {signal.Signals(number).name} and saved after step {self.done.step} of "
            f"{self.done.total_steps}. Run the same command to resume."
        )
        raise Stopped(number)

    def _diverged(self, symptom: str) -> UserError:
        latest = self.checkpoints.latest()
        start = f" and draft.init_from={latest}" if latest else ""
        return UserError(
            f"{symptom} (step {self.done.step}). Try train.dtype=float32, or a lower train.learning_rate "
            f"with another output_dir{start}."
        )
