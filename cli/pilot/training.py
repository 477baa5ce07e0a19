"""The pilot's stages: one capture, then a small run on each part. Every rank runs this.

All that a pilot writes is in `pilot/`, except features and answers. Those go to the run's store, where the
run finds them.
"""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from eagle3_mla.cli.pilot.parts import Parts, captured_tokens_dir, choose_parts
from eagle3_mla.cli.status.launch_record import LaunchRecord
from eagle3_mla.cli.status.run_status import pilot_result_file
from eagle3_mla.console import say
from eagle3_mla.data.capture.stage import capture, check_unopened_weights, layers_to_store, require_capturable
from eagle3_mla.data.capture.store_status import features_status
from eagle3_mla.data.prepare.temperature import serving_temperature
from eagle3_mla.data.run_inputs import RunInputs
from eagle3_mla.data.stores.features import FeatureStore
from eagle3_mla.data.stores.tokens import TokenStore
from eagle3_mla.launch import Launch
from eagle3_mla.manifest import StoredFormat
from eagle3_mla.model.heads.config import HeadConfig
from eagle3_mla.model.machine import rank_device
from eagle3_mla.recipe import Recipe
from eagle3_mla.revision import record_commit, recorded_commits
from eagle3_mla.staleness import refuse_conflicts
from eagle3_mla.train.checkpoints.resuming import EarlierCheckpoints
from eagle3_mla.train.checkpoints.store import Checkpoints
from eagle3_mla.train.device_memory import capture_advice, explain_out_of_memory, training_advice
from eagle3_mla.train.first_weights.head import head_config
from eagle3_mla.train.parallel.first_rank import on_first_rank
from eagle3_mla.train.parallel.launcher_settings import check_launch
from eagle3_mla.train.parallel.ranks import Ranks, join_ranks
from eagle3_mla.train.stage import build_loop

PILOT = StoredFormat("eagle3-mla pilot", 1)  # how the first rank tells the others of the parts


@dataclass(frozen=True)
class TrainedParts:
    pilot: RunInputs
    head: HeadConfig
    store: FeatureStore
    parts: Parts
    runs: list[Recipe]  # one for each part


@contextmanager
def trained_parts(recipe: Recipe, share: float | None, overwrite: bool) -> Iterator[TrainedParts | None]:
    """Do what is missing, and keep the pilot's folder locked for the block. Other ranks get None."""
    launch = Launch.from_environment()
    check_launch(launch)
    rank_device()  # from here on, "cuda" is this rank's own GPU
    pilot = RunInputs(_pilot_recipe(recipe))
    record = LaunchRecord(pilot.recipe)
    record.enter("pilot")
    chosen: list[Parts] = []
    with ExitStack() as held:

        def lock_and_prepare() -> None:
            held.enter_context(record.locked())
            chosen.append(_prepare(recipe, pilot, share, overwrite))
            pilot_result_file(recipe).unlink(missing_ok=True)

        on_first_rank(launch, lock_and_prepare)
        record.begin()
        held.enter_context(record.recording_failure())  # on the other ranks too
        head = head_config(pilot.recipe, pilot.target)
        layers = layers_to_store(pilot.recipe, pilot.target, head.aux_layers)
        tokens = TokenStore(captured_tokens_dir(pilot.recipe))
        with explain_out_of_memory(capture_advice(pilot.recipe)):
            store = capture(pilot.recipe, tokens, layers, overwrite, pilot.target)
        manifest = PILOT.read(recipe.pilot_dir)
        runs = [
            _part_recipe(pilot.recipe, labels, manifest["epochs"], manifest["temperature"])
            for labels in manifest["parts"]
        ]
        with join_ranks(launch) as ranks:
            for number, run in enumerate(runs, 1):
                if not ranks.on_first(Checkpoints(run.checkpoints_dir).finished):
                    _train(run, head, store, launch, ranks, f"Part {number} of {len(runs)}")
        yield TrainedParts(pilot, head, store, chosen[0], runs) if chosen else None


def _pilot_recipe(recipe: Recipe) -> Recipe:
    """Return the recipe under which the part is answered and captured. Its features are always stored."""
    return recipe.changed(
        {
            "output_dir": recipe.pilot_dir,
            "capture.dir": recipe.features_dir,
            "capture.mode": "stored",
            "capture.passes": 1,
            "train.tracking.wandb": False,
            "train.tracking.tensorboard": False,
        }
    )


def _part_recipe(pilot: Recipe, labels: int, epochs: float, temperature: float) -> Recipe:
    return pilot.changed(
        {
            "output_dir": pilot.run_dir / "parts" / str(labels),
            "train.steps": None,
            "train.epochs": epochs,
            "train.keep_checkpoints": 1,
            "serving.temperature": temperature,
        }
    )


def _prepare(recipe: Recipe, pilot: RunInputs, share: float | None, overwrite: bool) -> Parts:
    """Write each part's tokens, unless something that is costly has a conflict."""
    _copy_commits(recipe.commits_dir, pilot.recipe.commits_dir)
    target = pilot.target
    target.require_weights()
    require_capturable(pilot.recipe, target)
    layers = layers_to_store(pilot.recipe, target, head_config(pilot.recipe, target).aux_layers)
    _ = pilot.encoder  # which tries the tokenizer, before a comparison downloads any weight
    check_unopened_weights(pilot.recipe, target)
    refuse_conflicts([features_status(pilot.recipe, target, layers)], overwrite)
    pilot.pin_commit()
    parts = choose_parts(recipe, pilot, share, layers, overwrite)

    temperature = serving_temperature(pilot.recipe)
    for labels, samples in zip(parts.labels, parts.train, strict=True):
        run = _part_recipe(pilot.recipe, labels, parts.epochs, temperature)
        _copy_commits(pilot.recipe.commits_dir, run.commits_dir)
        # A part holds nothing out, since all heads are measured together at the end.
        chosen = parts.pool.write(run.tokens_dir, {"train": samples, "held_out": parts.held_out[:0]})
        earlier = EarlierCheckpoints(run, target)
        refuse_conflicts([earlier.status(chosen.digests)], overwrite)
        earlier.settle(chosen.digests, has_head=True)
    PILOT.write(recipe.pilot_dir, {"parts": parts.labels, "epochs": parts.epochs, "temperature": temperature})
    sizes = ", ".join(f"{labels:,}" for labels in parts.labels)
    say(f"Pilot: parts of {sizes} of the recipe's {parts.pool.whole_labels:,.0f} supervised tokens.")
    return parts


def _copy_commits(source: Path, destination: Path) -> None:
    for name, commit in recorded_commits(source).items():
        record_commit(destination, name, commit)


def _train(
    recipe: Recipe, head: HeadConfig, store: FeatureStore, launch: Launch, ranks: Ranks, name: str
) -> None:
    tokens = TokenStore(recipe.tokens_dir)
    say(f"{name}: {int(tokens['train'].labels.sum()):,} supervised tokens.")
    with explain_out_of_memory(training_advice(recipe)):
        loop = build_loop(RunInputs(recipe), head, tokens, store, launch, ranks)
        with loop.signals.deferred(), loop.tracking, closing(loop.provider):
            loop.train()
