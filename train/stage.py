"""The training stage: from features to `head/`. It sets up what `loop.py` then runs."""

import uuid
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

from eagle3_mla.console import warn
from eagle3_mla.data.batches.image_inputs import ImageInputs
from eagle3_mla.data.lineage import Lineage
from eagle3_mla.data.prepare.draft_vocabulary import count_tokens
from eagle3_mla.data.prepare.temperature import serving_temperature
from eagle3_mla.data.providers.provider import FeatureProvider
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.stores.features import FeatureStore, StoredFeatures
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.launch import Launch
from eagle3_mla.model.devices import training_dtype
from eagle3_mla.model.draft_methods import method_of
from eagle3_mla.model.head_files.folder import load_head
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.recipe import Recipe
from eagle3_mla.recipe.run_record import record_run
from eagle3_mla.train.checkpoints.best_head import export_best
from eagle3_mla.train.checkpoints.resuming import run_checkpoints
from eagle3_mla.train.checkpoints.store import Checkpoints, RunState
from eagle3_mla.train.device_memory import capture_advice, explain_out_of_memory, training_advice
from eagle3_mla.train.first_weights.fitting import start_from_fit, wants_fitted_start
from eagle3_mla.train.first_weights.head import initial_head, starting_head
from eagle3_mla.train.loop import TrainingLoop
from eagle3_mla.train.parallel.ranks import Ranks, join_ranks
from eagle3_mla.train.provider_setup import open_provider
from eagle3_mla.train.step.feed import Feed
from eagle3_mla.train.step.held_out import HeldOutResult, HeldOutSet, measure_head
from eagle3_mla.train.step.optimizers import peak_learning_rate
from eagle3_mla.train.step.pack_loss import PackLoss
from eagle3_mla.train.step.sampled_vocabulary import VocabularySampler
from eagle3_mla.train.step.trainer import Trainer
from eagle3_mla.train.stopwatch import Stopwatch


def train(inputs: RunInputs, config: HeadConfig, tokens: TokenStore, features: FeatureStore) -> None:
    """Train from the latest checkpoint, which must be valid and this run's. Every rank calls this."""
    recipe = inputs.recipe
    launch = Launch.from_environment()
    with join_ranks(launch) as ranks, explain_out_of_memory(training_advice(recipe)):
        loop = build_loop(inputs, config, tokens, features, launch, ranks)
        loop.announce()
        with loop.signals.deferred(), loop.tracking:
            with closing(loop.provider):
                loop.train()
            ranks.on_first(lambda: export_best(recipe, loop.checkpoints, inputs.target))
            loop.stop_if_signalled()


def build_loop(
    inputs: RunInputs,
    config: HeadConfig,
    tokens: TokenStore,
    features: FeatureStore,
    launch: Launch,
    ranks: Ranks,
) -> TrainingLoop:
    """Load the latest checkpoint, or else make the first weights."""
    recipe = inputs.recipe
    target = inputs.target
    checkpoints = run_checkpoints(recipe, tokens, target)
    latest = ranks.on_first(checkpoints.latest)
    earlier = checkpoints.progress(latest) if latest else None
    provider, window_tokens = open_provider(
        recipe, target, config, tokens, features, ranks, earlier.window_tokens if earlier else None
    )
    names = [
        tokens.source_names[number] for number in tokens["held_out"].sources[: recipe.train.eval_samples]
    ]
    held_out = HeldOutSet(
        StoredFeatures(features, features.keys_of(tokens["held_out"])),
        features.settings.aux_layers,
        names,
        tokens.names("held_out", "modes"),
        tokens["held_out"].conversations.tolist(),
        tokens["held_out"].image_counts.tolist(),
        serving_temperature(recipe),
        ImageInputs.of(target.config, config, recipe.train.image_input),
    )
    if latest:
        _warn_of_other_temperature(checkpoints, held_out.temperature)
    start = earlier.start if earlier else None
    start_is_new = not start or start.basis != held_out.basis
    if start_is_new:
        start = _measure_starting_head(inputs, config, provider, held_out, ranks)

    head = initial_head(inputs, config, tokens, resume_from=latest)
    if not latest:
        record_run(recipe, temperature=held_out.temperature)
    sampler = None
    if size := recipe.train.sampled_vocabulary:
        counts = count_tokens(tokens["train"], head.config.vocab_size)
        sampler = VocabularySampler(counts, head.vocabulary.numpy(), size, recipe.seed)
    feed = Feed(provider, head.config, sampler)
    fitting = Stopwatch(ranks.device, 0)
    if wants_fitted_start(recipe) and not latest:
        start_from_fit(head, feed, ranks, recipe.seed, partial(_capturing, recipe, fitting))
    fitting_seconds = fitting.seconds

    state = replace(earlier or _new_state(recipe, config, provider), start=start, window_tokens=window_tokens)
    settings = recipe.train.model_copy(
        update={"learning_rate": state.peak_learning_rate or recipe.train.learning_rate}
    )
    trainer = Trainer(settings, recipe.seed, head, target.shared_tensors().lm_head, launch, ranks)
    if latest:
        trainer.optimizer.load_state(checkpoints.optimizer_state(latest))
    provider.use_output_head(trainer.pack_loss.teacher.parts())
    return TrainingLoop(recipe, feed, trainer, held_out, checkpoints, state, start_is_new, fitting_seconds)


def _warn_of_other_temperature(checkpoints: Checkpoints, temperature: float) -> None:
    best = checkpoints.progress(checkpoints.best())
    if best.held_out and best.held_out.temperature != temperature:
        warn(
            f"The best checkpoint so far, step {best.step}, was measured at temperature "
            f"{best.held_out.temperature:g}, and the serving temperature is now {temperature:g}. Only "
            "checkpoints that are measured from here on can become the head."
        )


def _new_state(recipe: Recipe, config: HeadConfig, provider: FeatureProvider) -> RunState:
    rate = peak_learning_rate(recipe.train, config.hidden_size, bool(starting_head(recipe.draft)))
    alpha = [0.0] * method_of(config).trained_steps(recipe.train)
    return RunState(uuid.uuid4().hex[:12], provider.steps.total, alpha, peak_learning_rate=rate)


def _measure_starting_head(
    inputs: RunInputs, config: HeadConfig, provider: FeatureProvider, held_out: HeldOutSet, ranks: Ranks
) -> HeldOutResult | None:
    """Measure the head as it is served, with its own vocabulary. It leaves the device before training."""
    settings = inputs.recipe.train
    name = starting_head(inputs.recipe.draft)
    if not (name and held_out):
        return None
    keys = provider.store.keys_of(provider.tokens["held_out"])[: len(held_out)]
    seen = Lineage(name).trained_on(provider.store, keys)
    if seen is not None and seen.any():
        warn(
            f"{name} has trained on {seen.sum():,} of the {len(seen):,} held-out samples, so it scores "
            "too well and is hard to beat. `eagle3-mla compare` can judge a checkpoint on the others."
        )

    def load() -> PackLoss:
        dtype = training_dtype(settings.dtype, ranks.device)
        head = load_head(name, inputs.target, quiet=True, experts_dtype=dtype)
        pack_loss = PackLoss(head, inputs.target.shared_tensors().lm_head, settings, ranks.device)
        # The run may train blocks of another length.
        pack_loss.steps = method_of(config).trained_steps(settings)
        return pack_loss

    return measure_head(load, held_out, provider, ranks)


@contextmanager
def _capturing(recipe: Recipe, clock: Stopwatch) -> Iterator[None]:
    """Surround a capture for the fitted start, when no trainer is on the device and nothing needs saving."""
    with clock.paused(), explain_out_of_memory(capture_advice(recipe)):
        yield
